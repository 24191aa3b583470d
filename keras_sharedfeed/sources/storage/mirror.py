"""A local file of the trainer's, as another machine sees it."""

from typing import IO

from keras_sharedfeed.sources.needs import check_copy
from keras_sharedfeed.sources.storage.store import Store
from keras_sharedfeed.system.files import Stamp


class Mirror(Store):
    """For one file. It is checked at its first use, since a producer may read few of many.

    While it is the trainer's file it has the trainer's stamp, by which its index knows it.
    """

    def __init__(self, path: str, portable: Stamp, stamp: Stamp) -> None:
        self._path, self._portable, self._stamp = path, portable, stamp
        self._checked: Stamp | None = None  # its own, at that time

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
