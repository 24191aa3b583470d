"""What one reading of a file has learnt, kept on disk until the file changes.

A cache file holds blobs, then a JSON trailer, then the trailer's length. Blobs are the parts of a
file that cannot be read in place in small pieces, compressed. A cache is only ever a shortcut: one
that is damaged or of another version is built again.
"""

import contextlib
import hashlib
import json
import os
import struct
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa

from keras_sharedfeed.batches.batch import Array
from keras_sharedfeed.errors import BadValue, writing
from keras_sharedfeed.system import machine

VERSION = 1
CHUNK_BYTES = 1 << 19
_SIZE = struct.Struct("<Q")


class Chunk(NamedTuple):
    rows: int  # damaged ones too
    offset: int
    size: int
    spooled: int = 0  # whether `offset` is in the cache, not in the file
    origin: int = 0  # its first line, byte or row, for messages
    extra: int = 0  # for the format's own use


class IndexWriter:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.chunks: list[Chunk] = []

    def spool(self, data: Any) -> int:
        """Keep a blob. The result is its offset."""
        offset, packed = self._file.tell(), pa.compress(data, "zstd")
        self._file.write(struct.pack("<QQ", len(data), len(packed)))
        self._file.write(packed)
        return offset

    def start_over(self) -> None:
        self.chunks.clear()
        self._file.seek(0)
        self._file.truncate()


@dataclass
class Index:
    path: str
    stamp: list[int]
    cache: str
    chunks: Array  # a row for each `Chunk`
    facts: dict[str, Any]  # the format's own. "damage" describes the first bad row, if any

    def blob(self, offset: int) -> bytes:
        with open(self.cache, "rb") as file:
            file.seek(offset)
            size, packed = struct.unpack("<QQ", file.read(16))
            data: bytes = pa.decompress(file.read(packed), size, "zstd", asbytes=True)
        return data

    def read(self, chunk: Chunk) -> bytes:
        if chunk.spooled:
            return self.blob(chunk.offset)
        with open(self.path, "rb") as file:
            file.seek(chunk.offset)
            return file.read(chunk.size)

    def check_unchanged(self) -> None:
        if _stamp(self.path)[:2] != self.stamp[:2]:
            raise BadValue(f"{self.path} has changed since it was indexed. Call the reader again.")


Scan = Callable[[str, IndexWriter], dict[str, Any]]


def index_files(paths: Sequence[str], options: Any, scan: Scan) -> list[Index]:
    """`options` are all that `scan` depends on, but for the file."""
    folder = _cache_folder()
    pool = ThreadPoolExecutor(max(1, min(8, int(machine.cores()))))
    try:
        return list(pool.map(lambda path: _index(path, options, scan, folder), paths))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        pa.default_memory_pool().release_unused()


def _index(path: str, options: Any, scan: Scan, root: Path) -> Index:
    stamp = _stamp(path)
    folder = root / _digest(path)
    cache = folder / f"{_digest(stamp)}-{_digest([VERSION, options])}"
    trailer = _read_trailer(cache)
    if trailer is None:
        with writing(f"The index of {path}", root, "set SHAREDFEED_CACHE to another folder"):
            folder.mkdir(mode=0o700, exist_ok=True)
            for outdated in folder.iterdir():
                if not outdated.name.startswith(_digest(stamp)):
                    outdated.unlink(missing_ok=True)
            trailer = _build(path, scan, cache)
    chunks = np.array(trailer["chunks"], np.int64).reshape(-1, len(Chunk._fields))
    return Index(path, stamp, str(cache), chunks[chunks[:, 0] > 0], trailer["facts"])


def _build(path: str, scan: Scan, cache: Path) -> Any:
    descriptor, partial = tempfile.mkstemp(".partial", cache.name, cache.parent)
    try:
        with open(descriptor, "wb") as file:
            writer = IndexWriter(file)
            facts = scan(path, writer)
            trailer = json.dumps({"version": VERSION, "chunks": writer.chunks, "facts": facts})
            file.write(trailer.encode() + _SIZE.pack(len(trailer)))
        os.replace(partial, cache)
    finally:
        Path(partial).unlink(missing_ok=True)
    return json.loads(trailer)


def _read_trailer(cache: Path) -> Any:
    damage = OSError, ValueError, OverflowError, LookupError, TypeError
    with contextlib.suppress(*damage), cache.open("rb") as file:
        file.seek(-_SIZE.size, os.SEEK_END)
        (size,) = _SIZE.unpack(file.read())
        file.seek(-_SIZE.size - size, os.SEEK_END)
        trailer = json.loads(file.read(size))
        return trailer if trailer["version"] == VERSION else None
    return None


def _stamp(path: str) -> list[int]:
    info = os.stat(path)
    return [info.st_size, info.st_mtime_ns, info.st_ctime_ns, info.st_ino]


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:24]


def _cache_folder() -> Path:
    from platformdirs import user_cache_dir  # here, since producers import this module

    folder = Path(os.getenv("SHAREDFEED_CACHE") or user_cache_dir("keras_sharedfeed")).absolute()
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise BadValue(
            f"Files are indexed in {folder}, which is not writable. Set SHAREDFEED_CACHE."
        )
    return folder
