"""Finds the separator and the header of a CSV file, or names the option that must tell."""

import codecs
import itertools
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.io.tables.content import ROW_LIMIT, count_lines
from keras_sharedfeed.io.tables.csv.rows import (
    SPACES,
    UNIT,
    Dialect,
    reader,
    replaced_in,
    replacer,
    whole_rows,
)
from keras_sharedfeed.io.tables.csv.values import MISSING
from keras_sharedfeed.io.tables.index import Chunk

_SEPARATORS = ",;\t|"
_ROWS_SAMPLED, _LINES_NEEDED = 200, 8
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
_DECIMAL = re.compile(r"[+-]?\d*[.,]\d+")
_YEAR = re.compile(r"(19|20)\d\d")


class Options(NamedTuple):
    """`read_csv` documents them."""

    sep: str | None
    header: int | str | None
    names: list[str] | None
    skiprows: int
    skip_blank_lines: bool | None
    quotechar: str  # It is empty for None.
    encoding: str | None
    is_quotechar_given: bool


class _Row(NamedTuple):
    """One of a file's first rows, and where it lies."""

    cells: list[str]
    start: int  # So many lines come before it.
    end: int
    filled: int

    @property
    def is_spaced(self) -> bool:
        return {cell[0] for cell in self.cells[1:] if cell} == {" "}


def body_chunks(
    path: str, blocks: Iterator[bytes], options: Options
) -> Iterator[tuple[Dialect, bytes, Chunk]]:
    """Yields the chunks that follow the header. A blank file has none."""
    offset, first = _skip(blocks, options.skiprows)
    held = [first]
    while (more := next(blocks, b"")) and sum(map(len, held)) <= 2 * ROW_LIMIT:
        if sum(map(count_lines, held)) > _LINES_NEEDED:
            break
        held.append(more)
    sample = b"".join(held).splitlines(keepends=True)[: -1 if more else None]
    lines, start, sep = [line.decode() for line in sample], 0, options.sep
    if hint := re.fullmatch(r'"?sep=(.)"?\s*', "".join(lines[:1])):  # Excel's
        start, sep = 1, sep or hint[1]
    shift, quote = options.skiprows, options.quotechar

    def read(sep: str) -> list[_Row]:
        replace = replacer(sep, quote, "".join(lines)) if sep[1:] else str
        return _rows(map(replace, lines[start:]), shift + start, UNIT if sep[1:] else sep, quote)

    if not read(sep or ","):
        if more:
            raise BadValue(f"{path} has no whole row near its start. Is it CSV?")
        return
    rows = read(sep := sep or _separator(path, read))
    top = rows[(header := _header(path, rows, options)) or 0]
    if quote and top.is_spaced and any(f"{sep} {quote}" in line for line in lines):
        rows = read(sep := f"{re.escape(sep)} *")  # A quote counts only at the start of a field.
    before = start if header is None else top.end - shift
    has_row_names = bool(quote) and all(line.startswith(quote) for line in lines[before - 1 :][:9])
    dialect = _dialect(path, UNIT if sep[1:] else sep, rows, header, options, has_row_names)
    size = sum(map(len, sample[:before]))
    cuts = itertools.accumulate(map(len, held), initial=0)
    held = [block[max(0, size - cut) :] for block, cut in zip(held, cuts, strict=False)]
    blocks = itertools.chain(held, [more], blocks)
    if sep[1:]:
        blocks = replaced_in(blocks, replacer(sep, quote, "".join(lines)))
    offset += size
    for data, line in whole_rows(path, blocks, dialect, shift + before + 1):
        yield dialect, data, Chunk(0, offset, origin=line)
        offset += len(data)


def _skip(blocks: Iterator[bytes], lines: int) -> tuple[int, bytes]:
    """Passes over a byte-order mark and `lines` lines. Returns their size, and the block's rest."""
    block = next(blocks, b"")
    rest = block.removeprefix(codecs.BOM_UTF8)
    size = len(block) - len(rest)
    while lines and block:
        parts = rest.splitlines(keepends=True)
        if len(parts) <= lines:  # The last may go on in the next block.
            parts, block = parts[:-1], next(blocks, b"")
            rest += block
        taken = sum(map(len, parts[:lines]))
        size, rest, lines = size + taken, rest[taken:], max(0, lines - len(parts))
    return size, b"" if lines else rest


