"""CSV files, as people save them."""

import codecs
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from keras_sharedfeed.checks import check_choice, whole_number
from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.sources.files.csv import rows, values
from keras_sharedfeed.sources.files.csv.layout import Options, find_layout
from keras_sharedfeed.sources.files.csv.rows import Dialect
from keras_sharedfeed.sources.files.csv.values import Evidence, Spelling
from keras_sharedfeed.sources.files.index import Chunk, Facts, Index, Piece, Scan, Task
from keras_sharedfeed.sources.files.indexing import index_files
from keras_sharedfeed.sources.files.names import Names, Selection, listed, place_of
from keras_sharedfeed.sources.files.table import Decoded, Table
from keras_sharedfeed.sources.files.text import Text
from keras_sharedfeed.sources.files.unpacking import Content
from keras_sharedfeed.sources.source import Source
from keras_sharedfeed.sources.storage.paths import Paths, StorageOptions, find_files


def read_csv(
    paths: Paths,
    *,
    label: Names = None,
    columns: Names = None,
    sep: str | None = None,
    header: int | Literal["infer"] | None = "infer",
    names: Sequence[str] | None = None,
    skiprows: int = 0,
    dtype: Any = None,
    na_values: Any = None,
    keep_default_na: bool = True,
    decimal: str | None = None,
    thousands: str | None = None,
    quotechar: str = '"',
    encoding: str | None = None,
    storage_options: StorageOptions = None,
) -> Source:
    """CSV files of any size, plain or compressed, as a source for `SharedQueueDataset`.

    ```python
    rows = sf.read_csv("sales/*.csv", label="bought")
    model.fit(sf.SharedQueueDataset(rows, batch_size=1024))
    ```

    A sample is a dict of columns, or `(features, label)`. The first call reads all files once, to
    count rows and find types. What can be told from a file needs no option; where a file could be
    read in two ways, the error names the option that settles it.

    Args:
        paths: A path, a URL, a glob, a folder, or a list of them.
        label: The column to predict, or a list of them.
        columns: The features to read. None: all.
        sep: One character. None: a comma, semicolon, tab or bar.
        header: Its number among the rows that are not blank; None if there is none. "infer"
            passes over titles.
        names: The columns' names, for a file with no header or in place of `header=0`.
        skiprows: Lines to pass over first.
        dtype: A NumPy dtype or `str`, for all columns or as a dict for some.
        na_values: More spellings of a missing value, which is NaN, or "" in text.
        keep_default_na: Whether the usual spellings count as well.
        decimal: "." or ",". None: as the file shows.
        thousands: The character that groups digits.
        quotechar: The character that encloses a field.
        encoding: None: UTF-8, UTF-16, UTF-32 or Windows-1252.
        storage_options: For fsspec, if `paths` are URLs: keys, an endpoint, headers.
    """
    for option, value in {"sep": sep, "quotechar": quotechar, "thousands": thousands}.items():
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
    options = Options(sep, header, listed(names) or None, skiprows, quotechar, encoding)
    decimal = decimal or {".": ",", ",": "."}.get(thousands or "")
    spelling = Spelling(decimal, thousands, listed(na_values), keep_default_na)
    files = find_files(paths, storage_options, [".csv", ".tsv", ".txt"])
    indexes = index_files(files, CsvScan(options, spelling))
    return Csv(indexes, label, columns, dtype, spelling)


