"""Indexes a CSV file, and refuses one whose rows can be read in two ways."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.sources.files.csv import rows, values
from keras_sharedfeed.sources.files.csv.layout import Options, body_chunks
from keras_sharedfeed.sources.files.csv.rows import Dialect
from keras_sharedfeed.sources.files.csv.separators import UNIT
from keras_sharedfeed.sources.files.csv.values import Spelling
from keras_sharedfeed.sources.files.index import Chunk, Facts, Index, Scan, ScannedChunk, Task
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
        for dialect, data, chunk in body_chunks(content.name, blocks, self.options):
            facts["dialect"] = dialect
            chunk = chunk._replace(spooled=int(not in_place or dialect.sep == UNIT))
            yield functools.partial(self._scan_chunk, content.name, data, dialect, chunk)

    def merge(self, facts: Facts, found: Facts) -> None:
        found["kinds"].add_to(facts, found["origin"])
        lines = facts.get("lines", {})
        if found["has_rows"] and "last blank" in lines:  # It was not at the end of the file.
            lines.setdefault("blank", lines["last blank"])
        facts["lines"] = found["lines"] | lines

    def _scan_chunk(self, name: str, data: bytes, dialect: Dialect, chunk: Chunk) -> ScannedChunk:
        cells, damage, has_headers = rows.parse(name, data, dialect, chunk.origin)
        count = cells.rows + len(damage)
        lines = _doubtful_lines(data, dialect, has_headers)
        found: Facts = {
            "kinds": values.ColumnKinds.of(cells, values.examine(cells, self.spelling)),
            "lines": {doubt: chunk.origin + line for doubt, line in lines.items()},
        }
        found.update(origin=chunk.origin, has_rows=count > 0, damage=next(iter(damage), None))
        return ScannedChunk(chunk._replace(rows=count), found, data)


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
    found: dict[str, int] = {}

    def note(kind: str, test: Callable[[bytes], object]) -> bool:
        found.update(
            islice(((kind, n) for n, line in enumerate(data.splitlines()) if test(line)), 1)
        )
        return kind in found

    # A line with another number of separators needs its quotes, which settles the doubt.
    has_quotes = dialect.is_strict and width > 1 and quote in data
    if has_quotes and not note("quoted", lambda line: line and line.count(sep) != width - 1):
        note("joined", lambda line: not rows.is_whole(line, dialect))
    if has_headers:
        note("header", lambda line: all(name.encode() in line for name in dialect.names))
    if width == 1 and note("blank", lambda line: not line.strip()):
        is_last = not any(map(bytes.strip, data.splitlines()[found["blank"] :]))
        found["last blank" if is_last else "blank"] = found.pop("blank")
    return found
