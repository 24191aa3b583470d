"""Anything with `__len__` and `__getitem__`: a list of paths, a torch or Grain source."""

import os
from collections.abc import Sequence
from typing import Any

from keras_sharedfeed.batches.batch import Array
from keras_sharedfeed.sources.shared_list import SharedList
from keras_sharedfeed.sources.source import Indexed


class Samples(Indexed):
    def __init__(self, items: Any) -> None:
        self._items, self._length = items, len(items)

    def __len__(self) -> int:
        return self._length

    def refresh(self) -> None:
        self._length = len(self._items)

    def given(self) -> object:
        return self._items

    def sample(self, index: int) -> Any:
        return self._items[index]

    def samples(self, indices: Array) -> Sequence[Any] | None:
        read = getattr(self._items, "__getitems__", None)
        if not callable(read):
            return None
        samples = read(indices.tolist())
        if not hasattr(samples, "__len__") or len(samples) != len(indices):
            raise ValueError(
                f"__getitems__ must return one sample for each of {len(indices)} indices"
            )
        return list(samples)

    def label(self, index: int) -> str | None:
        if type(self._items) not in (list, SharedList):
            return None
        item = self._items[index]
        return label_among(item if isinstance(item, tuple) else [item])


def label_among(values: Sequence[Any]) -> str | None:
    """The first value that reads as a name or a path."""
    names = (str(value) for value in values if isinstance(value, str | os.PathLike))
    return next((repr(name if len(name) <= 120 else f"...{name[-117:]}") for name in names), None)
