import gc
import os
import signal
import sys
import weakref
from importlib.machinery import SOURCE_SUFFIXES, FileFinder, SourceFileLoader
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import keras_sharedfeed as sf

# A process can have only one. `TEST_BACKEND=jax pytest` runs the tests that are marked for JAX.
BACKEND = os.environ["KERAS_BACKEND"] = os.environ.get("TEST_BACKEND", "tensorflow")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# The models are tiny, so these would cost more time than they save.
os.environ.update(TF_ENABLE_ONEDNN_OPTS="0", JAX_DISABLE_MOST_OPTIMIZATIONS="1")
# A shell's background jobs ignore Ctrl-C, and would hand that down to the scripts under test.
signal.signal(signal.SIGINT, signal.default_int_handler)
gc.set_threshold(50_000)
HERE = Path(__file__).parent


class FilesOnly(FileFinder):
    """Finds the modules in a folder, and does not take its subfolders for namespace packages."""

    def find_spec(self, name, target=None):
        spec = super().find_spec(name, target)
        return spec if spec and spec.loader else None


# pytest puts this folder on `sys.path`. Where Dask is not installed, `import distributed` must
# fail, and not find tests/distributed.
sys.path_importer_cache[str(HERE)] = FilesOnly(str(HERE), (SourceFileLoader, SOURCE_SUFFIXES))

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The long tests first, so that no process is left with one at the end.

    Files with quiet tests come last, so that none of those waits for a long test to end.
    """
    items[:] = [item for item in items if BACKEND in backends_of(item)]
    long = ("executors", "parameter_server", "multi_worker", "examples", "shared_queue", "resume")
    long += ("urls", "user_state", "dask", "dask_faults", "ranks", "queue_hosts", "docs")
    last = {item.path for item in items if is_quiet(item)}
    items.sort(key=lambda i: (is_quiet(i), not i.path.stem.endswith(long), i.path in last))


def pytest_collection_finish():
    gc.freeze()  # or each `gc.collect()` would go through all of TensorFlow


def backends_of(item):
    marker = item.get_closest_marker("backends")
    return marker.args if marker else ["tensorflow"]


def pytest_runtest_setup(item):
    if sys.platform != "linux" and item.get_closest_marker("linux"):
        pytest.skip("it needs Linux")


def is_quiet(item):
    return item.get_closest_marker("quiet") is not None


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    """A quiet test runs beside no other. While it waits for that, the gate lets none start."""
    if sys.platform == "win32":  # where they run one at a time
        return (yield)
    import fcntl

    with open(HERE / "helpers/support.py") as gate, open(__file__) as machine:
        fcntl.flock(gate, fcntl.LOCK_EX)
        fcntl.flock(machine, fcntl.LOCK_EX if is_quiet(item) else fcntl.LOCK_SH)
        fcntl.flock(gate, fcntl.LOCK_UN)
        try:
            return (yield)
        finally:
            fcntl.flock(machine, fcntl.LOCK_UN)  # a forked child may still hold the file


@pytest.fixture(autouse=True, scope="session")
def surroundings(tmp_path_factory):
    paths = [str(HERE / "helpers/startup"), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each producer compiles the package anew
    os.environ["SHAREDFEED_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def dataset():
    """Makes datasets, whose seed is 0 unless one is given, and closes them after the test."""
    made = []

    def make(*args, **kwargs):
        made.append(sf.SharedQueueDataset(*args, **{"seed": 0, **kwargs}))
        return made[-1]

    yield make
    for one in made:
        one.close()


@pytest.fixture
def hide(monkeypatch):
    """Takes packages that the scripts and producers of this test are not to find.

    It is for those that a library imports only because they are installed, as Arrow does pandas.
    """
    return lambda *names: monkeypatch.setenv("TEST_HIDDEN", " ".join(names))


@pytest.fixture
def without_pandas(hide):
    hide("pandas")


@pytest.fixture(autouse=True)
def known_seeds():
    np.random.seed(0)  # A dataset with no seed draws one from it.
    yield
    if "keras" in sys.modules:
        sys.modules["keras"].backend.clear_session(free_memory=False)


@pytest.fixture(autouse=True)
def no_stray_iterators():
    """Frees the `tf.data` iterators that a test leaves in a reference cycle.

    Freeing one may wait for its autotuner, for about as long as it has lived. Left for later, that
    would stop whichever thread of another test happened to collect garbage.
    """

    def noted(data):
        alive.add(iterator := stock(data))
        return iterator

    alive = weakref.WeakSet()
    with pytest.MonkeyPatch.context() as patch:
        if tf := sys.modules.get("tensorflow"):
            stock = tf.data.Dataset.__iter__
            patch.setattr(tf.data.Dataset, "__iter__", noted)
        yield
    if alive:
        gc.collect()


@pytest.fixture
def no_autotuner(monkeypatch):
    """Turns off the autotuner of `tf.data`, for which an epoch now and then waits at its end."""
    if BACKEND == "tensorflow":
        import tensorflow as tf

        options, stock = tf.data.Options(), tf.data.Dataset.__iter__
        options.autotune.enabled = False
        monkeypatch.setattr(tf.data.Dataset, "__iter__", lambda d: stock(d.with_options(options)))


@pytest.fixture
def nvml(monkeypatch):
    """A fake NVML with one GPU, which is busy 30% of the time."""
    from fake_nvml import FakeNvml

    yield (fake := FakeNvml(monkeypatch))
    if fake.sessions:  # A monitor that has watched a loop would close the next test's NVML.
        gc.collect()
