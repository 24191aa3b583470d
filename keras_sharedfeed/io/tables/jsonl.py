"""JSON Lines files: an object on each line."""

import codecs
import contextlib
import functools
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from keras_sharedfeed.errors import BadValue, megabytes, warn
from keras_sharedfeed.io.storage.paths import Paths, StorageOptions
from keras_sharedfeed.io.tables import arrow_columns
from keras_sharedfeed.io.tables.arrow_columns import ABSENT, JSON, NOTHING, ColumnProfile, is_huge
from keras_sharedfeed.io.tables.arrow_table import ArrowTable, Origin
from keras_sharedfeed.io.tables.content import ROW_LIMIT, Content, as_utf8, count_lines
from keras_sharedfeed.io.tables.folders import Value, find_files
from keras_sharedfeed.io.tables.index import Chunk, Facts, Index, Scan, ScannedChunk, ScanTask
from keras_sharedfeed.io.tables.indexing import index_files
from keras_sharedfeed.io.tables.table import Decoded, Names, folded, wanted
from keras_sharedfeed.sources.source import Source

Json: TypeAlias = "bool | int | float | str | list[Json] | dict[str, Json] | None"

_MIXED = ColumnProfile("!of several types", [], False)
_BROKEN = ColumnProfile("!text with half of a surrogate pair", [], False)
_KEY = re.compile(rb'"([^"]{0,200})"\s*:')
_CELLS = 1 << 22  # Arrow may give a chunk so many, with one for each key in each line.
_SAMPLED = 8  # The keys of one line in so many are counted.
_NAMED = 64  # So many keys of a chunk that are not read are noted, for messages.
_LONG_NUMBER = re.compile(rb"[:,\[]\s*-?\d{16,}\s*[,\]}]")
# A chunk has at least one line for so many keys, since each key costs something in each chunk.
_KEYS_A_LINE = 16


def read_jsonl(
    paths: Paths,
    *,
    label: Names = None,
    columns: Names = None,
    storage_options: StorageOptions = None,
) -> Source:
    """Reads JSON Lines of any size, plain or compressed, as a source for `SharedQueueDataset`.

    ```python
    rows = sf.read_jsonl("reviews/*.jsonl.gz", label="stars", columns=["text"])
    ```

    A sample is a dict of columns, or `(features, label)`. Lists become arrays, and the keys of a
    nested object become columns such as "address.zip". A key that a line lacks is a missing value.

    Args:
        paths: A path, a URL, a glob, a folder, or a list of them.
        label: The column to predict, or a list of them.
        columns: The features to read. None: all.
        storage_options: For fsspec, if `paths` are URLs: keys, an endpoint, headers.
    """
    files = find_files(paths, storage_options, "jsonl")
    indexes = index_files(files, LineScan(wanted(label, columns)))
    if not any(index.facts["profiles"] for index in indexes):
        cause = indexes[0].facts.get("damage") or f"{indexes[0].name} has no keys"
        raise BadValue(f"{cause}. Save it as JSON Lines, with a whole object on each line.")
    return JsonLines(indexes, label, columns)


def _merged(one: ColumnProfile, other: ColumnProfile) -> ColumnProfile:
    dtypes = {one.dtype, other.dtype} - {"null"}
    return (
        _MIXED if dtypes > {"bool"} and not any(d[0] == "!" for d in dtypes) else one.merge(other)
    )


class JsonLines(ArrowTable):
    """The source that `read_jsonl` returns."""

    merged = staticmethod(_merged)

    def __init__(self, indexes: list[Index], label: Names, columns: Names) -> None:
        keys = {key for index in indexes for key in index.facts["profiles"]}
        self._objects = {key[: dot.start()] for key in keys for dot in re.finditer(r"\.", key)}
        self._indexes = indexes
        super().__init__(indexes, label, columns)

    def _offered(self, index: Index, folders: Mapping[str, Value]) -> dict[str, Origin]:
        """A null in the place of an object is no column."""
        own = index.facts["profiles"]
        nulls = {key for key in self._objects if key in own and ColumnProfile(*own[key]) == ABSENT}
        return {k: v for k, v in super()._offered(index, folders).items() if k not in nulls}

    def _settled(self, name: str, profile: ColumnProfile) -> ColumnProfile:
        if profile.dtype == _BROKEN.dtype:
            warn(
                f"Column {name!r} is {profile.problem}, so it is read as JSON text. Parse that in "
                "a transform, mend the text, or leave it out with columns=."
            )
        elif profile.problem and not (profile.is_nested or profile.is_huge):
            raise BadValue(
                f"Column {name!r} must have one type, but {_two_types(name, self._indexes)}. Give "
                "all lines one type, with null for a missing value, or leave it out with columns=."
            )
        return JSON if profile.problem or profile.is_nested or profile.is_rounded else profile

    def _decode(self, file: int, chunk: Chunk, data: bytes) -> Decoded:
        index, origins = self._indexes[file], self._origins[file]
        groups = zip(self._profiles, origins.groups, strict=True)
        as_text = {key for profile, keys in groups if profile == JSON for key in keys}
        is_read = {*origins.keys()}.__contains__
        table, rows, damage, _ = _parse(index.name, data, chunk, is_read, as_text)
        return Decoded(self._blocks(origins.runs(table, rows)), damage)


