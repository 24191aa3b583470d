"""From a column of text to its type and values. The type is decided over all rows of all files."""

import re
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keras_sharedfeed.batches.batch import Array
from keras_sharedfeed.errors import BadValue, warn

# What pandas takes for missing in any column, and what people write for it among numbers.
_MISSING = (
    *("", "#N/A", "#N/A N/A", "#NA", "-1.#IND", "-1.#QNAN", "-NaN", "-nan", "1.#IND", "1.#QNAN"),
    *("<NA>", "N/A", "NA", "NULL", "NaN", "None", "n/a", "nan", "null"),
)
_MISSING_NUMBER = ("-", "--", "\u2013", "\u2014", "?", ".", "..", "missing", "nil", "n.a.", "\\n")

# The first that fits a value is its kind. Any other value is "text".
_KINDS = {
    "int": r"[+-]?\d{1,18}",
    "long": r"[+-]?\d+",
    "dot3": r"[+-]?[1-9]\d{0,2}\.\d{3}",  # a decimal, or a thousand
    "comma3": r"[+-]?[1-9]\d{0,2},\d{3}",
    "dot": r"(?i)[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)",
    "comma": r"(?i)[+-]?\d*,\d+(e[+-]?\d+)?",
    "bool": r"(?i)true|false",
    "grouped": r"[+-]?\d{1,3}([., '\x{a0}\x{202f}]\d{2,3})*[., '\x{a0}\x{202f}]\d{3}([.,]\d+)?",
    "adorned": r"[-+]?[$€£¥] ?-?[\d.,]+|[-+]?[\d.,]+ ?[%$€£]|\([\d.,]+\)|\x{2212}[\d.,]+|[\d.,]+-",
}
_NUMBERS = {"int", "long", "dot", "dot3", "comma", "comma3"}

# kind -> the first value of that kind, and where it is. "stray" is text among mostly numbers.
Evidence: TypeAlias = dict[str, str]


class Spelling(NamedTuple):
    """`read_csv` documents them."""

    decimal: str | None
    thousands: str | None
    na_values: list[str]
    keep_default_na: bool

    def missing(self) -> list[str]:
        return [*self.na_values, *(_MISSING if self.keep_default_na else ())]

    def missing_number(self) -> list[str]:
        words = _MISSING_NUMBER if self.keep_default_na else [""]
        return [value.lower() for value in (*self.missing(), *words)]


def examine(column: pa.Array, spelling: Spelling, evidence: Evidence, where: str) -> None:
    """Add what this part of a column shows."""
    if "text" in evidence or not len(column):
        return None

    def note(kind: str, values: pa.Array) -> None:
        evidence.setdefault(kind, f"{values[0].as_py()!r:.40} in {where}")

    if not spelling.thousands and not spelling.na_values:  # the common cases, quickly
        if _cast(column, pa.int64()) is not None:
            return note("int", column)
        floats = _cast(column, pa.float64()) if "dot" in evidence else None
        if floats is not None and not pc.any(pc.is_nan(floats)).as_py():
            return None
    values = _cleaned(column, spelling)
    if values.null_count:
        note("missing", column.filter(pc.is_null(values)))
    rest = values.drop_null()
    present, numbers = len(rest), 0
    for kind, pattern in _KINDS.items():
        fits = pc.match_substring_regex(rest, f"^(?:{pattern})$")
        if found := fits.true_count:
            values = rest.filter(fits)
            is_int = kind == "long" and _cast(values, pa.int64()) is not None
            note("int" if is_int else kind, values)
            rest, numbers = rest.filter(pc.invert(fits)), numbers + found * (kind in _NUMBERS)
    if len(rest):
        if 2 * numbers >= present or (numbers == 0 and _NUMBERS & set(evidence)):
            note("stray", rest)
        note("text", rest)
    return None


