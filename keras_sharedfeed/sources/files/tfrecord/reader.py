"""TFRecord files, of `tf.train.Example`s or of raw records."""

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from keras_sharedfeed.batches.batch import Array
from keras_sharedfeed.batches.blocks import as_objects
from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.sources.files import arrow_columns, examples, records
from keras_sharedfeed.sources.files.arrow_columns import NOTHING, Profile
from keras_sharedfeed.sources.files.examples import Malformed
from keras_sharedfeed.sources.files.index import Chunk, Facts, Index, Piece, Scan, Task
from keras_sharedfeed.sources.files.indexing import index_files
from keras_sharedfeed.sources.files.names import Names, Selection, listed, place_of
from keras_sharedfeed.sources.files.table import Decoded, Table
from keras_sharedfeed.sources.files.unpacking import Content
from keras_sharedfeed.sources.source import Source
from keras_sharedfeed.sources.storage.paths import Paths, StorageOptions, find_files

_GOOD, _CHECKSUM, _MALFORMED = range(3)
_REASONS = {
    _CHECKSUM: "the record fails its checksum",
    _MALFORMED: "the record is not a tf.train.Example like the others (raw=True reads any)",
}
_ABSENT = Profile("null", [0], False)


def read_tfrecord(
    paths: Paths,
    *,
    label: Names = None,
    columns: Names = None,
    features: Mapping[str, Any] | None = None,
    raw: bool = False,
    storage_options: StorageOptions = None,
) -> Source:
    """TFRecord files of any size, plain or compressed, as a source for `SharedQueueDataset`.

    ```python
    rows = sf.read_tfrecord("shards/", label="label", features={"image": ("uint8", (8, 8))})
    ```

    A sample is a dict of features, or `(features, label)`. One that has one value in every record
    is a scalar; one whose length varies needs the dataset's `pad_value`. Checksums are checked.

    Args:
        paths: A path, a URL, a glob, a folder, or a list of them.
        label: The feature to predict, or a list of them.
        columns: The features to read. None: those declared, or else all.
        features: Declares features, each as a dtype (`str` decodes UTF-8), a `(dtype, shape)`, a
            `tf.io.FixedLenFeature` or a `tf.io.VarLenFeature`.
        raw: Give each record's bytes, whatever they are.
        storage_options: For fsspec, if `paths` are URLs: keys, an endpoint, headers.
    """
    if raw and (label or columns or features):
        raise BadValue("raw=True gives whole records. Drop label, columns and features.")
    indexes = index_files(find_files(paths, storage_options, [".tfrecord"]), RecordScan(raw))
    return RawRecords(indexes) if raw else Examples(indexes, label, columns, features or {})


class RawRecords(Table):
    def _decode(self, file: int, chunk: Chunk) -> Decoded:
        data, start, end, damage = self._records(file, chunk)
        return Decoded([as_objects([*map(data.__getitem__, map(slice, start, end))])[None]], damage)

    def _records(self, file: int, chunk: Chunk) -> tuple[bytes, Array, Array, list[str]]:
        """Where the good ones lie. Each was checked when indexed, so one checksum will do."""
        index = self._indexes[file]
        if chunk.extra < 0:
            nowhere = np.zeros(0, np.int64)
            return b"", nowhere, nowhere, [_unframed(index.name, chunk.origin)]
        data, notes = index.read(chunk), np.frombuffer(index.blob(chunk.extra), np.int64)
        lengths, verdicts = notes.reshape(2, -1)
        start, end = _bounds(lengths)
        good = verdicts == _GOOD
        return data, start[good], end[good], _damage(index.name, chunk.origin, start, verdicts)


class _Feature(NamedTuple):
    key: str
    profile: Profile
    dtype: str | None = None
    shape: tuple[int, ...] | None = None  # None: as long as it is
    default: Any = None


class Examples(RawRecords):
    def __init__(
        self, indexes: list[Index], label: Names, columns: Names, declared: Mapping[str, Any]
    ) -> None:
        found = [index.facts["profiles"] for index in indexes if index.facts.get("profiles")]
        if not found:
            damage = next(filter(None, (index.facts.get("damage") for index in indexes)), None)
            raise BadValue(f"{damage or f'{indexes[0].name} has no features'}.")
        keys, path = sorted({key for profiles in found for key in profiles}), indexes[0].name
        specs = {keys[place_of(name, keys, path)]: spec for name, spec in declared.items()}
        by_declaration = columns is None and not specs.keys() <= set(listed(label))
        chosen = list(specs) if by_declaration else columns
        selection = Selection([(path, keys)], label, chosen)
        self._features = []
        for key in selection.names:
            parts = (Profile(*profiles.get(key, _ABSENT)) for profiles in found)
            profile = functools.reduce(Profile.merge, parts)
            profile.check(key)
            self._features.append(_declare(key, profile, specs.get(key)))
        super().__init__(
            indexes,
            selection,
            range(len(self._features)),
            any(f.shape is None for f in self._features),
        )

    def _decode(self, file: int, chunk: Chunk) -> Decoded:
        data, start, end, damage = self._records(file, chunk)
        found = examples.decode(data, start, end)
        path = self._indexes[file].name
        columns = [_values(found.get(f.key, pa.nulls(len(start))), f, path) for f in self._features]
        return Decoded([column[None] for column in columns], damage)


