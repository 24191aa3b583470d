"""Picks the rows of a subset, or of a split that is stratified, grouped, or both.

Classes and groups come as numbers from 0. Like the permutations of `order.py`, the draws of a split
are part of the saved state's format.
"""

import hashlib
import itertools
import operator

import numpy as np

from keras_sharedfeed.batches.batch import Array, as_array
from keras_sharedfeed.errors import BadType, BadValue
from keras_sharedfeed.plan.order import Order, Rows, shuffled_range


class Subset(Rows):
    """Rows that the user has picked, in the user's order.

    If the rows lie in chunks, a shuffled pass still reads each chunk about once. If they are those
    of several sources, a pass still mixes them.
    """

    def __init__(self, whole: Rows, places: Array) -> None:
        super().__init__(len(places), whole.resolve(places).take)
        self.has_repeats = whole.has_repeats or not np.diff(np.sort(places)).all()
        grouped = whole.grouped(places)
        self._inner = grouped[0] if grouped else Rows(len(places))
        self._places = grouped[1] if grouped else None
        self.pass_length, self.has_own_order = self._inner.pass_length, self._inner.has_own_order

    def grouped(self, places: Array) -> tuple[Rows, Array] | None:
        if self._places is None:
            return None
        return self._inner.grouped(np.argsort(self._places)[places])

    def in_order(self) -> Order:
        return self._own(self._inner.in_order()) if self.has_own_order else np.arange

    def shuffled(self, key: int, batch_size: int) -> Order:
        return self._own(self._inner.shuffled(key, batch_size))

    def block_batches(self, batch_size: int) -> int:
        return self._inner.block_batches(batch_size)

    def window(self) -> int:
        return self._inner.window()

    def _own(self, order: Order) -> Order:
        places = self._places
        return order if places is None else lambda start, stop: places[order(start, stop)]

    def split(self, count: int, key: int | None) -> tuple[Rows, Rows]:
        sides = Rows(len(self)).split(count, key)
        first, second = (Subset(self, np.sort(s.indices())) for s in sides)
        return first, second


def places_in(indices: object, length: int) -> Array:
    """Checks what the user gave to `subset`, and returns it as places among `length` samples."""
    places = as_array(range(length)[indices] if isinstance(indices, slice) else indices)
    if places is None or places.ndim != 1 or (places.size and places.dtype.kind not in "iub"):
        raise BadType(
            "indices must be a list or an array of whole numbers, or of one boolean for each "
            f"sample. Received: {indices!r:.80}."
        )
    if places.dtype == bool:
        if len(places) != length:
            raise BadValue(
                f"A mask must have one boolean for each of the {length} samples, but has "
                f"{len(places)}. Make it from this dataset's samples."
            )
        places = np.flatnonzero(places)
    if not places.size:
        raise BadValue("A subset must hold a sample, but the indices pick none.")
    if (outside := places[(places < 0) | (places >= length)]).size:
        raise BadValue(
            f"indices must lie in range({length}), the number of samples. Received: {outside[0]}. "
            "Count from 0, among this dataset's own samples."
        )
    return places.astype(np.int64)


def digest(places: Array) -> str:
    """Tells one choice of rows from another in a saved state."""
    return hashlib.blake2b(places.astype("<i8").tobytes(), digest_size=6).hexdigest()


def first_side(count: int, key: int | None, classes: Array | None, groups: Array | None) -> Array:
    """Returns a mask of `count` samples, or of as near to that as the groups allow.

    They are drawn by `key`. If there is none, they are the first ones.
    """
    if groups is None:
        assert classes is not None
        return _by_class(count, key, classes)
    groups = np.argsort(_order(groups.max() + 1, key))[groups]  # This numbers them in drawn order.
    if classes is None:
        ends = np.cumsum(np.bincount(groups))[:-1]
        side: Array = groups <= np.argmin(abs(ends - count))
        return side
    return _by_class_and_group(count / len(groups), classes, groups)


def _order(length: int, key: int | None) -> Array:
    return np.arange(length) if key is None else shuffled_range(length, key)


def _by_class(count: int, key: int | None, classes: Array) -> Array:
    """Each class gives its share, rounded down. Those that lost most by that give one more."""
    sizes = np.bincount(classes)
    quotas, remainders = np.divmod(sizes * count, len(classes))
    turns = _order(len(sizes), key)
    quotas[turns[np.argsort(-remainders[turns], kind="stable")[: count - quotas.sum()]]] += 1
    order = _order(len(classes), key)
    order = order[np.argsort(classes[order], kind="stable")]
    side = np.empty(len(classes), bool)
    side[order] = np.arange(len(classes)) < np.repeat(np.cumsum(sizes) - sizes + quotas, sizes)
    return side


def _by_class_and_group(fraction: float, classes: Array, groups: Array) -> Array:
    """Each group in turn goes where it leaves its classes nearest to their shares so far."""
    sizes = np.bincount(classes).tolist()
    pairs, counts = np.unique(groups * len(sizes) + classes, return_counts=True)
    members = zip(*(a.tolist() for a in (*np.divmod(pairs, len(sizes)), counts)), strict=True)
    surplus, gains = [0.0] * len(sizes), []
    for _, entries in itertools.groupby(members, operator.itemgetter(0)):
        own = [(label, n) for _, label, n in entries]
        gain = sum(n * (n * (2 * fraction - 1) - 2 * surplus[c]) / sizes[c] ** 2 for c, n in own)
        for label, n in own:
            surplus[label] += n * ((gain > 0) - fraction)
        gains.append(gain)
    taken = np.array(gains) > 0
    if taken.all() or not taken.any():  # Each side must have a group.
        taken[np.argmin(np.abs(gains))] ^= True
    side: Array = taken[groups]
    return side
