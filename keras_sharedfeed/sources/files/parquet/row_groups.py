"""Reads a row group of a Parquet file, in few requests, and tells damage from other errors."""

import contextlib
import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from keras_sharedfeed.errors import BadValue, FeedError
from keras_sharedfeed.sources.files.arrow_columns import flattened
from keras_sharedfeed.sources.files.index import CHUNK_BYTES
from keras_sharedfeed.sources.files.unpacking import Content
from keras_sharedfeed.sources.storage.ranges import Ranges, excerpt, merged

_SMALL_BYTES = 4 * CHUNK_BYTES
_SHORT_BYTES = 64
_SLACK_BYTES = 100  # by which old writers understate a column's size


class Damaged(BadValue):
    """A footer or a row group cannot be read."""


def is_small(group: pq.RowGroupMetaData) -> bool:
    return _size(group) <= _SMALL_BYTES


def chunk_rows(group: pq.RowGroupMetaData, *, is_packed: bool) -> int:
    """A small row group is one chunk. This decides the order of a shuffled pass."""
    rows: int = group.num_rows
    return max(1, rows if is_small(group) and not is_packed else rows * CHUNK_BYTES // _size(group))


@contextlib.contextmanager
def with_footer(
    content: Content,
) -> Iterator[tuple[pq.FileMetaData, Callable[[int, list[str], int], Iterator[pa.Table]]]]:
    """Gives the footer, and a function that gives the `batches` of a row group."""

    def read_group(number: int, keys: list[str], rows: int) -> Iterator[pa.Table]:
        with contextlib.ExitStack() as stack:
            file = source
            if isinstance(file, Ranges):
                spans = spans_of(footer.row_group(number), keys, file.size)
                file.download(spans, held := stack.enter_context(tempfile.TemporaryFile()))
                file = excerpt(spans, held)
            yield from batches(content.name, file, footer, number, keys, rows)

    with contextlib.ExitStack() as stack:
        source: IO[bytes] | Ranges = content.stream
        if source is not content.stored:  # The footer is at the end, so it is unpacked whole.
            source = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(content.stream, source)
        with _telling_damage(f"{content.name} is not a whole Parquet file", ". Write it again."):
            footer = pq.ParquetFile(source).metadata
        yield footer, read_group


def batches(
    name: str,
    source: IO[bytes] | Ranges,
    footer: pq.FileMetaData,
    number: int,
    keys: list[str],
    rows: int,
) -> Iterator[pa.Table]:
    """Of so many `rows`, with those columns. Raises `Damaged`."""
    group = footer.row_group(number)
    offset = group.column(0).data_page_offset
    with _telling_damage(f"{name}, offset {offset}: row group {number} is damaged"):
        file = pq.ParquetFile(
            source,
            metadata=footer,
            page_checksum_verification=True,
            read_dictionary=_repeated_texts(group, keys),
            buffer_size=0 if is_small(group) else 1 << 16,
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
    """The columns that are stored as a dictionary. Expanded, they may be of any size."""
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


def spans_of(group: pq.RowGroupMetaData, keys: list[str], size: int) -> list[range]:
    """The bytes in which those columns lie, in a file of that size."""
    tops, spans = {key.partition(".")[0] for key in keys}, []
    for column in map(group.column, range(group.num_columns)):
        if column.path_in_schema.partition(".")[0] in tops:
            offsets = column.dictionary_page_offset, column.data_page_offset
            start = min(filter(None, offsets), default=0)  # An empty row group has neither.
            spans.append(
                range(start, min(size, start + column.total_compressed_size + _SLACK_BYTES))
            )
    return merged(spans)
