"""Indexes a CSV file, and refuses one whose rows can be read in two ways."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.sources.files.csv import rows, values
from keras_sharedfeed.sources.files.csv.layout import Options, find_body
from keras_sharedfeed.sources.files.csv.rows import Dialect
from keras_sharedfeed.sources.files.csv.separators import UNIT
from keras_sharedfeed.sources.files.csv.values import Spelling
from keras_sharedfeed.sources.files.index import Chunk, Facts, Index, Piece, Scan, Task
from keras_sharedfeed.sources.files.text import as_utf8
from keras_sharedfeed.sources.files.unpacking import Content

_DOUBTS = {
    "blank": "is blank, which in a single column may be a missing value. Pass "
    "skip_blank_lines=True to leave such lines out, or False to keep them",
    "header": "repeats the first row, which may be a header or data. Pass header=0 to leave out "
    "such repeats, or header=None",
    "joined": "has a quote that joins several lines, though each would be a whole row. Pass "
    "quotechar=None if quotes are plain text here, or quotechar='\"' if they enclose fields",
}


@dataclass
class CsvScan(Scan):
    options: Options
    spelling: Spelling

    def tasks(self, content: Content, facts: Facts) -> Iterator[Task]:
        remedy = 'Pass the file\'s encoding=, such as "cp1252" for Western Windows'
        blocks, in_place = as_utf8(content, self.options.encoding, remedy)
        if body := find_body(content.name, blocks, self.options):
            facts["dialect"], offset = body.dialect, body.offset
            spooled = int(not in_place or body.dialect.sep == UNIT)
            for data, line in rows.whole_rows(content.name, body.blocks, body.dialect, body.line):
                chunk = Chunk(0, offset, spooled=spooled, origin=line)
                yield functools.partial(self._piece, content.name, data, body.dialect, chunk)
                offset += len(data)

    def merge(self, facts: Facts, found: Facts) -> None:
        found["kinds"].add_to(facts, found["origin"])
        lines = facts.get("lines", {})
        if found["has_rows"] and "last blank" in lines:  # It was not at the end of the file.
            lines.setdefault("blank", lines["last blank"])
        facts["lines"] = found["lines"] | lines

    def _piece(self, name: str, data: bytes, dialect: Dialect, chunk: Chunk) -> Piece:
        cells, damage, has_headers = rows.parse(name, data, dialect, chunk.origin)
        count = cells.rows + len(damage)
        lines = _doubtful_lines(data, dialect, has_headers)
        found: Facts = {
            "kinds": values.ColumnKinds.of(cells, values.examine(cells, self.spelling)),
            "lines": {doubt: chunk.origin + line for doubt, line in lines.items()},
        }
        found.update(origin=chunk.origin, has_rows=count > 0, damage=next(iter(damage), None))
        return Piece(chunk._replace(rows=count), found, data)


def named_columns(facts: Facts) -> dict[str, int]:
    """name -> place in the file. A column with neither name nor values is a stray separator."""
    names = Dialect(*facts["dialect"]).names
    named, taken, repeats = dict[str, int](), {*names}, defaultdict[str, int](int)
    for place, (name, seen) in enumerate(zip(names, facts["evidence"], strict=True)):
        if name or seen.keys() - {"missing", "absent"}:
            key = name = name or f"Unnamed: {place}"
            while key in named or (key != name and key in taken):
                repeats[name] += 1
                key = f"{name}.{repeats[name]}"
            named[key] = place
    return named


def check_rows_are_certain(index: Index, options: Options) -> None:
    lines, names = index.facts["lines"], Dialect(*index.facts["dialect"]).names
    columns = zip(names, index.facts["evidence"], strict=True)
    is_settled = {
        "blank": options.skip_blank_lines is not None,
        # A word among numbers is surely no data.
        "header": options.header != "infer"
        or options.names
        or any(name[:1].isalpha() and values.is_numeric(seen) for name, seen in columns),
        "joined": "quoted" in lines,
    }
    for doubt, message in _DOUBTS.items():
        if doubt in lines and not is_settled[doubt]:
            raise BadValue(f"Line {lines[doubt]} of {index.name} {message}.")


def _doubtful_lines(data: bytes, dialect: Dialect, has_headers: bool) -> dict[str, int]:
    """The first of a chunk's lines of each kind, counted from 0."""
    sep, quote, width = dialect.sep.encode(), dialect.quote.encode(), len(dialect.names)
    has_quotes = dialect.is_strict and width > 1 and quote in data
    lines = data.splitlines() if has_quotes or has_headers or width == 1 else []
    tests: dict[str, Callable[[bytes], object]] = {}
    if has_quotes:
        tests["quoted"] = lambda line: line and line.count(sep) != width - 1  # It needs its quotes.
        tests["joined"] = lambda line: not rows.is_whole(line, dialect)
    if has_headers:
        tests["header"] = lambda line: all(name.encode() in line for name in dialect.names)
    if width == 1:
        tests["blank"] = lambda line: not line.strip()
    found: dict[str, int] = {}
    for kind, test in tests.items():
        numbers = () if kind == "joined" and "quoted" in found else range(len(lines))
        if (first := next((n for n in numbers if test(lines[n])), None)) is not None:
            found[kind] = first
    if "blank" in found and not any(map(bytes.strip, lines[found["blank"] :])):
        found["last blank"] = found.pop("blank")
    return found
