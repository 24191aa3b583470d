"""Reads anything with `__len__` and `__getitem__`, such as a list or a torch dataset.

A Hugging Face dataset is read in the same way, but has quicker paths to its Arrow table.
"""

import functools
import os
from collections.abc import Sequence
from typing import Any

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.batch import Allocate, Array, Batch, as_array, copy_to
from keras_sharedfeed.batches.collate import Block, is_ragged
from keras_sharedfeed.batches.composite import Foreign
from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.sources.shared_list import SharedList
from keras_sharedfeed.sources.source import Indexed, Values
from keras_sharedfeed.system.imports import is_a

_FORMATS = None, "numpy", "torch"  # These change nothing of a value but its dtype.


class Samples(Indexed):
    """The indexed source whose sample `n` is `items[n]`."""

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
    """Returns the first value that reads as a name or a path, shortened for a message."""
    names = (str(value) for value in values if isinstance(value, str | os.PathLike))
    return next((repr(name if len(name) <= 120 else f"...{name[-117:]}") for name in names), None)


def is_hugging_face(value: object) -> bool:
    """Returns whether it is a `datasets.Dataset`. A subclass may read otherwise, so it is not."""
    return is_a(value, "datasets", "Dataset") and type(value).__module__.startswith("datasets.")


def check_is_one_split(value: Foreign) -> None:
    """Refuses the dict of splits that `load_dataset` gives, which would pass for columns."""
    if any(is_a(value, "datasets", name) for name in ("DatasetDict", "IterableDatasetDict")):
        raise BadValue(
            f"A source must be one dataset, but this {type(value).__name__} holds the splits "
            f"{list(value)}. Pass one of them, as in `source[{next(iter(value), 'train')!r}]`."
        )


class HuggingFaceRows(Samples):
    """A Hugging Face dataset, whose plain columns are read from its Arrow table a batch at once."""

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_table"}

    def gather(self, indices: Array, allocate: Allocate) -> Batch | None:
        if (block := self.block(indices)) is None or any(map(is_ragged, block.columns)):
            return None
        return Batch.of(block.tree, [copy_to(allocate, column) for column in block.columns])

    def block(self, indices: Array) -> Block | None:
        from keras_sharedfeed.io.tables import arrow_columns

        rows = self._items
        if rows.format["type"] not in _FORMATS or not self._has_plain_columns:
            return None
        first, table = rows[int(indices[0])], self._table[indices].combine_chunks()
        values = []
        for name, value in first.items():
            model, profile = as_array(value), arrow_columns.profile(table[name])
            if model is None or profile.has_nulls or profile.is_nested or not model.size:
                return None
            dtype = profile.dtype if model.dtype == object else model.dtype.name
            values.append(arrow_columns.to_numpy(table[name], profile._replace(dtype=dtype)))
        return Block(trees.flatten(first)[0], values)

    def column(self, path: str) -> Values | None:
        """Reads one column alone. Reading whole samples would decode each one's image."""
        if self._items.format["type"] == "custom":
            return None
        name = next((name for name in self._items.column_names if path == f"[{name!r}]"), None)
        if name is None:
            return None
        column = self._items.with_format(None)[name]
        is_small = type(self._items.features[name]).__name__ in ("Value", "ClassLabel")
        return list(column[:]) if is_small else Samples(column)

    @functools.cached_property
    def _has_plain_columns(self) -> bool:
        return all(map(_is_plain, self._items.features.values()))

    @functools.cached_property
    def _table(self) -> Foreign:
        return self._items.with_format("arrow")


def _is_plain(feature: Foreign) -> bool:
    """Returns whether a feature is numbers or text that need no decoding and have one dtype."""
    if hasattr(feature, "feature"):  # It is a list of another feature.
        return _is_plain(feature.feature)
    kinds = "bool", "int", "uint8", "uint16", "uint32", "float", "string", "large_string"
    return type(feature).__name__ in ("Value", "ClassLabel") and feature.dtype.startswith(kinds)
