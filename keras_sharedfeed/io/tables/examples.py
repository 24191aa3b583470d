"""`tf.train.Example` records to columns and back, without TensorFlow.

All records of a chunk are read in step, a field at a time, so that NumPy does the looping. A
feature is then given the dtype and the shape that it was declared with.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keras_sharedfeed.batches.batch import Array
from keras_sharedfeed.batches.collate import as_objects
from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.io.tables import arrow_columns
from keras_sharedfeed.io.tables.arrow_columns import ColumnProfile

BYTES, FLOAT, INT = 1, 2, 3  # These are the fields of tf.train.Feature.
_VARINT, _SIZED, _FIXED32 = 0, 2, 5  # These are protobuf's wire types.
_FIRST, _SECOND = 1 << 3 | _SIZED, 2 << 3 | _SIZED  # These are the tags of two fields.
_MANY = 128  # More records than this are quicker to read together than one by one.
_FEW = 16  # So few spans are quicker to slice one by one than to gather.

Spec: TypeAlias = Any  # TensorFlow's cannot be named without importing it

_TEXT = {"U": "str", "S": "bytes"}
_FITS = {"bytes": "US", "float32": "f", "int64": "biuf"}


class Malformed(ValueError):
    """The bytes are not a `tf.train.Example`."""


class Spans(NamedTuple):
    """Stretches of the buffer. `owner` numbers the larger stretch that each was found in."""

    owner: Array
    start: Array
    end: Array

    def where(self, which: Array) -> "Spans":
        return Spans(self.owner[which], self.start[which], self.end[which])


class Features:
    """The features of some records, or the `wanted` ones. Raises `Malformed`.

    Each array of this class has an element for each feature of each record.
    """

    def __init__(
        self, data: bytes, start: Array, end: Array, wanted: Callable[[str], bool] | None = None
    ) -> None:
        self.records = len(start)
        self._buffer = buffer = np.frombuffer(data := data + bytes(16), np.uint8)
        parts, tags = _fields(buffer, Spans(np.arange(len(start)), start, end))
        if ((tags != _FIRST) & (tags != _SECOND)).any():
            raise Malformed("it has fields that a tf.train.Example does not")
        # The second field holds a SequenceExample's feature lists.
        self.has_sequences = bool((tags == _SECOND).any())
        record, keys, lists, kind = _entries(data, buffer, parts.where(tags == _FIRST))
        self.names, name = _named(buffer, keys, len(start))
        places = record * len(self.names) + name
        kept = (is_last := _last_of_each(places)).copy()
        if not kind.all():
            kept[:] = kind > 0
            kept[kept] = _last_of_each(places[kept])
        self._is_cleared = ~is_last  # A later entry without a list has cleared these.
        if wanted and not all(is_wanted := [*map(wanted, self.names)]):
            kept &= np.take(is_wanted, name)
        if not kept.all():
            record, name, kind, lists = record[kept], name[kept], kind[kept], lists.where(kept)
            self._is_cleared = self._is_cleared[kept]
        # Each name has a kind, which is 0 if it has no list.
        self.kinds = np.zeros(len(self.names), np.uint8)
        self.kinds[name] = kind
        if (self.kinds.take(name) != kind).any():
            raise Malformed("a feature is not of the same kind in all records")
        self._record, self._name, self._lists = record, name, lists
        self._own = {own: np.flatnonzero(kind == own) for own in {*self.kinds.tolist()} - {0}}

    def lengths(self) -> tuple[Array, Array]:
        """Returns the fewest and the most values that a record has, for each name."""
        least, most = np.full((2, len(self.names)), [[self._buffer.size], [0]])
        for kind, own in self._own.items():
            names, (_, lengths) = self._name.take(own), self._values(kind, own, counts_only=True)
            np.minimum.at(least, names, lengths)
            np.maximum.at(most, names, lengths)
        return least * (np.bincount(self._name, minlength=len(least)) == self.records), most

    def lists(self, names: list[str], *, sparse: bool) -> pa.Array:
        """Returns a list for each record, for one name after the other. They must be of one kind.

        For TensorFlow, an entry without a list clears a `sparse` feature, and no other.
        """
        numbers = {name: number for number, name in enumerate(names)}
        place = np.array([numbers.get(name, -1) for name in self.names], np.int64).take(self._name)
        own = np.flatnonzero((place >= 0) & ~(self._is_cleared & sparse))
        if not own.size:
            return pa.nulls(len(names) * self.records)
        values, lengths = self._values(self.kinds[self._name[own[0]]], own)
        order = np.full(len(names) * self.records, len(own))  # The last place holds an empty list.
        order[place.take(own) * self.records + self._record.take(own)] = np.arange(len(own))
        if len(own) == len(order) and (lengths == 1).all():
            return pa.LargeListArray.from_arrays(np.arange(len(own) + 1), values.take(order))
        offsets = np.concatenate([[0], np.cumsum(lengths), [len(values)]])
        return pa.LargeListArray.from_arrays(offsets, values).take(order)

    def _values(self, kind: int, own: Array, counts_only: bool = False) -> tuple[pa.Array, Array]:
        """Returns the values of some lists end to end, and the length of each list."""
        buffer, values = self._buffer, None
        items, _ = _fields(
            buffer, Spans(own, self._lists.start.take(own), self._lists.end.take(own))
        )
        sizes = items.end - items.start
        # Packed or not, the numbers of a list are its items' bytes end to end.
        if kind == BYTES:
            values, counts = None if counts_only else _binary(buffer, items), np.ones_like(sizes)
        elif kind == FLOAT:
            if (sizes & 3).any():
                raise Malformed("a list of floats is cut short")
            values, counts = None if counts_only else _joined(buffer, items).view("<f4"), sizes >> 2
        else:
            if ((buffer.take(items.end - 1) >= 0x80) & (sizes > 0)).any():
                raise Malformed("a list of integers is cut short")
            ends = np.flatnonzero((raw := _joined(buffer, items)) < 0x80)
            counts = np.ones_like(sizes)
            if len(ends) != len(sizes) or not sizes.all():
                counts = np.diff(np.searchsorted(ends, np.cumsum(sizes)), prepend=0)
            if not counts_only:
                values = _varint_at(raw, np.concatenate([[0], ends[:-1] + 1])[: len(ends)])[0]
        lengths = counts
        if len(counts) != len(own) or not (items.owner[1:] > items.owner[:-1]).all():
            lengths = np.bincount(items.owner, counts, len(own)).astype(np.int64)
        return pa.array(values) if isinstance(values, np.ndarray) else values, lengths


def _entries(data: bytes, buffer: Array, maps: Spans) -> tuple[Array, Spans, Spans, Array]:
    """Returns, for each entry of these maps, its record, its key, its list and that list's kind."""
    entries, tags = _fields(buffer, maps) if len(maps.owner) > _MANY else _one_by_one(data, maps)
    if (tags != _FIRST).any():
        raise Malformed("it has fields that a tf.train.Example does not")
    keys, values = _member(buffer, entries, [_FIRST], [_SECOND])
    (lists,) = _member(buffer, values, [kind << 3 | _SIZED for kind in (BYTES, FLOAT, INT)])
    return maps.owner.take(entries.owner), keys, lists, lists.owner >> 3


