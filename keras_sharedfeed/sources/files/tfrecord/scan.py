"""Indexes a TFRecord file: which records are good, and which features they have."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from keras_sharedfeed.batches.batch import Array
from keras_sharedfeed.sources.files import records
from keras_sharedfeed.sources.files.arrow_columns import VARIES, Profile, widened
from keras_sharedfeed.sources.files.examples import Features, Malformed
from keras_sharedfeed.sources.files.index import Chunk, Facts, Index, Scan, ScannedChunk, Task
from keras_sharedfeed.sources.files.names import folded
from keras_sharedfeed.sources.files.unpacking import Content

EMPTY = Profile("null", [0], False)
_DTYPES = "null", "bytes", "float32", "int64"  # by kind
_GOOD, _CHECKSUM, _MALFORMED, _UNFRAMED = range(4)
_REASONS = {
    _CHECKSUM: "the record fails its checksum",
    _MALFORMED: "the record is not a tf.train.Example like the others (raw=True reads any)",
    _UNFRAMED: "the record is cut short, or its length fails its checksum",
}


@dataclass
class RecordScan(Scan):
    raw: bool
    wanted: list[str] | None

    def is_plain(self, start: bytes) -> bool:
        return records.is_head(start)

    def tasks(self, content: Content, facts: Facts) -> Iterator[Task]:
        for segment in records.segments(content.name, content.stream):
            yield functools.partial(self._scan_chunk, content.name, content.in_place, *segment)

    def merge(self, facts: Facts, found: Facts) -> None:
        facts["has_sequences"] = facts.get("has_sequences") or found.get("has_sequences")
        if (own := found.get("features")) is not None and own != facts.get("latest"):
            rows = zip(*own, strict=True)
            new = {key: Profile(_DTYPES[kind], [length], False) for key, kind, length in rows}
            facts.update(
                profiles=widened(facts.get("profiles"), new, EMPTY, Profile.merge), latest=own
            )

    def _scan_chunk(
        self, name: str, in_place: bool, offset: int, data: bytes, lengths: list[int]
    ) -> ScannedChunk:
        """The notes hold each record's length and verdict. A stretch with none counts as one."""
        notes = np.array([lengths or [0], [_GOOD] * len(lengths) or [_UNFRAMED]], np.int64)
        start, end = _bounds(notes[0])
        if lengths:
            notes[1, records.failing(data, start, end)] = _CHECKSUM
        found = {} if self.raw else self._examine(data, start, end, notes[1])
        found["damage"] = next(iter(_damage(name, offset, start, notes[1])), None)
        chunk = Chunk(len(start), offset, spooled=int(bool(data) and not in_place), origin=offset)
        return ScannedChunk(chunk, found, data, notes.tobytes())

    def _examine(self, data: bytes, start: Array, end: Array, verdicts: Array) -> Facts:
        """The good records. Those that cannot be read with them get their verdict."""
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


def good_records(index: Index, chunk: Chunk) -> tuple[Array, Array, list[str]]:
    """Where they lie, and what is wrong with the others. The chunk's checksum vouches for them."""
    lengths, verdicts = np.frombuffer(index.blob(chunk.extra), np.int64).reshape(2, -1)
    start, end = _bounds(lengths)
    good = verdicts == _GOOD
    return start[good], end[good], _damage(index.name, chunk.origin, start, verdicts)


def _bounds(lengths: Array) -> tuple[Array, Array]:
    end = np.cumsum(lengths + records.HEAD + records.TAIL) - records.TAIL
    return end - lengths, end


def _damage(path: str, origin: int, start: Array, verdicts: Array) -> list[str]:
    bad = np.flatnonzero(verdicts)
    offsets = origin + start - records.HEAD
    return [f"{path}, offset {offsets[n]}: {_REASONS[verdicts[n]]}" for n in bad]
