"""A store is a place that holds files. `Store` itself stands for this machine's own disks."""

import glob
import math
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Literal, NamedTuple, TypeVar

from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.sources.needs import check_copy
from keras_sharedfeed.system import files
from keras_sharedfeed.system.files import Stamp

T = TypeVar("T")
Item = TypeVar("Item")

REQUESTS = 32  # One process has so many under way at once.


class Listing(NamedTuple):
    """The paths that lie in a folder."""

    files: list[str]
    folders: list[str]


def is_visible(name: str) -> bool:
    return not name.startswith(".")


class Store:
    """The local file system. Its subclasses reach other places through the same methods."""

    is_remote = False
    is_shared = True  # Other processes see the same files.
    can_change = True  # A file may change while it is read.
    separator = os.sep  # It stands before the last name of a path that has been listed.

    def name(self, path: str) -> str:
        """As messages give it."""
        return path

    def bare_name(self, path: str) -> str:
        """Returns a name that ends with the file's own, even inside an archive."""
        return path

    def last_name(self, path: str) -> str:
        return self.bare_name(path).rpartition(self.separator)[2]

    def url(self, path: str) -> str:
        """As a reader takes it, with its secrets."""
        return path

    def absolute(self, path: str) -> str:
        """Returns a path that leads to the same file from any working folder."""
        return path if self.is_remote else os.path.abspath(path)

    def key(self, path: str) -> str:
        """Returns what tells this file from others."""
        return path

    def kind(self, path: str) -> Literal["file", "folder"] | None:
        return "file" if os.path.isfile(path) else "folder" if os.path.isdir(path) else None

    def glob(self, pattern: str) -> Listing:
        paths = sorted(glob.glob(pattern, recursive=True))
        return Listing([*filter(os.path.isfile, paths)], [*filter(os.path.isdir, paths)])

    def listing(self, folder: str) -> Listing:
        """What lies directly in a folder. A link that leads nowhere counts as a file."""
        found = Listing([], [])
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    if not entry.is_dir():
                        found.files.append(entry.path)
                    elif not (entry.is_symlink() and _leads_back(Path(entry.path))):
                        found.folders.append(entry.path)
        except OSError as error:
            raise BadValue(f"{folder} cannot be listed ({error.strerror}). Check it.") from error
        return found

    def walk(
        self, folder: str, keep: Callable[[str], bool] = is_visible, depth: float = math.inf
    ) -> Listing:
        """What lies below a folder. `keep` judges the last name of each file and folder."""
        found, level = Listing([], []), [folder]
        while level and depth:
            listings = in_parallel(self.listing, level, self.is_remote)
            names, level = (
                [path for paths in side for path in paths if keep(self.last_name(path))]
                for side in zip(*listings, strict=True)
            )
            found, depth = Listing(found.files + names, found.folders + level), depth - 1
        return found

    def stamp(self, path: str) -> Stamp:
        try:
            return Stamp.of(path)
        except OSError as error:
            raise _unreadable(path, error) from error

    def listed_stamp(self, path: str) -> Stamp | None:
        """As a listing has just told it, which spares a request. None if a server lacks it."""
        return self.stamp(path)

    def read(self, path: str, offset: int, size: int) -> bytes:
        with self.open(path, None) as file:
            file.seek(offset)
            return file.read(size)

    def open(self, path: str, size: int | None) -> IO[bytes]:
        """`size` is the whole file's."""
        try:
            return open(path, "rb")
        except OSError as error:
            raise _unreadable(path, error) from error

    def has_ranges(self, path: str, stamp: Stamp) -> bool:
        """Whether any process can `read` any part of it."""
        return True

    def download(self, path: str, target: str, advance: Callable[[int], None]) -> None:
        """Copies a file that has no ranges. `advance` gets the size of each block."""
        raise NotImplementedError

    def make_folder(self, path: str) -> None:
        os.makedirs(path, exist_ok=True)

    def upload(self, source: str, path: str) -> None:
        """Stores the local file `source` at `path` for good. `source` may be gone afterwards."""
        files.sync(source)
        self.move(source, path)

    def move(self, path: str, target: str) -> None:
        os.replace(path, target)
        files.sync(os.path.dirname(target))

    def remove(self, path: str) -> None:
        os.remove(path)


class File(NamedTuple):
    """A path, with the store that can open it."""

    store: Store
    path: str  # It may hold secrets.
    base: str = ""  # This is the bare name of the folder that the user gave for it, if any.

    @property
    def name(self) -> str:
        return self.store.name(self.path)

    @property
    def bare_name(self) -> str:
        return self.store.bare_name(self.path)

    def __repr__(self) -> str:
        return self.name


def in_parallel(ask: Callable[[Item], T], items: Iterable[Item], waits: bool = True) -> list[T]:
    """Asks in threads if a question `waits` for a server."""
    with ThreadPoolExecutor(REQUESTS) as pool:
        return [*(pool.map(ask, items) if waits else map(ask, items))]


def any_remote(files: Iterable[File]) -> bool:
    return any(file.store.is_remote for file in files)


def _leads_back(link: Path) -> bool:
    return any(above.resolve().is_relative_to(link.resolve()) for above in link.parents)


def _unreadable(path: str, error: OSError) -> BadValue:
    return BadValue(f"{path} cannot be read ({error.strerror}). Check the file and its mode.")


class Mirror(Store):
    """For one file. It is checked at its first use, since a producer may read few of many.

    While it is the trainer's file it has the trainer's stamp, by which its index knows it.
    """

    def __init__(self, path: str, portable: Stamp, stamp: Stamp) -> None:
        self._path, self._portable, self._stamp = path, portable, stamp
        self._checked: Stamp | None = None  # This was the file's own stamp when it was checked.

    def stamp(self, path: str) -> Stamp:
        self._check()
        own = super().stamp(path)
        return self._stamp if self._checked and own.content == self._checked.content else own

    def open(self, path: str, size: int | None) -> IO[bytes]:
        self._check()
        return super().open(path, size)

    def _check(self) -> None:
        if self._checked is None:
            check_copy(self._path, self._portable)
            self._checked = super().stamp(self._path)
