"""Numbers by which processes can tell that they hold different data, without sending it."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import xxhash

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.batch import as_array
from keras_sharedfeed.batches.composite import is_composite

_MOST = 1021  # So many values of an array are looked at. A prime does not fall on one column.


def digest(leaves: Iterable[object]) -> int:
    """Exact as a float64, and not 0. A leaf that is no array counts for nothing."""
    state = xxhash.xxh3_64()
    for leaf in leaves:
        if not is_composite(leaf) and (array := as_array(leaf)) is not None:
            is_large = array.size > _MOST
            values = array.flat[
                np.linspace(0, array.size - 1, _MOST, dtype=int) if is_large else ...
            ]
            state.update(
                repr(values.tolist()).encode() if values.dtype == object else values.tobytes()
            )
    return (state.intdigest() >> 12) + 1


class ItemDigest(NamedTuple):
    """Digests that tell one run of items from another, though each may be augmented anew.

    Attributes:
        labels: The digest of their labels or ids.
        targets: If they have none, that of the fields after the first, or of the only field.
    """

    labels: int = 0
    targets: int = 0

    def with_item(self, item: object) -> "ItemDigest":
        """Adds a sample or a batch.

        Nothing is loaded for it, such as an image that is only opened.
        """
        leaves = [leaf for leaf in trees.flatten(item)[1] if _is_at_hand(leaf)]
        if labels := [*filter(_is_label, leaves)]:
            return self._replace(labels=digest([self.labels, *labels]))
        return self._replace(targets=digest([self.targets, *(leaves[1:] or leaves)]))


def _is_at_hand(leaf: object) -> bool:
    kinds = np.ndarray, np.generic, int, float, str, bytes, list
    return (isinstance(leaf, kinds) or hasattr(leaf, "numpy")) and not is_composite(leaf)


def _is_label(leaf: object) -> bool:
    """Tells whether the leaf holds whole numbers along one axis at most."""
    if sum(size != 1 for size in getattr(leaf, "shape", ())) > 1:
        return False
    return (array := as_array(leaf)) is not None and array.dtype.kind in "iub"
