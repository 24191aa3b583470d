"""`read_csv`: CSV files, as people save them.

Each file is indexed, and then each column gets one type over all files. A file whose rows or
values can be read in two ways is refused, with the line at fault.
"""

import codecs
import functools
import io
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Literal, NamedTuple, TypeAlias, cast

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from keras_sharedfeed.checks import Default, check_choice, whole_number
from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.io.storage.paths import Paths, StorageOptions
from keras_sharedfeed.io.tables.content import Content, as_utf8
from keras_sharedfeed.io.tables.csv import rows, values
from keras_sharedfeed.io.tables.csv.layout import Options, body_chunks
from keras_sharedfeed.io.tables.csv.rows import UNIT, Cells, Dialect
from keras_sharedfeed.io.tables.csv.values import Evidence, Spelling
from keras_sharedfeed.io.tables.folders import Value, find_files, partitions
from keras_sharedfeed.io.tables.index import Chunk, Facts, Index, Scan, ScannedChunk, ScanTask
from keras_sharedfeed.io.tables.indexing import index_files
from keras_sharedfeed.io.tables.table import Decoded, Names, Selection, Table, listed, spelt
from keras_sharedfeed.sources.source import Source

_DOUBTS = {
    "blank": "is blank, which in a single column may be a missing value. Pass "
    "skip_blank_lines=True to leave such lines out, or False to keep them",
    "header": "repeats the first row, which may be a header or data. Pass header=0 to leave out "
    "such repeats, or header=None",
    "joined": "has a quote that joins several lines, though each would be a whole row. Pass "
    "quotechar=None if quotes are plain text here, or quotechar='\"' if they enclose fields",
}

Dtypes: TypeAlias = DTypeLike | Mapping[str, DTypeLike] | None

_QUOTE = Default('"')


@dataclass
class CsvScan(Scan):
    """Indexes a CSV file."""

    options: Options
    spelling: Spelling

    def tasks(self, content: Content, facts: Facts) -> Iterator[ScanTask]:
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


def _named_columns(facts: Facts) -> dict[str, int]:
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


def _check_rows_are_certain(index: Index, options: Options) -> None:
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
    """Returns the chunk's first doubtful line of each kind, counted from 0."""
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


class FileColumns(NamedTuple):
    """The columns of one file, followed by those that the names of its folders give."""

    indexed: Index
    dialect: Dialect
    places: dict[str, int]
    evidence: list[Evidence]
    constants: list[str]
    has_commas: bool  # One of its columns surely has decimal commas.

    @classmethod
    def of(cls, index: Index, folders: Mapping[str, Value]) -> "FileColumns":
        places, evidence, constants = _named_columns(index.facts), [*index.facts["evidence"]], []
        has_commas = any(
            seen.keys() & {"comma", "german"} and "text" not in seen for seen in evidence
        )
        for key, value in folders.items():
            if places.setdefault(key, len(evidence)) == len(evidence):
                constants.append("" if value is None else str(value))
                kind = {int: "int", str: "text"}.get(type(value), "missing")
                evidence.append({kind: (constants[-1], 0)})
        return cls(index, Dialect(*index.facts["dialect"]), places, evidence, constants, has_commas)

    def cite(self, place: int, kind: str) -> str:
        """Returns a column's first value of that kind, and its line."""
        (value, origin), index = self.evidence[place][kind], self.indexed
        shown = f"{value.strip()!r:.40}"
        for chunk in map(Chunk._make, index.chunks.tolist()):
            text = index.read(chunk).decode("utf-8-sig") if chunk.origin == origin else ""
            found = rows.reader(io.StringIO(text, newline=""), self.dialect.sep, self.dialect.quote)
            if any(row[place][:80] == value for row in found if len(row) > place):
                return f"{shown} in line {origin + found.line_num - 1} of {index.name}"
        return f"{shown} for {index.name}"


