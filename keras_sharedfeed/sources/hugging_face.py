"""A Hugging Face dataset: indexed samples, with quicker ways to the Arrow table that holds them."""

import functools
from collections.abc import Iterable

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.batch import Allocate, Array, Batch, as_array, copy_to
from keras_sharedfeed.batches.composite import Foreign
from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.sources.iterables.protocol import is_a
from keras_sharedfeed.sources.sequence import Samples

_FORMATS = None, "numpy", "torch"  # which change nothing of a value but its dtype


def is_hugging_face(value: object) -> bool:
    """Not a subclass, which may read in a way of its own."""
    return is_a(value, "datasets", "Dataset") and type(value).__module__.startswith("datasets.")


def check_is_one_split(value: Foreign) -> None:
    """`load_dataset` gives a dict of splits, which would pass for a dict of columns."""
    if any(is_a(value, "datasets", name) for name in ("DatasetDict", "IterableDatasetDict")):
        raise BadValue(
            f"A source must be one dataset, but this {type(value).__name__} holds the splits "
            f"{list(value)}. Pass one of them, as in `source[{next(iter(value), 'train')!r}]`."
        )


class HuggingFaceRows(Samples):
    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_table"}

    def gather(self, indices: Array, allocate: Allocate) -> Batch | None:
        from keras_sharedfeed.sources.files import arrow_columns

        rows = self._items
        if rows.format["type"] not in _FORMATS or not self._has_plain_columns:
            return None
        first, table = rows[int(indices[0])], self._table[indices].combine_chunks()
        values = []
        for name, value in first.items():
            model, profile = as_array(value), arrow_columns.profile(table[name])
            if model is None or profile.has_nulls or profile.is_ragged or not model.size:
                return None
            column = arrow_columns.to_numpy(table[name], profile)
            values.append(column.astype(model.dtype, copy=False))
        leaves = [copy_to(allocate, column) for column in values]
        return Batch.of(trees.flatten(first)[0], leaves)

    def column(self, path: str) -> Iterable[object] | None:
        """Reading samples instead would decode each one's image."""
        if self._items.format["type"] == "custom":
            return None
        name = next((name for name in self._items.column_names if path == f"[{name!r}]"), None)
        return None if name is None else list(self._items.with_format(None)[name][:])

    @functools.cached_property
    def _has_plain_columns(self) -> bool:
        return all(map(_is_plain, self._items.features.values()))

    @functools.cached_property
    def _table(self) -> Foreign:
        return self._items.with_format("arrow")


def _is_plain(feature: Foreign) -> bool:
    """Whether it is numbers or text that need no decoding, and get one dtype whatever they are."""
    if hasattr(feature, "feature"):  # a list
        return _is_plain(feature.feature)
    kinds = "bool", "int", "uint8", "uint16", "uint32", "float", "string", "large_string"
    return type(feature).__name__ in ("Value", "ClassLabel") and feature.dtype.startswith(kinds)
