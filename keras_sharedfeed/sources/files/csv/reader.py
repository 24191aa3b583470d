"""CSV files, as people save them."""

import codecs
from collections.abc import Mapping, Sequence
from typing import Literal, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from keras_sharedfeed.checks import Default, check_choice, whole_number
from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.sources.files.csv import rows, values
from keras_sharedfeed.sources.files.csv.columns import FileColumns, column_kind, dtype_name
from keras_sharedfeed.sources.files.csv.layout import Options
from keras_sharedfeed.sources.files.csv.rows import Cells, Dialect
from keras_sharedfeed.sources.files.csv.scan import CsvScan, check_rows_are_certain
from keras_sharedfeed.sources.files.csv.values import Spelling
from keras_sharedfeed.sources.files.folders import find_files
from keras_sharedfeed.sources.files.index import Chunk, Index
from keras_sharedfeed.sources.files.indexing import index_files
from keras_sharedfeed.sources.files.names import Names, Selection, listed, spelt
from keras_sharedfeed.sources.files.partitions import partitions
from keras_sharedfeed.sources.files.table import Decoded, Table
from keras_sharedfeed.sources.source import Source
from keras_sharedfeed.sources.storage.paths import Paths, StorageOptions

Dtypes: TypeAlias = DTypeLike | Mapping[str, DTypeLike] | None

_QUOTE = Default('"')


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
    """CSV files of any size, plain or compressed, as a source for `SharedQueueDataset`.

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
        check_rows_are_certain(index, options)
    return Csv(indexes, label, columns, dtype, spelling)


class Csv(Table):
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
        declared = dict(zip(names, map(dtype_name, given.values()), strict=True))
        kinds = [
            column_kind(name, [*zip(files, own, strict=True)], declared.get(name), spelling)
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