def _column_kind(
    name: str, places: list[tuple[FileColumns, int]], declared: str | None, spelling: Spelling
) -> tuple[str, str | None, bool]:
    """Returns a column's dtype, its separator of thousands, and whether it is plain numbers.

    Each file may have its own separator and decimal mark, but a column gets one dtype.
    """
    if declared == "str":
        return declared, None, False
    evidence = [file.evidence[place] for file, place in places]
    verdicts = [
        values.decide(own, spelling, file.dialect.sep, file.has_commas)
        for own, (file, _) in zip(evidence, places, strict=True)
    ]
    seen = {kind: value for own in evidence for kind, value in own.items()}
    is_mixed = "text" in seen and any(map(values.is_numeric, evidence))
    if any(verdict.thousands for verdict in verdicts) or seen.keys() & {"big", "long"} or is_mixed:
        whole = values.decide(seen, spelling, ";", True)
        if whole.thousands and len({file.dialect.sep for file, _ in places}) > 1:
            whole = values.UNEVEN._replace(doubt=min(seen.keys() & values.GROUPED))
        verdicts = [values.MIXED if is_mixed else whole, *(verdicts if not whole.thousands else ())]

    def refusal(kind: str, what: str, remedy: str) -> BadValue:
        file, place = next(one for one in places if kind in one[0].evidence[one[1]])
        return BadValue(
            f"Column {name!r} {what}, since it holds {file.cite(place, kind)}. {remedy}; or pass "
            f"dtype={{{name!r}: str}} to read it as text."
        )

    found = {verdict.dtype for verdict in verdicts}
    dtype = declared or next(d for d in ("str", "float64", "int64", "bool") if d in found)
    what = f"cannot be {declared}" if declared else "may be numbers or text"
    if doubt := next((verdict for verdict in verdicts if verdict.doubt), None):
        raise refusal(doubt.doubt, what, doubt.remedy)
    if declared and (kind := values.misfit(declared, seen)):
        raise refusal(kind, what, "Choose another dtype, or pass na_values= or thousands=")
    if dtype == "float64" and not declared and (kinds := seen.keys() & {"big", "long"}):
        raise refusal(min(kinds), what, "Pass its dtype as float, which rounds that number")
    is_plain = values.is_numeric(seen) if dtype == "str" else values.is_plain(seen)
    return dtype, verdicts[0].thousands or spelling.thousands, is_plain


def _dtype_name(declared: object) -> str | None:
    if declared is None:
        return None
    try:
        dtype = np.dtype(str if declared in ("string", "category") else cast(DTypeLike, declared))
    except TypeError:
        dtype = np.dtype("V")
    if dtype.kind not in "OUSfiub":
        raise BadValue(f"dtype must be a NumPy number type, bool or str. Received: {declared!r}.")
    return "str" if dtype.kind in "OUS" else dtype.name


def read_csv(
    paths: Paths,
    *,
    label: Names = None,
    columns: Names = None,
    sep: str | None = None,
    header: int | Literal["infer"] | None = "infer",
    names: Sequence[str] | None = None,
    skiprows: int = 0,
    dtype: Dtypes = None,
    na_values: str | float | Sequence[str | float] | None = None,
    keep_default_na: bool = True,
    decimal: str | None = None,
    thousands: str | None = None,
    quotechar: str | None = _QUOTE,
    encoding: str | None = None,
    skip_blank_lines: bool | None = None,
    storage_options: StorageOptions = None,
) -> Source:
    """Reads CSV files of any size, plain or compressed, as a source for `SharedQueueDataset`.

    ```python
    rows = sf.read_csv("sales/*.csv", label="bought")
    model.fit(sf.SharedQueueDataset(rows, batch_size=1024))
    ```

    A sample is a dict of columns, or `(features, label)`. The first call reads all files once, to
    count rows and find types. What can be told from a file needs no option; where a file could be
    read in two ways, an error shows the line and the option that settles it.

    Args:
        paths: A path, a URL, a glob, a folder, or a list of them.
        label: The column to predict, or a list of them.
        columns: The features to read. None: all.
        sep: What stands between fields, or a regular expression such as `r"\\s+"`. None: a comma,
            semicolon, tab, bar, `::` or run of spaces.
        header: Its number among the rows that are not blank; None if there is none. "infer"
            passes over titles.
        names: The columns' names, for a file with no header or in place of `header=0`.
        skiprows: Lines to pass over first.
        dtype: A NumPy dtype or `str`, for all columns or as a dict for some.
        na_values: More spellings of a missing value, which is NaN, or "" in text.
        keep_default_na: Whether the usual spellings, such as "NA", count as well among numbers.
        decimal: "." or ",". None: as the file shows.
        thousands: The character that groups digits.
        quotechar: The character that encloses a field. None: quotes are plain text.
        encoding: None: UTF-8, UTF-16 or UTF-32.
        skip_blank_lines: Whether rows without any value are left out, or read as missing values.
            None: left out, but an error in a file of one column.
        storage_options: For fsspec, if `paths` are URLs: keys, an endpoint, headers.
    """
    if sep is not None and not (isinstance(sep, str) and sep):
        raise BadValue(f"sep must be text, or None. Received: sep={sep!r}.")
    sep = f"(?:{sep})" if sep and len(sep) == 1 and not sep.isascii() else sep
    for option, value in {"quotechar": quotechar, "thousands": thousands}.items():
        is_one = isinstance(value, str) and len(value) == 1
        if value is not None and not (is_one and (value.isascii() or option == "thousands")):
            raise BadValue(f"{option} must be one character. Received: {option}={value!r}.")
    check_choice("decimal", decimal, (None, ".", ","))
    if thousands is not None and thousands == decimal:
        raise BadValue(f"thousands and decimal must differ, but both are {decimal!r}.")
    if isinstance(na_values, Mapping):
        raise BadValue("na_values applies to all columns. Pass a list, not a dict.")
    if header not in ("infer", None):
        header = whole_number("header", header, 0, ', None or "infer"')
    try:
        encoding = encoding and codecs.lookup(encoding).name.removesuffix("-sig")
    except LookupError:
        raise BadValue(f"There is no encoding {encoding!r}. Pass one that Python knows.") from None
    skiprows = whole_number("skiprows", skiprows, 0)
    check_choice("skip_blank_lines", skip_blank_lines, (None, True, False))
    given = listed(names) or None
    if given and len({*given} - {""}) < len(given) - given.count(""):
        raise BadValue(f"names must differ from each other. Received: {given!r:.600}.")
    quote, is_given = str(quotechar or ""), quotechar is not _QUOTE
    options = Options(sep, header, given, skiprows, skip_blank_lines, quote, encoding, is_given)
    decimal = decimal or {".": ",", ",": "."}.get(thousands or "")
    spelling = Spelling(decimal, thousands, listed(na_values), keep_default_na)
    files = find_files(paths, storage_options, "csv")
    indexes = index_files(files, CsvScan(options, spelling))
    for index in indexes:
        _check_rows_are_certain(index, options)
    return Csv(indexes, label, columns, dtype, spelling)