@dataclass
class LineScan(Scan):
    """Indexes a JSON Lines file."""

    wanted: list[str] | None

    def tasks(self, content: Content, facts: Facts) -> Iterator[ScanTask]:
        blocks, in_place = as_utf8(content, None, "Save it as UTF-8")
        offset, line, rest = 0, 1, b""
        facts.setdefault("profiles", {})
        for block in itertools.chain(filter(None, blocks), [b""]):  # An empty block marks the end.
            rest += block
            if not offset and rest.startswith(codecs.BOM_UTF8):
                offset, rest = len(codecs.BOM_UTF8), rest.removeprefix(codecs.BOM_UTF8)
            if line == 1 and re.match(rb"\s*\[\s*{", rest):
                raise BadValue(
                    f"{content.name} holds a JSON array. Save it as JSON Lines, with a whole "
                    'object on each line, as pandas does with orient="records", lines=True.'
                )
            end = (rest.rfind(b"\n") + 1 or rest.rfind(b"\r", 0, -1) + 1) if block else len(rest)
            lines = count_lines(data := rest[:end])
            if len(rest) - end > ROW_LIMIT:
                raise BadValue(
                    f"A line may take {megabytes(ROW_LIMIT)}, but line {line + lines} of "
                    f"{content.name} is longer. Put each object on a line of its own."
                )
            is_few = block and end < ROW_LIMIT and data.count(b'":') > _KEYS_A_LINE * lines**2
            if data and not is_few:
                chunk = Chunk(0, offset, spooled=int(not in_place), origin=line)
                yield functools.partial(self._scan_chunk, content.name, data, chunk)
                offset, line, rest = offset + end, line + lines, rest[end:]

    def merge(self, facts: Facts, found: Facts) -> None:
        if (own := found["profiles"]) is not None:
            known = facts["profiles"] if facts.get("has_rows") else None
            facts.update(profiles=arrow_columns.widened(known, own, ABSENT, _merged), has_rows=True)

    def _scan_chunk(self, name: str, data: bytes, chunk: Chunk) -> ScannedChunk:
        """The chunk's `extra` is 1 if its lines have too many keys of their own for Arrow."""
        lines, asked = data.splitlines(), {*(self.wanted or ())}
        keys = {*_KEY.findall(b"".join([max(lines, key=len), *lines[::_SAMPLED]]))}
        cells = len(keys) * len(lines) * _SAMPLED  # Each may stand for so many that were not seen.
        chunk = chunk._replace(extra=int(cells > _CELLS + 2 * _SAMPLED * data.count(b":")))
        is_read = functools.cache(lambda key: self.wanted is None or folded(key) in asked)
        table, rows, damage, mixed = _parse(name, data, chunk, is_read, ())
        profiles = dict.fromkeys(table.column_names[:_NAMED], NOTHING)
        for key in filter(is_read, table.column_names):
            profiles[key] = mixed.get(key) or _profile(table[key], data)
        found: Facts = {"profiles": profiles if rows else None, "damage": next(iter(damage), None)}
        return ScannedChunk(chunk._replace(rows=rows + len(damage)), found, data)


def _profile(values: pa.ChunkedArray, data: bytes) -> ColumnProfile:
    """Arrow reads a whole number as a float if it is too long, or if it stands beside one."""
    profile = arrow_columns.profile(values)
    while pa.types.is_list(values.type):
        values = pc.list_flatten(values)
    is_large = profile.dtype == "float64" and (pc.max(pc.abs(values)).as_py() or 0) >= 2**53
    return profile._replace(is_huge=True) if is_large and _LONG_NUMBER.search(data) else profile


