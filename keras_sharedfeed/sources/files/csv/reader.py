"""CSV files, as people save them."""

import codecs
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Literal, TypeAlias, cast

import numpy as np
from numpy.typing import DTypeLike

from keras_sharedfeed.checks import check_choice, whole_number
from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.sources.files.csv import rows, values
from keras_sharedfeed.sources.files.csv.layout import Options
from keras_sharedfeed.sources.files.csv.rows import Dialect
from keras_sharedfeed.sources.files.csv.scan import CsvScan, announce, named_columns
from keras_sharedfeed.sources.files.csv.values import Spelling
from keras_sharedfeed.sources.files.folders import find_files
from keras_sharedfeed.sources.files.index import Chunk, Index
from keras_sharedfeed.sources.files.indexing import index_files
from keras_sharedfeed.sources.files.names import Names, Selection, listed, spelt
from keras_sharedfeed.sources.files.table import Decoded, Table, warn_once
from keras_sharedfeed.sources.source import Source
from keras_sharedfeed.sources.storage.paths import Paths, StorageOptions

Dtypes: TypeAlias = DTypeLike | Mapping[str, DTypeLike] | None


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
    quotechar: str = '"',
    encoding: str | None = None,
    skip_blank_lines: bool | None = None,
    storage_options: StorageOptions = None,
) -> Source:
    """CSV files of any size, plain or compressed, as a source for `SharedQueueDataset`.

    ```python
    rows = sf.read_csv("sales/*.csv", label="bought")
    model.fit(sf.SharedQueueDataset(rows, batch_size=1024))
    ```

    A sample is a dict of columns, or `(features, label)`. The first call reads all files once, to
    count rows and find types. What can be told from a file needs no option; where a file could be
    read in two ways, a warning or an error names the option that settles it.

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
        skip_blank_lines: Whether rows without any value are left out, or read as missing values.
            None: left out, with a warning where they may be data.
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
    check_choice("skip_blank_lines", skip_blank_lines, (None, True, False))
    given = listed(names) or None
    if given and len({*given} - {""}) < len(given) - given.count(""):
        raise BadValue(f"names must differ from each other. Received: {given!r:.600}.")
    options = Options(sep, header, given, skiprows, skip_blank_lines, quotechar, encoding)
    decimal = decimal or {".": ",", ",": "."}.get(thousands or "")
    spelling = Spelling(decimal, thousands, listed(na_values), keep_default_na)
    files = find_files(paths, storage_options, "csv")
    indexes = index_files(files, CsvScan(options, spelling))
    announce(indexes, options)
    return Csv(indexes, label, columns, dtype, spelling)


class Csv(Table):
    def __init__(
        self, indexes: list[Index], label: Names, columns: Names, dtype: Dtypes, spelling: Spelling
    ) -> None:
        named = [named_columns(index.facts) for index in indexes]
        files = [(index.name, list(own)) for index, own in zip(indexes, named, strict=True)]
        selection = Selection(files, label, columns)
        pairs = zip(named, selection.places, strict=True)
        places = np.array([np.take([*own.values()], chosen) for own, chosen in pairs])
        declared = dtype if isinstance(dtype, Mapping) else dict.fromkeys(selection.names, dtype)
        keys = spelt(map(str, declared), files[0][1], indexes[0].name)
        types = _Types(indexes, spelling, dict(zip(keys, declared.values(), strict=True)))
        kinds = [*map(types.of, selection.names, places.T.tolist())]
        for messages in types.notices.values():
            warn_once(messages, "columns")
        super().__init__(indexes, selection, kinds)
        self._spelling, self._dtypes = spelling, [kinds[group[0]][0] for group in self._groups]
        self._places = [places[:, group] for group in self._groups]

    def _decode(self, file: int, chunk: Chunk, data: bytes) -> Decoded:
        index = self._indexes[file]
        dialect = Dialect(*index.facts["dialect"])
        cells, damage, *_ = rows.parse(index.name, data, dialect, chunk.origin)
        blocks = []
        for places, dtype in zip(self._places, self._dtypes, strict=True):
            text = cells.columns(places[file].tolist())
            flat = values.convert(text, dtype, self._spelling, trim=dialect.spaced)
            blocks.append(flat.reshape(places.shape[1], cells.rows))
        return Decoded(blocks, damage)


class _Types:
    """Each file may have its own separator and decimal mark, but a column gets one dtype."""

    def __init__(
        self, indexes: list[Index], spelling: Spelling, declared: Mapping[str, object]
    ) -> None:
        self._spelling, self._declared = spelling, declared
        self._evidence = [index.facts["evidence"] for index in indexes]
        self._seps = [index.facts["dialect"][0] for index in indexes]
        self._commas = [any("comma" in c and "text" not in c for c in e) for e in self._evidence]
        self.notices = defaultdict[str, list[str]](list)

    def of(self, name: str, places: list[int]) -> tuple[str, bool]:
        """Its dtype, and whether it is plain numbers. `places` has its place in each file."""
        declared = _dtype_name(self._declared.get(name))
        if declared == "str":
            return declared, False
        evidence = [own[place] for own, place in zip(self._evidence, places, strict=True)]
        files = zip(evidence, self._seps, self._commas, strict=True)
        verdicts = [values.decide(own, self._spelling, sep, commas) for own, sep, commas in files]
        seen = {kind: value for own in reversed(evidence) for kind, value in own.items()}
        if "text" in seen and any(map(values.is_numeric, evidence)):
            seen.setdefault("stray", seen["text"])
            verdicts = [values.decide(seen, self._spelling, "", False)]
        found = {verdict.dtype for verdict in verdicts}
        dtype = declared or next(d for d in ("str", "float64", "int64", "bool") if d in found)
        as_text = f"dtype={{{name!r}: str}}"
        if declared:
            values.check_declared(name, declared, seen)
        if doubt := next((verdict for verdict in verdicts if verdict.reason), None):
            cause = f"because of {seen[doubt.reason]}. {doubt.remedy}; or pass {as_text}."
            if declared:
                raise BadValue(f"Column {name!r} cannot be {declared} {cause}")
            self.notices[doubt.remedy] += [
                f"Column {name!r} looks numeric, but is read as text {cause}"
            ]
        if dtype != "str" and "absent" in seen:
            self.notices["absent"] += [
                f"Column {name!r} holds {seen['absent']}, which is taken for a missing value. Pass "
                "it in na_values= if so, or skiprows= and names= if it stands in a row of units."
            ]
        if dtype == "float64" and not declared and (big := seen.get("big") or seen.get("long")):
            self.notices["big"] += [
                f"Column {name!r} is read as float, which cannot tell whole numbers above 2**53 "
                f"apart, such as {big}. Pass {as_text} to keep them, or float to accept that."
            ]
        return dtype, values.is_plain(seen)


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
