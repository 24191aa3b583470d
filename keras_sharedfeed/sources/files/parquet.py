"""Parquet files. A small row group is a chunk; a large one is cut into chunks in the cache."""

import contextlib
import functools
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.sources.files import arrow_columns
from keras_sharedfeed.sources.files.arrow_columns import NOTHING, Profile
from keras_sharedfeed.sources.files.index import CHUNK_BYTES, Chunk, Index, IndexWriter, index_files
from keras_sharedfeed.sources.files.names import Names, Selection
from keras_sharedfeed.sources.files.table import Decoded, Table
from keras_sharedfeed.sources.source import Source
from keras_sharedfeed.sources.storage.paths import Paths, find_files, is_gzip, opened

_IN_PLACE_BYTES = 4 * CHUNK_BYTES
_FOOTERS_KEPT = 64


def read_parquet(paths: Paths, *, label: Names = None, columns: Names = None) -> Source:
    """Parquet files of any size, as a source for `SharedQueueDataset`.

    ```python
    rows = sf.read_parquet("sales/", label="bought")
    ```

    A sample is a dict of columns, or `(features, label)`. Lists become arrays, and the fields of a
    struct become columns such as "address.zip".

    Args:
        paths: A path, a glob, a folder, or a list of them.
        label: The column to predict, or a list of them.
        columns: The features to read. None: all.
    """
    return Parquet(index_files(find_files(paths), "parquet", _scan), label, columns)


class Parquet(Table):
    def __init__(self, indexes: list[Index], label: Names, columns: Names) -> None:
        keys = [list(index.facts["profiles"]) for index in indexes]
        files = [(i.path, [key.strip() for key in i.facts["profiles"]]) for i in indexes]
        selection = Selection(files, label, columns)
        pairs = zip(keys, selection.places, strict=True)
        self._keys = [[own[place] for place in places] for own, places in pairs]
        self._profiles = []
        for name, *own in zip(selection.names, *self._keys, strict=True):
            parts = [Profile(*i.facts["profiles"][k]) for i, k in zip(indexes, own, strict=True)]
            self._profiles.append(functools.reduce(Profile.merge, parts))
            self._profiles[-1].check(name)
        super().__init__(indexes, selection, ragged=any(p.is_ragged for p in self._profiles))

    def _decode(self, file: int, chunk: Chunk) -> Decoded:
        index, keys = self._indexes[file], self._keys[file]
        if chunk.extra < 0:
            blank = [arrow_columns.to_numpy(pa.nulls(0), profile) for profile in self._profiles]
            damage = f"{index.path}: row group {chunk.origin} is damaged"
            return Decoded(blank, [damage] * chunk.rows)
        if chunk.spooled:
            table = pa.ipc.open_stream(index.read(chunk)).read_all()
        else:
            with pq.ParquetFile(index.path, metadata=_footer(index.path, index.cache)) as parquet:
                table = _flat(parquet.read_row_group(chunk.offset, keys, use_threads=False))
        pairs = zip(keys, self._profiles, strict=True)
        columns = [arrow_columns.to_numpy(table[key].combine_chunks(), p) for key, p in pairs]
        return Decoded(columns, [])


@functools.lru_cache(_FOOTERS_KEPT)
def _footer(path: str, version: str) -> Any:
    return pq.read_metadata(path)


def _flat(table: Any) -> Any:
    while any(pa.types.is_struct(kind) for kind in table.schema.types):
        table = table.flatten()
    return table


@contextlib.contextmanager
def _parquet_file(path: str) -> Iterator[Any]:
    with contextlib.ExitStack() as stack:
        source: Any = path
        if is_gzip(path):  # the footer is at the end, so it must be unpacked whole
            source = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stack.enter_context(opened(path, unzip=True)), source)
        try:
            streamed = {"buffer_size": 1 << 16, "pre_buffer": False}
            file = pq.ParquetFile(source, page_checksum_verification=True, **streamed)
        except (pa.ArrowException, OSError) as error:
            raise BadValue(
                f"{path} is not a whole Parquet file ({error}). Write it again."
            ) from None
        yield stack.enter_context(file)


def _scan(path: str, writer: IndexWriter) -> dict[str, Any]:
    damage, packed = None, is_gzip(path)
    with _parquet_file(path) as file:
        schema = file.schema_arrow
        unnamed_index = [name for name in schema.names if name.startswith("__index_level_")]
        names = _flat(schema.empty_table().drop_columns(unnamed_index)).column_names
        if len(set(names)) < len(names):
            raise BadValue(f"{path} has two columns of one name, among {names!r:.600}. Rename one.")
        profiles = dict.fromkeys(names, NOTHING)
        for number in range(file.num_row_groups):
            group, done = file.metadata.row_group(number), 0
            # A dictionary or a run can make a column far larger in memory than the footer says.
            size = max(group.total_byte_size, 8 * group.num_rows * group.num_columns)
            in_place = size <= _IN_PLACE_BYTES and not packed
            rows = group.num_rows if in_place else group.num_rows * CHUNK_BYTES // max(size, 1)
            try:
                for batch in file.iter_batches(max(1, rows), [number], use_threads=False):
                    table = _flat(pa.table(batch))
                    for name in names:
                        profiles[name] = profiles[name].merge(arrow_columns.profile(table[name]))
                    if not in_place:
                        writer.chunks.append(Chunk(len(table), writer.spool(_packed(table)), 0, 1))
                        done += len(table)
            except (pa.ArrowException, OSError) as error:
                offset = group.column(0).data_page_offset
                where = f"{path}, offset {offset}: row group {number}"
                damage = damage or f"{where} is damaged ({error})"
                writer.chunks.append(Chunk(group.num_rows - done, 0, 0, 0, number, -1))
            else:
                writer.chunks.append(Chunk(group.num_rows - done, number, 0))
    return {"profiles": profiles, "damage": damage}


def _packed(table: Any) -> Any:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema.remove_metadata()) as stream:
        stream.write_table(table)
    return sink.getvalue()
