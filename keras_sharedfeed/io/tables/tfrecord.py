"""`read_tfrecord`: TFRecord files, of `tf.train.Example`s or of raw records.

A file holds a length, its checksum, the data, and its checksum, over and over. Its index says which
records are good, and which features they have.
"""

import functools
import re
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import IO

import google_crc32c
import numpy as np

from keras_sharedfeed.batches.batch import Allocate, Array, Batch
from keras_sharedfeed.batches.collate import as_objects, write_rows
from keras_sharedfeed.errors import BadValue, megabytes
from keras_sharedfeed.io.storage.paths import Paths, StorageOptions
from keras_sharedfeed.io.tables.arrow_columns import VARIES, ColumnProfile, widened
from keras_sharedfeed.io.tables.content import CHUNK_BYTES, Content
from keras_sharedfeed.io.tables.examples import (
    Features,
    Malformed,
    Spec,
    declare,
    needs_no_values,
)
from keras_sharedfeed.io.tables.folders import find_files, partitions
from keras_sharedfeed.io.tables.index import Chunk, Facts, Index, Scan, ScannedChunk, ScanTask
from keras_sharedfeed.io.tables.indexing import index_files
from keras_sharedfeed.io.tables.table import (
    Decoded,
    Names,
    Selection,
    Table,
    folded,
    listed,
    spelt,
    wanted,
)
from keras_sharedfeed.sources.source import Source

RECORD_LIMIT = 256 * 10**6
HEAD, TAIL = 12, 4
_MASK = 0xA282EAD8
_HEAD, _TAIL = struct.Struct("<QI"), struct.Struct("<I")
_LENGTH_END = re.compile(rb"\0\0\0\0(?!\0\0\0\0)")  # Its checksum follows, and is not zero.

EMPTY = ColumnProfile("null", [0], False)
_DTYPES = "null", "bytes", "float32", "int64"  # A feature's kind is its place here.
_GOOD, _CHECKSUM, _MALFORMED, _UNFRAMED = range(4)
_REASONS = {
    _CHECKSUM: "the record fails its checksum",
    _MALFORMED: "the record is not a tf.train.Example like the others (raw=True reads any)",
    _UNFRAMED: "the record is cut short, or its length fails its checksum",
}


def checksum(data: bytes) -> int:
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + _MASK) & 0xFFFFFFFF


def frame(data: bytes) -> bytes:
    size = len(data).to_bytes(8, "little")
    return b"".join([size, _TAIL.pack(checksum(size)), data, _TAIL.pack(checksum(data))])


def _is_head(data: bytes, at: int = 0) -> bool:
    return len(data) >= at + HEAD and _HEAD.unpack_from(data, at)[1] == checksum(data[at : at + 8])


def _segments(path: str, file: IO[bytes]) -> Iterator[tuple[int, bytes, list[int]]]:
    """Yields the offset and the bytes of some whole records, and the length of each one's data.

    A stretch in which no record can be found has only its offset.
    """
    data, offset, wanted = b"", 0, 0
    # Many records have the same head, so the length of each that has passed its check is kept.
    heads: dict[bytes, int] = {}
    while (more := file.read(max(CHUNK_BYTES, wanted - len(data)))) or data:
        data += more
        lengths: list[int] = []
        at, lost = 0, False
        while (length := heads.get(head := data[at : at + HEAD])) is not None or len(head) == HEAD:
            if length is None:
                if lost := not _is_head(head):
                    break
                heads = heads if len(heads) < 4096 else {}
                length = heads[head] = _length(path, offset + at, head)
            if at + (wanted := HEAD + length + TAIL) > len(data):
                break
            lengths.append(length)
            at += wanted
        if lengths:
            yield offset, data[:at], lengths
            data, offset = data[at:], offset + at
        if data and (lost or not more):
            yield offset, b"", []
            skipped, data = _next_head(file, data)
            offset, wanted = offset + skipped, 0


def _failing(data: bytes, start: Array, end: Array) -> Array:
    """Tells which of these records' data fail their checksums."""
    parts = map(data.__getitem__, map(slice, start.tolist(), end.tolist()))
    crc = np.fromiter(map(google_crc32c.value, parts), np.uint32, len(start))
    stored = np.ndarray(len(data) - TAIL + 1, "<u4", data, strides=[1])[end]
    return np.flatnonzero((crc >> 15 | crc << 17) + np.uint32(_MASK) != stored)


def _length(path: str, offset: int, head: bytes) -> int:
    if (length := int.from_bytes(head[:8], "little")) > RECORD_LIMIT:
        raise BadValue(
            f"A record may take {megabytes(RECORD_LIMIT)}, but the one at offset {offset} of "
            f"{path} takes {megabytes(length)}. Write smaller ones."
        )
    return length


