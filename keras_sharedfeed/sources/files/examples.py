"""`tf.train.Example` records to columns and back, without TensorFlow.

All records of a chunk are read in step, a field at a time, so that NumPy does the looping.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from keras_sharedfeed.batches.batch import Array

BYTES, FLOAT, INT = 1, 2, 3  # the fields of tf.train.Feature
_VARINT, _SIZED, _FIXED32 = 0, 2, 5  # wire types
_FEW = 16  # spans that are quicker to slice one by one than to gather


class Malformed(ValueError):
    pass


class Spans(NamedTuple):
    """Stretches of the buffer. `owner` numbers the larger stretch that each was found in."""

    owner: Array
    start: Array
    end: Array

    def where(self, which: Array) -> "Spans":
        return Spans(self.owner[which], self.start[which], self.end[which])


def decode(data: bytes, start: Array, end: Array) -> dict[str, Any]:
    """For each feature, an Arrow column with a list for each record. Raises `Malformed`."""
    buffer = np.frombuffer(data + bytes(16), np.uint8)
    features = _only(buffer, Spans(np.arange(len(start)), start, end), 1)
    entries = _only(buffer, features, 1)
    record = features.owner[entries.owner]
    parts, tags = _fields(buffer, entries)
    keys, values = parts.where(tags == 1 << 3 | _SIZED), parts.where(tags == 2 << 3 | _SIZED)
    names = _binary(buffer, keys).dictionary_encode()
    name_of = np.full(len(record), -1)
    name_of[keys.owner] = names.indices.to_numpy()
    lists, tags = _fields(buffer, values)
    entry = values.owner[lists.owner]
    owners, ids = Spans(record[entry], lists.start, lists.end), name_of[entry]
    columns = {}
    for number, name in enumerate(names.dictionary.to_pylist()):
        own = np.flatnonzero(ids == number)
        alike = own.size and (tags[own] == tags[own[0]]).all()  # quicker to see than by `unique`
        kinds = [int(tags[own[0]]) >> 3] if alike else np.unique(tags[own] >> 3).tolist()
        if len(kinds) > 1 or not set(kinds) <= {BYTES, FLOAT, INT}:
            raise Malformed(f"its feature {name!r} is not of the same kind in all records")
        if kinds:
            column = _column(buffer, owners.where(own), kinds[0], len(start))
            columns[name.decode(errors="replace")] = column
    return columns


def _column(buffer: Array, lists: Spans, kind: int, records: int) -> Any:
    items, _ = _fields(buffer, lists)
    if kind == BYTES:
        values, counts = _binary(buffer, items), np.ones(len(items.owner), np.int64)
    else:
        # Packed or not, the numbers of a list are its items' bytes end to end.
        raw, sizes = _joined(buffer, items), items.end - items.start
        if kind == FLOAT:
            if (sizes % 4).any():
                raise Malformed("a list of floats is cut short")
            values, counts = pa.array(raw.view("<f4")), sizes // 4
        else:
            numbers, ends = _varints(raw)
            values = pa.array(numbers)
            counts = np.diff(np.searchsorted(ends, np.cumsum(sizes)), prepend=0)
    lengths = np.bincount(lists.owner[items.owner], counts, records).astype(np.int64)
    return pa.LargeListArray.from_arrays(np.concatenate([[0], np.cumsum(lengths)]), values)


def _fields(buffer: Array, messages: Spans) -> tuple[Spans, Array]:
    """The payload of each field of these messages, in order, and its tag."""
    owner, at, end = np.arange(len(messages.start)), messages.start, messages.end
    rounds = []
    while True:
        if not (going := at < end).all():
            owner, at, end = owner[going], at[going], end[going]
        if not owner.size:
            break
        tag = buffer[at]
        size, after = _varint_at(buffer, at + 1)
        start, stop = after, after + size
        if not (sized := tag & 0x87 == _SIZED).all():
            if not (sized | (tag & 0x87 == _VARINT) | (tag & 0x87 == _FIXED32)).all():
                raise Malformed("it is not a protocol buffer")
            start = np.where(sized, start, at + 1)
            stop = np.where(sized, stop, np.where(tag & 7 == _VARINT, after, at + 5))
        if ((stop > end) | (stop < start)).any():
            raise Malformed("a field runs past its end")
        rounds.append((owner, start, stop, tag))
        at = stop
    if len(rounds) == 1:
        return Spans(*rounds[0][:3]), rounds[0][3]
    if not rounds:
        return Spans(owner, at, end), owner
    if len(rounds[0][0]) == len(rounds[-1][0]):
        *spans, tags = (np.stack(part, axis=1).ravel() for part in zip(*rounds, strict=True))
        return Spans(*spans), tags
    *spans, tags = (np.concatenate(part) for part in zip(*rounds, strict=True))
    order = np.argsort(spans[1], kind="stable")
    return Spans(*spans).where(order), tags[order]


def _only(buffer: Array, messages: Spans, number: int) -> Spans:
    spans, tags = _fields(buffer, messages)
    if (tags != number << 3 | _SIZED).any():
        raise Malformed("it has fields that a tf.train.Example does not")
    return spans


def _varint_at(buffer: Array, at: Array) -> tuple[Array, Array]:
    first = buffer[at]
    value, after = (first & 0x7F).astype(np.int64), at + 1
    going = np.flatnonzero(first >= 0x80)
    for shift in range(7, 70, 7):
        if not going.size:
            break
        byte = buffer[after[going]]
        value[going] |= (byte & 0x7F).astype(np.int64) << shift
        after[going] += 1
        going = going[byte >= 0x80]
    return value, after


def _varints(raw: Array) -> tuple[Array, Array]:
    """Numbers that lie end to end, and the place of each one's last byte."""
    ends = np.flatnonzero(raw < 0x80)
    if raw.size and raw[-1] >= 0x80:
        raise Malformed("a list of integers is cut short")
    return _varint_at(raw, np.concatenate([[0], ends[:-1] + 1])[: len(ends)])[0], ends


def _joined(buffer: Array, spans: Spans) -> Array:
    sizes = spans.end - spans.start
    if len(sizes) > _FEW and (sizes == sizes[0]).all() and sizes[0]:
        windows = np.ndarray(len(buffer) - sizes[0] + 1, f"V{sizes[0]}", buffer, strides=[1])
        return windows[spans.start].view(np.uint8)
    return np.frombuffer(_binary(buffer, spans).buffers()[2], np.uint8, int(sizes.sum()))


def _binary(buffer: Array, spans: Spans) -> Any:
    """Arrow does the copying: spans and gaps are one array, of which it takes every other."""
    offsets = np.concatenate([np.stack([spans.start, spans.end], axis=1).ravel(), [len(buffer)]])
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(buffer)]
    both = pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)
    return both.take(np.arange(0, len(offsets) - 1, 2))


def encode(features: Mapping[str, tuple[int, list[Any] | Array]]) -> bytes:
    """One record, from each feature's kind and values."""
    entries = []
    for name, (kind, values) in features.items():
        if kind == BYTES:
            items = b"".join(_sized(1, value) for value in values)
        elif kind == FLOAT:
            items = _sized(1, np.asarray(values, "<f4").tobytes())
        else:
            items = _sized(1, b"".join(map(_varint, values)))
        entries.append(_sized(1, _sized(1, name.encode()) + _sized(2, _sized(kind, items))))
    return _sized(1, b"".join(entries))


def _sized(number: int, payload: bytes) -> bytes:
    return bytes([number << 3 | _SIZED]) + _varint(len(payload)) + payload


def _varint(number: int) -> bytes:
    number, encoded = number & (2**64 - 1), bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)
