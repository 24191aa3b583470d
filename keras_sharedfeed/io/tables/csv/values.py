"""From a column of text to its type and values. The type is decided over all rows of all files."""

import re
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keras_sharedfeed.batches.batch import Array
from keras_sharedfeed.io.tables.csv.rows import Cells
from keras_sharedfeed.io.tables.index import Facts

# What pandas takes for missing, and what else people write for it. In text, they are values.
MISSING = (
    *("", "#N/A", "#N/A N/A", "#NA", "-1.#IND", "-1.#QNAN", "-NaN", "-nan", "1.#IND", "1.#QNAN"),
    *("<NA>", "N/A", "NA", "NULL", "NaN", "None", "n/a", "nan", "null"),
)
_MISSING_NUMBER = ("-", "--", "\u2013", "\u2014", "?", ".", "..", "missing", "nil", "n.a.", "\\n")

# The first that fits a value is its kind.
_PATTERNS = {
    "int": r"[+-]?\d{1,15}",
    # This is beyond int64. A number that is only beyond a float's precision is "big".
    "long": r"[+-]?\d+",
    "dot3": r"[+-]?[1-9]\d{0,2}\.\d{3}",  # This may be a decimal, or a thousand.
    "comma3": r"[+-]?[1-9]\d{0,2},\d{3}",
    "dot": r"(?i)[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)",
    "comma": r"(?i)[+-]?\d*,\d+(e[+-]?\d+)?",
    "bool": r"(?i)true|false",
    "millions": r"[+-]?[1-9]\d{0,2}(,\d{3}){2,}",
    "english": r"[+-]?[1-9]\d{0,2}(,\d{3})+\.\d+",
    "german": r"[+-]?[1-9]\d{0,2}(\.\d{3})+,\d+",
    "grouped": r"[+-]?\d{1,3}([., '\x{a0}\x{202f}]\d{2,3})*[., '\x{a0}\x{202f}]\d{3}([.,]\d+)?",
    "adorned": r"[-+]?[$€£¥] ?-?[\d.,]+|[-+]?[\d.,]+ ?[%$€£]|\([\d.,]+\)|[\d.,]+-",
}
# "absent" is missing only among numbers. "stray" is text among mostly numbers.
_KINDS = ["text", "missing", "absent", "big", *_PATTERNS]
_BIT = {kind: 1 << number for number, kind in enumerate(_KINDS)}
_WHOLE, _GAPS = {"int", "big", "long"}, {"missing", "absent"}
GROUPED = {"millions", "english", "german"}
_NUMBERS = {*_WHOLE, "dot", "dot3", "comma", "comma3", *GROUPED}
_WORDS = 8  # With more words than these, in over a tenth of its rows, a column holds codes.
_STRAY = "Pass na_values= if that means missing, or skiprows= and names= if it is a unit"
_NINES = bytes.maketrans(b"0123456789", b"9" * 10)

# For each kind, a column's first value of that kind, and the first line of its chunk.
Evidence: TypeAlias = dict[str, tuple[str, int]]


class Spelling(NamedTuple):
    """`read_csv` documents them."""

    decimal: str | None
    thousands: str | None
    na_values: list[str]
    keep_default_na: bool

    def missing(self) -> list[str]:
        return [*self.na_values, *(MISSING if self.keep_default_na else ())]

    def absent(self) -> list[str]:
        return [*_MISSING_NUMBER] if self.keep_default_na else []


class Verdict(NamedTuple):
    """The type that a column's values show, or the doubt that they leave."""

    dtype: str  # NumPy's, or "str"
    doubt: str = ""  # This kind of value leaves open whether it is text, or which numbers.
    remedy: str = ""
    thousands: str | None = None


MIXED = Verdict("str", "text", _STRAY)
UNEVEN = Verdict("str", "", "Its files differ in their separators, so read them apart")


def examine(cells: Cells, spelling: Spelling) -> Array:
    """Returns each cell's kind, as a bit. Numbers come in few shapes, so each is looked at once."""
    flat = cells.flat
    _, offsets, text = flat.buffers()
    nines = pa.py_buffer(bytes(text or b"").translate(_NINES))
    shapes = pa.StringArray.from_buffers(len(flat), offsets, nines).dictionary_encode()
    na_values = [value.encode().translate(_NINES).decode() for value in spelling.missing()]
    kinds = _kinds(shapes.dictionary, spelling._replace(na_values=na_values))
    has_digit = np.asarray(pc.match_substring(shapes.dictionary, "9"))
    kinds[has_digit & (kinds & _bits({"missing", "big", "long", "dot3", "comma3"}) > 0)] = 0
    kinds = kinds.take(shapes.indices.to_numpy())
    if (again := np.flatnonzero(kinds == 0)).size:  # The kind of these depends on their digits.
        kinds[again] = _kinds(flat.take(again), spelling)
    return np.reshape(kinds, (cells.width, -1))


