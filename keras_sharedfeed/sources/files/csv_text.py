"""A CSV file as UTF-8, cut into chunks of whole rows, and a chunk as columns of text."""

import codecs
import functools
import re
from collections.abc import Iterator
from typing import IO, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from keras_sharedfeed.errors import BadValue, megabytes
from keras_sharedfeed.sources.files.index import CHUNK_BYTES

ROW_LIMIT = 16 * 10**6
_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


class NotUtf8(Exception):
    """It was taken for UTF-8, and was plain ASCII until it turned out to be something else."""


class Dialect(NamedTuple):
    sep: str
    quote: str
    names: list[str]


def guess_encoding(path: str, start: bytes) -> str:
    packed = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1", b"BZh9", b"\xfd7zXZ", b"(\xb5/\xfd")
    if start.startswith(packed):
        raise BadValue(
            f"{path} is a workbook, an archive or Parquet. Save it as CSV, plain or gzip."
        )
    for encoding, marks in _MARKS.items():
        if start.startswith(marks):
            return encoding
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) // 4:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def utf8_blocks(path: str, file: IO[bytes], encoding: str, *, guessed: bool) -> Iterator[bytes]:
    decoder, is_ascii, line = codecs.getincrementaldecoder(encoding)(), True, 1
    while True:
        block = file.read(CHUNK_BYTES)
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeError as error:
            good = getattr(error, "object", b"")[: getattr(error, "start", 0)]
            if guessed and encoding == "utf-8" and is_ascii and good.isascii():
                raise NotUtf8 from None
            raise _unreadable(path, line + good.count(b"\n"), encoding) from None
        # Western text has few accents in a row; other alphabets have nothing else.
        if guessed and encoding == "cp1252" and (run := re.search(rb"[\xc0-\xff]{4}", block)):
            raise _unreadable(path, line + block.count(b"\n", 0, run.start()), "UTF-8 or cp1252")
        if not block:
            return
        is_ascii, line = is_ascii and block.isascii(), line + text.count("\n")
        yield block if encoding == "utf-8" else text.encode()


def _unreadable(path: str, line: int, encoding: str) -> BadValue:
    return BadValue(f"Line {line} of {path} is not {encoding} text. Pass the file's encoding=.")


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
