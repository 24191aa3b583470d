"""Text labels as class numbers, for one label or a nest of them."""

from collections.abc import Mapping
from typing import TypeAlias

import numpy as np
import pandas as pd

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.batch import Array
from keras_sharedfeed.errors import BadValue

# A text label's sorted values, None for any other label, and for several labels a nest of those
Classes: TypeAlias = "list[str | bytes] | Mapping[object, Classes] | tuple[Classes, ...] | None"

_MOST_CLASSES = 100_000


class ClassFinder:
    def __init__(self) -> None:
        self._tree: trees.Tree = None
        self._found: list[set[str | bytes]] = []

    def add(self, labels: object) -> None:
        self._tree, columns = trees.flatten(labels)
        self._found = self._found or [set() for _ in columns]
        for found, column in zip(self._found, columns, strict=True):
            if column.size and isinstance(column.flat[0], str | bytes):
                found.update(column.flat)
            if len(found) > _MOST_CLASSES:
                raise BadValue(
                    f"Text labels are classes, but one has over {_MOST_CLASSES:,} values. Make it "
                    "a feature, or leave it out."
                )

    def classes(self) -> Classes:
        each = [sorted(found) or None for found in self._found]
        classes: Classes = trees.unflatten(self._tree, each) if any(each) else None
        return classes


def encoded(labels: object, classes: Classes) -> object:
    if classes is None:
        return labels
    if isinstance(classes, list):
        return _places(labels, classes)
    if isinstance(labels, list):
        labels = tuple(labels)
    elif isinstance(labels, pd.DataFrame):
        labels = dict(labels.items())
    tree, columns = trees.flatten(labels, lists_are_leaves=True)
    fitted, each = trees.flatten(classes, lists_are_leaves=True)
    by_path, paths = dict(zip(trees.paths(fitted), each, strict=True)), trees.paths(tree)
    if missing := [path for path in by_path if path not in paths]:
        raise BadValue(
            f"Labels must have the structure that was fitted, but {trees.sketch(tree)} has no "
            f"{missing[0]}. Pass all of the labels, or features alone."
        )
    return trees.unflatten(tree, [*map(encoded, columns, map(by_path.get, paths))])


def _places(labels: object, classes: list[str | bytes]) -> Array:
    values = np.asarray(labels, object)
    places: Array = pd.Index(classes).get_indexer(values.ravel()).reshape(values.shape)
    if (places < 0).any():
        raise BadValue(
            f"The label {values[places < 0][0]!r} was not among those fitted, "
            f"{classes!r:.300}. Fit on data that has it."
        )
    return places.astype(np.int64)