def _named(buffer: Array, keys: Spans, records: int) -> tuple[list[str], Array]:
    """Returns the distinct keys, and each key's number. Mostly, all records have the same keys."""
    sizes, repeats = keys.end - keys.start, 1
    if records > _MANY and sizes.size and not sizes.size % records:
        table, starts = sizes.reshape(records, -1), keys.start.reshape(records, -1)
        words = np.ndarray(len(buffer) - 7, "<u8", buffer, strides=[1])

        def is_alike(at: int) -> bool:
            masks = [(1 << 8 * min(8, max(0, size - at))) - 1 for size in table[0].tolist()]
            found = words[np.minimum(starts + at, len(words) - 1) if at else starts]
            return not ((found ^ found[0]) & np.array(masks, np.uint64)).any()

        if (table == table[0]).all() and all(map(is_alike, range(0, table[0].max(), 8))):
            keys, repeats = keys.where(np.arange(table.shape[1])), records
    coded = _binary(buffer, keys).dictionary_encode()
    names = [name.decode(errors="replace") for name in coded.dictionary.to_pylist()]
    return names, np.tile(coded.indices.to_numpy().astype(np.int64), repeats)


def _member(buffer: Array, messages: Spans, *members: list[int]) -> list[Spans]:
    """Returns each member's last field in each message. Its `owner` is the tag, or else 0."""
    at, usual = messages.start, []
    for tags in members:  # Members are nearly always written once each, and in order.
        tag = buffer.take(at, mode="clip")
        size, start = _size_after(buffer, at)
        at = start + size
        if not ((start <= at) & (at <= messages.end) & _among(tag, tags)).all():
            break
        usual.append(Spans(tag, start, at))
    if len(usual) == len(members) and (at == messages.end).all():
        return usual
    fields, found = _fields(buffer, messages)
    if not _among(found, [tag for tags in members for tag in tags]).all():
        raise Malformed("it has fields that a tf.train.Example does not")
    spans = []
    for tags in members:
        table, own = np.tile(messages.start, (3, 1)), _among(found, tags)
        table[0] = 0
        table[:, fields.owner[own]] = found[own], fields.start[own], fields.end[own]
        spans.append(Spans(*table))
    return spans


