"""TFRecord files, of `tf.train.Example`s or of raw records."""

import functools
from collections.abc import Mapping

import numpy as np

from keras_sharedfeed.batches.batch import Allocate, Array, Batch
from keras_sharedfeed.batches.collate import as_objects
from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.sources.files.arrow_columns import Profile
from keras_sharedfeed.sources.files.examples import Features
from keras_sharedfeed.sources.files.folders import find_files
from keras_sharedfeed.sources.files.index import Chunk, Index
from keras_sharedfeed.sources.files.indexing import index_files
from keras_sharedfeed.sources.files.names import Names, Selection, folded, listed, spelt, wanted
from keras_sharedfeed.sources.files.partitions import partitions
from keras_sharedfeed.sources.files.table import Decoded, Table
from keras_sharedfeed.sources.files.tfrecord.declared import Spec, declare, needs_no_values
from keras_sharedfeed.sources.files.tfrecord.scan import EMPTY, RecordScan, good_records
from keras_sharedfeed.sources.source import Source
from keras_sharedfeed.sources.storage.paths import Paths, StorageOptions


def read_tfrecord(
    paths: Paths,
    *,
    label: Names = None,
    columns: Names = None,
    features: Mapping[str, Spec] | None = None,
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
        features: Declares features, each as a dtype (`str` decodes UTF-8), a `(dtype, shape)`, or
            a `FixedLenFeature`, `FixedLenSequenceFeature` or `VarLenFeature` of `tf.io`.
        raw: Give each record's bytes, whatever they are.
        storage_options: For fsspec, if `paths` are URLs: keys, an endpoint, headers.
    """
    if raw and (label or columns or features):
        raise BadValue("raw=True gives whole records. Drop label, columns and features.")
    files, declared = find_files(paths, storage_options, "tfrecord"), features or {}
    indexes = index_files(files, RecordScan(raw))
    if raw:
        return RawRecords(indexes)
    if columns is None and not declared.keys() <= set(listed(label)):
        columns = list(declared)
    if columns is not None and any(index.facts.get("has_misfits") for index in indexes):
        indexes = index_files(files, RecordScan(raw, wanted(label, columns)))  # it may be in others
    return Examples(indexes, label, columns, declared)


class RawRecords(Table):
    def _decode(self, file: int, chunk: Chunk, data: bytes) -> Decoded:
        start, end, damage = good_records(self._indexes[file], chunk)
        return Decoded([as_objects([*map(data.__getitem__, map(slice, start, end))])[None]], damage)


class Examples(Table):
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
            profile = functools.reduce(Profile.merge, (Profile(*f.get(key, EMPTY)) for f in found))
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
        start, end, damage = good_records(index, chunk)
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
    lengths = np.array([*map(len, rows)])
    padded = allocate((len(rows), int(lengths.max()), *rows[0].shape[1:]), rows[0].dtype)
    padded[...] = fill
    padded[np.arange(lengths.max()) < lengths[:, None]] = np.concatenate(rows)
    return padded
