"""Runs in each Python that a test starts, and halves the time that TensorFlow takes to import.

Keras and TensorFlow import these packages if they are installed, as the test extra has them.
While either is loading they appear absent, as they are after a plain install.

The packages that `TEST_HIDDEN` names appear absent throughout: see the `hide` fixture.
On SIGUSR2 it prints its stacks, for the report of a test that has timed out.
"""

import faulthandler
import gc
import os
import signal
import sys
from importlib.machinery import PathFinder

OPTIONAL = {"IPython", "matplotlib", "pandas", "sklearn"}
if os.environ.get("KERAS_BACKEND") == "tensorflow":
    OPTIONAL |= {"jax", "scipy"}


def is_absent(name):
    specs = (sys.modules[one].__spec__ for one in ("keras", "tensorflow") if one in sys.modules)
    if name in OPTIONAL and any(getattr(spec, "_initializing", False) for spec in specs):
        return True
    return name in os.environ.get("TEST_HIDDEN", "").split()


class WithoutAbsent(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if is_absent(name) else super().find_spec(name, path, target)


sys.meta_path[sys.meta_path.index(PathFinder)] = WithoutAbsent
gc.set_threshold(50_000)
if sys.platform != "win32":
    faulthandler.register(signal.SIGUSR2, 2)
