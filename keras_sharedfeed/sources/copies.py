"""Copies a sample before user code gets it, so that work in place cannot reach the source."""

import copy
import enum
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_sharedfeed.plan import ownership

LARGE = 1 << 23  # A transform may want only a small part of an array with more bytes.
_LONG = 1 << 14  # An object's list or dict with more items, such as a vocabulary, is not copied.
_FIXED = {int, float, bool, complex, str, bytes, type(None)}


class Copier:
    """Copies one sample. Unless `whole` is set, its large arrays are only made read-only."""

    __slots__ = ("_whole", "has_spared")

    def __init__(self, *, whole: bool = False) -> None:
        self._whole, self.has_spared = whole, False

    def copy(self, value: Any, *, in_record: bool = False) -> Any:
        kind = type(value)
        if kind in _FIXED or issubclass(kind, np.generic):
            return value
        if issubclass(kind, np.ndarray):
            return self._array(value)
        if issubclass(kind, tuple):
            parts = [self.copy(part, in_record=in_record) for part in value]
            if kind is tuple:
                return tuple(parts)
            return value._make(parts) if hasattr(kind, "_make") else value
        if issubclass(kind, list | dict):
            is_shared = in_record and len(value) > _LONG
            return value if is_shared else self._container(value, in_record)
        if kind in (set, bytearray):
            return value.copy()
        return self._object(value, in_record)

    def _array(self, array: Any) -> Any:
        if array.nbytes > LARGE and not self._whole:
            self.has_spared, view = True, array.view()
            view.flags.writeable = False
            return view
        copied = np.array(array, subok=not isinstance(array, np.memmap))
        if array.dtype == object:
            for place, part in np.ndenumerate(array):
                copied[place] = self.copy(part)
        return copied

    def _container(self, value: Any, in_record: bool) -> Any:
        copied = value.copy() if type(value) in (list, dict) else copy.copy(value)
        if _is_flat(value):
            return copied
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            if (own := self.copy(part, in_record=in_record)) is not part:
                copied[key] = own
        return copied

    def _object(self, value: Any, in_record: bool) -> Any:
        kind = type(value)
        library = kind.__module__.partition(".")[0]
        if library == "torch" and hasattr(kind, "clone"):
            return value.clone()
        if library in ("pandas", "scipy") and hasattr(kind, "copy"):
            return value.copy()
        if hasattr(kind, "putpixel"):  # It is a Pillow image. Loading it here would defeat `draft`.
            if getattr(value, "fp", None) is not None:
                return value
            image = value.copy()
            image.format = value.format
            return image
        is_record = kind is types.SimpleNamespace or ownership.is_users(kind.__module__)
        is_record = is_record and not (callable(value) or isinstance(value, enum.Enum))
        # What a record refers to may be the whole dataset, and one with `__del__` owns something.
        if in_record or not is_record or hasattr(kind, "__del__"):
            return value
        if not (fields := ownership.attributes(value)):
            return value
        try:
            copied = copy.copy(value)
            for name, part in fields.items():
                object.__setattr__(copied, name, self.copy(part, in_record=True))
        except Exception:  # Its class does not allow copies.
            return value
        return copied


def call_on_copy(function: Callable[[Any], Any], sample: Any) -> Any:
    """Calls the function on a copy. If it fails on a read-only array, it gets a whole copy."""
    copier = Copier()
    try:
        return function(copier.copy(sample))
    except Exception:
        if not copier.has_spared:
            raise
    return function(Copier(whole=True).copy(sample))


def _is_flat(value: Any) -> bool:
    return set(map(type, value.values() if isinstance(value, dict) else value)) <= _FIXED
