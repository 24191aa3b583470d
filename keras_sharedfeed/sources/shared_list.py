"""Packs a long list of strings, numbers or tuples of them into arrays that processes can share.

As Python objects, each producer would need its own copy, at over a hundred bytes a path.
"""

import functools
import operator
import pathlib
from collections import UserList
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from keras_sharedfeed.batches.batch import Array

LONG = 20_000  # A list of fewer items costs a producer little memory.


class _Column(Protocol):
    """Gives the list's items by index, as a NumPy array, `Texts` and `_Tuples` do."""

    def item(self, index: int, /) -> Any: ...


class Texts:
    """Holds strings, bytes or paths as one array of bytes, and one array of where each ends."""

    def __init__(self, values: list[Any], kind: type) -> None:
        texts: list[Any] = values if kind in (str, bytes) else [*map(str, values)]
        if kind is not bytes and (joined := "".join(texts)).isascii():
            data = joined.encode()
        else:
            texts = (
                texts if kind is bytes else [text.encode(errors="surrogatepass") for text in texts]
            )
            data = b"".join(texts)
        self._kind, self._data = kind, np.frombuffer(data, np.uint8)
        self._ends = np.zeros(len(texts) + 1, np.int64)
        np.cumsum(np.fromiter(map(len, texts), np.int64, len(texts)), out=self._ends[1:])

    @property
    def size(self) -> int:
        return len(self._ends) - 1

    def item(self, index: int) -> Any:
        data = self._data[self._ends.item(index) : self._ends.item(index + 1)].tobytes()
        return data if self._kind is bytes else self._kind(data.decode(errors="surrogatepass"))


class _Tuples:
    """Holds tuples of one length, as a column for each of their places."""

    def __init__(self, columns: list[_Column]) -> None:
        self._columns = columns

    def item(self, index: int) -> Any:
        return tuple([column.item(index) for column in self._columns])


class SharedList(UserList[Any]):
    """Reads like the list that was packed. Any other use, such as a change, unpacks it for good."""

    def __init__(self, column: _Column, length: int) -> None:
        self._column, self._length = column, length

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # This makes `isinstance` hold, and makes the methods of `UserList` return real lists.
        return list

    @functools.cached_property
    def data(self) -> list[Any]:  # type: ignore[override]
        return [*map(self._column.item, range(self._length))]

    def __len__(self) -> int:
        return len(self.data) if "data" in self.__dict__ else self._length

    def __getitem__(self, index: Any) -> Any:
        if "data" in self.__dict__:
            return self.data[index]
        places = range(self._length)[index]
        return (
            self._column.item(places) if type(places) is int else [*map(self._column.item, places)]
        )

    def __iter__(self) -> Iterator[Any]:
        return (
            iter(self.data)
            if "data" in self.__dict__
            else map(self._column.item, range(self._length))
        )

    def __copy__(self) -> list[Any]:  # type: ignore[override]
        return list(self)

    def __reduce_ex__(self, protocol: object) -> Any:
        if "data" in self.__dict__:
            return list, (self.data,)
        return SharedList, (self._column, self._length)


def shared(values: list[Any]) -> SharedList | None:
    """Returns the list packed, or None unless it is long and all of one kind that cannot change."""
    column = _column(values) if len(values) >= LONG else None
    return None if column is None else SharedList(column, len(values))


def _column(values: list[Any]) -> _Column | None:
    kind, *others = set(map(type, values))
    if others:
        return None
    if kind in (str, bytes, pathlib.PosixPath, pathlib.PurePosixPath):
        return Texts(values, kind)
    if kind in (float, bool) or (kind is int and -(2**63) <= min(values) <= max(values) < 2**63):
        numbers: Array = np.array(values, kind)
        return numbers
    if kind is not tuple or len(widths := set(map(len, values))) > 1:
        return None
    columns = [_column([*map(operator.itemgetter(n), values)]) for n in range(widths.pop())]
    packed = [column for column in columns if column is not None]
    return _Tuples(packed) if len(packed) == len(columns) else None
