"""Every use of Keras's and TensorFlow's private API. This module itself imports neither."""

import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def attach() -> int | None:
    """Make Keras accept our datasets, and return its global seed.

    A program that only iterates never pays for importing Keras, and one that sets KERAS_BACKEND
    later still can: if Keras is not loaded, the hook goes in when it is.
    """
    if "keras" not in sys.modules:
        if not any(isinstance(finder, _AfterKeras) for finder in sys.meta_path):
            sys.meta_path.insert(0, _AfterKeras())
        return None
    from keras_sharedfeed.bridge import hook

    return hook.install()


class _AfterKeras(importlib.abc.MetaPathFinder):
    _searching = False

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != "keras" or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_attach(module: ModuleType) -> None:
                execute(module)
                attach()

            spec.loader.exec_module = execute_and_attach  # type: ignore[method-assign]
        return spec