class ColumnKinds(NamedTuple):
    """What a chunk shows of each column."""

    kinds: Array  # Each kind is a bit.
    is_numeric: Array  # Half of its values or more are numbers.
    has_codes: Array  # It has codes, such as "A/5 21171" beside "113803".
    # For each kind, this has the first such value of each column that has one.
    firsts: dict[str, pa.Array]

    @classmethod
    def of(cls, cells: Cells, kinds: Array) -> "ColumnKinds":
        present, firsts = np.bitwise_or.reduce(kinds, axis=1), {}
        for kind, bit in _BIT.items():
            if (columns := np.flatnonzero(present & bit)).size:
                places = columns * cells.rows + (kinds[columns] == bit).argmax(axis=1)
                firsts[kind] = pc.utf8_slice_codeunits(cells.flat.take(places), 0, 80)
        numbers, gaps = (np.count_nonzero(kinds & _bits(k), axis=1) for k in (_NUMBERS, _GAPS))
        words = cells.rows - gaps - numbers
        has_codes = (words > _WORDS) & (9 * words > numbers)
        for column in np.flatnonzero(has_codes & (numbers >= words)).tolist():
            found = cells.columns([column]).filter(kinds[column] == _BIT["text"])
            has_codes[column] = len(found.unique()) > _WORDS
        return cls(present, numbers >= words, has_codes, firsts)

    def add_to(self, facts: Facts, origin: int) -> None:
        evidence = facts.get("evidence") or [{} for _ in self.kinds]
        before = np.array(facts.get("kinds") or [0] * len(self.kinds))
        facts.update(evidence=evidence, kinds=(before | self.kinds).tolist())
        for kind, values in self.firsts.items():
            columns = np.flatnonzero(self.kinds & _BIT[kind])
            for place in np.flatnonzero(before[columns] & _BIT[kind] == 0).tolist():
                seen, column = evidence[columns[place]], columns[place]
                seen[kind] = values[place].as_py(), origin
                has_numbers = self.is_numeric[column] or before[column] & _bits(_NUMBERS)
                if kind == "text" and has_numbers and not self.has_codes[column]:
                    seen["stray"] = seen[kind]


def is_numeric(evidence: Evidence) -> bool:
    return "text" not in evidence and bool(evidence.keys() & {"bool", *_NUMBERS})


def is_plain(evidence: Evidence) -> bool:
    """Whether Arrow may read its numbers as they stand."""
    return evidence.keys() <= {*_WHOLE, "dot", "dot3"}


def decide(evidence: Evidence, spelling: Spelling, sep: str, commas: bool) -> Verdict:
    """Decides a column's type. `commas` says whether any column surely has decimal commas."""
    kinds = evidence.keys() - _GAPS
    with_commas, with_dots = kinds & {"comma", "comma3"}, kinds & {"dot", "dot3"}
    may_group = with_dots == {"dot3"} and commas and not spelling.decimal
    if "stray" in kinds:
        return MIXED
    if "text" in kinds or ("bool" in kinds and len(kinds) > 1):
        return Verdict("str")
    if kinds <= _WHOLE and ("long" in kinds or ("big" in kinds and _GAPS & evidence.keys())):
        return Verdict("str")  # They are ids, which a float would round.
    if "adorned" in kinds:
        return Verdict("str", "adorned", "Remove the sign")
    english, german = kinds & {"millions", "english"}, kinds & {"german"}
    is_whole = not _GAPS & evidence.keys() and kinds <= {"int", "big", "bool", "comma3", "millions"}
    if english and spelling.decimal != "," and not kinds & {"comma", "german", "grouped"}:
        return Verdict("int64" if is_whole else "float64", thousands=",")
    if german and spelling.decimal != "." and not kinds & {"dot", "grouped", *english}:
        return Verdict("float64", thousands=".")
    if grouped := kinds & {"grouped", *english, *german}:
        return Verdict("str", min(grouped), "Pass thousands= and decimal=")
    if with_commas and (with_dots or spelling.decimal == "."):
        return Verdict("str", min(with_commas), "Pass thousands= and decimal=")
    if with_dots and (spelling.decimal == "," or may_group):
        return Verdict("str", min(with_dots), 'Pass thousands="." or decimal="."')
    if with_commas and not spelling.decimal and sep != ";" and not (commas and sep != ","):
        return Verdict("str", min(with_commas), 'Pass decimal="," or thousands=","')
    if not is_whole or with_commas:
        return Verdict("float64")
    return Verdict("bool" if "bool" in kinds else "int64")


