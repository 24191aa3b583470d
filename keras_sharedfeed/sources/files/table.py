"""Files as one table of columns. A format only says how to decode a chunk."""

import threading
from abc import abstractmethod
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import numpy as np

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.batch import Allocate, Array, Batch
from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.plan.order import ChunkedRows, Rows
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.sources.files.index import Chunk, Index
from keras_sharedfeed.sources.files.names import Selection
from keras_sharedfeed.sources.source import Subscriptable
from keras_sharedfeed.sources.storage.store import REQUESTS


class Decoded(NamedTuple):
    """A chunk's good rows. Its damaged ones count as coming after them."""

    # For each group, an array of (columns, rows, ...). Lists of unequal length are objects in it.
    blocks: list[Array]
    damage: list[str]

    @property
    def rows(self) -> int:
        return int(self.blocks[0].shape[1])


class Table(Subscriptable):
    """Columns of one kind form a group, and are handled as one array.

    The more columns, the fewer rows a chunk holds, so work for each column of each chunk would
    grow with the square of their number.
    """

    has_preload = True

    def __init__(
        self,
        indexes: list[Index],
        selection: Selection | None = None,
        kinds: Sequence[Hashable] = (None,),
        ragged: bool = False,
    ) -> None:
        """Without a `selection`, a sample is the value of the only column."""
        self.selection = selection
        self._indexes, self._ragged = indexes, ragged
        groups: dict[Hashable, list[int]] = {}
        for number, kind in enumerate(kinds):
            groups.setdefault(kind, []).append(number)
        self._groups = [*groups.values()]
        self._order = np.concatenate(self._groups).argsort().tolist()
        self._chunks = np.concatenate([index.chunks for index in indexes])
        self._files = np.repeat(np.arange(len(indexes)), [len(index.chunks) for index in indexes])
        self._ends = np.cumsum(self._chunks[:, 0])
        self._starts = self._ends - self._chunks[:, 0]
        self._tree = trees.LEAF if selection is None else _tree(selection)
        self._thread = _PerThread()

    def __len__(self) -> int:
        return int(self._ends[-1])

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_thread": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _thread=_PerThread())

    def _prepare(self, files: list[int], chunks: list[Chunk]) -> None:
        """These are about to be fetched."""

    def _fetch(self, file: int, chunk: Chunk) -> bytes:
        return self._indexes[file].read(chunk) if chunk.size or chunk.spooled else b""

    @abstractmethod
    def _decode(self, file: int, chunk: Chunk, data: bytes) -> Decoded: ...

    def user_code(self) -> None:
        return None

    def check(self, settings: Settings) -> None:
        super().check(settings)
        if settings.whole_batches:
            raise BadValue("The rows of a file are single samples. Pass a batch_size.")
        damage = next(filter(None, (index.facts.get("damage") for index in self._indexes)), None)
        if damage and settings.on_error == "raise":
            raise BadValue(
                f'{damage}. Mend it, or pass on_error="skip" to SharedQueueDataset to leave such '
                "rows out and count them."
            )

    def rows(self) -> Rows:
        return ChunkedRows(self._chunks[:, 0])

    def label_name(self) -> str | None:
        return next(iter(self.selection.labels), None) if self.selection else None

    def label(self, index: int) -> str:
        file = self._files[np.searchsorted(self._ends, index, "right")]
        first = self._starts[np.searchsorted(self._files, file)]
        return f"row {index - first + 1} of {self._indexes[file].name}"

    def preload(self, indices: Array) -> None:
        self._holding(np.searchsorted(self._ends, indices, "right"))

    def sample(self, index: int) -> Any:
        number = int(np.searchsorted(self._ends, index, "right"))
        if number not in (loaded := self._thread.loaded).chunks:
            loaded = self._holding(np.array([number]))
        chunk, row = loaded.chunks[number], index - self._starts[number]
        if row >= chunk.rows:
            raise BadValue(f"{chunk.damage[row - chunk.rows]}. Mend it.")
        row += loaded.firsts[number]
        values = [column[row] for column in loaded.columns]
        copies = [value.copy() if isinstance(value, np.ndarray) else value for value in values]
        return trees.unflatten(self._tree, copies)

    def gather(self, indices: Array, allocate: Allocate) -> Batch | None:
        if self._ragged:
            return None
        loaded = self._thread.loaded
        rows = loaded.rows(indices)
        if rows is None:
            loaded = self._holding(np.searchsorted(self._ends, indices, "right"))
            if (rows := loaded.rows(indices)) is None:
                return None  # one of them is damaged
        places = ((c, allocate((len(rows), *c.shape[1:]), c.dtype)) for c in loaded.columns)
        leaves = [column.take(rows, 0, place, "clip") for column, place in places]
        return Batch.of(self._tree, leaves)

    def _holding(self, numbers: Array) -> "_Loaded":
        wanted, before = np.unique(numbers).tolist(), self._thread.loaded
        if all(number in before.chunks for number in wanted):
            return before
        # Chunks that are no longer wanted go before the new ones come.
        kept = {n: _detached(before.chunks[n]) for n in wanted if n in before.chunks}
        self._thread.loaded = before = _NOTHING
        new = self._read_all([number for number in wanted if number not in kept])
        chunks = {number: kept.get(number) or new[number] for number in wanted}
        self._thread.loaded = loaded = _Loaded(chunks, self._starts, self._order)
        return loaded

    def _read_all(self, numbers: list[int]) -> dict[int, Decoded]:
        """The files are looked at after the last fetch, so no change can slip in unseen."""
        files, chunks = (
            self._files[numbers].tolist(),
            [*map(Chunk._make, self._chunks[numbers].tolist())],
        )
        indexes = [self._indexes[file] for file in {*files}]
        self._prepare(files, chunks)
        if not any(index.file.store.is_remote for index in indexes):
            try:
                decoded = map(self._decode, files, chunks, map(self._fetch, files, chunks))
                return dict(zip(numbers, decoded, strict=True))
            finally:
                for index in indexes:
                    index.check_unchanged()

        def check(index: Index) -> None:
            wait(fetches.values())
            index.check_unchanged()

        # Threads only wait. Decoding in them would have them fight for the GIL.
        with ThreadPoolExecutor(REQUESTS) as pool:
            pairs = [*zip(files, chunks, strict=True)]
            fetches = {
                pair: pool.submit(self._fetch, *pair) for pair in pairs if not pair[1].spooled
            }
            checks = pool.map(check, indexes)
            try:
                data = (fetches[p].result() if p in fetches else self._fetch(*p) for p in pairs)
                decoded = map(self._decode, files, chunks, data)
                return dict(zip(numbers, decoded, strict=True))
            finally:
                list(checks)