def _among(found: Array, tags: list[int]) -> Array:
    return np.asarray(functools.reduce(np.logical_or, (found == tag for tag in tags)))


def _last_of_each(numbers: Array) -> Array:
    """Which are not repeated later. Of joined Examples, the last to have a feature gives it."""
    is_last = np.ones(len(numbers), bool)
    if (numbers[1:] > numbers[:-1]).all():
        return is_last
    is_dense = numbers.max(initial=0) < 4 * len(numbers)
    if not is_dense or np.bincount(numbers).max() > 1:
        order = np.argsort(numbers, kind="stable")
        is_last[order[:-1]] = np.diff(numbers[order]) != 0
    return is_last


def _one_by_one(data: bytes, messages: Spans) -> tuple[Spans, Array]:
    """Works like `_fields` if all fields have a size. For few messages, this loop is quicker."""
    found, counts = list[int](), []
    for at, end in zip(messages.start.tolist(), messages.end.tolist(), strict=True):
        while at < end:
            found.append(at)
            size, at, shift = data[at + 1], at + 2, 7
            while size >> shift and shift < 63:
                size, at, shift = size ^ 1 << shift | data[at] << shift, at + 1, shift + 7
            at += size
        if at > end:
            raise Malformed("a field runs past its end")
        counts.append(len(found))
    buffer, places = np.frombuffer(data, np.uint8), np.array(found, np.int64)
    sizes, start = _size_after(buffer, places)
    owner = np.searchsorted(counts, np.arange(len(found)), "right")
    return Spans(owner, start, start + sizes), buffer.take(places)


def _fields(buffer: Array, messages: Spans) -> tuple[Spans, Array]:
    """Returns the payload of each field of these messages, in order, and its tag."""
    owner, at, end = np.arange(len(messages.start)), messages.start, messages.end
    rounds = []
    while True:
        if not (going := at < end).all():
            owner, at, end = owner[going], at[going], end[going]
        if not owner.size:
            break
        tag = buffer.take(at)
        size, after = _size_after(buffer, at)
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
    if len(rounds[0][0]) == len(rounds[-1][0]):  # The messages have equally many fields.
        *spans, tags = (np.stack(part, axis=1).ravel() for part in zip(*rounds, strict=True))
        return Spans(*spans), tags
    *spans, tags = (np.concatenate(part) for part in zip(*rounds, strict=True))
    order = np.argsort(spans[1], kind="stable")
    return Spans(*spans).where(order), tags[order]


def _size_after(buffer: Array, tags: Array) -> tuple[Array, Array]:
    """Returns the number that follows each tag, and where it ends."""
    size = buffer[1:].take(tags, mode="clip")
    return (size, tags + 2) if size.max(initial=0) < 0x80 else _varint_at(buffer, tags + 1)


def _varint_at(buffer: Array, at: Array) -> tuple[Array, Array]:
    first = buffer.take(at, mode="clip")
    value, after = (first & 0x7F).astype(np.int64), at + 1
    going = np.flatnonzero(first >= 0x80)
    for shift in range(7, 70, 7):
        if not going.size:
            break
        byte = buffer.take(after[going], mode="clip")
        value[going] |= (byte & 0x7F).astype(np.int64) << shift
        after[going] += 1
        going = going[byte >= 0x80]
    return value, after


def _joined(buffer: Array, spans: Spans) -> Array:
    sizes = spans.end - spans.start
    if len(sizes) > _FEW and (sizes == sizes[0]).all() and sizes[0]:
        windows = np.ndarray(len(buffer) - sizes[0] + 1, f"V{sizes[0]}", buffer, strides=[1])
        return windows[spans.start].view(np.uint8)
    return np.frombuffer(_binary(buffer, spans).buffers()[2], np.uint8, int(sizes.sum()))


def _binary(buffer: Array, spans: Spans) -> pa.Array:
    """Arrow does the copying: spans and gaps are one array, of which it takes every other."""
    offsets = np.full(2 * len(spans.start) + 1, len(buffer))
    offsets[:-1:2], offsets[1::2] = spans.start, spans.end
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(buffer)]
    both = pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)
    return pc.take(both, np.arange(0, len(offsets) - 1, 2), boundscheck=False)


def encode(features: Mapping[str, tuple[int, list[Any] | Array]]) -> bytes:
    """Returns one record, made of each feature's kind and values."""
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