def _rows(lines: Iterable[str], start: int, sep: str, quote: str) -> list[_Row]:
    """Returns the first rows that are not blank."""
    rows, found, before = reader(lines, sep, quote), list[_Row](), start
    while len(found) < _ROWS_SAMPLED and (cells := next(rows, None)) is not None:
        filled = sum(map(bool, map(str.strip, cells)))
        row = _Row(cells, before, before := start + rows.line_num, filled)
        found += [row] * bool(filled)
    return found


def _separator(path: str, read: Callable[[str], list[_Row]]) -> str:
    readings, scores = {sep: read(sep) for sep in _SEPARATORS}, {}
    if "::" in readings[","][0].cells[0]:  # Further down, that may be part of a text.
        readings["::"] = read("::")
    for sep, rows in filter(operator.itemgetter(1), readings.items()):
        top = _top(rows)
        width = len(rows[top].cells)
        fits = [len(row.cells) in (width, width + 1) for row in rows[top:]]
        fitting = sum(fits) / len(fits)
        if width > 1 and (fitting > 0.5 or top == 0):
            scores[sep] = fitting > 0.5, all(fits[:2]), -rows[top].start, round(fitting, 1)
    best = [sep for sep, score in scores.items() if score == max(scores.values())]
    if len(best) > 1:
        # A separator that leaves quotes inside its cells has cut a quoted one.
        whole = [s for s in best if not any('"' in c for row in readings[s] for c in row.cells)]
        best = whole or best
    if not best:  # It has one column, or is aligned with spaces.
        rows, is_padded = read(SPACES), any("  " in row.cells[0].strip() for row in readings[","])
        numbers = min(
            sum(map(bool, map(_NUMBER.fullmatch, row.cells))) for row in rows[len(rows) // 2 :]
        )
        is_even = len({len(row.cells) for row in rows[_top(rows) :]}) == 1
        if len(rows[-1].cells) > 1 and (numbers > 1 or (is_even and (numbers or is_padded))):
            best = [SPACES] if is_even and (is_padded or numbers > 1) else [",", SPACES]
    if len(best) > 1:
        first = ",".join(readings[","][0].cells)
        raise BadValue(
            f"{path} could be separated by {best[0]!r} or by {best[1]!r}, since it begins with "
            f"{first!r:.100} in line {readings[','][0].start + 1}. Pass sep=."
        )
    return best[0] if best else ","


def _header(path: str, rows: list[_Row], options: Options) -> int | None:
    """Returns the header's place among `rows`, or None."""
    if not isinstance(header := options.header, str):
        if header is not None and header >= len(rows):
            raise BadValue(f"header={header}, but {path} has only {len(rows)} rows near its start.")
        return header
    if options.names is not None:
        first = [cell.strip().casefold() for cell in rows[0].cells]
        return 0 if first == [name.casefold() for name in options.names] else None
    if _is_header(rows[(top := _top(rows)) :]):
        return top
    row, below = rows[top], rows[top:][:2][-1]
    cells = [cell.strip() for cell in row.cells if cell.strip()]
    # pandas numbers the columns of a frame that has no names.
    is_numbered = cells[2:] and cells == [str(number) for number in range(len(cells))]
    if is_numbered and all(map(_DECIMAL.fullmatch, below.cells[-len(cells) :])):
        return top
    if any(map(_NUMBER.fullmatch, cells)) or (
        below is not row and any(map(_is_like, row.cells, below.cells))
    ):
        raise BadValue(
            f"Line {row.start + 1} of {path} should be the header, but may be data: "
            f"{row.cells!r:.200}. Pass header=None or names= if there is no header, header={top} "
            "if this is it, or sep= if the cells are cut wrongly."
        )
    may_be_title = not top and _is_sparse(row, _width(rows)) and not _has_numbers(below)
    if may_be_title or not all(one.filled == 1 or one.is_spaced for one in rows[:top]):
        raise BadValue(
            f"Line {rows[0].start + 1} of {path} may be the header or a title: "
            f"{rows[0].cells!r:.200}. Pass header=0, or header={top or 1} to pass over it."
        )
    return top


def _dialect(
    path: str, sep: str, rows: list[_Row], header: int | None, options: Options, is_from_r: bool
) -> Dialect:
    """R quotes the name of each row, and gives that column no place in the header."""
    top, *below = rows[header or 0 :]
    cells = [cell.strip() for cell in top.cells]
    names = options.names or ([*map(str, range(len(cells)))] if header is None else cells)
    if len(names) != len(cells):
        raise BadValue(f"names has {len(names)} entries, but {path} has {len(cells)} columns.")
    repeated = cells if header is not None else names if options.header == "infer" else []
    if below and all(len(row.cells) == len(names) + 1 for row in below):
        if not any(row.cells[-1].strip() for row in below):  # Each ends with a separator.
            names, repeated = [*names, ""], [*repeated, ""]
        elif header is not None and is_from_r:
            names, repeated = ["", *names], []
        elif header is not None:
            raise BadValue(
                f"The rows of {path} have a field more than the header in line {top.start + 1}, "
                f"{cells!r:.200}. Pass skiprows={top.end} and names= with a name for each field."
            )
    known = None if all(map(_NUMBER.fullmatch, filter(None, repeated))) else repeated
    keeps_blanks, is_strict = options.skip_blank_lines is False, not options.is_quotechar_given
    return Dialect(sep, options.quotechar, names, known, keeps_blanks, top.is_spaced, is_strict)


def _is_like(cell: str, below: str) -> bool:
    """Whether it may be a value of the same kind, such as a date, a flag or a missing number."""
    cell, below = cell.strip(), below.strip()
    are_flags = {cell.lower(), below.lower()} <= {"true", "false"}
    is_gap = cell in MISSING[1:] and bool(_NUMBER.fullmatch(below))
    return are_flags or is_gap or (cell[:1].isdigit() and below[:1].isdigit())


def _width(rows: list[_Row]) -> int:
    """Returns the most common width. In a tie, as of a title and a header, the larger wins."""
    counts = Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width], width))


