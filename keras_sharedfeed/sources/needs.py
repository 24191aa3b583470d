"""What a source needs of another machine that is to read it: the same files, and room for caches.

A file's inode says nothing there, so it is known by its size, its bytes and its time.
"""

import contextlib
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, Self, TypeAlias

import xxhash

from keras_sharedfeed.errors import FileChanged

# As `__reduce__` gives it: a function, its arguments, and perhaps a state.
Reduced: TypeAlias = tuple[Callable[..., object] | object, ...]

_SMALL_BYTES = 1 << 20  # such a file is read whole, and its time does not matter
_END_BYTES = 1 << 16  # that are read of each end of a larger one
_SPOT_CHECKS = 32
_SECOND, _MICROSECOND = 10**9, 10**3

SAME_FILES = (
    "Dask workers must see the same files at the same paths. Mount the storage there, copy the "
    "files with their times (`rsync -a`), or read them by URL."
)


class Signature(NamedTuple):
    """Of a local file."""

    path: str
    size: int
    digest: int
    modified: int  # in nanoseconds

    @classmethod
    def of(cls, path: str) -> Self:
        with open(path, "rb") as file:
            info = os.fstat(file.fileno())
            data = file.read(_SMALL_BYTES if info.st_size <= _SMALL_BYTES else _END_BYTES)
            file.seek(max(len(data), info.st_size - _END_BYTES))
            digest = xxhash.xxh3_64_intdigest(data + file.read())
        return cls(os.path.abspath(path), info.st_size, digest, info.st_mtime_ns)

    def check(self, *, is_certain: bool = True) -> None:
        """On the other machine. Unless it `is_certain` to be read, only other content is wrong."""
        try:
            here = self.of(self.path)
        except OSError as error:
            if not is_certain:
                return
            message = f"{self.path} cannot be read on a worker ({error.strerror}). {SAME_FILES}"
            raise FileChanged(message) from None
        # Archives and some file systems keep only whole seconds.
        unit = _MICROSECOND if here.modified % _SECOND and self.modified % _SECOND else _SECOND
        if (here.size, here.digest) != (self.size, self.digest):
            what = "other content"
        elif is_certain and self.size > _SMALL_BYTES:
            if here.modified // unit == self.modified // unit:
                return
            what = "another modification time"
        else:
            return
        raise FileChanged(f"{self.path} has {what} on a worker than in the trainer. {SAME_FILES}")


@dataclass
class Needs:
    """Noted while a source is pickled, and met before it is loaded."""

    files: list[Signature] = field(default_factory=list)
    named: list[Signature] = field(default_factory=list)  # files that user code may well open
    caches: dict[int, int | None] = field(default_factory=dict)  # in memory: `max_bytes`, by key

    def check_files(self) -> None:
        for signature in self.files:
            signature.check()
        for signature in self.named:
            signature.check(is_certain=False)


class MachineBound:
    """A part of a source whose ordinary pickle holds only on this machine."""

    def reduce_elsewhere(self, needs: Needs) -> Reduced | None:
        """None: it is pickled as usual, now that its needs are noted."""
        raise NotImplementedError


def spot_checks(item: Callable[[int], object], length: int) -> list[Signature]:
    """Of those among a few evenly spread items that are the paths of files."""
    indices: Iterable[int] = range(0, length, 1 + length // _SPOT_CHECKS)
    found = []
    for path in map(item, indices):
        with contextlib.suppress(OSError):
            if isinstance(path, str | os.PathLike) and os.path.isfile(path):
                found.append(Signature.of(os.fspath(path)))
    return found
