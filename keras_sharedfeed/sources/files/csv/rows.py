"""A CSV file cut into chunks of whole rows, and a chunk as columns of text."""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from keras_sharedfeed.errors import BadValue, megabytes

ROW_LIMIT = 16 * 10**6


class Dialect(NamedTuple):
    sep: str
    quote: str
    names: list[str]


def whole_rows(
    path: str, blocks: Iterator[bytes], dialect: Dialect, line: int
) -> Iterator[tuple[bytes, int]]:
    """Chunks, each with the number of its first line."""
    rest = b""
    for block in blocks:
        rest += block
        end = _end_of_rows(rest.removesuffix(b"\r"), dialect)  # a \n may follow that
        if end:
            chunk, rest = rest[:end], rest[end:]
            yield chunk, line
            line += count_lines(chunk)
        if len(rest) > ROW_LIMIT:
            raise BadValue(
                f"A row may take {megabytes(ROW_LIMIT)}, but the one at line {line} of {path} is "
                "longer. If a quote is left open there, close it or pass another quotechar=."
            )
    if rest:
        if (end := _end_of_rows(rest + b"\n", dialect)) <= len(rest):
            raise BadValue(
                f"A quote opened in the row at line {line + count_lines(rest[:end])} of {path} is "
                "never closed. Close it, or pass another quotechar=."
            )
        yield rest, line


def count_lines(data: bytes) -> int:
    return data.count(b"\n") or data.count(b"\r")


def _end_of_rows(data: bytes, dialect: Dialect) -> int:
    if dialect.quote.encode() not in data:
        return max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
    rows = _rows_pattern(dialect.sep, dialect.quote).match(data)
    return rows.end() if rows else 0


@functools.cache
def _rows_pattern(sep: str, quote: str) -> re.Pattern[bytes]:
    """As for pyarrow, a quote counts only at the start of a field."""
    s, q = re.escape(sep), re.escape(quote)
    field = f"(?:{q}(?:[^{q}]++|{q}{q})*+{q}|(?!{q}))[^{s}\r\n]*+"
    return re.compile(f"(?:{field}(?:{s}{field})*+[\r\n])*+".encode())


def parse(path: str, data: bytes, dialect: Dialect, line: int) -> tuple[list[pa.Array], list[str]]:
    """Its columns as text, and what is wrong with each row that is not among them."""
    keys, damage, searched = [str(n) for n in range(len(dialect.names))], [], 0

    def ragged(row: pyarrow.csv.InvalidRow) -> str:
        nonlocal searched, line
        if row.text.strip(f" \t{dialect.sep}"):
            whole = re.compile(rb"(?<![^\r\n])" + re.escape(row.text.encode()) + rb"(?![^\r\n])")
            if found := whole.search(data, searched):
                line += count_lines(data[searched : found.start()])
                searched = found.start() + 1
            damage.append(
                f"{path}, line {line}: a row must have {row.expected_columns} fields, but "
                f"{row.text!r:.100} has {row.actual_columns}"
            )
        return "skip"

    rows = {"newlines_in_values": True, "invalid_row_handler": ragged}
    table = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 2, column_names=keys),
        pyarrow.csv.ParseOptions(delimiter=dialect.sep, quote_char=dialect.quote, **rows),
        pyarrow.csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(keys, pa.string())),
    )
    columns = [column.combine_chunks() for column in table.columns]
    # Spreadsheets save a blank row as its separators, and joined files repeat their header.
    for cells in ([""] * len(keys), dialect.names) if len(keys) > 1 else ():
        if pc.index(columns[0], cells[0]).as_py() >= 0:
            differs = map(pc.not_equal, map(pc.utf8_trim_whitespace, columns), cells)
            keep = functools.reduce(pc.or_, differs)
            columns = [column.filter(keep) for column in columns]
    return columns, damage
