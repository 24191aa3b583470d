"""Tells whether files have changed, and reads, writes and locks files that processes share.

The locks are the kernel's, so they end with their holder.
"""

import contextlib
import errno
import functools
import mmap
import operator
import os
import shutil
import sys
import threading
from pathlib import Path
from typing import NamedTuple, Self

from keras_sharedfeed.system.machine import HAS_POSIX
from keras_sharedfeed.system.memory import anonymous_file, finalizer, map_for_reading

fields_of_stamp = operator.attrgetter("st_size", "st_mtime_ns", "st_ctime_ns", "st_ino")

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

_LOCKS = 1 << 60  # Locks lie beyond all data, since Windows lets no other read a locked byte.
_TAKEN = errno.EACCES, errno.EAGAIN, errno.EDEADLK
_TOKEN_BYTES = 16
_NO_LINKS = getattr(os, "O_NOFOLLOW", 0)
USER = 0 if sys.platform == "win32" else os.geteuid()

_held: dict[tuple[int, int], object] = {}  # The kernel's locks do not keep threads apart.


class Stamp(NamedTuple):
    """The metadata by which we tell whether a file has changed, on a disk or behind a URL."""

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
    """Returns whether the kernel makes the file up, as it does those in /proc."""
    return path.startswith(("/proc/", "/sys/"))


def is_replaced(address: int, size: int, path: str) -> bool:
    """Returns whether a mapping is known to be of another file than the one now at `path`."""
    end = address + -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    try:
        mapped = os.readlink(f"/proc/self/map_files/{address:x}-{end:x}")
        return mapped.endswith(" (deleted)") or not os.path.samefile(mapped, path)
    except OSError:
        return False


def sync(path: str | os.PathLike[str]) -> None:
    """Waits until a file, or the list of a folder's files, is on the disk."""
    if HAS_POSIX or not os.path.isdir(path):  # Windows cannot open a folder.
        fd = os.open(path, os.O_RDONLY if HAS_POSIX else os.O_RDWR)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)


def link_or_copy(path: Path, new: Path) -> None:
    """Makes a hard link, or a copy on a file system that has none."""
    try:
        os.link(path, new)
    except OSError:
        shutil.copyfile(path, new)


class RandomAccessFile:
    """A file that several threads and processes read and write in place, with numbered locks."""

    def __init__(self, fd: int) -> None:
        self.fd, self._inode = fd, os.fstat(fd).st_ino
        self.close = finalizer(self, os.close, fd)
        self._seeking = threading.Lock()

    @classmethod
    def open_private(cls, path: Path, flags: int) -> Self:
        """Opens a file that only this user can read. One that others can write is refused."""
        flags |= getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)
        file = None if path.is_symlink() else cls(os.open(path, flags | _NO_LINKS, 0o600))
        if not (file and file.is_private()):
            raise PermissionError(errno.EACCES, "Other users could write to its files", str(path))
        return file

    def is_private(self) -> bool:
        info = os.fstat(self.fd)
        return sys.platform == "win32" or (info.st_uid == USER and not info.st_mode & 0o022)

    def size(self) -> int:
        return os.fstat(self.fd).st_size

    def read_into(self, buffer: memoryview, offset: int) -> bool:
        """Fills the buffer, or returns False if the file ends first."""
        while count := self._read(buffer, offset):
            if count == len(buffer):
                return True
            buffer, offset = buffer[count:], offset + count
        return False

    def mapped(self, size: int) -> memoryview | None:
        """Returns a read-only view of the file, if `size` bytes of it can be touched safely."""
        return None

    def write(self, data: memoryview, offset: int) -> None:
        while data:
            count = self._write(data, offset)
            data, offset = data[count:], offset + count

    def try_lock(self, number: int) -> bool:
        """Takes the lock with this number, from 1, and returns False if another holds it.

        On a file system that has no locks, it keeps only threads apart.
        """
        if _held.setdefault((self._inode, number), mine := object()) is not mine:
            return False
        try:
            self._lock(number, True)
        except OSError as error:
            if error.errno in _TAKEN:
                del _held[self._inode, number]
                return False
        return True

    def unlock(self, number: int) -> None:
        with contextlib.suppress(OSError):
            self._lock(number, False)
        _held.pop((self._inode, number), None)

    if sys.platform == "win32":

        def share_lock(self, number: int) -> None:
            """Windows has no such locks, but removes no file that is open."""

        def _read(self, buffer: memoryview, offset: int) -> int:
            with self._seeking, open(self.fd, "rb", buffering=0, closefd=False) as file:
                file.seek(offset)
                return file.readinto(buffer)

        def _write(self, data: memoryview, offset: int) -> int:
            with self._seeking:
                os.lseek(self.fd, offset, os.SEEK_SET)
                return os.write(self.fd, data)

        def _lock(self, number: int, takes: bool) -> None:
            with self._seeking:
                os.lseek(self.fd, _LOCKS + number, os.SEEK_SET)
                msvcrt.locking(self.fd, msvcrt.LK_NBLCK if takes else msvcrt.LK_UNLCK, 1)

    else:

        def share_lock(self, number: int) -> None:
            """Until `unlock`, other processes may share it, but their `try_lock` fails."""
            with contextlib.suppress(OSError):
                fcntl.lockf(self.fd, fcntl.LOCK_SH, 1, _LOCKS + number)

        def _read(self, buffer: memoryview, offset: int) -> int:
            return os.preadv(self.fd, [buffer], offset)

        def _write(self, data: memoryview, offset: int) -> int:
            return os.pwrite(self.fd, data, offset)

        def _lock(self, number: int, takes: bool) -> None:
            how = fcntl.LOCK_EX | fcntl.LOCK_NB if takes else fcntl.LOCK_UN
            fcntl.lockf(self.fd, how, 1, _LOCKS + number)


class MemoryFile(RandomAccessFile):
    """A `RandomAccessFile` in shared memory.

    When it is unpickled, it is the same file in a process that has inherited `fd`, and an empty one
    in any other.
    """

    def __init__(self, most_bytes: int, fd: int = -1, token: bytes = b"") -> None:
        """The file starts with `token`, which tells it from another with that descriptor."""
        is_here = fd >= 0 and _starts_with(fd, token)
        super().__init__(os.dup(fd) if is_here else anonymous_file())
        self._token = token if is_here else os.urandom(_TOKEN_BYTES)
        self._most_bytes, self._size = most_bytes, 0
        self.write(memoryview(self._token), 0)

    def __reduce__(self) -> tuple[type[Self], tuple[int, int, bytes]]:
        return type(self), (self._most_bytes, self.fd, self._token)

    def read_into(self, buffer: memoryview, offset: int) -> bool:
        """Copying from a mapping takes half the time of a read. The file never shrinks under it."""
        if (mapped := self.mapped(end := offset + len(buffer))) is None:
            return super().read_into(buffer, offset)
        buffer[:] = mapped[offset:end]
        return True

    def mapped(self, size: int) -> memoryview | None:
        if size > self._size:
            self._size = min(self.size(), len(self._mapping))
        return self._mapping if size <= self._size else None

    @functools.cached_property
    def _mapping(self) -> memoryview:
        return map_for_reading(self.fd, self._most_bytes)


def _starts_with(fd: int, token: bytes) -> bool:
    try:
        return sys.platform != "win32" and os.pread(fd, len(token), 0) == token
    except OSError:
        return False


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_held.clear)
