"""A place that holds files, and the one that is this machine's own disks."""

import glob
import os
from collections.abc import Callable, Iterator
from typing import IO, Literal, NamedTuple

from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.system import files
from keras_sharedfeed.system.files import Stamp

REQUESTS = 32  # that one process has under way at once


class Store:
    is_remote = False
    is_shared = True  # other processes see the same files

    def name(self, path: str) -> str:
        """As messages give it."""
        return path

    def url(self, path: str) -> str:
        """As a reader takes it."""
        return os.path.normpath(path)

    def key(self, path: str) -> str:
        """What tells it from other files."""
        return path

    def kind(self, path: str) -> Literal["file", "folder"] | None:
        return "file" if os.path.isfile(path) else "folder" if os.path.isdir(path) else None

    def glob(self, pattern: str) -> list[str]:
        return sorted(filter(os.path.isfile, glob.glob(pattern, recursive=True)))

    def listing(self, folder: str) -> tuple[list[str], list[str]]:
        """Its files and its folders, but for hidden ones."""
        try:
            paths = [os.path.join(folder, name) for name in os.listdir(folder) if name[0] != "."]
        except OSError as error:
            raise BadValue(f"{folder} cannot be listed ({error.strerror}). Check it.") from error
        here = os.path.join(os.path.realpath(folder), "")
        inner = (path for path in paths if os.path.isdir(path))
        below = [p for p in inner if not here.startswith(os.path.join(os.path.realpath(p), ""))]
        return [*filter(os.path.isfile, paths)], below  # a link upwards would never end

    def listings(self, folders: list[str]) -> Iterator[tuple[list[str], list[str]]]:
        return map(self.listing, folders)

    def stamp(self, path: str) -> Stamp:
        try:
            return Stamp.of(path)
        except OSError as error:
            raise _unreadable(path, error) from error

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

    def has_ranges(self, path: str, size: int | None) -> bool:
        """Whether any process can `read` any part of it."""
        return True

    def download(self, path: str, target: IO[bytes], advance: Callable[[int], None]) -> None:
        """For a file without ranges. `advance` gets the size of each block."""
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
    store: Store
    path: str  # it may hold secrets
    base: str = ""  # the name of the folder that it was found in, if the user gave one

    @property
    def name(self) -> str:
        return self.store.name(self.path)

    def __repr__(self) -> str:
        return self.name


def _unreadable(path: str, error: OSError) -> BadValue:
    return BadValue(f"{path} cannot be read ({error.strerror}). Check the file and its mode.")
