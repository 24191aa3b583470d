"""`read_parquet`: Parquet files.

A file is indexed from its footer, and a column is read only if that leaves its type open. A small
row group is a chunk. A large one can be read only from its start, so it is cut into chunks in the
index cache when a batch first needs it.
"""

import contextlib
import functools
import io
import shutil
import tempfile
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import IO, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from keras_sharedfeed.errors import BadValue, FeedError
from keras_sharedfeed.io.storage.paths import Paths, StorageOptions
from keras_sharedfeed.io.storage.ranges import Ranges, excerpt, merged
from keras_sharedfeed.io.tables import arrow_columns
from keras_sharedfeed.io.tables.arrow_columns import NOTHING, ColumnProfile, compacted, flattened
from keras_sharedfeed.io.tables.arrow_table import ArrowTable, ColumnOrigins
from keras_sharedfeed.io.tables.content import CHUNK_BYTES, Content
from keras_sharedfeed.io.tables.folders import find_files
from keras_sharedfeed.io.tables.index import Chunk, Facts, Index, Scan, ScannedChunk, ScanTask
from keras_sharedfeed.io.tables.indexing import index_files
from keras_sharedfeed.io.tables.table import Decoded, Names, folded, wanted
from keras_sharedfeed.sources.source import Source

_SMALL_BYTES = 4 * CHUNK_BYTES
_SHORT_BYTES = 64
_SLACK_BYTES = 100  # Old writers understate a column's size by up to this.

_CHUNKS_PROFILED = 16  # So many chunks are profiled at once.

_CHECKED_BYTES = 16 * 10**6  # Files this small are read whole, to find damage before training.
_FOOTERS_HELD = 64
_SPOOLS_AT_ONCE = 4  # Each takes some tens of MB.

# This is a file, and one of its row groups or all of them.
_SpoolKey: TypeAlias = tuple[int, int | None]

_parsing = threading.Lock()
_footers = weakref.WeakKeyDictionary[Index, pq.FileMetaData]()


class Damaged(BadValue):
    """A footer or a row group cannot be read."""


def _is_small(group: pq.RowGroupMetaData) -> bool:
    return _size(group) <= _SMALL_BYTES


def _chunk_rows(group: pq.RowGroupMetaData, *, is_packed: bool) -> int:
    """A small row group is one chunk. This decides the order of a shuffled pass."""
    rows: int = group.num_rows
    return max(
        1, rows if _is_small(group) and not is_packed else rows * CHUNK_BYTES // _size(group)
    )


@contextlib.contextmanager
def _with_footer(
    content: Content,
) -> Iterator[tuple[pq.FileMetaData, Callable[[int, list[str], int], Iterator[pa.Table]]]]:
    """Gives the footer, and a function that gives the `_batches` of a row group."""

    def read_group(number: int, keys: list[str], rows: int) -> Iterator[pa.Table]:
        with contextlib.ExitStack() as stack:
            file = source
            if isinstance(file, Ranges):
                spans = _spans_of(footer.row_group(number), keys, file.size)
                file.download(spans, held := stack.enter_context(tempfile.TemporaryFile()))
                file = excerpt(spans, held)
            yield from _batches(content.name, file, footer, number, keys, rows)

    with contextlib.ExitStack() as stack:
        source: IO[bytes] | Ranges = content.stream
        if source is not content.stored:  # The footer is at the end, so it is unpacked whole.
            source = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(content.stream, source)
        with _telling_damage(f"{content.name} is not a whole Parquet file", ". Write it again."):
            footer = pq.ParquetFile(source).metadata
        yield footer, read_group


def _batches(
    name: str,
    source: IO[bytes] | Ranges,
    footer: pq.FileMetaData,
    number: int,
    keys: list[str],
    rows: int,
) -> Iterator[pa.Table]:
    """Yields a row group's columns, in tables of `rows` rows. Raises `Damaged`."""
    group = footer.row_group(number)
    offset = group.column(0).data_page_offset
    with _telling_damage(f"{name}, offset {offset}: row group {number} is damaged"):
        file = pq.ParquetFile(
            source,
            metadata=footer,
            page_checksum_verification=True,
            read_dictionary=_repeated_texts(group, keys),
            buffer_size=0 if _is_small(group) else 1 << 16,
            pre_buffer=False,
        )
        left = group.num_rows
        for batch in file.iter_batches(rows, [number], keys, use_threads=False):
            if len(batch) != min(rows, left):
                break
            left -= len(batch)
            table = flattened(pa.Table.from_batches([batch]))
            columns = [*map(_expanded_if_short, table.columns)]
            yield pa.table(columns, table.column_names) if columns else table
        if left:
            raise OSError("it has fewer rows than its footer says")


