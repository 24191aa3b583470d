"""Where a cache's file lies, and how large it may grow there."""

import contextlib
import functools
import os
import re
import shutil
import weakref
from abc import ABC, abstractmethod

from keras_sharedfeed.errors import megabytes
from keras_sharedfeed.sources.needs import MachineBound, Needs, Reduced
from keras_sharedfeed.system import files, machine
from keras_sharedfeed.system.launchers import local_ranks
from keras_sharedfeed.system.random_access import MemoryFile, RandomAccessFile, remove_if_unused

_SURVEY_BYTES = 1 << 25  # that the file may grow by between two looks at what is free
_NAME = re.compile(r"[0-9a-f]{32}\.v\d+\.cache")

_open: "weakref.WeakValueDictionary[str, RandomAccessFile]" = weakref.WeakValueDictionary()
# In a producer on another machine: the place there for each of the trainer's, by the latter's key.
stand_ins: dict[int, "InMemory"] = {}


class Place(MachineBound, ABC):
    key: int  # 64 bits, which tell its records from any other's
    medium: str
    remedy: str

    def __init__(self, max_bytes: int | None, free: int, share: int) -> None:
        """`share` is its limit without `max_bytes`. Others may take what is `free` meanwhile."""
        self.limit, self._max_bytes = max_bytes or share, max_bytes
        self.is_full = False
        self.refusal = ""  # why this process writes no more
        self._reserve = free // (20 if max_bytes else 4)
        self._granted = 0

    @property
    @abstractmethod
    def file(self) -> RandomAccessFile | None: ...

    def has_room(self, size: int, more: int) -> bool:
        """For a file of `size` to grow by `more`."""
        if size + more > self.limit:
            self.is_full = True
            return False
        if size + more > self._granted:
            step = more + min(_SURVEY_BYTES, self.limit // 16)
            spare = self._free(wanted=size + step) - self._reserve
            self._granted = size + min(step, spare)
            if spare < more:
                self.refusal = f"leaves the last {megabytes(self._reserve)} of {self.medium} free"
        return not self.refusal

    def refuse(self, error: OSError) -> None:
        self.refusal = f"cannot be written to {self.medium} ({error.strerror})"

    @abstractmethod
    def _free(self, wanted: int) -> int:
        """Bytes, now that the file is to grow to `wanted`."""


class InMemory(Place):
    medium = "memory"
    remedy = "Raise its max_bytes, or pass path= to keep it on a disk"

    def __init__(self, max_bytes: int | None) -> None:
        free = machine.free_memory()
        super().__init__(max_bytes, free, free // 2 // local_ranks())
        self.key, self._file = int.from_bytes(os.urandom(8)), MemoryFile(min(self.limit, free))

    @property
    def file(self) -> MemoryFile:
        return self._file

    def reduce_elsewhere(self, needs: Needs) -> Reduced:
        needs.caches[self.key] = self._max_bytes
        return _stand_in, (self.key, self._max_bytes)

    def _free(self, wanted: int) -> int:
        return machine.free_memory()


def _stand_in(key: int, max_bytes: int | None) -> InMemory:
    return stand_ins.get(key) or InMemory(max_bytes)


class OnDisk(Place):
    """Files that other keys have left in the folder make way, if no run has them open."""

    remedy = "Raise its max_bytes, make room, or pass another path"

    def __init__(self, folder: str, fingerprint: str, version: int, max_bytes: int | None) -> None:
        self.key, self.medium = int(fingerprint[:16], 16), f"the disk at {folder}"
        self._folder, self._path = folder, os.path.join(folder, f"{fingerprint}.v{version}.cache")
        self._name = fingerprint, version
        with contextlib.suppress(OSError):  # `file` tells of that
            os.makedirs(folder, exist_ok=True)
        free = self._free_on_disk()
        super().__init__(max_bytes, free, (free + sum(size for _, size, _ in self._stores())) // 2)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "file"}

    def reduce_elsewhere(self, needs: Needs) -> Reduced:
        """The same path, on that machine's disk and with its room."""
        return OnDisk, (self._folder, *self._name, self._max_bytes)

    @functools.cached_property
    def file(self) -> RandomAccessFile | None:
        """One for each process, since closing a second would drop the first one's locks."""
        if (file := _open.get(self._path)) and files.is_same_file(file.fd, self._path):
            return file
        try:
            os.makedirs(self._folder, exist_ok=True)
            file = _open[self._path] = RandomAccessFile.open(self._path, os.O_RDWR | os.O_CREAT)
            with contextlib.suppress(PermissionError):  # it is another user's
                os.utime(self._path)
        except OSError as error:
            self.refuse(error)
            try:
                file = RandomAccessFile.open(self._path, os.O_RDONLY)
            except OSError:
                return None
        file.mark_in_use()
        return file

    def _free(self, wanted: int) -> int:
        for _, size, path in sorted(self._stores(), reverse=True):  # the latest to be used first
            if path not in _open and (wanted := wanted + size) > self.limit:
                remove_if_unused(path)
                wanted -= size
        return self._free_on_disk()

    def _free_on_disk(self) -> int:
        try:
            return shutil.disk_usage(self._folder).free
        except OSError:
            return 0

    def _stores(self) -> list[tuple[float, int, str]]:
        """When each was last used, its size and its path."""
        found = []
        with contextlib.suppress(OSError):
            for name in filter(_NAME.fullmatch, os.listdir(self._folder)):
                with contextlib.suppress(OSError):
                    info = os.stat(path := os.path.join(self._folder, name))
                    found.append((info.st_mtime, info.st_size, path))
        return found
