"""What a source needs of another machine that is to read it: the same files, and room for caches.

A file's inode says nothing there, so it is known by its size, its bytes and its time.
"""

import contextlib
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

import xxhash

from keras_sharedfeed.errors import FileChanged
from keras_sharedfeed.system.files import Stamp

# As `__reduce__` gives it: a function, its arguments, and perhaps a state.
Reduced: TypeAlias = tuple[Callable[..., object] | object, ...]

_SMALL_BYTES = 1 << 20  # Such a file is read whole, and its time does not matter.
_END_BYTES = 1 << 16  # So much is read of each end of a larger file.
_SPOT_CHECKS = 32
_SECOND, _MICROSECOND = 10**9, 10**3

SAME_FILES = (
    "Dask workers must see the same files at the same paths. Mount the storage there, copy the "
    "files with their times (`rsync -a`), or read them by URL."
)


def portable_stamp(path: str) -> Stamp:
    """Its version is a digest of the file's bytes, and its history the modification time."""
    with open(path, "rb") as file:
        info = os.fstat(file.fileno())
        data = file.read(_SMALL_BYTES if info.st_size <= _SMALL_BYTES else _END_BYTES)
        file.seek(max(len(data), info.st_size - _END_BYTES))
        digest = xxhash.xxh3_64_hexdigest(data + file.read())
    return Stamp(info.st_size, digest, info.st_mtime_ns)


def check_copy(path: str, original: Stamp) -> None:
    """Raises unless this machine's file is like the trainer's, whose portable stamp is given."""
    try:
        here = portable_stamp(path)
    except OSError as error:
        message = f"{path} cannot be read on a worker ({error.strerror}). {SAME_FILES}"
        raise FileChanged(message) from None
    _compare(path, here, original)


def _compare(path: str, here: Stamp, original: Stamp) -> None:
    times = here.history, original.history
    # Archives and some file systems keep only whole seconds.
    unit = _MICROSECOND if all(time % _SECOND for time in times) else _SECOND
    is_older = (here.size or 0) > _SMALL_BYTES and len({time // unit for time in times}) > 1
    if is_older or here.content != original.content:
        what = "another modification time" if here.content == original.content else "other content"
        raise FileChanged(f"{path} has {what} on a worker than in the trainer. {SAME_FILES}")


@dataclass
class Needs:
    """Noted while a source is pickled, and met before it is loaded."""

    files: dict[str, Stamp] = field(default_factory=dict)
    named: dict[str, Stamp] = field(default_factory=dict)  # User code may well open these files.
    # This is the `max_bytes` of each cache in memory, by its key.
    caches: dict[int, int | None] = field(default_factory=dict)

    def check_files(self) -> None:
        for path, stamp in self.files.items():
            check_copy(path, stamp)
        for path in filter(os.path.isfile, self.named):
            # The code may never open such a file, so only other content is surely wrong.
            with contextlib.suppress(OSError):
                here = portable_stamp(path)
                _compare(path, here, self.named[path]._replace(history=here.history))


class MachineBound:
    """A part of a source whose ordinary pickle holds only on this machine."""

    def reduce_elsewhere(self, needs: Needs) -> Reduced | None:
        """Notes its needs, and returns how to pickle it, or None for the usual way."""
        raise NotImplementedError


def spot_checks(item: Callable[[int], object], length: int) -> dict[str, Stamp]:
    """Returns the stamps of a few evenly spread items, where those are the paths of files."""
    indices: Iterable[int] = range(0, length, 1 + length // _SPOT_CHECKS)
    found = {}
    for path in map(item, indices):
        with contextlib.suppress(OSError):
            if isinstance(path, str | os.PathLike) and os.path.isfile(path):
                found[os.path.abspath(path)] = portable_stamp(os.fspath(path))
    return found
