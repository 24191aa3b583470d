"""Finds the separator and the header of a CSV file, or says what is ambiguous about them."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from keras_sharedfeed.errors import BadValue

_SEPARATORS = ",;\t|"
_ROWS_SAMPLED = 200
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
_DECIMAL = re.compile(r"[+-]?\d*[.,]\d+")


class Options(NamedTuple):
    """`read_csv` documents them."""

    sep: str | None
    header: int | str | None
    names: list[str] | None
    skiprows: int
    quotechar: str
    encoding: str | None


class Layout(NamedTuple):
    sep: str
    names: list[str]
    spaced: bool  # a space follows each separator
    lines: int  # before the first row of data
    size: int  # bytes of those


class _Row(NamedTuple):
    cells: list[str]
    start: int  # lines before it
    end: int

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def find_layout(path: str, sample: bytes, whole: bool, options: Options) -> Layout | None:
    """`sample` is the start of the file as UTF-8, or the `whole` of it. None if it is blank."""
    lines = [line.decode() for line in sample.splitlines(keepends=True)[: None if whole else -1]]
    start, sep = options.skiprows, options.sep
    if hint := re.fullmatch(r'"?sep=(.)"?\s*', "".join(lines[start : start + 1])):  # Excel's
        start, sep = start + 1, sep or hint[1]
    readings = {s: list(_rows(lines, start, s, options.quotechar)) for s in sep or _SEPARATORS}
    if not all(readings.values()):
        if whole:
            return None
        raise BadValue(f"{path} has no whole row in its first {len(sample):,} bytes. Is it CSV?")
    sep = sep or _separator(path, readings)
    rows = readings[sep]
    header = options.header
    if header == "infer" and options.names is None:
        header = _header(path, rows)
    elif header == "infer":
        header = None
        first = [cell.strip().casefold() for cell in rows[0].cells]
        if first == [name.casefold() for name in options.names or ()]:
            header = 0
    if isinstance(header, int) and header >= len(rows):
        raise BadValue(f"header={header}, but {path} has only {len(rows)} rows that are not blank.")
    top = rows[header] if isinstance(header, int) else rows[0]
    names = [str(n) if header is None else cell.strip() for n, cell in enumerate(top.cells)]
    if options.names is not None:
        if len(options.names) != len(names):
            raise BadValue(
                f"names has {len(options.names)} entries, but {path} has {len(names)} columns."
            )
        names = options.names
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise BadValue(f"{path} has two columns {repeated[0]!r}. Pass header=0 and names=[...].")
    below = [row for row in rows if row.start > top.start]
    trailing = (len(row.cells) == len(names) + 1 and not row.cells[-1].strip() for row in below)
    if below and all(trailing):
        names = [*names, ""]  # each row of data ends with a separator
    spaced = {cell[0] for cell in top.cells[1:] if cell} == {" "}
    for row in [top, *below] if spaced else []:
        if any(cell.startswith(f" {options.quotechar}") for cell in row.cells):
            raise BadValue(
                f"A quote must follow its separator directly, but in line {row.start + 1} of "
                f"{path} a space stands between. Remove it, or pass another quotechar=."
            )
    before = top.start if header is None else top.end
    return Layout(sep, names, spaced, before, len("".join(lines[:before]).encode()))


def _rows(lines: list[str], start: int, sep: str, quote: str) -> Iterator[_Row]:
    """Those that are not blank."""
    reader, found, before = csv.reader(lines[start:], delimiter=sep, quotechar=quote), 0, start
    try:
        for cells in reader:
            row = _Row(cells, before, before := start + reader.line_num)
            if row.filled:
                yield row
                if (found := found + 1) == _ROWS_SAMPLED:
                    return
    except csv.Error:  # a field too long for this module; the rows before it will do
        return


def _width(rows: list[_Row]) -> int:
    """The most common; the larger if that is a tie, as between a title and a header."""
    counts = Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width], width))


def _top(rows: list[_Row]) -> int:
    """The first row that is not a title: one with few cells filled, whatever it is padded to."""
    width = _width(rows)
    for number, row in enumerate(rows):
        is_title = row.filled == 1 and bool(row.cells[0].strip())
        is_title |= len(row.cells) < width - 1 and 2 * row.filled <= width
        first_two = row.filled == 2 and all(map(str.strip, row.cells[:2]))
        is_title |= first_two and len(row.cells) >= width > 4
        if width == 1 or not is_title:
            return number
    return 0


def _separator(path: str, readings: dict[str, list[_Row]]) -> str:
    scores = {}
    for sep, rows in readings.items():
        top = _top(rows)
        width = len(rows[top].cells)
        fitting = sum(len(row.cells) in (width, width + 1) for row in rows[top:]) / len(rows[top:])
        if width > 1 and (fitting > 0.5 or top == 0):
            scores[sep] = fitting > 0.5, -rows[top].start, round(fitting, 1)
    best = [sep for sep, score in scores.items() if score == max(scores.values())]
    if len(best) > 1:
        # A separator that leaves quotes inside its cells has cut a quoted one.
        whole = [s for s in best if not any('"' in c for row in readings[s] for c in row.cells)]
        best = whole or best
    if len(best) > 1:
        raise BadValue(f"{path} could be separated by {best[0]!r} or by {best[1]!r}. Pass sep=.")
    return best[0] if best else ","


def _header(path: str, rows: list[_Row]) -> int:
    top = _top(rows)
    cells = [cell.strip() for cell in rows[top].cells if cell.strip()]
    numbered = cells == [str(number) for number in range(len(cells))]  # as pandas writes them
    if not numbered and (all(map(_NUMBER.fullmatch, cells)) or any(map(_DECIMAL.fullmatch, cells))):
        raise BadValue(
            f"Line {rows[top].start + 1} of {path} should be the header, but looks like data: "
            f"{rows[top].cells!r:.200}. Pass header=None or names= if there is no header, header= "
            "with its row number if there is, or sep= if the cells are cut wrongly."
        )
    if len(rows[top].cells) == 1 and re.search(r"\S\s+[-+.\d]+\s+[-+.\d]+", rows[-1].cells[0]):
        raise BadValue(f"{path} seems to be separated by spaces. Pass sep=' ', or sep=',' if not.")
    return top
