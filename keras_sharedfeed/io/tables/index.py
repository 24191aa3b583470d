"""What one reading of a file has learnt, kept in the cache until the file changes.

Each version of a file has an entry of its own in the cache's folder. An entry is two files: the
index, as one blob of JSON, and the blobs of those parts of a file that cannot be read in place in
small pieces. A blob is compressed, and has a checksum. Whoever builds an entry writes the same
bytes to the same places, so any process may mend one at any time.
"""

import contextlib
import functools
import json
import os
import re
import struct
import tempfile
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias, TypedDict, cast

import numpy as np
import pyarrow as pa

from keras_sharedfeed.errors import BadValue, FileChanged, writing
from keras_sharedfeed.io.storage.disk import (
    CacheFolder,
    checksum,
    digest,
    locked,
    open_for_writing,
)
from keras_sharedfeed.io.storage.store import File, Mirror
from keras_sharedfeed.io.tables.content import Content, opened
from keras_sharedfeed.sources.needs import MachineBound, Needs, Reduced, portable_stamp
from keras_sharedfeed.system.files import RandomAccessFile, Stamp

DEFAULT_GIGABYTES = 20
_NAMES = re.compile(r"[0-9a-f]{24}(-[0-9a-f]{32})?")

VERSION = 5
_BLOB = struct.Struct("<QQQ")  # A blob begins with its checksum, and its sizes unpacked and packed.
_CHECKPOINT_SECONDS = 2.0
_PATIENCE_SECONDS = 60.0

# A format's own, fit for JSON. "damage" describes the first bad row, if any.
Facts: TypeAlias = dict[str, Any]


def entry_name(file: File, stamp: Stamp) -> str:
    return f"{digest(file.store.key(file.path))[:24]}-{digest(stamp)}"


class IndexCache(MachineBound):
    """It leases the entries of one reader."""

    def __init__(self, names: list[str]) -> None:
        from platformdirs import user_cache_dir  # Producers import this module, and need none.

        chosen = os.getenv("SHAREDFEED_CACHE") or user_cache_dir("keras_sharedfeed")
        self._limit, self._names = _limit(), names
        self.root = Path(chosen).expanduser().absolute()
        spare = Path(tempfile.gettempdir(), f"keras_sharedfeed-{digest('')[:24]}")
        for self.writable in (self.root, spare):  # noqa: B020
            try:
                self.release = CacheFolder(self.writable, _NAMES).lease(names, self)
            except OSError:
                continue
            return
        raise BadValue(
            f"Files are indexed in a cache, but neither {self.root} nor {spare} takes private "
            "files. Set SHAREDFEED_CACHE to another folder."
        )

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "release"}

    def reduce_elsewhere(self, needs: Needs) -> Reduced:
        """That machine's own folder, and a lease on it."""
        return _trimmed, (self._names,)

    def entries(self, name: str) -> list[Path]:
        """Returns the places where an entry may be, the writable one first."""
        return [root / name for root in dict.fromkeys([self.writable, self.root])]

    def trim(self) -> None:
        """Removes the other versions of this reader's files, and what is over the limit."""
        files = {name.partition("-")[0] for name in self._names}
        store = CacheFolder(self.writable, _NAMES)
        store.evict(self._limit, lambda name: name.partition("-")[0] in files)


def _trimmed(names: list[str]) -> IndexCache:
    cache = IndexCache(names)
    cache.trim()
    return cache


def _limit() -> float:
    given = os.getenv("SHAREDFEED_CACHE_GB") or str(DEFAULT_GIGABYTES)
    if not re.fullmatch(r"\d*\.?\d+", given):
        raise BadValue(f"SHAREDFEED_CACHE_GB must be a number, such as 50. Received: {given!r}.")
    return float(given) * 1e9


class Chunk(NamedTuple):
    """Some rows of a file that are read together."""

    rows: int  # This counts damaged rows too.
    offset: int = 0
    size: int = 0
    spooled: int = 0  # If set, `offset` is among the blobs, and not in the file.
    origin: int = 0  # This is its first line, byte or row group.
    extra: int = 0  # This is the offset of its notes, or else is for the format's own use.
    checksum: int = 0


class ScannedChunk(NamedTuple):
    """A chunk as it was examined."""

    chunk: Chunk
    found: Facts
    data: bytes = b""
    notes: bytes = b""


ScanTask: TypeAlias = Callable[[], ScannedChunk]


class _State(TypedDict):
    """An index, as far as it has been built."""

    is_whole: bool
    chunks: list[Chunk]
    facts: Facts
    blob_bytes: int


