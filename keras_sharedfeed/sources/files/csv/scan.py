"""Indexes a CSV file, and tells the user what was guessed or left out."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from keras_sharedfeed.sources.files.csv import rows, values
from keras_sharedfeed.sources.files.csv.layout import Options, find_body
from keras_sharedfeed.sources.files.csv.rows import Dialect
from keras_sharedfeed.sources.files.csv.values import Spelling
from keras_sharedfeed.sources.files.index import Chunk, Facts, Index, Piece, Scan, Task
from keras_sharedfeed.sources.files.partitions import warn_of_partitions
from keras_sharedfeed.sources.files.table import warn_once
from keras_sharedfeed.sources.files.text import Text
from keras_sharedfeed.sources.files.unpacking import Content


@dataclass
class CsvScan(Scan):
    options: Options
    spelling: Spelling

    def tasks(self, content: Content, facts: Facts) -> Iterator[Task]:
        text = Text(content, self.options.encoding, "Pass the file's encoding=")
        notices = facts.setdefault("notices", {})
        if body := find_body(content.name, text.blocks(), self.options, notices):
            facts["dialect"], offset = body.dialect, body.offset
            for data, line in rows.whole_rows(content.name, body.blocks, body.dialect, body.line):
                chunk = Chunk(0, offset, spooled=int(not text.in_place), origin=line)
                yield functools.partial(self._piece, content.name, data, body.dialect, chunk)
                offset += len(data)
        if text.notice:
            notices["encoding"] = text.notice

    def merge(self, facts: Facts, found: Facts) -> None:
        found["kinds"].add_to(facts, found["name"])
        for name, count in found["counts"].items():
            facts[name] = facts.get(name, 0) + count
        facts["last_blanks"] = found["last_blanks"]

    def _piece(self, name: str, data: bytes, dialect: Dialect, chunk: Chunk) -> Piece:
        cells, damage, blanks, headers = rows.parse(name, data, dialect, chunk.origin)
        kinds = values.examine(cells, self.spelling)
        counts = {"blanks": blanks, "headers": headers, "gaps": values.count_gaps(kinds)}
        ending = data[len(data.rstrip(b"\r\n")) :].splitlines()[1:] if cells.width == 1 else []
        found: Facts = {
            "kinds": values.ColumnKinds.of(cells, kinds),
            "name": name,
            "counts": counts,
        }
        found.update(damage=next(iter(damage), None), last_blanks=len(ending))
        return Piece(chunk._replace(rows=cells.rows + len(damage)), found, data)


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


def announce(indexes: list[Index], options: Options) -> None:
    warn_of_partitions(indexes)
    notices = defaultdict(list)
    for index in indexes:
        for kind, message in _notices(index.name, index.facts, options):
            notices[kind].append(message)
    for messages in notices.values():
        warn_once(messages, "files")


def _notices(path: str, facts: Facts, options: Options) -> Iterator[tuple[str, str]]:
    yield from facts["notices"].items()
    names = Dialect(*facts["dialect"]).names
    if renamed := [k for k, place in named_columns(facts).items() if names[place] not in ("", k)]:
        message = f"{path} has columns of one name, so one is called {renamed[0]!r}."
        yield "names", f"{message} Pass header=0 and names= to choose."
    if options.skip_blank_lines is None:
        if (blanks := facts["blanks"] - facts["last_blanks"]) > 0:
            message = f"Rows without any value are left out of {path} ({blanks:,})."
            yield "blanks", f"{message} Pass skip_blank_lines=True, or False to keep them."
        if facts["gaps"]:
            message = f"Rows of only missing values are read from {path} ({facts['gaps']:,})."
            remedy = "Pass skip_blank_lines=False if so, or skiprows= and names= if one holds units"
            yield "gaps", f"{message} They are taken for data. {remedy}."
    # A word among numbers is surely no data.
    columns = zip(names, facts["evidence"], strict=True)
    if facts["headers"] and not any(n[:1].isalpha() and values.is_numeric(e) for n, e in columns):
        message = f"Rows that are like the header are left out of {path} ({facts['headers']:,})."
        yield "headers", f"{message} If they are data, pass skiprows=1, header=None and names=."