def misfit(dtype: str, evidence: Evidence) -> str | None:
    """Returns a kind of value that this dtype cannot hold. Ranges are checked as it is read."""
    floats = _GAPS | _NUMBERS if np.dtype(dtype).kind == "f" else set()
    grouped = {"millions", "comma3"} if "millions" in evidence else set()
    return next(
        (kind for kind in evidence if kind not in {"bool", *_WHOLE, *floats, *grouped}), None
    )


def convert(column: pa.Array, dtype: str, spelling: Spelling, *, trim: bool) -> Array:
    if dtype == "str":
        column = pc.utf8_ltrim(column, " ") if trim else column
        missing = pc.is_in(column, pa.array(spelling.na_values, pa.string()))
        column = pc.if_else(missing, "", column) if missing.true_count else column
        text: Array = column.to_numpy(zero_copy_only=False)
        return text
    kind = np.dtype(dtype).kind
    target = pa.float64() if kind == "f" else pa.from_numpy_dtype(dtype)
    numbers = None if spelling.thousands or spelling.na_values else _cast(column, target)
    if numbers is None:
        values, gaps = _cleaned(column, spelling)
        values = pc.if_else(pa.array(gaps > 0), None, values)
        values = pc.utf8_ltrim(pc.replace_substring(values, ",", "."), "+")
        numbers = _cast(values, target)
        if numbers is None:
            lower = pc.utf8_lower(values)
            ones = pc.replace_substring(lower, "true", "1")
            numbers = pc.replace_substring(ones, "false", "0").cast(target)
    array: Array = numbers.to_numpy(zero_copy_only=False).astype(dtype, copy=False)
    return array


def _bits(kinds: set[str]) -> int:
    return sum(_BIT[kind] for kind in kinds)


def _kinds(values: pa.Array, spelling: Spelling) -> Array:
    values, kinds = _cleaned(values, spelling)
    any_pattern = "|".join(f"(?:{pattern})" for pattern in _PATTERNS.values())
    rest = np.flatnonzero((kinds == 0) & _fits(values, any_pattern))
    kinds[kinds == 0] = _BIT["text"]
    for kind, pattern in _PATTERNS.items():
        if rest.size and (fits := _fits(some := values.take(rest), pattern)).any():
            kinds[rest[fits]] = _whole_kinds(some.filter(fits)) if kind == "long" else _BIT[kind]
            rest = rest[~fits]
    return kinds


def _whole_kinds(values: pa.Array) -> Array:
    sizes = abs(pc.utf8_ltrim(values, "+").cast(pa.float64()).to_numpy())
    fits = sizes < 2.0**63
    for place in np.flatnonzero(sizes == 2.0**63):  # A float cannot tell whether these fit.
        fits[place] = -(2**63) <= int(values[place].as_py()) < 2**63
    return np.select([sizes < 2.0**53, fits], [_BIT["int"], _BIT["big"]], _BIT["long"])


def _fits(values: pa.Array, pattern: str) -> Array:
    return np.asarray(pc.match_substring_regex(values, f"^(?:{pattern})$"))


def _cleaned(column: pa.Array, spelling: Spelling) -> tuple[pa.Array, Array]:
    """Returns the values without spaces or thousands separators, and each missing one's kind."""
    values = pc.replace_substring(pc.utf8_trim_whitespace(column), "\N{MINUS SIGN}", "-")
    missing = [word.lower() for word in ("", *spelling.missing())]
    words = pa.array(missing + spelling.absent())
    found = pc.index_in(pc.utf8_lower(values), words).fill_null(-1).to_numpy()
    kinds = [_BIT["missing"]] * len(missing) + [_BIT["absent"]] * len(spelling.absent())
    if spelling.thousands:
        group = f"{re.escape(spelling.thousands)}(\\d{{3}})"
        values = pc.replace_substring_regex(values, group, r"\1")
    return values, np.array([*kinds, 0], np.int32)[found]


def _cast(column: pa.Array, target: pa.DataType) -> pa.Array | None:
    try:
        column[:8].cast(target)  # Failing on a whole column is slow.
        return column.cast(target)
    except pa.ArrowInvalid:
        return None