def _repeated_texts(group: pq.RowGroupMetaData, keys: list[str]) -> list[str]:
    """Returns the columns that are stored as a dictionary. Expanded, they may be of any size."""
    wanted, most = {*keys}, _SMALL_BYTES + 4 * group.num_rows
    return [
        column.path_in_schema
        for column in map(group.column, range(group.num_columns))
        if column.physical_type == "BYTE_ARRAY"
        and column.has_dictionary_page
        and column.total_uncompressed_size < most
        and column.path_in_schema in wanted
    ]


def _expanded_if_short(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Plain columns can be joined, which is quicker where there are many."""
    if not (pa.types.is_dictionary(column.type) and column.num_chunks == 1):
        return column
    entries = column.chunk(0).dictionary
    has_lengths = "string" in str(entries.type) or "binary" in str(entries.type)
    is_long = has_lengths and (pc.max(pc.binary_length(entries)).as_py() or 0) > _SHORT_BYTES
    return column if is_long else column.cast(entries.type)


@contextlib.contextmanager
def _telling_damage(what: str, remedy: str = "") -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, FeedError | MemoryError) or getattr(error, "errno", None):
            raise
        raise Damaged(f"{what} ({str(error).strip()}){remedy}") from None


def _size(group: pq.RowGroupMetaData) -> int:
    """A dictionary or a run can make a column far larger in memory than the footer says."""
    return int(max(group.total_byte_size, 8 * group.num_rows * group.num_columns, 1))


def _spans_of(group: pq.RowGroupMetaData, keys: list[str], size: int) -> list[range]:
    """Returns the bytes in which those columns lie, in a file of that size."""
    tops, spans = {key.partition(".")[0] for key in keys}, []
    for column in map(group.column, range(group.num_columns)):
        if column.path_in_schema.partition(".")[0] in tops:
            offsets = column.dictionary_page_offset, column.data_page_offset
            start = min(filter(None, offsets), default=0)  # An empty row group has neither.
            spans.append(
                range(start, min(size, start + column.total_compressed_size + _SLACK_BYTES))
            )
    return merged(spans)


@dataclass
class FooterScan(Scan):
    """The footer is the first blob.

    A chunk's `offset` is its row group, and its `origin` its place in that.
    """

    wanted: list[str] | None
    reads_all: bool

    def tasks(self, content: Content, facts: Facts) -> Iterator[ScanTask]:
        with _with_footer(content) as (footer, read_group):
            footer.write_metadata_file(sink := pa.BufferOutputStream())
            yield functools.partial(ScannedChunk, Chunk(0), {}, notes=sink.getvalue().to_pybytes())
            empty = pa.Table.from_batches([], footer.schema.to_arrow_schema())
            # pandas stores an index that has no name in such a column.
            fields = [
                f
                for f in arrow_columns.flattened(empty).schema
                if not f.name.startswith("__index_level_")
            ]
            asked = {*(self.wanted or ())}
            read = [f for f in fields if self.wanted is None or folded(f.name) in asked]
            if twice := [name for name, n in Counter(f.name for f in read).items() if n > 1]:
                raise BadValue(
                    f"{content.name} has two columns {twice[0]!r}. Rename one, or leave them out "
                    "with columns=."
                )
            groups = [*map(footer.row_group, range(footer.num_row_groups))]
            leaves = {footer.schema.column(n).path: n for n in range(footer.num_columns)}
            settled = {field.name: _settled(field, groups, leaves) for field in read}
            facts["in_place"] = content.in_place
            facts.setdefault("profiles", {f.name: settled.get(f.name) or NOTHING for f in fields})
            keys = [key for key, profile in settled.items() if not profile or self.reads_all]
            for number, group in enumerate(groups):
                rows = _chunk_rows(group, is_packed=content.stream is not content.stored)
                is_direct = content.in_place and _is_small(group)
                for place, first in enumerate(range(0, group.num_rows, rows)):
                    chunk = Chunk(
                        min(rows, group.num_rows - first), number, 0, int(not is_direct), place
                    )
                    yield functools.partial(ScannedChunk, chunk, {})
                try:
                    for table in read_group(number, keys, rows * _CHUNKS_PROFILED) if keys else ():
                        yield functools.partial(_profiled, table, keys)
                except Damaged as error:
                    yield functools.partial(ScannedChunk, Chunk(0), {"damage": str(error)})

    def merge(self, facts: Facts, found: Facts) -> None:
        for key, profile in found.get("profiles", {}).items():
            facts["profiles"][key] = ColumnProfile(*facts["profiles"][key]).merge(profile)


def _profiled(table: pa.Table, keys: list[str]) -> ScannedChunk:
    return ScannedChunk(
        Chunk(0), {"profiles": {key: arrow_columns.profile(table[key]) for key in keys}}
    )


def _settled(
    field: pa.Field, groups: list[pq.RowGroupMetaData], leaves: dict[str, int]
) -> ColumnProfile | None:
    """Returns a column's profile from the footer, or None if only its values can tell."""
    kind, path, shape = field.type, field.name, list[int]()
    while pa.types.is_fixed_size_list(kind):
        kind, path, shape = kind.value_type, f"{path}.list.element", [*shape, kind.list_size]
    if pa.types.is_nested(kind) or isinstance(kind, pa.BaseExtensionType):
        return None
    dtype = arrow_columns.dtype_of(kind)
    may_be_huge = arrow_columns.may_be_huge(kind)
    nulls_matter = field.nullable and dtype.startswith(("bool", "int", "uint"))
    if not (shape or nulls_matter or may_be_huge):
        return ColumnProfile(dtype, [], field.nullable)
    if path not in leaves:
        return None
    found = [group.column(leaves[path]).statistics for group in groups if group.num_rows]
    if not all(stats is not None and stats.has_null_count for stats in found):
        return None
    has_nulls = any(stats.null_count for stats in found)
    limited = [stats for stats in found if may_be_huge and stats.num_values]
    if (shape and has_nulls) or not all(stats.has_min_max for stats in limited):
        return None
    is_huge = any(arrow_columns.is_huge(end) for stats in limited for end in (stats.min, stats.max))
    return ColumnProfile(dtype, shape, has_nulls, is_huge)


@dataclass
class Spool(Scan):
    """Copies large row groups into the index cache, as chunks that can be read one by one."""

    origins: ColumnOrigins
    group: int | None  # None: all
    reads_all = False

    def tasks(self, content: Content, facts: Facts) -> Iterator[ScanTask]:
        keys, made = self.origins.keys(), 0
        # Many columns leave a chunk few rows, and each read costs something for each column.
        at_once = min(64, 1 + len(keys) // 32)
        with _with_footer(content) as (footer, read_group):
            for number in range(footer.num_row_groups) if self.group is None else [self.group]:
                facts.setdefault("firsts", {})[str(number)] = made
                group, done = footer.row_group(number), 0
                rows = _chunk_rows(group, is_packed=content.stream is not content.stored)
                try:
                    for table in read_group(number, keys, rows * at_once):
                        runs = self.origins.runs(table, size := len(table))
                        for first in range(0, size, rows):
                            yield functools.partial(
                                _spooled, runs, size, range(size)[first:][:rows]
                            )
                        done += size
                except Damaged as error:
                    for _ in range(done, group.num_rows, rows):
                        yield functools.partial(
                            ScannedChunk, Chunk(1), {}, notes=str(error).encode()
                        )
                made += len(range(0, group.num_rows, rows))


def _unpacked(spool: Index, chunk: Chunk) -> list[list[pa.Array]]:
    """Its runs. Raises `Damaged`."""
    if not chunk.spooled:
        raise Damaged(spool.blob(chunk.extra).decode())
    batch = pa.ipc.open_stream(spool.read(chunk)).read_next_batch()
    runs: dict[str, list[pa.Array]] = {}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        runs.setdefault(name, []).append(column.values)
    return [*runs.values()]


def _spooled(runs: list[list[pa.Array]], size: int, rows: range) -> ScannedChunk:
    """Returns these `rows` of columns of one `size`, as a record with a list for each run."""
    names, lists = [], []
    for number, group in enumerate(runs):
        for run in group:
            if len(rows) < size:
                run = run.take(np.add.outer(np.arange(0, len(run), size), rows).ravel())
            names.append(str(number))
            lists.append(pa.LargeListArray.from_arrays([0, len(run)], compacted(run)))
    batch, sink = pa.record_batch(lists, names), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as stream:
        stream.write_batch(batch)
    return ScannedChunk(Chunk(len(rows), spooled=1), {}, sink.getvalue().to_pybytes())


def read_parquet(
    paths: Paths,
    *,
    label: Names = None,
    columns: Names = None,
    storage_options: StorageOptions = None,
) -> Source:
    """Reads Parquet files of any size, as a source for `SharedQueueDataset`.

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
    """The source that `read_parquet` returns."""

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
        return _spans_of(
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
            return _unpacked(spool, Chunk(*spool.chunks[place].tolist()))
        index, origins = self._indexes[file], self._origins[file]
        store, path, _ = index.file
        held = excerpt(self._spans(file, chunk), io.BytesIO(data))
        with held if store.is_remote else store.open(path, None) as stored:
            (table,) = _batches(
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
