"""Cuts a row group into chunks in the cache, since a group can be read only from its start."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from keras_sharedfeed.sources.files.arrow_columns import compacted
from keras_sharedfeed.sources.files.arrow_table import ColumnOrigins
from keras_sharedfeed.sources.files.index import Chunk, Facts, Index, Scan, ScannedChunk, Task
from keras_sharedfeed.sources.files.parquet import row_groups
from keras_sharedfeed.sources.files.parquet.row_groups import Damaged
from keras_sharedfeed.sources.files.unpacking import Content


@dataclass
class Spool(Scan):
    origins: ColumnOrigins
    group: int | None  # None: all
    reads_all = False

    def tasks(self, content: Content, facts: Facts) -> Iterator[Task]:
        keys, made = self.origins.keys(), 0
        # Many columns leave a chunk few rows, and each read costs something for each column.
        at_once = min(64, 1 + len(keys) // 32)
        with row_groups.with_footer(content) as (footer, read_group):
            for number in range(footer.num_row_groups) if self.group is None else [self.group]:
                facts.setdefault("firsts", {})[str(number)] = made
                group, done = footer.row_group(number), 0
                rows = row_groups.chunk_rows(group, is_packed=content.stream is not content.stored)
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


def unpacked(spool: Index, chunk: Chunk) -> list[list[pa.Array]]:
    """Its runs. Raises `Damaged`."""
    if not chunk.spooled:
        raise Damaged(spool.blob(chunk.extra).decode())
    batch = pa.ipc.open_stream(spool.read(chunk)).read_next_batch()
    runs: dict[str, list[pa.Array]] = {}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        runs.setdefault(name, []).append(column.values)
    return [*runs.values()]


def _spooled(runs: list[list[pa.Array]], size: int, rows: range) -> ScannedChunk:
    """Those `rows` of columns of one `size`: a record with a list for each run."""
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
