"""The folder that `write_shards` fills, here or behind a URL, by the steps of `staged_shards`."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from keras_sharedfeed.errors import BadValue, FeedError, writing
from keras_sharedfeed.io.storage import paths as storage
from keras_sharedfeed.io.storage import staged_shards
from keras_sharedfeed.io.storage.staged_shards import COMMIT, STAGING, child, files_in
from keras_sharedfeed.io.storage.store import in_parallel


class ShardFolder:
    """The folder that a set of shards is written to."""

    def __init__(self, path: storage.Path, options: storage.StorageOptions) -> None:
        store, root, _ = storage.Stores(options).locate(path)
        self._store, self._path = store, store.absolute(root)
        self._staging, self.name = child(self._path, STAGING), store.name(self._path)
        is_http = self.name.startswith(("http://", "https://"))
        if store.is_remote and (is_http or storage.MAGIC.search(root)):
            raise BadValue(
                f"folder must be one folder of a store that can move files, such as S3, but is "
                f"{self.name}. Pass another, or write locally and upload the shards."
            )
        if store.kind(self._path) == "file":
            raise BadValue(f"folder must be a folder, but {self.name} is a file. Choose another.")

    def has_shards(self) -> bool:
        return bool(self._shards() or staged_shards.committed(self._store, self._path))

    def address(self, name: str) -> str:
        return self._store.url(child(self._path, name))

    @contextlib.contextmanager
    def staged(self, names: list[str]) -> Iterator[list[Path]]:
        """Yields local files to write. They become the folder's shards if the block ends well."""
        store = self._store
        parent = tempfile.gettempdir() if store.is_remote else self._path
        remedy = "set TMPDIR to another folder" if store.is_remote else "pass another folder"
        with writing("The shards", parent, remedy):
            store.make_folder(self._path)
            with tempfile.TemporaryDirectory(prefix=".partial-", dir=parent) as scratch:
                # A store that refuses to be written should say so before the hours of work.
                self._put_empty(scratch, probe := child(self._path, Path(scratch).name + "-probe"))
                store.remove(probe)
                partials = [Path(scratch, f".{number}") for number in range(len(names))]
                yield partials
                self._finish()  # An earlier write may have been stopped.
                try:
                    self._commit(scratch, dict(zip(names, partials, strict=True)))
                    self._finish()
                except BaseException as error:
                    self._finish_after(error)
                    raise

    def _commit(self, scratch: str, partials: dict[str, Path]) -> None:
        store = self._store
        store.make_folder(self._staging)
        in_parallel(
            lambda name: store.upload(str(partials[name]), child(self._staging, name)),
            partials,
            store.is_remote,
        )
        self._put_empty(scratch, child(self._staging, COMMIT))

    def _finish(self) -> None:
        """Puts a committed set in its place, or discards shards that were never committed."""
        store = self._store
        if new := staged_shards.committed(store, self._path):
            visible = set(self._shards())
            in_parallel(store.remove, sorted(visible.difference(new)), store.is_remote)
            in_parallel(
                lambda path: store.move(path, child(self._path, os.path.basename(path))),
                [path for path in new if path not in visible],
                store.is_remote,
            )
        in_parallel(store.remove, files_in(store, self._staging), store.is_remote)
        if not store.is_remote and os.path.isdir(self._staging):
            os.rmdir(self._staging)

    def _finish_after(self, error: BaseException) -> None:
        try:
            self._finish()
        except (FeedError, OSError):
            error.add_note(
                f"Shards may be left in {self._store.name(self._staging)}: do not delete them. Our "
                f"readers find a whole set if you pass them {self.name}, but a glob may find only "
                "a part. The next write_shards tidies up."
            )

    def _shards(self) -> list[str]:
        return [*filter(staged_shards.is_shard, files_in(self._store, self._path))]

    def _put_empty(self, scratch: str, path: str) -> None:
        (empty := Path(scratch, ".empty")).touch()
        self._store.upload(str(empty), path)
