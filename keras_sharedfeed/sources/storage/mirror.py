"""A local file of the trainer's, as another machine sees it."""

from typing import IO

from keras_sharedfeed.sources.needs import Signature
from keras_sharedfeed.sources.storage.store import Stamp, Store


class Mirror(Store):
    """For one file. It is checked at its first use, since a producer may read few of many.

    While it is the trainer's file it has the trainer's stamp, by which its index knows it.
    """

    def __init__(self, signature: Signature, stamp: Stamp) -> None:
        self._signature, self._stamp = signature, stamp
        self._checked: Stamp | None = None  # its own, at that time

    def stamp(self, path: str) -> Stamp:
        self._check()
        own = super().stamp(path)
        return self._stamp if self._checked and own[:2] == self._checked[:2] else own

    def open(self, path: str, size: int | None) -> IO[bytes]:
        self._check()
        return super().open(path, size)

    def _check(self) -> None:
        if self._checked is None:
            self._signature.check()
            self._checked = super().stamp(self._signature.path)