class Csv(Table):
    def __init__(
        self, indexes: list[Index], label: Names, columns: Names, dtype: Any, spelling: Spelling
    ) -> None:
        named = [_named_columns(index.facts) for index in indexes]
        files = [(index.name, list(own)) for index, own in zip(indexes, named, strict=True)]
        selection = Selection(files, label, columns)
        super().__init__(indexes, selection, range(len(selection.names)))
        self._spelling = spelling
        pairs = zip(named, selection.places, strict=True)
        self._places = [[list(own.values())[place] for place in places] for own, places in pairs]
        declared = dtype if isinstance(dtype, Mapping) else dict.fromkeys(selection.names, dtype)
        first = list(named[0])
        declared = {first[place_of(str(n), first, indexes[0].name)]: d for n, d in declared.items()}
        names = enumerate(selection.names)
        self._dtypes = [self._dtype(number, name, declared.get(name)) for number, name in names]

    def _dtype(self, number: int, name: str, declared: Any) -> str:
        """Each file may have its own separator and decimal mark, but all get one dtype."""
        dtype = None if declared is None else _dtype_name(declared)
        if dtype == "str":
            return dtype
        files = zip(self._indexes, self._places, strict=True)
        evidence = [index.facts["evidence"][places[number]] for index, places in files]
        if text := [own for own in evidence if "text" in own]:
            numeric = any({"int", "dot", "comma"} & {*own} for own in evidence if "text" not in own)
            first = {"stray": text[0]["text"], **text[0]} if numeric else text[0]
            evidence = [first] * len(evidence)
        found = set()
        for index, own in zip(self._indexes, evidence, strict=True):
            if dtype is not None:
                values.check_declared(name, dtype, own)
            sep, columns = index.facts["dialect"][0], index.facts["evidence"]
            commas = any("comma" in other and "text" not in other for other in columns)
            found.add(values.decide(name, own, self._spelling, sep, commas))
        return dtype or next(kind for kind in ("str", "float64", "int64", "bool") if kind in found)

    def _decode(self, file: int, chunk: Chunk) -> Decoded:
        index = self._indexes[file]
        dialect, trim = Dialect(*index.facts["dialect"]), index.facts["spaced"]
        text, damage = rows.parse(index.name, index.read(chunk), dialect, chunk.origin)
        pairs = zip(self._places[file], self._dtypes, strict=True)
        columns = [values.convert(text[p], d, self._spelling, trim=trim) for p, d in pairs]
        return Decoded([column[None] for column in columns], damage)


def _dtype_name(declared: Any) -> str:
    try:
        dtype = np.dtype(str if declared in ("string", "category") else declared)
    except TypeError:
        dtype = np.dtype("V")
    if dtype.kind not in "OUSfiub":
        raise BadValue(f"dtype must be a NumPy number type, bool or str. Received: {declared!r}.")
    return "str" if dtype.kind in "OUS" else dtype.name


def _named_columns(facts: dict[str, Any]) -> dict[str, int]:
    """name -> place in the file. A column with neither name nor values is a stray separator."""
    columns = enumerate(zip(facts["dialect"][2], facts["evidence"], strict=True))
    used = ((n, name) for n, (name, seen) in columns if name or seen.keys() - {"missing"})
    return {name or f"Unnamed: {n}": n for n, name in used}


@dataclass
class CsvScan(Scan):
    options: Options
    spelling: Spelling

    def tasks(self, content: Content, facts: Facts) -> Iterator[Task]:
        text = Text(content, self.options.encoding)
        blocks = text.blocks()
        start, more = next(blocks, b""), next(blocks, b"")
        mark = len(codecs.BOM_UTF8) * start.startswith(codecs.BOM_UTF8)
        layout = find_layout(content.name, start[mark:], not more, self.options)
        if layout is None:
            return
        dialect = Dialect(layout.sep, self.options.quotechar, layout.names)
        offset = mark + layout.size
        facts.update(dialect=dialect, spaced=layout.spaced)
        blocks = itertools.chain([start[offset:], more], blocks)
        for data, line in rows.whole_rows(content.name, blocks, dialect, layout.lines + 1):
            chunk = Chunk(0, offset, spooled=int(not text.in_place), origin=line)
            yield functools.partial(self._piece, content.name, data, dialect, chunk)
            offset += len(data)
        facts["guess"] = text.guess

    def merge(self, facts: Facts, found: Facts) -> None:
        known = facts.get("evidence") or found["evidence"]
        facts["evidence"] = [new | old for old, new in zip(known, found["evidence"], strict=True)]

    def _piece(self, name: str, data: bytes, dialect: Dialect, chunk: Chunk) -> Piece:
        text, damage = rows.parse(name, data, dialect, chunk.origin)
        evidence: list[Evidence] = [{} for _ in text]
        for column, seen in zip(text, evidence, strict=True):
            values.examine(column, self.spelling, seen, name)
        found = {"evidence": evidence, "damage": next(iter(damage), None)}
        return Piece(chunk._replace(rows=len(text[0]) + len(damage)), found, data)
