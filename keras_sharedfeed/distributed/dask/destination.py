"""Pickles for another machine, and notes the files and caches that the pickle needs there."""

import os
import sys
from collections.abc import Callable
from typing import cast

import numpy as np

from keras_sharedfeed.producers.pickles.data import Destination
from keras_sharedfeed.sources.needs import MachineBound, Needs, Reduced, portable_stamp, spot_checks
from keras_sharedfeed.sources.shared_list import Texts

_COLUMNS_SEARCHED = 64
_LIST_OF_FILES = 4  # If fewer of the sampled items name files, that may be chance.


class OtherMachine(Destination):
    """The destination of one pickle, on a machine that may not have this one's files."""

    is_far = True

    def __init__(self) -> None:
        self.needs, self._searched = Needs(), 0

    def identity(self, path: str) -> None:
        self.needs.files[os.path.abspath(path)] = portable_stamp(path)

    def reduce(self, value: object) -> Reduced | None:
        kind, tables = type(value), sys.modules.get("datasets.table")
        if issubclass(kind, MachineBound):  # `isinstance` would ask a proxy.
            return cast(MachineBound, value).reduce_elsewhere(self.needs)
        if tables and issubclass(kind, tables.MemoryMappedTable):  # It travels as a path.
            self.identity(vars(value)["path"])
        elif type(value) is Texts or (type(value) is np.ndarray and value.dtype.kind in "OU"):
            self.look_for_files(value.item, value.size)
        return None

    def look_for_files(self, item: Callable[[int], object], length: int) -> None:
        """Notes the files that a column of the user's names, since their code may open them."""
        self._searched += length >= _LIST_OF_FILES
        found = spot_checks(item, length) if self._searched <= _COLUMNS_SEARCHED else {}
        self.needs.named |= found if len(found) >= _LIST_OF_FILES else {}