class Scan(ABC):
    """How a format is indexed. Its `repr` is all that an index depends on, but the file."""

    reads_all = True

    @abstractmethod
    def tasks(self, content: Content, facts: Facts) -> Iterator[ScanTask]:
        """Cut the file up, quickly, and note what holds for all of it. Tasks must pickle."""

    def merge(self, facts: Facts, found: Facts) -> None:
        """Add what the next chunk has shown."""

    def is_plain(self, start: bytes) -> bool:
        """Whether a file that begins so is to be taken as not compressed."""
        # That may begin a column's name, and is also zlib's mark at levels 2 to 5.
        return start.startswith(b"x^")


class Indexer:
    """Runs the tasks of a build. This one runs each at once, and is never told to stop."""

    lead = 1  # So many tasks may be under way.
    stop = threading.Event()

    def submit(self, task: ScanTask) -> ScanTask:
        """Starts a task, and returns a function that waits for its result."""
        return task

    def advance(self, nbytes: int, *, is_download: bool = False) -> None:
        """So many more bytes of a file have been read, or fetched to be read when it is whole."""


class Index(MachineBound):
    """The chunks of one file, and what has been learnt about its columns."""

    def __init__(self, file: File, stamp: Stamp, scan: Scan, cache: IndexCache) -> None:
        self.file, self.name, self.stamp = file, file.name, stamp
        self._scan, self._cache = scan, cache
        self.facts: Facts = {}
        self.chunks = np.zeros((0, len(Chunk._fields)), np.int64)
        how = digest([VERSION, pa.__version__, scan])
        self._entries = cache.entries(f"{entry_name(file, stamp)}/{how}")
        self._blobs = self._entries[0].with_suffix(".blobs")

    def cached_from(self, is_lasting: bool) -> bytes:
        if not self.file.store.is_remote:
            self.check_unchanged()
        return "/".join(self._entries[0].parts[-2:]).encode()

    def reduce_elsewhere(self, needs: Needs) -> Reduced:
        if not (file := self.file).store.is_shared:
            raise BadValue(
                f"Dask workers must be able to read a source's files, but {self.name} lies in "
                "this process's memory. Write it to storage that they see."
            )
        if not file.store.is_remote:
            self.check_unchanged()
            file = file._replace(store=Mirror(file.path, portable_stamp(file.path), self.stamp))
        known = {"chunks": self.chunks, "facts": self.facts}
        return _Travelled, (file, self.stamp, self._scan, self._cache), known

    def load(self) -> bool:
        for entry in self._entries:
            if (state := _read_state(entry)) and state["is_whole"]:
                self._adopt(entry, state)
                return True
        return False

    def part(self, scan: Scan) -> "Index":
        """Returns another index of the same file, built by whichever process needs it first."""
        return Index(self.file, self.stamp, scan, self._cache).load_or_build()

    def load_or_build(self) -> Self:
        """Loads the index.

        If several processes lack it at once, one builds it and the others wait.
        """
        if not self.load():
            with self._writing(), locked(self._open_blobs(), 1, _PATIENCE_SECONDS):
                if not self.load():
                    self.build(Indexer())
        return self

    def read(self, chunk: Chunk) -> bytes:
        store, path, _ = self.file
        # A blob that was built again may be of other content, if the store tells no versions.
        data = (
            self.blob(chunk.offset) if chunk.spooled else store.read(path, chunk.offset, chunk.size)
        )
        if checksum(data) != chunk.checksum:
            raise FileChanged(
                f"{self.name} fails its checksum after offset {chunk.offset}: it has changed "
                "since it was indexed, or is damaged. Call the reader again."
            )
        return data

    def blob(self, offset: int) -> bytes:
        if (data := _read_blob(self._blobs, offset)) is None:
            with _mending:
                if (data := _read_blob(self._blobs, offset)) is None:
                    self.check_unchanged()
                    self.build(Indexer(), resume=False)
                    data = _read_blob(self._blobs, offset)
        if data is None:
            raise BadValue(f"{self._blobs} is damaged as soon as written. Set SHAREDFEED_CACHE.")
        return data

    def check_unchanged(self) -> None:
        store, path, _ = self.file
        if store.is_shared and store.can_change and store.stamp(path).content != self.stamp.content:
            raise FileChanged(
                f"{self.name} has changed since it was indexed. Call the reader again."
            )

    def build(self, indexer: Indexer, *, resume: bool = True) -> None:
        """Goes on from the last checkpoint.

        What lies before that is cut up again, but not examined.
        """
        entry = self._entries[0]
        fresh = _State(is_whole=False, chunks=[], facts={}, blob_bytes=0)
        state = (resume and _read_state(entry)) or fresh
        saved, blobs = time.monotonic(), None
        with self._writing():
            try:
                for scanned in self._scanned(indexer, state["facts"], len(state["chunks"])):
                    chunk, end = scanned.chunk, state["blob_bytes"]
                    for field, blob in {"offset": scanned.data, "extra": scanned.notes}.items():
                        if blob:
                            (blobs := blobs or self._open_blobs()).write(memoryview(blob), end)
                            chunk, end = chunk._replace(**{field: end}), end + len(blob)
                    if damage := scanned.found.get("damage"):
                        state["facts"].setdefault("damage", damage)
                    self._scan.merge(state["facts"], scanned.found)
                    state["chunks"].append(chunk)
                    state["blob_bytes"] = end
                    if resume and time.monotonic() > saved + _CHECKPOINT_SECONDS:
                        _write_state(entry, state)
                        saved = time.monotonic()
                self.check_unchanged()
            except OSError:
                if resume and not _read_state(entry):
                    entry.with_suffix(".blobs").unlink(missing_ok=True)
                raise
            state["is_whole"] = not indexer.stop.is_set()
            _write_state(entry, state)
        self._adopt(entry, json.loads(json.dumps(state)))

    def _scanned(self, indexer: Indexer, facts: Facts, done: int) -> Iterator[ScannedChunk]:
        scan, position = self._scan, 0
        waiting = deque[ScanTask]()
        with opened(
            self.file,
            self.stamp,
            scan.is_plain,
            read_ahead=scan.reads_all,
            downloaded=functools.partial(indexer.advance, is_download=True),
        ) as content:
            for task in islice(scan.tasks(content, facts), done, None):
                if indexer.stop.is_set():
                    break
                # First, since it raises if the store has failed, and the task is then untrue.
                indexer.advance(-position + (position := content.stored.tell()))
                waiting.append(indexer.submit(functools.partial(_packed, task)))
                if len(waiting) >= indexer.lead:
                    yield waiting.popleft()()
            yield from (result() for result in waiting)
        indexer.advance((self.stamp.size or position) - position)

    def _adopt(self, entry: Path, state: _State) -> None:
        chunks = np.array(state["chunks"], np.int64).reshape(-1, len(Chunk._fields))
        self.chunks, self.facts = chunks[chunks[:, 0] > 0], state["facts"]
        self._blobs = entry.with_suffix(".blobs")

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        remedy = "set SHAREDFEED_CACHE to another folder"
        return writing(f"The index of {self.name}", self._cache.writable, remedy)

    def _open_blobs(self) -> RandomAccessFile:
        return open_for_writing(self._entries[0].with_suffix(".blobs"))