class Feature(NamedTuple):
    """How the values of one feature become an array."""

    stored: str  # This is the dtype in the file.
    dtype: str
    shape: tuple[int, ...]  # This is the shape of a record's values, or of each step of a sequence.
    is_sequence: bool = False
    # These are the values of a record that lacks it, or a sequence's padding.
    default: tuple[object, ...] | None = None

    @property
    def is_sparse(self) -> bool:
        return self.is_sequence and self.default is None

    def block(self, lists: pa.Array, keys: list[str], path: str) -> Array:
        """Makes one array from a list for each record, for one key after the other."""
        profile, size = ColumnProfile(self.stored, [], False), math.prod(self.shape)
        is_absent = pa.types.is_null(lists.type)
        lengths = np.zeros(len(lists), int) if is_absent else np.diff(lists.offsets.to_numpy())
        values = arrow_columns.to_numpy(lists[:0] if is_absent else pc.list_flatten(lists), profile)
        rows = len(lists) // len(keys)
        if self.dtype != self.stored:
            values, exact = values.astype(self.dtype), values
            if values.dtype.kind != "f" and (wrong := np.flatnonzero(values != exact)).size:
                key = keys[np.cumsum(lengths).searchsorted(wrong[0], "right") // rows]
                raise BadValue(
                    f"Feature {key!r} is declared as {self.dtype}, but {path} holds "
                    f"{exact[wrong[0]]} in it. Declare a wider type."
                )
        misfits = lengths % max(size, 1) if self.is_sequence else lengths * (lengths != size)
        if (wrong := np.flatnonzero(misfits)).size:
            raise BadValue(
                f"Feature {keys[wrong[0] // rows]!r} is declared with the shape {self.shape}, but "
                f"a record of {path} holds {lengths[wrong[0]]} values in it. Mend the declaration."
            )
        if self.is_sequence:
            steps, ends = values.reshape(-1, *self.shape), (np.cumsum(lengths) // size).tolist()
            parts = [*map(steps.__getitem__, map(slice, [0, *ends], ends))]
            return as_objects(parts).reshape(len(keys), rows)
        if len(values) < len(lists) * size:
            present, values = values, np.empty((len(lists), size), values.dtype)
            values[:] = np.array(self.default, values.dtype)
            values[lengths > 0] = present.reshape(-1, size)
        return values.reshape(len(keys), rows, *self.shape)


def needs_no_values(spec: Spec) -> bool:
    """Whether it says what a record gives that lacks the feature."""
    is_fixed = type(spec).__name__ == "FixedLenFeature"
    return spec.default_value is not None if is_fixed else hasattr(spec, "_fields")


def declare(key: str, profile: ColumnProfile, spec: Spec) -> Feature:
    (length,) = profile.shape
    is_sequence = profile.is_ragged
    shape: tuple[int, ...] = () if length == 1 or is_sequence else (length,)
    if spec is None:
        return Feature(profile.delivered, profile.delivered, shape, is_sequence)
    dtype, default, form = spec, getattr(spec, "default_value", None), type(spec).__name__
    if hasattr(spec, "_fields"):  # TensorFlow's
        if form == "SparseFeature" or getattr(spec, "partitions", None):
            raise BadValue(f"Feature {key!r} is put together from others. Declare each of those.")
        dtype, shape = spec.dtype.name.replace("string", "bytes"), getattr(spec, "shape", ())
        is_sequence = form != "FixedLenFeature"
        if form == "FixedLenSequenceFeature" and default is None:
            default = b"" if dtype == "bytes" else 0
    elif isinstance(spec, tuple):
        dtype, shape = spec
        shape, is_sequence = () if shape is None else shape, shape is None
    try:
        kind, shape = np.dtype(dtype).kind, np.empty(shape, "V0").shape
    except (TypeError, ValueError):
        raise BadValue(
            f"Feature {key!r} must be declared as a dtype or (dtype, shape), not {spec!r}."
        ) from None
    may_lack = default is not None and (profile.is_ragged or not length)
    if kind not in _FITS.get(profile.dtype, kind) or not (
        is_sequence or may_lack or length == math.prod(shape)
    ):
        held = "a varying number of" if profile.is_ragged else length
        raise BadValue(
            f"Feature {key!r} is declared as {spec!r}, but records hold {held} {profile.dtype} "
            "values. Mend the declaration, or give it a default."
        )
    name = _TEXT.get(kind) or np.dtype(dtype).name
    stored = name if kind in "US" or profile.dtype == "null" else profile.dtype
    if default is not None:
        values = np.array(default, object if kind == "S" else name).ravel().tolist()
        default = tuple(value.encode() if isinstance(value, str) else value for value in values)
    return Feature(stored, name, shape, is_sequence, default)
