"""Where shards go. They appear in a folder, here or behind a URL, only when all are complete."""

import contextlib
import fnmatch
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, cast

from keras_sharedfeed.errors import BadValue, FeedError, warn, writing
from keras_sharedfeed.sources.storage import paths as storage
from keras_sharedfeed.sources.storage.store import File
from keras_sharedfeed.system import files

if TYPE_CHECKING:
    from keras_sharedfeed.sources.storage.remote import Remote

_PATTERN = "shard-*-of-*.*"


def folder_at(path: storage.Path, options: storage.StorageOptions) -> "LocalFolder | RemoteFolder":
    place = storage.locate(path, options)
    return RemoteFolder(place) if place.store.is_remote else LocalFolder(place.path)


class LocalFolder:
    def __init__(self, path: str) -> None:
        self._path = Path(path).absolute()
        self.name = str(self._path)

    def is_file(self) -> bool:
        return self._path.exists() and not self._path.is_dir()

    def shards(self) -> list[Path]:
        return [*self._path.glob(_PATTERN)]

    def address(self, name: str) -> str:
        return str(self._path / name)

    @contextlib.contextmanager
    def staged(self, names: list[str]) -> Iterator[list[Path]]:
        """Hidden files, which take those names only if the block ends well."""
        with writing("The shards", self._path, "pass another folder"):
            self._path.mkdir(parents=True, exist_ok=True)
            staging = Path(tempfile.mkdtemp(prefix=".partial-", dir=self._path))
            partials = [staging / f".{number}" for number in range(len(names))]
            try:
                yield partials
                for partial in partials:
                    files.sync(partial)
                # Old and new never mix, and a reader of the folder refuses a set with some missing.
                for old in self.shards():
                    old.unlink()
                for partial, name in zip(partials, names, strict=True):
                    partial.rename(self._path / name)
            finally:
                shutil.rmtree(staging)


class RemoteFolder:
    def __init__(self, place: File) -> None:
        self._store, self._path, self.name = cast("Remote", place.store), place.path, place.name
        if self.name.startswith(("http://", "https://")) or re.search(r"[*?[]", self._path):
            raise BadValue(
                f"folder must be one folder of a store that can move files, such as S3, but is "
                f"{self.name}. Pass another, or write locally and upload the shards."
            )

    def is_file(self) -> bool:
        return self._store.kind(self._path) == "file"

    def shards(self) -> list[File]:
        found = (File(self._store, path) for path in self._store.listing(self._path)[0])
        return [file for file in found if fnmatch.fnmatch(os.path.basename(file.path), _PATTERN)]

    def address(self, name: str) -> str:
        return self._store.url(self._file(name).path)

    @contextlib.contextmanager
    def staged(self, names: list[str]) -> Iterator[list[Path]]:
        """Local files, which are uploaded under hidden names, and then moved."""
        store, stem = self._store, f".partial-{uuid.uuid4().hex}"
        hidden = [self._file(f"{stem}-{number}") for number in range(len(names))]
        targets = dict(zip(hidden, map(self._file, names), strict=True))
        disk = writing("The shards", tempfile.gettempdir(), "set TMPDIR to another folder")
        with disk, tempfile.TemporaryDirectory(prefix="keras_sharedfeed-") as staging:
            partials = {file: Path(staging, str(number)) for number, file in enumerate(hidden)}
            ours = hidden[:1]

            def upload(file: File) -> None:
                store.upload(str(partials[file]), file.path)

            store.make_folder(self._path)
            partials[hidden[0]].touch()
            upload(hidden[0])  # a refusal should come before the hours of writing
            try:
                self._remove(ours)
                yield [*partials.values()]
                ours = hidden
                storage.in_parallel(upload, hidden)
                self._remove(self.shards())
                ours = [*hidden, *targets.values()]
                storage.in_parallel(lambda file: store.move(file.path, targets[file].path), hidden)
            except BaseException:
                try:
                    self._remove(ours)
                except FeedError:
                    warn(f"Files of the failed run may be left in {self.name}. Remove {stem}-*.")
                raise

    def _file(self, name: str) -> File:
        return File(self._store, f"{self._path.rstrip('/')}/{name}")

    def _remove(self, some: list[File]) -> None:
        storage.in_parallel(lambda file: self._store.remove(file.path), some)
