"""What the operating system knows about files that are open, mapped or just written."""

import mmap
import operator
import os
import shutil
from pathlib import Path
from typing import NamedTuple, Self

from keras_sharedfeed.system.support import HAS_POSIX

fields_of_stamp = operator.attrgetter("st_size", "st_mtime_ns", "st_ctime_ns", "st_ino")


class Stamp(NamedTuple):
    """What a file is known by, on a disk or behind a URL."""

    size: int | None
    version: int | str  # It changes when the content does. It is empty if a server tells none.
    history: int = 0  # It may change when the content does not, as by chmod.
    inode: int = 0  # It changes when another file takes the path's place.

    @classmethod
    def of(cls, path: str) -> Self:
        return cls._make(fields_of_stamp(os.stat(path)))

    @property
    def content(self) -> tuple[int | None, int | str]:
        return self.size, self.version


def is_same_file(fd: int, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(fd), os.stat(path))
    except OSError:
        return False


def is_virtual(path: str) -> bool:
    """Whether the kernel makes it up."""
    return path.startswith(("/proc/", "/sys/"))


def is_replaced(address: int, size: int, path: str) -> bool:
    """Whether a mapping is known to be of another file than the one now at `path`."""
    end = address + -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    try:
        mapped = os.readlink(f"/proc/self/map_files/{address:x}-{end:x}")
        return mapped.endswith(" (deleted)") or not os.path.samefile(mapped, path)
    except OSError:
        return False


def sync(path: str | os.PathLike[str]) -> None:
    """Wait until a file, or the list of a folder's files, is on the disk."""
    if HAS_POSIX or not os.path.isdir(path):  # Windows cannot open a folder
        fd = os.open(path, os.O_RDONLY if HAS_POSIX else os.O_RDWR)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)


def link_or_copy(path: Path, new: Path) -> None:
    """Some file systems have no hard links."""
    try:
        os.link(path, new)
    except OSError:
        shutil.copyfile(path, new)
