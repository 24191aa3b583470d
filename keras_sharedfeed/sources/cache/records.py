"""A value as one run of bytes: its arrays, a pickle that points into them, and where that starts.

Loading copies nothing, so a record that was read into fresh memory gives a value of its own.
"""

import contextlib
import functools
import io
import itertools
import operator
import pickle
import struct
import sys

import cloudpickle
import numpy as np

from keras_sharedfeed.batches.batch import ALIGNMENT, Array
from keras_sharedfeed.batches.composite import Foreign
from keras_sharedfeed.errors import BadType

_TAIL = struct.Struct("<Q?")  # where the pickle starts, and whether it holds only plain values
_WHOLE = pickle.PickleBuffer(bytearray(1))  # stands for the record in its own pickle
_is_inline = functools.partial(operator.is_not, _WHOLE)


def dump(value: object) -> memoryview:
    try:
        with contextlib.suppress(pickle.PicklingError, AttributeError):
            return _Pickler().record(value)
        return _ByValue().record(value)  # Its class has no name to be found by.
    except Exception as error:
        raise BadType(f"a cached sample must be picklable, but is not: {error}") from error


def load(record: memoryview) -> Foreign:
    start, _ = _TAIL.unpack_from(record, len(record) - _TAIL.size)
    return pickle.loads(record[start:], buffers=itertools.repeat(record))


def is_plain(record: memoryview) -> bool:
    """Whether it holds only arrays, numbers and text, in Python's own containers."""
    return bool(record[-1])


def empty(size: int) -> memoryview:
    return np.empty(size, np.uint8).data


class _Pickler(pickle.Pickler):
    def __init__(self) -> None:
        self._stream, self._end, self._is_plain = io.BytesIO(), 0, True
        self._arrays: list[tuple[int, Array]] = []
        super().__init__(self._stream, 5, buffer_callback=_is_inline)

    def record(self, value: object) -> memoryview:
        self.dump(value)
        tail = self._stream.getvalue() + _TAIL.pack(self._end, self._is_plain)
        record = empty(self._end + len(tail))
        for offset, array in self._arrays:
            np.ndarray(array.shape, array.dtype, record, offset)[...] = array
            end, gap = offset + array.nbytes, -array.nbytes % ALIGNMENT
            record[end : end + gap] = bytes(gap)
        record[self._end :] = tail
        return record

    def reducer_override(self, value: Foreign) -> Foreign:
        """Numbers load several times as fast this way as by their libraries' own."""
        kind = type(value)
        if kind is np.ndarray and value.dtype.kind in "fiub":
            self._arrays.append((offset := self._end, value))
            self._end += value.nbytes + -value.nbytes % ALIGNMENT
            return np.ndarray, (value.shape, value.dtype.str, _WHOLE, offset)
        if issubclass(kind, np.generic) and value.dtype.kind in "fiub" and value.itemsize <= 8:
            return kind, (value.item(),)
        self._is_plain = self._is_plain and kind is type  # such as that of an array
        if (torch := sys.modules.get("torch")) and kind is torch.Tensor:
            with contextlib.suppress(TypeError, RuntimeError):  # NumPy may have no such array.
                return torch.from_numpy, (value.numpy(),)
        return getattr(super(), "reducer_override", lambda _: NotImplemented)(value)


class _ByValue(_Pickler, cloudpickle.Pickler):  # type: ignore[misc]
    pass