class _Loaded:
    """Some chunks, joined into an array for each column."""

    def __init__(self, chunks: dict[int, Decoded], starts: Array, order: list[int]) -> None:
        sizes = np.array([chunk.rows for chunk in chunks.values()], np.int64)
        self._starts = starts[list(chunks)]
        self._good_ends = self._starts + sizes
        firsts = np.cumsum(sizes) - sizes
        self._shifts = firsts - self._starts
        self.firsts = dict(zip(chunks, firsts.tolist(), strict=True))
        parts = zip(*(chunk.blocks for chunk in chunks.values()), strict=True)
        blocks = [np.ascontiguousarray(np.concatenate(part, axis=1)) for part in parts]
        columns = [column for block in blocks for column in block]
        self.columns = [columns[place] for place in order]
        self.chunks = {
            number: Decoded([block[:, first : first + size] for block in blocks], chunk.damage)
            for (number, chunk), first, size in zip(chunks.items(), firsts, sizes, strict=True)
        }

    def rows(self, indices: Array) -> Array | None:
        """Where those samples stand in `columns`, if all do."""
        chunk = self._starts.searchsorted(indices, "right") - 1
        if chunk.min() < 0 or (indices >= self._good_ends[chunk]).any():
            return None
        rows: Array = indices + self._shifts[chunk]
        return rows


_NOTHING = _Loaded({}, np.zeros(0, np.int64), [])


class _PerThread(threading.local):
    """Each producer reads its own part of the files, and would push out the others' chunks."""

    loaded = _NOTHING


def _detached(chunk: Decoded) -> Decoded:
    return Decoded([block.copy() for block in chunk.blocks], chunk.damage)


def _tree(selection: Selection) -> trees.Tree:
    features = dict.fromkeys(selection.features, 0)
    label = 0 if selection.label_is_one else dict.fromkeys(selection.labels, 0)
    return trees.flatten((features, label) if selection.labels else features)[0]