def _declare(key: str, profile: Profile, spec: Any) -> _Feature:
    (length,) = profile.shape
    shape: Any = None if profile.is_ragged else () if length == 1 else (length,)
    if spec is None:
        return _Feature(key, profile, None, shape)
    dtype, default = spec, getattr(spec, "default_value", None)
    if hasattr(spec, "_fields"):  # TensorFlow's
        fixed = type(spec).__name__ == "FixedLenFeature"
        dtype, shape = spec.dtype.name.replace("string", "bytes"), spec.shape if fixed else None
    elif isinstance(spec, tuple):
        dtype, shape = spec
    try:
        kind = np.dtype(dtype).kind
        shape = None if shape is None else np.empty(shape, "V0").shape
    except (TypeError, ValueError):
        raise BadValue(
            f"Feature {key!r} must be declared as a dtype or (dtype, shape), not {spec!r}."
        ) from None
    fits = {"bytes": "US", "float32": "f", "int64": "biuf"}.get(profile.dtype, kind)
    differs = shape is not None and length != math.prod(shape) and default is None
    if kind not in fits or differs:
        held = "a varying number of" if profile.is_ragged else length
        raise BadValue(
            f"Feature {key!r} is declared as {spec!r}, but records hold {held} {profile.dtype} "
            "values. Mend the declaration."
        )
    name = {"U": "str", "S": "bytes"}.get(kind) or np.dtype(dtype).name
    profile = profile._replace(dtype=name) if kind == "U" else profile
    return _Feature(key, profile, name, shape, default)


def _values(column: Any, feature: _Feature, path: str) -> Array:
    key, profile, dtype, shape, default = feature
    values = arrow_columns.to_numpy(column, profile if shape is not None else profile.ragged())
    if shape is not None and default is not None and profile.is_ragged:
        fill = np.array(default, object if dtype in ("str", "bytes") else dtype).ravel()
        rows = [row if len(row) else np.broadcast_to(fill, math.prod(shape)) for row in values]
        if {len(row) for row in rows} - {math.prod(shape)}:
            raise BadValue(f"Feature {key!r} does not have the shape {shape} in all of {path}.")
        values = np.array(rows, fill.dtype)
    if dtype in (None, "str", "bytes", profile.dtype):
        return values if shape is None else values.reshape(len(values), *shape)
    if shape is None:
        return as_objects([_exactly(row, feature, path) for row in values])
    return _exactly(values, feature, path).reshape(len(values), *shape)


def _exactly(values: Array, feature: _Feature, path: str) -> Array:
    cast = values.astype(feature.dtype)
    if cast.dtype.kind != "f" and (cast != values).any():
        raise BadValue(
            f"Feature {feature.key!r} is declared as {feature.dtype}, but {path} holds "
            f"{values[cast != values][0]} in it. Declare a wider type."
        )
    return cast


def _bounds(lengths: Array) -> tuple[Array, Array]:
    end = np.cumsum(lengths + records.HEAD + records.TAIL) - records.TAIL
    return end - lengths, end


def _unframed(path: str, offset: int) -> str:
    return f"{path}, offset {offset}: the record is cut short, or its length fails its checksum"


def _damage(path: str, origin: int, start: Array, verdicts: Array) -> list[str]:
    bad = np.flatnonzero(verdicts)
    offsets = origin + start - records.HEAD
    return [f"{path}, offset {offsets[n]}: {_REASONS[verdicts[n]]}" for n in bad]


@dataclass
class RecordScan(Scan):
    raw: bool

    def is_plain(self, start: bytes) -> bool:
        return records.is_head(start)

    def tasks(self, content: Content, facts: Facts) -> Iterator[Task]:
        for stretch in records.pieces(content.name, content.stream):
            yield functools.partial(self._piece, content, stretch)

    def merge(self, facts: Facts, found: Facts) -> None:
        if (own := found.get("profiles")) is not None:
            before, known = _ABSENT if "profiles" in facts else NOTHING, facts.get("profiles", {})
            facts["profiles"] = {
                key: Profile(*known.get(key, before)).merge(own.get(key, _ABSENT))
                for key in known | own
            }

    def _piece(self, content: Content, stretch: records.Piece) -> Piece:
        offset, data, lengths, bad = stretch
        if not lengths:
            damage = _unframed(content.name, offset)
            return Piece(Chunk(1, origin=offset, extra=-1), {"damage": damage})
        notes = np.array([lengths, [_GOOD] * len(lengths)], np.int64)
        notes[1, bad] = _CHECKSUM
        start, end = _bounds(notes[0])
        found: Facts = {"profiles": None if self.raw else _examine(data, start, end, notes[1])}
        found["damage"] = next(iter(_damage(content.name, offset, start, notes[1])), None)
        chunk = Chunk(len(lengths), offset, spooled=int(not content.in_place), origin=offset)
        return Piece(chunk, found, data, notes.tobytes())


def _examine(data: bytes, start: Array, end: Array, verdicts: Array) -> dict[str, Profile] | None:
    """The features of the good records. Those that cannot be read with them get their verdict."""

    def sift(taken: Array, rest: Array) -> Array:
        try:
            both = np.concatenate([taken, rest])
            examples.decode(data, start[both], end[both])
        except Malformed:
            if len(rest) == 1:
                verdicts[rest] = _MALFORMED
                return taken
            return sift(sift(taken, rest[: len(rest) // 2]), rest[len(rest) // 2 :])
        return both

    good = np.flatnonzero(verdicts == _GOOD)
    try:
        columns = examples.decode(data, start[good], end[good])
    except Malformed:
        good = sift(good[:0], good)
        columns = examples.decode(data, start[good], end[good])
    profiles = {key: arrow_columns.profile(column) for key, column in columns.items()}
    return profiles if len(good) else None
