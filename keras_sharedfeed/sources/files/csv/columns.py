"""Gives each column of some CSV files one type, or refuses it with the line at fault."""

import io
from collections.abc import Mapping
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import DTypeLike

from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.sources.files.csv import rows, values
from keras_sharedfeed.sources.files.csv.rows import Dialect
from keras_sharedfeed.sources.files.csv.scan import named_columns
from keras_sharedfeed.sources.files.csv.values import Evidence, Spelling
from keras_sharedfeed.sources.files.index import Chunk, Index
from keras_sharedfeed.sources.files.partitions import Value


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
        places, evidence, constants = named_columns(index.facts), [*index.facts["evidence"]], []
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
        """A column's first value of that kind, and its line."""
        (value, origin), index = self.evidence[place][kind], self.indexed
        shown = f"{value.strip()!r:.40}"
        for chunk in map(Chunk._make, index.chunks.tolist()):
            text = index.read(chunk).decode("utf-8-sig") if chunk.origin == origin else ""
            found = rows.reader(io.StringIO(text, newline=""), self.dialect.sep, self.dialect.quote)
            if any(row[place][:80] == value for row in found if len(row) > place):
                return f"{shown} in line {origin + found.line_num - 1} of {index.name}"
        return f"{shown} for {index.name}"


def column_kind(
    name: str, places: list[tuple[FileColumns, int]], declared: str | None, spelling: Spelling
) -> tuple[str, str | None, bool]:
    """A column's dtype, its separator of thousands, and whether it is plain numbers.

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


def dtype_name(declared: object) -> str | None:
    if declared is None:
        return None
    try:
        dtype = np.dtype(str if declared in ("string", "category") else cast(DTypeLike, declared))
    except TypeError:
        dtype = np.dtype("V")
    if dtype.kind not in "OUSfiub":
        raise BadValue(f"dtype must be a NumPy number type, bool or str. Received: {declared!r}.")
    return "str" if dtype.kind in "OUS" else dtype.name
