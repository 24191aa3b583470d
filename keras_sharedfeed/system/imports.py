"""Deals with modules that the program may not have imported yet, without importing them.

wrapt has import hooks too, but would add a quarter to a producer's start. Importing it only on
demand is no way out: a finder runs under Python's import lock, where any import can deadlock.
"""

import os
import runpy
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from _typeshed.importlib import MetaPathFinderProtocol


def is_a(value: object, module: str, name: str) -> bool:
    """Works like `isinstance`, for a class whose library need not be imported."""
    kind = getattr(sys.modules.get(module), name, None)
    # torch's own check accepts any iterable.
    return kind is not None and kind in type(value).__mro__


def when_imported(name: str, then: Callable[[ModuleType], object]) -> None:
    """Calls `then` with the module: now if it is loaded, or else right after its first import."""
    if name in sys.modules:
        then(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, then))


def spec_after(
    finder: "MetaPathFinderProtocol",
    name: str,
    path: Sequence[str] | None,
    target: ModuleType | None,
) -> ModuleSpec | None:
    """Asks the finders after this one for a module. One before it would ask this one again."""
    later = [f for f in sys.meta_path[sys.meta_path.index(finder) + 1 :] if hasattr(f, "find_spec")]
    return next(filter(None, (one.find_spec(name, path, target) for one in later)), None)


def run_as_main(script: str) -> None:
    """Runs a script as `python script` would."""
    sys.path[0] = os.path.dirname(os.path.realpath(script))
    runpy.run_path(os.path.abspath(script), run_name="__main__")


class _Finder:
    """Asks the finders after it for one module, and puts a `_Loader` around the answer."""

    def __init__(self, name: str, then: Callable[[ModuleType], object]) -> None:
        self._name, self._waiting = name, [then]

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name or not self._waiting:
            return None
        if spec := spec_after(self, name, path, target):
            spec.loader = spec.loader and _Loader(spec, self._waiting)  # type: ignore[assignment]
        return spec


class _Loader:
    """Stands in for a module's loader until the module runs, which it may never do."""

    def __init__(self, spec: ModuleSpec, waiting: list[Callable[[ModuleType], object]]) -> None:
        self._spec, self._stock, self._waiting = spec, spec.loader, waiting

    def __getattr__(self, name: str) -> object:
        return getattr(self._stock, name)

    def exec_module(self, module: ModuleType) -> None:
        assert self._stock is not None
        self._spec.loader = module.__loader__ = self._stock
        self._stock.exec_module(module)
        if self._waiting:
            self._waiting.pop()(sys.modules.get(self._spec.name, module))