class _Travelled(Index):
    """On another machine. It came with its chunks, and makes its blobs there if they are needed."""

    _has_blobs = False

    def blob(self, offset: int) -> bytes:
        if not self._has_blobs:
            own = self.part(self._scan)
            if not np.array_equal(own.chunks, self.chunks):
                raise FileChanged(
                    f"A worker finds other rows in {self.name} than the trainer did. Give both "
                    "the same file, and the same version of pyarrow."
                )
            self._has_blobs = self.load()
        return super().blob(offset)


_mending = threading.Lock()


def _packed(task: ScanTask) -> ScannedChunk:
    """Runs a task, and turns its data and its notes into the blobs to write."""
    chunk, found, data, notes = task()
    if data:
        chunk = chunk._replace(checksum=checksum(data))
    if data and not chunk.spooled:
        chunk, data = chunk._replace(size=len(data)), b""
    return ScannedChunk(chunk, found, data and _blob(data), notes and _blob(notes))


def _blob(data: bytes) -> bytes:
    packed: bytes = pa.compress(data, "zstd", asbytes=True)
    return _BLOB.pack(checksum(packed, len(data)), len(data), len(packed)) + packed


def _read_blob(path: Path, offset: int) -> bytes | None:
    with contextlib.suppress(OSError):
        file = RandomAccessFile.open_private(path, os.O_RDONLY)
        file.read_into(head := memoryview(bytearray(_BLOB.size)), offset)
        expected, size, packed_size = _BLOB.unpack(head)
        file.read_into(
            packed := memoryview(bytearray(min(packed_size, file.size()))), offset + len(head)
        )
        if checksum(packed, size) == expected:
            return bytes(pa.decompress(packed, size, "zstd", asbytes=True))
    return None


def _write_state(entry: Path, state: _State) -> None:
    blob = memoryview(_blob(json.dumps(state).encode()))
    open_for_writing(entry.with_suffix(".index")).write(blob, 0)


def _read_state(entry: Path) -> _State | None:
    data = _read_blob(entry.with_suffix(".index"), 0)
    return cast(_State, json.loads(data)) if data else None
