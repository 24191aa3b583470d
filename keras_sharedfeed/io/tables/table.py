"""Files as one table of columns. A format only says how to decode a chunk.

The names of columns match whatever their case and the spaces around them.
"""

import copy
import itertools
import threading
from abc import abstractmethod
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.batch import Allocate, Array, Batch
from keras_sharedfeed.batches.collate import Block
from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.io.storage.store import REQUESTS
from keras_sharedfeed.io.tables.index import Chunk, Index
from keras_sharedfeed.plan.mixing import grouped_by
from keras_sharedfeed.plan.order import CHUNKS_A_WINDOW, ChunkedRows, Rows
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.sources.source import Subscriptable

Names: TypeAlias = str | Sequence[str] | None

_MOST_CHUNKS = 8 * CHUNKS_A_WINDOW


def listed(names: object) -> list[str]:
    if names is None:
        return []
    return [*map(str, names)] if isinstance(names, list | tuple) else [str(names)]


class Selection:
    """The columns that are read, features first, spelt as in the first file that has them."""

    def __init__(
        self,
        files: list[tuple[str, list[str]]],
        label: Names,
        columns: Names,
        *,
        may_differ: bool = False,
    ) -> None:
        path, known = files[0][0], [*files[0][1]]
        matches = []
        for _, own in files:
            matches.append(found := _matches(known, own))
            if may_differ and len(found) < len(own):
                taken = {*found.values()}
                new = {name: place for place, name in enumerate(own) if place not in taken}
                found |= new
                known += new
        self.labels = spelt(listed(label), known, path)
        chosen = known if columns is None else spelt(listed(columns), known, path)
        self.features = [name for name in dict.fromkeys(chosen) if name not in self.labels]
        self.label_is_one = not isinstance(label, list | tuple)
        if not self.features:
            raise BadValue(f"A sample needs a feature, but no column of {path} is left for one.")
        self.names = [*self.features, *self.labels]
        # By file: where each of `names` stands in it, or -1.
        self.places = [[found.get(name, -1) for name in self.names] for found in matches]
        for (other, own), places in zip(files, self.places, strict=True) if not may_differ else ():
            if -1 in places:
                raise _no_column(self.names[places.index(-1)], own, other)
            if columns is None and (extra := {*range(len(own))} - {*places}):
                raise BadValue(
                    f"All files must have the same columns, but {other} has {own[min(extra)]!r} "
                    f"and {path} does not. Choose with columns= those to read."
                )


def spelt(asked: Iterable[str], names: Sequence[str], path: str) -> list[str]:
    """As they stand among `names`."""
    exact, found = {*names}, []
    for name in asked:
        alike = [name] if name in exact else [one for one in names if folded(one) == folded(name)]
        if len(alike) != 1:
            raise _no_column(name, names, path)
        found += alike
    return found


def wanted(label: Names, columns: Names) -> list[str] | None:
    """Returns the folded names of the columns that will be read, or None for all."""
    return None if columns is None else sorted({*map(folded, listed(label) + listed(columns))})


def folded(name: str) -> str:
    return " ".join(name.split()).casefold()


def _matches(known: list[str], own: list[str]) -> dict[str, int]:
    """Returns the place among `own` of each known name that has one."""
    places = {name: place for place, name in enumerate(own)}
    found = {name: places.pop(name) for name in known if name in places}
    spare = defaultdict(list)
    for name, place in places.items():
        spare[folded(name)].append(place)
    for name in known if spare else ():
        if name not in found and len(spare[folded(name)]) == 1:
            found[name] = spare[folded(name)].pop()
    return found