def _parse(
    name: str,
    data: bytes,
    chunk: Chunk,
    is_read: Callable[[str], bool],
    as_text: Collection[object],
) -> tuple[pa.Table, int, list[str], dict[str, ColumnProfile]]:
    """Returns the good lines, their number, the others' faults, and columns left as JSON text."""
    lines = data.splitlines()
    filled = [text for text in map(bytes.strip, lines) if text]
    # Arrow would take any number of objects on a line, and one across lines.
    is_regular = filled and all(text[:1] + text[-1:] == b"{}" for text in filled)
    may_fit = is_regular and not (as_text or chunk.extra)
    if may_fit and (table := _by_arrow(data)) and len(table) == len(filled):
        return table, len(table), [], {}
    columns, damage, rows = defaultdict[str, dict[int, Json]](dict), [], 0
    for number, text in enumerate(lines, chunk.origin):
        try:
            values = _flat(json.loads(text), "") if text.strip() else None
        except (ValueError, RecursionError) as error:
            cause = (
                f"{error.msg} at character {error.colno}"
                if isinstance(error, json.JSONDecodeError)
                else error
            )
            damage.append(
                f"{name}, line {number}: {text.decode()!r:.60} is not a JSON object ({cause})"
            )
            continue
        for key, value in (values or {}).items():
            if is_read(key) or (not rows and len(columns) < _NAMED):
                columns[key][rows] = value
        rows += values is not None
    if len(columns) * rows > 16 * _CELLS:
        raise BadValue(
            f"Each key is a column, but the {rows:,} lines from line {chunk.origin} of {name} have "
            f"{len(columns):,} different keys. Choose with columns= those to read."
        )
    lists = {key: [*map(column.get, range(rows))] for key, column in columns.items()}
    arrays = {key: JSON if key in as_text else _array(values) for key, values in lists.items()}
    mixed = {key: array for key, array in arrays.items() if isinstance(array, ColumnProfile)}
    arrays |= {key: pa.array(map(_text, lists[key]), pa.large_string()) for key in mixed}
    return pa.table(arrays), rows, damage, mixed


def _by_arrow(data: bytes) -> pa.Table | None:
    """Parses a chunk quickly, and returns None if it needs a closer look."""
    options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
    try:
        table = pyarrow.json.read_json(pa.BufferReader(data), options)
        if "timestamp" in str(table.schema.types):  # Text that looks like a time must stay text.
            schema = pa.schema(_without_times(pa.struct(table.schema)))
            parsing = pyarrow.json.ParseOptions(explicit_schema=schema)
            table = pyarrow.json.read_json(pa.BufferReader(data), options, parsing)
        table.validate(full=True)
    except pa.ArrowException:
        return None
    table = arrow_columns.flattened(table)
    return table if len({*table.column_names}) == table.num_columns else None


def _without_times(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _without_times(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(_without_times(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _flat(value: Json, prefix: str) -> dict[str, Json]:
    if not isinstance(value, dict):
        raise ValueError("it has no keys")
    flat: dict[str, Json] = {}
    for key, field in value.items():
        path = prefix + key
        own = _flat(field, f"{path}.") if isinstance(field, dict) else {path: field}
        if twice := own.keys() & flat.keys():
            raise ValueError(f"it has two values for {min(twice)!r}")
        flat |= own
    return flat


def _array(values: list[Json]) -> pa.Array | ColumnProfile:
    """A profile says why Arrow cannot hold them."""
    leaves = values
    while any(isinstance(leaf, list) for leaf in leaves):
        leaves = [one for leaf in leaves for one in (leaf if isinstance(leaf, list) else [leaf])]
    kinds = {type(leaf) for leaf in leaves if leaf is not None}
    if dict in kinds:  # Their keys may differ from line to line without end.
        return ColumnProfile("!of type struct", [], False)
    with contextlib.suppress(pa.ArrowException, OverflowError, UnicodeError):
        if not kinds > {bool}:  # Arrow would make True 1.0.
            return pa.array(values)
    if kinds == {str} and re.search("[\ud800-\udfff]", "".join(map(str, leaves))):
        return _BROKEN
    return _MIXED._replace(is_huge=any(type(n) is int and is_huge(n) for n in leaves))


def _two_types(name: str, indexes: list[Index]) -> str:
    """Describes the first two values of a column that differ in type, with their lines."""
    firsts = defaultdict[int, dict[type, str]](dict)  # They are kept by their depth in lists.
    chunks = ((index, Chunk(*row)) for index in indexes for row in index.chunks.tolist())
    for index, chunk in chunks:
        for number, text in enumerate(index.read(chunk).splitlines(), chunk.origin):
            with contextlib.suppress(ValueError, RecursionError):
                own = [
                    v
                    for key, v in _flat(json.loads(text), "").items()
                    if folded(key) == folded(name)
                ]
                for depth, value in _nested(own):
                    kind = float if type(value) is int else type(value)
                    firsts[depth].setdefault(
                        kind, f"{value!r:.40} in line {number} of {index.name}"
                    )
                    if len(firsts[depth]) > 1:
                        return "it holds " + " and ".join(firsts[depth].values())
    return "its files or folders give it several"


def _nested(values: list[Json], depth: int = 0) -> Iterator[tuple[int, Json]]:
    """Yields the values that are not null, and all that lies in their lists, with its depth."""
    for value in (one for one in values if one is not None):
        yield depth, value
        yield from _nested(value, depth + 1) if isinstance(value, list) else ()


def _text(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()
