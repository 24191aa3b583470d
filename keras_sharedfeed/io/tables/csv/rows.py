"""A CSV file cut into chunks of whole rows, and a chunk as columns of text.

A separator of several characters is first replaced by one of one, which is all that Arrow takes.
"""

import csv
import functools
import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from keras_sharedfeed.batches.batch import Array
from keras_sharedfeed.errors import BadValue, megabytes
from keras_sharedfeed.io.tables.content import ROW_LIMIT, count_lines

if TYPE_CHECKING:
    from _csv import Reader

UNIT = "\x1f"  # This is ASCII's unit separator.
SPACES = r"\s+"

_NARROW = 256  # Up to so many columns are quicker to handle one by one.
_PADDING = " \t\xa0\ufeff"


def replacer(sep: str, quote: str, sample: str) -> Callable[[str], str]:
    """Returns a function that replaces a line's separators.

    `sep` is a regular expression, unless the `sample` holds it as it is.
    """
    q = re.escape(quote)
    quoted = f"{q}(?:[^{q}]|{q}{q})*{q}" if quote else ""
    try:
        plain = re.compile(re.escape(sep) if sep in sample else sep)
        careful = re.compile(f"(?:^|(?P<sep>{plain.pattern}))(?P<cell>{quoted})|{plain.pattern}")
    except re.error as error:
        raise BadValue(
            f"sep must be text that the file holds, or a regular expression ({error}). Received: "
            f"sep={sep!r}."
        ) from None

    def replaced(match: re.Match[str]) -> str:
        return UNIT * bool(match["sep"] or not match["cell"]) + (match["cell"] or "")

    def replace(line: str) -> str:
        text = line.strip() if sep == SPACES else line.rstrip("\r\n")
        has_quote = quote and quote in text
        return (careful.sub(replaced, text) if has_quote else plain.sub(UNIT, text)) + "\n"

    return replace


def replaced_in(blocks: Iterator[bytes], replace: Callable[[str], str]) -> Iterator[bytes]:
    rest = b""
    for block in itertools.chain(filter(None, blocks), [b""]):
        lines = (rest + block).splitlines(keepends=True)
        # The last line may go on in the next block. One beyond the limit is refused later.
        rest = lines.pop() if block and len(lines[-1]) <= ROW_LIMIT else b""
        text = "".join(replace(line.decode(errors="replace")) for line in lines)
        yield (text[:-1] if block and not rest else text).encode()


class Dialect(NamedTuple):
    """How the rows of one CSV file are written."""

    sep: str
    quote: str  # It is empty if quotes are plain text.
    names: list[str]
    header: list[str] | None  # A row like this is left out.
    keeps_blanks: bool
    spaced: bool  # A space follows each separator.
    is_strict: bool  # The user has not said that quotes enclose fields.


def whole_rows(
    path: str, blocks: Iterator[bytes], dialect: Dialect, line: int
) -> Iterator[tuple[bytes, int]]:
    """Yields chunks of whole rows, each with the number of its first line."""
    rest = b""
    for block in blocks:
        rest += block
        end = _end_of_rows(path, rest.removesuffix(b"\r"), dialect, line)  # A \n may follow.
        if end:
            chunk, rest = rest[:end], rest[end:]
            yield chunk, line
            line += count_lines(chunk)
        if len(rest) > ROW_LIMIT:
            raise BadValue(
                f"A row may take {megabytes(ROW_LIMIT)}, but the one at line {line} of {path} is "
                "longer. If a quote is left open there, close it or pass quotechar=None."
            )
    if rest:
        if (end := _end_of_rows(path, rest + b"\n", dialect, line)) <= len(rest):
            raise BadValue(
                f"A quote opened in the row at line {line + count_lines(rest[:end])} of {path} is "
                "never closed. Close it, or pass quotechar=None if quotes are plain text here."
            )
        yield rest, line


def is_whole(line: bytes, dialect: Dialect) -> bool:
    """Whether it closes each quote that it opens."""
    return bool(_rows_pattern(dialect.sep, dialect.quote, False).fullmatch(line + b"\n"))


def _end_of_rows(path: str, data: bytes, dialect: Dialect, line: int) -> int:
    if not dialect.quote or dialect.quote.encode() not in data:
        return max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
    ends = [0]
    for is_strict in (dialect.is_strict, False):
        rows = _rows_pattern(dialect.sep, dialect.quote, is_strict).match(data, ends[-1])
        ends.append(rows.end() if rows else 0)
    if ends[1] < ends[2]:
        raise BadValue(
            f"A quoted field must end at its closing quote, but one in the row at line "
            f"{line + count_lines(data[: ends[1]])} of {path} goes on: "
            f"{data[ends[1] :][:80].decode(errors='replace')!r}. Pass quotechar=None if quotes are "
            "plain text here, or quotechar='\"' to read it as pandas does."
        )
    return ends[2]