class Csv(Table):
    """The source that `read_csv` returns."""

    def __init__(
        self, indexes: list[Index], label: Names, columns: Names, dtype: Dtypes, spelling: Spelling
    ) -> None:
        folders = partitions(indexes)
        keys = dict.fromkeys(key for own in folders for key in own)
        files = [FileColumns.of(i, keys | own) for i, own in zip(indexes, folders, strict=True)]
        selection = Selection([(f.indexed.name, [*f.places]) for f in files], label, columns)
        if twice := [name for name in selection.labels if files[0].dialect.names.count(name) > 1]:
            raise BadValue(
                f"{indexes[0].name} has two columns {twice[0]!r}, and either may be the label. "
                "Pass header=0 and names= to tell them apart."
            )
        pairs = zip(files, selection.places, strict=True)
        places = np.array([np.take([*file.places.values()], chosen) for file, chosen in pairs])
        given = dtype if isinstance(dtype, Mapping) else dict.fromkeys(selection.names, dtype)
        names = spelt(map(str, given), [*files[0].places], indexes[0].name)
        declared = dict(zip(names, map(_dtype_name, given.values()), strict=True))
        kinds = [
            _column_kind(name, [*zip(files, own, strict=True)], declared.get(name), spelling)
            for name, own in zip(selection.names, places.T.tolist(), strict=True)
        ]
        super().__init__(indexes, selection, kinds)
        self._spelling, self._kinds = spelling, [kinds[group[0]] for group in self._groups]
        self._places = [places[:, group] for group in self._groups]
        self._constants = [file.constants for file in files]

    def _decode(self, file: int, chunk: Chunk, data: bytes) -> Decoded:
        index = self._indexes[file]
        dialect = Dialect(*index.facts["dialect"])
        cells, damage, _ = rows.parse(index.name, data, dialect, chunk.origin)
        if more := [pa.repeat(text, cells.rows) for text in self._constants[file]]:
            cells = Cells(pa.concat_arrays([cells.flat, *more]), cells.width + len(more))
        blocks = []
        for places, (dtype, thousands, is_plain) in zip(self._places, self._kinds, strict=True):
            text = cells.columns(places[file].tolist())
            spelling = self._spelling._replace(thousands=thousands)
            if dtype == "str" and is_plain:  # These are ids, among which "NA" is missing.
                spelling = spelling._replace(na_values=spelling.missing() + spelling.absent())
            flat = values.convert(text, dtype, spelling, trim=dialect.spaced)
            blocks.append(flat.reshape(places.shape[1], cells.rows))
        return Decoded(blocks, damage)
