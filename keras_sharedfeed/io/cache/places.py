"""Where a cache's file lies, and how large it may grow there."""

import contextlib
import functools
import os
import re
import shutil
import weakref
from abc import ABC, abstractmethod
from pathlib import Path

from keras_sharedfeed.errors import megabytes
from keras_sharedfeed.io.storage import disk
from keras_sharedfeed.sources.needs import MachineBound, Needs, Reduced
from keras_sharedfeed.system import files, machine
from keras_sharedfeed.system.files import MemoryFile, RandomAccessFile
from keras_sharedfeed.system.launchers import local_ranks

_SURVEY_BYTES = 1 << 25  # The file may grow by so much between two looks at what is free.
_NAMES = re.compile(r"[0-9a-f]{32}\.v\d+\.cache")

_open: "weakref.WeakValueDictionary[Path, RandomAccessFile]" = weakref.WeakValueDictionary()
# In a producer on another machine: the place there for each of the trainer's, by the latter's key.
stand_ins: dict[int, "InMemory"] = {}


class CachePlace(MachineBound, ABC):
    """Where a cache's file lies, and how large it may grow."""

    key: int  # These 64 bits tell its records from any other's.
    file: RandomAccessFile
    medium: str
    remedy: str

    def __init__(self, max_bytes: int | None, free: int, share: int) -> None:
        """`share` is its limit without `max_bytes`. Others may take what is `free` meanwhile."""
        self.limit, self._max_bytes = max_bytes or share, max_bytes
        self.is_full = False
        self.refusal = ""  # This says why this process writes no more.
        self._reserve = free // (20 if max_bytes else 4)
        self._granted = 0

    def has_room(self, size: int, more: int) -> bool:
        """Tells whether a file of `size` bytes may grow by `more`."""
        if size + more > self.limit:
            self.is_full = True
            return False
        if size + more > self._granted:
            step = more + min(_SURVEY_BYTES, self.limit // 16)
            spare = self._free(step) - self._reserve
            self._granted = size + min(step, spare)
            if spare < more:
                self.refusal = f"leaves the last {megabytes(self._reserve)} of {self.medium} free"
        return not self.refusal

    def refuse(self, error: OSError) -> None:
        self.refusal = f"cannot be written to {self.medium} ({error.strerror})"

    @abstractmethod
    def _free(self, more: int) -> int:
        """Returns the free bytes, now that the file is to grow by `more`."""


class InMemory(CachePlace):
    """A cache's file in shared memory."""

    medium = "memory"
    remedy = "Raise its max_bytes, or pass path= to keep it on a disk"

    def __init__(self, max_bytes: int | None) -> None:
        free = machine.free_memory()
        super().__init__(max_bytes, free, free // 2 // local_ranks())
        self.key, self.file = int.from_bytes(os.urandom(8)), MemoryFile(min(self.limit, free))

    def reduce_elsewhere(self, needs: Needs) -> Reduced:
        needs.caches[self.key] = self._max_bytes
        return _stand_in, (self.key, self._max_bytes)

    def _free(self, more: int) -> int:
        return machine.free_memory()


def _stand_in(key: int, max_bytes: int | None) -> InMemory:
    return stand_ins.get(key) or InMemory(max_bytes)


class OnDisk(CachePlace):
    """Files of other fingerprints in the folder make way, if no run has leased them."""

    remedy = "Raise its max_bytes, make room, or pass another path"

    def __init__(self, folder: Path, fingerprint: str, version: int, max_bytes: int | None) -> None:
        self.key, self.medium = int(fingerprint[:16], 16), f"the disk at {folder}"
        self._disk, self._name = disk.CacheFolder(folder, _NAMES), (fingerprint, version)
        self._path = folder / f"{disk.digest(fingerprint)}.v{version}.cache"
        with contextlib.suppress(OSError):  # `file` tells of that.
            folder.mkdir(parents=True, exist_ok=True)
        free = self._free(0)
        super().__init__(max_bytes, free, (free + sum(self._disk.sizes().values())) // 2)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "file"}

    def reduce_elsewhere(self, needs: Needs) -> Reduced:
        """On another machine, it has the same path on that machine's disk."""
        return OnDisk, (self._disk.folder, *self._name, self._max_bytes)

    @functools.cached_property
    def file(self) -> RandomAccessFile:  # type: ignore[override]
        """One for each process, since closing a second would drop the first one's locks."""
        try:
            self._disk.lease([self._path.name], self)
            file = _open.get(self._path)
            if not (file and files.is_same_file(file.fd, str(self._path)) and file.is_private()):
                file = _open[self._path] = disk.open_for_writing(self._path)
            return file
        except OSError as error:
            self.refuse(error)
        with contextlib.suppress(OSError):
            return RandomAccessFile.open_private(self._path, os.O_RDONLY)
        return RandomAccessFile(os.open(os.devnull, os.O_RDONLY))  # It holds no sample.

    def _free(self, more: int) -> int:
        with contextlib.suppress(OSError):
            if more:
                self._disk.evict(self.limit - more)
            return shutil.disk_usage(self._disk.folder).free
        return 0