def _top(rows: list[_Row]) -> int:
    """Returns the place of the first row that is not a title."""
    width = _width(rows)
    full = (n for n, row in enumerate(rows) if not _is_title(row, rows[n + 1 :], width))
    return next(full) if width > 1 and not all(_is_sparse(row, width) for row in rows) else 0


def _is_title(row: _Row, below: list[_Row], width: int) -> bool:
    """A row that is shaped like a title is one if the next full row is a header."""
    size, is_sparse = len(row.cells), _is_sparse(row, width)
    if is_sparse and not width - 1 <= size <= width:
        return bool(below)
    full = [other for other in below if len(other.cells) >= width and not _is_sparse(other, width)]
    if not full:
        return is_sparse and bool(below)
    is_prose = row.is_spaced and not full[0].is_spaced
    is_apart = below[0].start > row.end
    if is_sparse:
        is_phrase = " " in row.cells[0].strip() and not any(map(_DECIMAL.fullmatch, full[0].cells))
        is_wordy = not _has_numbers(full[0]) and (width > 2 or size < width)
        return is_apart or is_phrase or is_wordy or _is_header(full)
    fits = size == width or (size == width - 1 and not full[0].cells[-1].strip())
    if fits and not is_prose:
        return False
    return _is_header(full) or ((is_apart or (is_prose and not fits)) and not _has_numbers(full[0]))


def _is_sparse(row: _Row, width: int) -> bool:
    """Whether it has few cells filled, whatever it is padded to."""
    size, first_two = len(row.cells), row.filled == 2 and all(map(str.strip, row.cells[:2]))
    is_alone = row.filled == 1 and bool(row.cells[0].strip()) and width > 1
    is_short = size < width - 1 and 2 * row.filled <= width
    return is_alone or is_short or (first_two and size >= width > 4)


def _has_numbers(row: _Row) -> bool:
    return any(_NUMBER.fullmatch(c) and not _YEAR.fullmatch(c) for c in map(str.strip, row.cells))


def _is_header(rows: list[_Row]) -> bool:
    """Whether the first has a word above a column of numbers."""
    below = (row.cells for row in rows[1:20] if len(row.cells) >= len(rows[0].cells))
    for name, *cells in (map(str.strip, one) for one in zip(rows[0].cells, *below, strict=False)):
        values = [cell for cell in cells if cell not in MISSING]
        is_word = re.search(r"[^\W\d]", name) and not (_NUMBER.fullmatch(name) or name in MISSING)
        if is_word and values and all(map(_NUMBER.fullmatch, values)):
            return True
    return False