@functools.cache
def _rows_pattern(sep: str, quote: str, is_strict: bool) -> re.Pattern[bytes]:
    """As for pyarrow, a quote counts only at the start of a field."""
    s, q = re.escape(sep), re.escape(quote)
    plain, breaks = f"[^{s}\r\n]*+", "\r\n" * (sep == UNIT)  # That is replaced line by line.
    after = f"(?:(?!{s}) )*+" if is_strict else plain
    field = f"(?:{q}(?:[^{q}{breaks}]++|{q}{q})*+{q}{after}|(?!{q}){plain})"
    return re.compile(f"(?:{field}(?:{s}{field})*+[\r\n])*+".encode())


class Cells(NamedTuple):
    """Text, one column after the other."""

    flat: pa.Array
    width: int

    @property
    def rows(self) -> int:
        return len(self.flat) // self.width

    def columns(self, places: list[int]) -> pa.Array:
        if len(places) <= _NARROW:
            return pa.concat_arrays([self.flat.slice(p * self.rows, self.rows) for p in places])
        return self.flat.take(
            np.add.outer(np.multiply(places, self.rows), range(self.rows)).ravel()
        )

    def of_rows(self, rows: Array) -> "Cells":
        starts = np.arange(self.width) * self.rows
        return Cells(self.flat.take(np.add.outer(starts, rows).ravel()), self.width)


def parse(path: str, data: bytes, dialect: Dialect, line: int) -> tuple[Cells, list[str], bool]:
    """Returns the cells, the fault of each unfit row, and whether headers were dropped."""
    width = len(dialect.names)
    has_blank_line = width == 1 and re.search(rb"^[\r\n]|\n[\r\n]|\r\r", data)
    cells = None if width > _NARROW or has_blank_line else _by_arrow(data, dialect)
    cells, damage = (cells, []) if cells else _row_by_row(path, data, dialect, line)
    # Spreadsheets save a blank row as its separators, and joined files repeat their header.
    filled = cells if dialect.keeps_blanks else _without(cells, [""] * width)
    kept = _without(filled, dialect.header) if dialect.header else filled
    return kept, damage, kept.rows < filled.rows


def reader(lines: Iterable[str], sep: str, quote: str) -> "Reader":
    csv.field_size_limit(max(csv.field_size_limit(), 2 * ROW_LIMIT))
    return csv.reader(lines, delimiter=sep, quotechar=quote or None)


def _by_arrow(data: bytes, dialect: Dialect) -> Cells | None:
    """Parses few columns quickly, and returns None if a row does not fit."""
    keys = [str(n) for n in range(len(dialect.names))]
    lines = {"newlines_in_values": True, "ignore_empty_lines": not dialect.keeps_blanks}
    types = dict.fromkeys(keys, pa.string())
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 2, column_names=keys),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.sep, quote_char=dialect.quote or False, **lines
            ),
            pyarrow.csv.ConvertOptions(check_utf8=False, column_types=types),
        )
    except pa.ArrowInvalid:
        return None
    return Cells(
        pa.concat_arrays([a for column in table.columns for a in column.chunks]), len(keys)
    )


def _row_by_row(path: str, data: bytes, dialect: Dialect, line: int) -> tuple[Cells, list[str]]:
    width, flat, damage, before = len(dialect.names), [], [], 0
    rows = reader(io.StringIO(data.decode("utf-8-sig"), newline=""), dialect.sep, dialect.quote)
    for row in rows:
        if len(row) == width:
            flat += row
        elif "".join(row).strip():
            damage.append(
                f"{path}, line {line + before}: a row must have {width} fields, but "
                f"{dialect.sep.replace(UNIT, ' ').join(row)!r:.100} has {len(row)}"
            )
        elif dialect.keeps_blanks:
            flat += [""] * width
        before = rows.line_num
    by_column = np.arange(len(flat)).reshape(-1, width).T.ravel()
    return Cells(pa.array(flat, pa.string()).take(by_column), width), damage


def _without(cells: Cells, row: list[str]) -> Cells:
    first = cells.flat[: cells.rows]
    first = pc.utf8_trim(first, _PADDING) if row[0] else first
    if cells.width == 1 or pc.index(first, row[0]).as_py() < 0:
        return cells
    suspects = pc.indices_nonzero(pc.equal(first, row[0])).to_numpy().astype(np.int64)
    found = pc.utf8_trim(cells.of_rows(suspects).flat, _PADDING)
    same = pc.equal(found, pa.array(row).take(np.arange(len(found)) // len(suspects)))
    alike = suspects[np.asarray(same).reshape(cells.width, -1).all(axis=0)]
    return cells.of_rows(np.delete(np.arange(cells.rows), alike)) if alike.size else cells