def _no_column(name: str, names: Sequence[str], path: str) -> BadValue:
    found = "several columns like" if folded(name) in map(folded, names) else "no column"
    return BadValue(
        f"{path} has {found} {name!r}. Its columns are {list(names)!r:.600}. Check the name, or "
        "choose with columns= those that all files have."
    )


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

    def second_reader(self) -> Self:
        second = copy.copy(self)
        vars(second).update(_thread=_PerThread())
        return second

    def label_name(self) -> str | None:
        return next(iter(self.selection.labels), None) if self.selection else None

    def label(self, index: int) -> str:
        file = self._files[np.searchsorted(self._ends, index, "right")]
        first = self._starts[np.searchsorted(self._files, file)]
        return f"row {index - first + 1} of {self._indexes[file].name}"

    def preload(self, indices: Array) -> None:
        if not self._are_scattered(indices):
            self._holding(np.searchsorted(self._ends, indices, "right"))

    def samples(self, indices: Array) -> list[Any] | None:
        """Scattered rows are read a few chunks at a time, since all would not fit in memory."""
        if not self._are_scattered(indices):
            return None
        found: dict[int, object] = {}
        for _, own in grouped_by(np.searchsorted(self._ends, indices, "right") // CHUNKS_A_WINDOW):
            self.preload(indices[own])
            found |= {index: self.sample(index) for index in indices[own].tolist()}
        return [found[index] for index in indices.tolist()]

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
        if self._ragged or (rows := self._rows_of(indices)) is None:
            return None
        columns = self._thread.loaded.columns
        places = ((c, allocate((len(rows), *c.shape[1:]), c.dtype)) for c in columns)
        leaves = [column.take(rows, 0, place, "clip") for column, place in places]
        return Batch.of(self._tree, leaves)

    def block(self, indices: Array) -> Block | None:
        if (rows := self._rows_of(indices)) is None:
            return None
        return Block(self._tree, self._thread.loaded.columns).take(rows)

    def _rows_of(self, indices: Array) -> Array | None:
        """Loads those samples, and returns where they stand, unless one of them is damaged."""
        if (rows := self._thread.loaded.rows(indices)) is not None:
            return rows
        self.preload(indices)
        return self._thread.loaded.rows(indices)

    def _are_scattered(self, indices: Array) -> bool:
        """Whether they are a few rows each of very many chunks, as those of many classes are."""
        if min(len(indices), len(self._chunks)) <= _MOST_CHUNKS:
            return False
        wanted = np.flatnonzero(np.bincount(np.searchsorted(self._ends, indices, "right")))
        return len(wanted) > _MOST_CHUNKS and 16 * len(indices) < self._chunks[wanted, 0].sum()

    def _holding(self, numbers: Array) -> "_Loaded":
        wanted, before = np.unique(numbers).tolist(), self._thread.loaded
        if all(number in before.chunks for number in wanted):
            return before
        wanted = self._thread.to_keep(wanted)
        # Chunks that are no longer wanted go before the new ones come.
        kept = {n: _detached(before.chunks[n]) for n in wanted if n in before.chunks}
        self._thread.loaded = before = _NOTHING
        new = self._read_all([number for number in wanted if number not in kept])
        chunks = {number: kept.get(number) or new[number] for number in wanted}
        self._thread.loaded = loaded = _Loaded(chunks, self._starts, self._order)
        return loaded

    def _read_all(self, numbers: list[int]) -> dict[int, Decoded]:
        """The files are looked at after the last fetch, so no change can slip in unseen."""
        files = self._files[numbers].tolist()
        chunks = [*map(Chunk._make, self._chunks[numbers].tolist())]
        self._prepare(files, chunks)
        pairs = [*zip(files, chunks, strict=True)]
        remote = {file for file in files if self._indexes[file].file.store.is_remote}

        def check(file: int) -> None:
            wait(ahead.values())
            self._indexes[file].check_unchanged()

        # Threads only wait for servers. Decoding in them would have them fight for the GIL.
        with ThreadPoolExecutor(REQUESTS) as pool:
            ahead = {
                p: pool.submit(self._fetch, *p)
                for p in pairs
                if p[0] in remote and not p[1].spooled
            }
            checks = itertools.chain(pool.map(check, remote), map(check, {*files} - remote))
            try:
                data = (ahead[p].result() if p in ahead else self._fetch(*p) for p in pairs)
                return dict(zip(numbers, map(self._decode, files, chunks, data), strict=True))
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

    def __init__(self) -> None:
        self._kept: list[int] = []  # The most recently wanted come first.
        self._dropped: deque[int] = deque(maxlen=CHUNKS_A_WINDOW)
        self._room = 0

    def to_keep(self, wanted: list[int]) -> list[int]:
        """Returns these chunks, and as many of the latest others as have proved worth keeping.

        A mixture reads a shuffle window a few rows at a time, and so comes back to its chunks.
        """
        again = {*self._dropped}.intersection(wanted).difference(self._kept)
        self._room = min(self._room + len(again), 2 * CHUNKS_A_WINDOW)
        others = [*itertools.filterfalse({*wanted}.__contains__, self._kept)]
        self._dropped += others[self._room :]
        self._kept = wanted + others[: self._room]
        return sorted(self._kept)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _PerThread, ()


def _detached(chunk: Decoded) -> Decoded:
    return Decoded([block.copy() for block in chunk.blocks], chunk.damage)


def _tree(selection: Selection) -> trees.Tree:
    features = dict.fromkeys(selection.features, 0)
    label = 0 if selection.label_is_one else dict.fromkeys(selection.labels, 0)
    return trees.flatten((features, label) if selection.labels else features)[0]
