"""Rows that the user has picked, in the user's order."""

import hashlib

import numpy as np

from keras_sharedfeed.batches.batch import Array, as_array
from keras_sharedfeed.errors import BadType, BadValue
from keras_sharedfeed.plan.order import Order, Rows
from keras_sharedfeed.plan.windows import ChunkedRows


class Subset(Rows):
    """If the rows lie in chunks, a shuffled pass still reads each chunk about once."""

    def __init__(self, whole: Rows, places: Array) -> None:
        super().__init__(len(places), whole.resolve(places).take)
        self.has_repeats = whole.has_repeats or len(np.unique(places)) < len(places)
        self._chunks = chunks = whole.chunks_of(places)
        self._by_chunk: tuple[Rows, Array] | None = None
        if chunks is not None:
            self._by_chunk = ChunkedRows(np.bincount(chunks)), np.argsort(chunks, kind="stable")

    def chunks_of(self, places: Array) -> Array | None:
        return None if self._chunks is None else self._chunks[places]

    def shuffled(self, key: int, batch_size: int) -> Order:
        if self._by_chunk is None:
            return super().shuffled(key, batch_size)
        rows, places = self._by_chunk
        order = rows.shuffled(key, batch_size)
        return lambda start, stop: places[order(start, stop)]

    def span(self, batch_size: int) -> int:
        return self._by_chunk[0].span(batch_size) if self._by_chunk else 1

    def split(self, count: int, key: int | None) -> tuple[Rows, Rows]:
        sides = Rows(len(self)).split(count, key)
        first, second = (Subset(self, np.sort(s.resolve(np.arange(len(s))))) for s in sides)
        return first, second


def places_in(indices: object, length: int) -> Array:
    """What the user gave to `subset`, among `length` samples."""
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
