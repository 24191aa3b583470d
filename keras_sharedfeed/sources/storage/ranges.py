"""A remote file that can be read at any place."""

import errno
import io
import os
from typing import TYPE_CHECKING

from keras_sharedfeed.errors import FeedError
from keras_sharedfeed.sources.storage.store import Store

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer


class Ranges(io.RawIOBase):
    """Each read is one request.

    A failure is raised again at each `tell` and at the end of the `with` block, because a parser
    in between may take it for damage, and go on.
    """

    def __init__(self, store: Store, path: str, size: int) -> None:
        self._store, self._path, self._size, self._at = store, path, size, 0
        self._failure: FeedError | None = None

    def __exit__(self, *_: object) -> None:
        self.close()
        self._check()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._check()
        if (place := offset + (0, self._at, self._size)[whence]) < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._at = place
        return self._at

    def fetch(self, offset: int, size: int) -> bytes:
        """For any thread. `tell` follows roughly, for a progress bar."""
        self._at = offset
        return self._store.read(self._path, offset, min(size, self._size - offset))

    def readinto(self, buffer: "WriteableBuffer") -> int:
        self._check()
        view = memoryview(buffer).cast("B")
        if size := max(0, min(len(view), self._size - self._at)):
            try:
                view[:size] = self._store.read(self._path, self._at, size)
            except FeedError as error:
                self._failure = error
                raise
            self._at += size
        return size

    def readall(self) -> bytes:
        return self.read(max(0, self._size - self._at))

    def _check(self) -> None:
        if self._failure is not None:
            raise self._failure