def decide(name: str, evidence: Evidence, spelling: Spelling, sep: str, commas: bool) -> str:
    """The column's dtype, or "str". `commas`: whether any column surely has decimal commas."""
    kinds = set(evidence) - {"missing"}

    def ambiguous(kind: str, remedy: str) -> BadValue:
        return BadValue(
            f"Column {name!r} holds {evidence[kind]}, which could be read in more than one way. "
            f"{remedy}, or dtype={{{name!r}: str}} to read it as text."
        )

    if "stray" in kinds:
        warn(
            f"Column {name!r} holds numbers, but is read as text because of {evidence['stray']}. "
            f"Pass na_values= if that means missing, or dtype={{{name!r}: str}} if it is text."
        )
    if "text" in kinds or ("bool" in kinds and len(kinds) > 1) or kinds - {"int"} == {"long"}:
        return "str"  # whole numbers too long for int64 are ids, which a float would round
    if "adorned" in kinds:
        raise ambiguous("adorned", "Save it as plain numbers")
    if "grouped" in kinds:
        raise ambiguous("grouped", "Pass thousands= and decimal=")
    with_commas, with_dots = kinds & {"comma", "comma3"}, kinds & {"dot", "dot3"}
    if with_commas and (with_dots or spelling.decimal == "."):
        raise ambiguous(min(with_commas), "Pass thousands= and decimal=")
    may_group = with_dots == {"dot3"} and commas and not spelling.decimal
    if with_dots and (spelling.decimal == "," or may_group):
        raise ambiguous(min(with_dots), 'Pass thousands="." or decimal="."')
    if with_commas and not spelling.decimal and sep != ";" and not (commas and sep != ","):
        raise ambiguous(min(with_commas), 'Pass decimal="," or thousands=","')
    if "missing" in evidence or not kinds <= {"int", "bool"}:
        return "float64"
    return "bool" if "bool" in kinds else "int64"


def check_declared(name: str, dtype: str, evidence: Evidence) -> None:
    """Whether a numeric column can be given this dtype at all. Ranges are checked as it is read."""
    floats = {"missing", *_NUMBERS} if np.dtype(dtype).kind == "f" else set()
    allowed = {"int", "long", "bool", *floats}
    if misfits := [kind for kind in evidence if kind not in allowed]:
        raise BadValue(
            f"Column {name!r} cannot be {dtype}, since it holds {evidence[misfits[0]]}. "
            "Choose another dtype, or pass na_values= or thousands=."
        )


def convert(column: pa.Array, dtype: str, spelling: Spelling, *, trim: bool) -> Array:
    if dtype == "str":
        column = pc.utf8_ltrim(column, " ") if trim else column
        missing = pc.is_in(column, pa.array(spelling.missing(), pa.string()))
        column = pc.if_else(missing, "", column) if missing.true_count else column
        text: Array = column.to_numpy(zero_copy_only=False)
        return text
    kind = np.dtype(dtype).kind
    target = pa.float64() if kind == "f" else pa.from_numpy_dtype(dtype)
    numbers = None if spelling.thousands or spelling.na_values else _cast(column, target)
    if numbers is None:
        values = pc.utf8_ltrim(pc.replace_substring(_cleaned(column, spelling), ",", "."), "+")
        numbers = _cast(values, target)
        if numbers is None:
            lower = pc.utf8_lower(values)
            ones = pc.replace_substring(lower, "true", "1")
            numbers = pc.replace_substring(ones, "false", "0").cast(target)
    array: Array = numbers.to_numpy(zero_copy_only=False).astype(dtype, copy=False)
    return array


def _cleaned(column: pa.Array, spelling: Spelling) -> pa.Array:
    """Trimmed, without separators of thousands, and null where missing."""
    values = pc.utf8_trim_whitespace(column)
    missing = pc.is_in(pc.utf8_lower(values), pa.array(spelling.missing_number(), pa.string()))
    if spelling.thousands:
        group = f"{re.escape(spelling.thousands)}(\\d{{3}})"
        values = pc.replace_substring_regex(values, group, r"\1")
    return pc.if_else(missing, None, values)


def _cast(column: pa.Array, target: pa.DataType) -> pa.Array | None:
    try:
        column[:8].cast(target)  # failing on a whole column is slow
        return column.cast(target)
    except pa.ArrowInvalid:
        return None