def _next_head(file: IO[bytes], data: bytes) -> tuple[int, bytes]:
    """Finds the next record by the four zeros that end its length.

    Returns how far on it starts, and the bytes from there.
    """
    skipped, at = 0, 5
    while True:
        while (end := _LENGTH_END.search(data, at)) and (at := end.start()) + 8 <= len(data):
            if at >= 4 and _is_head(data, at - 4):
                return skipped + at - 4, data[at - 4 :]
            at += 1
        if not (more := file.read(CHUNK_BYTES)):
            return skipped + len(data), b""
        cut = max(1, len(data) - HEAD)
        skipped, data, at = skipped + cut, data[cut:] + more, 4


@dataclass
class RecordScan(Scan):
    """Indexes a TFRecord file."""

    raw: bool
    wanted: list[str] | None

    def is_plain(self, start: bytes) -> bool:
        return _is_head(start)

    def tasks(self, content: Content, facts: Facts) -> Iterator[ScanTask]:
        for segment in _segments(content.name, content.stream):
            yield functools.partial(self._scan_chunk, content.name, content.in_place, *segment)

    def merge(self, facts: Facts, found: Facts) -> None:
        facts["has_sequences"] = facts.get("has_sequences") or found.get("has_sequences")
        if (own := found.get("features")) is not None and own != facts.get("latest"):
            rows = zip(*own, strict=True)
            new = {key: ColumnProfile(_DTYPES[kind], [length], False) for key, kind, length in rows}
            facts.update(
                profiles=widened(facts.get("profiles"), new, EMPTY, ColumnProfile.merge), latest=own
            )

    def _scan_chunk(
        self, name: str, in_place: bool, offset: int, data: bytes, lengths: list[int]
    ) -> ScannedChunk:
        """The notes hold each record's length and verdict. A stretch with none counts as one."""
        notes = np.array([lengths or [0], [_GOOD] * len(lengths) or [_UNFRAMED]], np.int64)
        start, end = _bounds(notes[0])
        if lengths:
            notes[1, _failing(data, start, end)] = _CHECKSUM
        found = {} if self.raw else self._examine(data, start, end, notes[1])
        found["damage"] = next(iter(_damage(name, offset, start, notes[1])), None)
        chunk = Chunk(len(start), offset, spooled=int(bool(data) and not in_place), origin=offset)
        return ScannedChunk(chunk, found, data, notes.tobytes())

    def _examine(self, data: bytes, start: Array, end: Array, verdicts: Array) -> Facts:
        """Profiles the good records. Those that cannot be read with them get their verdict."""
        asked = {*(self.wanted or ())}
        wanted = (lambda name: folded(name) in asked) if asked else None

        def read(some: Array) -> Facts:
            features = Features(data, start[some], end[some], wanted)
            least, most = features.lengths()
            order = sorted(range(len(least)), key=features.names.__getitem__)
            lengths = np.where(least == most, least, VARIES)[order].tolist()
            own = [sorted(features.names), features.kinds[order].tolist(), lengths]
            return {"features": own if len(some) else None, "has_sequences": features.has_sequences}

        def sift(taken: Array, rest: Array) -> Array:
            try:
                read(both := np.concatenate([taken, rest]))
            except Malformed:
                if len(rest) == 1:
                    verdicts[rest] = _MALFORMED
                    return taken
                return sift(sift(taken, rest[: len(rest) // 2]), rest[len(rest) // 2 :])
            return both

        good = np.flatnonzero(verdicts == _GOOD)
        try:
            return read(good)
        except Malformed:
            return read(sift(good[:0], good))


def _good_records(index: Index, chunk: Chunk) -> tuple[Array, Array, list[str]]:
    """Where they lie, and what is wrong with the others. The chunk's checksum vouches for them."""
    lengths, verdicts = np.frombuffer(index.blob(chunk.extra), np.int64).reshape(2, -1)
    start, end = _bounds(lengths)
    good = verdicts == _GOOD
    return start[good], end[good], _damage(index.name, chunk.origin, start, verdicts)


def _bounds(lengths: Array) -> tuple[Array, Array]:
    end = np.cumsum(lengths + HEAD + TAIL) - TAIL
    return end - lengths, end


def _damage(path: str, origin: int, start: Array, verdicts: Array) -> list[str]:
    bad = np.flatnonzero(verdicts)
    offsets = origin + start - HEAD
    return [f"{path}, offset {offsets[n]}: {_REASONS[verdicts[n]]}" for n in bad]


def read_tfrecord(
    paths: Paths,
    *,
    label: Names = None,
    columns: Names = None,
    features: Mapping[str, Spec] | None = None,
    raw: bool = False,
    storage_options: StorageOptions = None,
) -> Source:
    """Reads TFRecord files of any size, plain or compressed, as a source for `SharedQueueDataset`.

    ```python
    rows = sf.read_tfrecord("shards/", label="label", features={"image": ("uint8", (8, 8))})
    ```

    A sample is a dict of features, or `(features, label)`. One that has one value in every record
    is a scalar; one whose length varies needs the dataset's `pad_value`. Checksums are checked.

    Args:
        paths: A path, a URL, a glob, a folder, or a list of them.
        label: The feature to predict, or a list of them.
        columns: The features to read. None: those declared, or else all.
        features: Declares features, each as a dtype (`str` decodes UTF-8), a `(dtype, shape)`, or
            a `FixedLenFeature`, `FixedLenSequenceFeature` or `VarLenFeature` of `tf.io`.
        raw: Give each record's bytes, whatever they are.
        storage_options: For fsspec, if `paths` are URLs: keys, an endpoint, headers.
    """
    if raw and (label or columns or features):
        raise BadValue("raw=True gives whole records. Drop label, columns and features.")
    files, declared = find_files(paths, storage_options, "tfrecord"), features or {}
    if columns is None and not declared.keys() <= set(listed(label)):
        columns = list(declared)
    indexes = index_files(files, RecordScan(raw, wanted(label, columns)))
    if raw:
        return RawRecords(indexes)
    return Examples(indexes, label, columns, declared)


class RawRecords(Table):
    """The source that `read_tfrecord` returns with `raw=True`."""

    def _decode(self, file: int, chunk: Chunk, data: bytes) -> Decoded:
        start, end, damage = _good_records(self._indexes[file], chunk)
        return Decoded([as_objects([*map(data.__getitem__, map(slice, start, end))])[None]], damage)


class Examples(Table):
    """The source that `read_tfrecord` returns for `tf.train.Example`s."""

    def __init__(
        self, indexes: list[Index], label: Names, columns: Names, declared: Mapping[str, Spec]
    ) -> None:
        found = [index.facts["profiles"] for index in indexes if "profiles" in index.facts]
        path, keys = indexes[0].name, {key for own in found for key in own}
        known = {*map(folded, keys)}
        keys |= {
            k for k, spec in declared.items() if needs_no_values(spec) and folded(k) not in known
        }
        if not found or not keys:
            damage = next(filter(None, (index.facts.get("damage") for index in indexes)), None)
            raise BadValue(f"{damage or f'{path} has no features (raw=True reads any record)'}.")
        if columns is None:
            _check_nothing_is_left_out(indexes)
            # A feature that never has a list has no dtype either, and is read only on request.
            typed = {k for own in found for k, profile in own.items() if profile[0] != "null"}
            columns = sorted(typed) or None
        specs = dict(zip(spelt(declared, sorted(keys), path), declared.values(), strict=True))
        selection = Selection([(path, sorted(keys))], label, columns)
        features = []
        for key in selection.names:
            profile = functools.reduce(
                ColumnProfile.merge, (ColumnProfile(*f.get(key, EMPTY)) for f in found)
            )
            profile.check(key)
            features.append(declare(key, profile, specs.get(key)))
        super().__init__(indexes, selection, features, any(f.is_sparse for f in features))
        self._features = [features[group[0]] for group in self._groups]
        self._keys = [[selection.names[number] for number in group] for group in self._groups]
        self._fills = [f.default[0] if f.is_sequence and f.default else None for f in features]

    def gather(self, indices: Array, allocate: Allocate) -> Batch | None:
        """A `FixedLenSequenceFeature` is padded with its default, as TensorFlow pads it."""
        batch = super().gather(indices, allocate)
        if batch is None or all(fill is None for fill in self._fills):
            return batch
        pairs = zip(batch.leaves, self._fills, strict=True)
        leaves = [leaf if fill is None else _padded(leaf, fill, allocate) for leaf, fill in pairs]
        return Batch.of(batch.tree, leaves)

    def _decode(self, file: int, chunk: Chunk, data: bytes) -> Decoded:
        index = self._indexes[file]
        start, end, damage = _good_records(index, chunk)
        found = Features(data, start, end, {k for keys in self._keys for k in keys}.__contains__)
        groups = zip(self._features, self._keys, strict=True)
        return Decoded(
            [
                f.block(found.lists(keys, sparse=f.is_sparse), keys, index.name)
                for f, keys in groups
            ],
            damage,
        )


def _check_nothing_is_left_out(indexes: list[Index]) -> None:
    if path := next((index.name for index in indexes if index.facts.get("has_sequences")), None):
        raise BadValue(
            f"{path} holds SequenceExamples, of which only the context can be read. Pass columns= "
            "if that is enough, or raw=True to parse their feature lists in a transform."
        )
    if keys := sorted({key for own in partitions(indexes) for key in own}):
        raise BadValue(
            f"The folders above {indexes[0].name} are named by {keys}, but TFRecords get no "
            "columns from such names. Pass columns= to do without them, or read each folder alone."
        )


def _padded(rows: Array, fill: object, allocate: Allocate) -> Array:
    padded = allocate((len(rows), max(map(len, rows)), *rows[0].shape[1:]), rows[0].dtype)
    padded[...] = fill
    write_rows(padded, [*rows])
    return padded
