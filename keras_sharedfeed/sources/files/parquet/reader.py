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
from keras_sharedfeed.sources.files.index import CHUNK_BYTES, Chunk, Facts, Index, Piece, Scan, Task
from keras_sharedfeed.sources.files.indexing import index_files
from keras_sharedfeed.sources.files.names import Names, Selection
from keras_sharedfeed.sources.files.table import Decoded, Table
from keras_sharedfeed.sources.files.unpacking import Content
from keras_sharedfeed.sources.source import Source
from keras_sharedfeed.sources.storage.paths import Paths, StorageOptions, find_files

_IN_PLACE_BYTES = 4 * CHUNK_BYTES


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
    struct become columns such as "address.zip".

    Args:
        paths: A path, a URL, a glob, a folder, or a list of them.
        label: The column to predict, or a list of them.
        columns: The features to read. None: all.
        storage_options: For fsspec, if `paths` are URLs: keys, an endpoint, headers.
    """
    files = find_files(paths, storage_options, [".parquet"])
    return Parquet(index_files(files, ParquetScan()), label, columns)


class Parquet(Table):
    def __init__(self, indexes: list[Index], label: Names, columns: Names) -> None:
        keys = [list(index.facts["profiles"]) for index in indexes]
        files = [(i.name, [key.strip() for key in i.facts["profiles"]]) for i in indexes]
        selection = Selection(files, label, columns)
        pairs = zip(keys, selection.places, strict=True)
        self._keys = [[own[place] for place in places] for own, places in pairs]
        self._profiles = []
        for name, *own in zip(selection.names, *self._keys, strict=True):
            parts = [Profile(*i.facts["profiles"][k]) for i, k in zip(indexes, own, strict=True)]
            self._profiles.append(functools.reduce(Profile.merge, parts))
            self._profiles[-1].check(name)
        super().__init__(
            indexes, selection, range(len(self._profiles)), any(p.is_ragged for p in self._profiles)
        )

    def _decode(self, file: int, chunk: Chunk) -> Decoded:
        index, keys = self._indexes[file], self._keys[file]
        if chunk.extra < 0:
            blank = [arrow_columns.to_numpy(pa.nulls(0), profile) for profile in self._profiles]
            damage = f"{index.name}: row group {chunk.origin} is damaged"
            return Decoded([column[None] for column in blank], [damage] * chunk.rows)
        if chunk.spooled:
            table = pa.ipc.open_stream(index.read(chunk)).read_all()
        else:
            with index.file.store.open(index.file.path, index.stamp.size) as stored:
                parquet = pq.ParquetFile(stored, pre_buffer=False)
                table = _flat(parquet.read_row_group(chunk.offset, keys, use_threads=False))
        pairs = zip(keys, self._profiles, strict=True)
        columns = [arrow_columns.to_numpy(table[key].combine_chunks(), p) for key, p in pairs]
        return Decoded([column[None] for column in columns], [])


def _flat(table: Any) -> Any:
    while any(pa.types.is_struct(kind) for kind in table.schema.types):
        table = table.flatten()
    return table


@contextlib.contextmanager
def _parquet_file(content: Content) -> Iterator[pq.ParquetFile]:
    with contextlib.ExitStack() as stack:
        source = content.stream
        if source is not content.stored:  # the footer is at the end, so it must be unpacked whole
            source = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(content.stream, source)
        try:
            streamed = {"buffer_size": 1 << 16, "pre_buffer": False}
            file = pq.ParquetFile(source, page_checksum_verification=True, **streamed)
        except (pa.ArrowException, OSError) as error:
            raise BadValue(
                f"{content.name} is not a whole Parquet file ({error}). Write it again."
            ) from None
        yield file


class ParquetScan(Scan):
    reads_all = False

    def tasks(self, content: Content, facts: Facts) -> Iterator[Task]:
        path = content.name
        with _parquet_file(content) as file:
            schema = file.schema_arrow
            unnamed_index = [name for name in schema.names if name.startswith("__index_level_")]
            names = _flat(schema.empty_table().drop_columns(unnamed_index)).column_names
            if len(set(names)) < len(names):
                raise BadValue(
                    f"{path} has two columns of one name, among {names!r:.600}. Rename one."
                )
            facts.setdefault("profiles", dict.fromkeys(names, NOTHING))
            for number in range(file.num_row_groups):
                group, done = file.metadata.row_group(number), 0
                # A dictionary or a run can make a column far larger in memory than the footer says.
                size = max(group.total_byte_size, 8 * group.num_rows * group.num_columns)
                in_place = size <= _IN_PLACE_BYTES and content.in_place
                rows = group.num_rows if in_place else group.num_rows * CHUNK_BYTES // max(size, 1)
                try:
                    for batch in file.iter_batches(max(1, rows), [number], use_threads=False):
                        chunk = Chunk(len(batch), number, spooled=int(not in_place))
                        yield functools.partial(_piece, batch, names, chunk)
                        done += len(batch)
                except (pa.ArrowException, OSError) as error:
                    offset = group.column(0).data_page_offset
                    damage = f"{path}, offset {offset}: row group {number} is damaged ({error})"
                    chunk = Chunk(group.num_rows - done, origin=number, extra=-1)
                    yield functools.partial(Piece, chunk, {"damage": damage})

    def merge(self, facts: Facts, found: Facts) -> None:
        for name, profile in found.get("profiles", {}).items():
            facts["profiles"][name] = Profile(*facts["profiles"][name]).merge(profile)


def _piece(batch: pa.RecordBatch, names: list[str], chunk: Chunk) -> Piece:
    table = _flat(pa.table(batch))
    profiles = {name: arrow_columns.profile(table[name]) for name in names}
    return Piece(chunk, {"profiles": profiles}, bytes(_packed(table)) if chunk.spooled else b"")


def _packed(table: Any) -> Any:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema.remove_metadata()) as stream:
        stream.write_table(table)
    return sink.getvalue()
