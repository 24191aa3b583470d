"""Parquet files. A small row group is a chunk; a large one is cut into chunks in the cache."""

import io
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias

import pyarrow as pa
import pyarrow.parquet as pq

from keras_sharedfeed.sources.files.arrow_table import ArrowTable
from keras_sharedfeed.sources.files.folders import find_files
from keras_sharedfeed.sources.files.index import Chunk, Index
from keras_sharedfeed.sources.files.indexing import index_files
from keras_sharedfeed.sources.files.names import Names, wanted
from keras_sharedfeed.sources.files.parquet.footer import FooterScan
from keras_sharedfeed.sources.files.parquet.row_groups import Damaged, batches, spans_of
from keras_sharedfeed.sources.files.parquet.spool import Spool, unpacked
from keras_sharedfeed.sources.files.table import Decoded
from keras_sharedfeed.sources.source import Source
from keras_sharedfeed.sources.storage.paths import Paths, StorageOptions
from keras_sharedfeed.sources.storage.ranges import excerpt

_CHECKED_BYTES = 16 * 10**6  # so little is read at once, to find damage before training
_FOOTERS_HELD = 64
_SPOOLS_AT_ONCE = 4  # each takes some tens of MB

_SpoolKey: TypeAlias = tuple[int, int | None]  # a file, and one of its row groups or all

_parsing = threading.Lock()
_footers = weakref.WeakKeyDictionary[Index, pq.FileMetaData]()


def read_parquet(
    paths: Paths,
    *,
    label: Names = None,
    columns: Names = None,
    storage_options: StorageOptions = None,
) -> Source:
    """Parquet files of any size, as a source for `SharedQueueDataset`.

    ```python
    rows = sf.read_parquet("sales/", label="bought")
    ```

    A sample is a dict of columns, or `(features, label)`. Lists become arrays, and the fields of a
    struct become columns such as "address.zip". So do Hive's partitions, such as `year=2024/`.

    Args:
        paths: A path, a URL, a glob, a folder, or a list of them.
        label: The column to predict, or a list of them.
        columns: The features to read. None: all.
        storage_options: For fsspec, if `paths` are URLs: keys, an endpoint, headers.
    """
    files = find_files(paths, storage_options, "parquet")
    sizes = (
        _CHECKED_BYTES if f.store.is_remote else f.store.stamp(f.path).size or 0 for f in files
    )
    scan = FooterScan(wanted(label, columns), reads_all=sum(sizes) < _CHECKED_BYTES)
    return Parquet(index_files(files, scan), label, columns)


class Parquet(ArrowTable):
    def __init__(self, indexes: list[Index], label: Names, columns: Names) -> None:
        super().__init__(indexes, label, columns)
        self._spools: dict[_SpoolKey, Index] = {}
        # No producer could reach into these, or even see them.
        self._make_spools({(n, None) for n, i in enumerate(indexes) if not i.facts["in_place"]})

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_spools": {}}

    def _prepare(self, files: list[int], chunks: list[Chunk]) -> None:
        self._make_spools({*filter(None, map(self._spool_of, files, chunks))})

    def _fetch(self, file: int, chunk: Chunk) -> bytes:
        store, path, _ = self._indexes[file].file
        return b"".join(store.read(path, s.start, len(s)) for s in self._spans(file, chunk))

    def _spans(self, file: int, chunk: Chunk) -> list[range]:
        """What is fetched ahead for a chunk."""
        index = self._indexes[file]
        if chunk.spooled or not index.file.store.is_remote:
            return []
        return spans_of(
            _footer(index).row_group(chunk.offset),
            self._origins[file].keys(),
            index.stamp.size or 0,
        )

    def _decode(self, file: int, chunk: Chunk, data: bytes) -> Decoded:
        try:
            return Decoded(self._blocks(self._runs(file, chunk, data)), [])
        except Damaged as error:
            nothing = self._origins[file].runs(pa.table({}), 0)
            return Decoded(self._blocks(nothing), [str(error)] * chunk.rows)

    def _runs(self, file: int, chunk: Chunk, data: bytes) -> list[list[pa.Array]]:
        if key := self._spool_of(file, chunk):
            spool = self._spools[key]
            place = spool.facts["firsts"][str(chunk.offset)] + chunk.origin
            return unpacked(spool, Chunk(*spool.chunks[place].tolist()))
        index, origins = self._indexes[file], self._origins[file]
        store, path, _ = index.file
        held = excerpt(self._spans(file, chunk), io.BytesIO(data))
        with held if store.is_remote else store.open(path, None) as stored:
            (table,) = batches(
                index.name, stored, _footer(index), chunk.offset, origins.keys(), chunk.rows
            )
        return origins.runs(table, chunk.rows)

    def _spool_of(self, file: int, chunk: Chunk) -> _SpoolKey | None:
        if not chunk.spooled:
            return None
        return file, chunk.offset if self._indexes[file].facts["in_place"] else None

    def _make_spools(self, keys: set[_SpoolKey]) -> None:
        def make(file: int, group: int | None) -> None:
            self._spools[file, group] = self._indexes[file].part(Spool(self._origins[file], group))

        if missing := keys - {*self._spools}:
            with ThreadPoolExecutor(_SPOOLS_AT_ONCE) as pool:
                list(pool.map(make, *zip(*missing, strict=True)))


def _footer(index: Index) -> pq.FileMetaData:
    with _parsing:
        if index not in _footers:
            if len(_footers) >= _FOOTERS_HELD:
                _footers.clear()
            _footers[index] = pq.read_metadata(pa.BufferReader(index.blob(0)))
        return _footers[index]
