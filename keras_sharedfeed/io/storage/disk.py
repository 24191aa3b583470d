"""A folder of what can be computed again. Both the index cache and `sf.cache` keep theirs in one.

An entry is a file or a folder. Its files are private, since they are copies of the user's data and
may be unpickled, and what is read from them counts only if it matches its `checksum`.

A run leases the entries that it uses, by a shared lock on one byte of a file of leases. The lock
ends with its process, however that ends. Only entries that nobody has leased are evicted.
"""

import contextlib
import errno
import os
import re
import shutil
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import xxhash

from keras_sharedfeed.system import files
from keras_sharedfeed.system.files import USER, RandomAccessFile
from keras_sharedfeed.system.memory import finalizer

# A process keeps one of each open, since closing a second would end the first one's locks.
_lease_files: dict[Path, RandomAccessFile] = {}
_leases = Counter[Path]()


def digest(value: object) -> str:
    """Returns an entry's name. Users who share a folder get entries of their own."""
    return xxhash.xxh3_128_hexdigest(repr((USER, value)).encode())


def checksum(data: bytes | memoryview, key: int = 0) -> int:
    return xxhash.xxh3_64_intdigest(data, key) >> 1


def open_for_writing(path: Path) -> RandomAccessFile:
    """Opens a private file.

    One that another user could have written is replaced by an empty one.
    """
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with contextlib.suppress(PermissionError):
        return RandomAccessFile.open_private(path, os.O_RDWR | os.O_CREAT)
    path.unlink(missing_ok=True)
    return RandomAccessFile.open_private(path, os.O_RDWR | os.O_CREAT)


@contextlib.contextmanager
def locked(file: RandomAccessFile, number: int, patience: float) -> Iterator[bool]:
    """Gives False after `patience` seconds, since the lock's holder may have been suspended."""
    began = time.perf_counter()
    while not (is_ours := file.try_lock(number)) and time.perf_counter() - began < patience:
        time.sleep(min(0.02, (time.perf_counter() - began) / 4))
    try:
        yield is_ours
    finally:
        if is_ours:
            file.unlock(number)


class CacheFolder(NamedTuple):
    """A folder whose entries may be removed when no process is using them."""

    folder: Path
    names: re.Pattern[str]  # Whatever else lies in the folder is left alone.

    def lease(self, names: Iterable[str], holder: object) -> "weakref.finalize[..., object]":
        """It lasts as long as `holder`, or until the result is called. Raises `OSError`."""
        leases, paths = self._leases(), [self.folder / name for name in names]
        if not os.access(self.folder, os.W_OK):
            raise PermissionError(errno.EACCES, "It is read-only", str(self.folder))
        for path in paths:
            _leases[path] += 1
            leases.share_lock(_byte(path))
            with contextlib.suppress(OSError):
                os.utime(path)
        return finalizer(holder, _release, leases, paths)

    def sizes(self) -> dict[Path, int]:
        """Returns the sizes of this user's entries, the least recently used first."""
        found = []
        with contextlib.suppress(OSError):
            for path in (
                self.folder / n for n in os.listdir(self.folder) if self.names.fullmatch(n)
            ):
                with contextlib.suppress(OSError):
                    parts, info = path.iterdir() if path.is_dir() else [path], path.stat()
                    size = sum(part.stat().st_size for part in parts)
                    found += [(info.st_mtime, path, size)] * (info.st_uid == USER)
        return {path: size for _, path, size in sorted(found)}

    def evict(self, limit: float, is_outdated: Callable[[str], bool] = lambda _: False) -> None:
        """Removes the outdated entries, and then others while all take more than `limit` bytes."""
        total = sum((sizes := self.sizes()).values())
        for path in sorted(sizes, key=lambda path: not is_outdated(path.name)):
            if (
                (total > limit or is_outdated(path.name))
                and not _leases[path]
                and self._remove(path)
            ):
                total -= sizes[path]

    def _remove(self, path: Path) -> bool:
        with contextlib.suppress(OSError), locked(self._leases(), _byte(path), 0) as is_unused:
            if is_unused:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        return not path.exists()

    def _leases(self) -> RandomAccessFile:
        known = _lease_files.get(path := self.folder / f".leases-{USER}")
        if not (known and files.is_same_file(known.fd, str(path))):
            self.folder.mkdir(parents=True, exist_ok=True)
            known = _lease_files[path] = open_for_writing(path)
        return known


def _byte(path: Path) -> int:
    return checksum(path.name.encode()) >> 8


def _release(leases: RandomAccessFile, paths: list[Path]) -> None:
    _leases.subtract(paths)
    for path in paths:
        if not _leases[path]:
            leases.unlock(_byte(path))
