"""From paths, globs and folders to the files of one table. A folder is read whole, or refused.

Hive's partitions are columns whose values are in the names of folders, such as `year=2024`.
"""

import itertools
import os
import re
from collections import Counter
from collections.abc import Sequence
from typing import TypeAlias
from urllib.parse import unquote

from keras_sharedfeed.errors import BadType, BadValue
from keras_sharedfeed.io.storage import staged_shards
from keras_sharedfeed.io.storage.paths import MAGIC, Paths, StorageOptions, Stores, no_match
from keras_sharedfeed.io.storage.staged_shards import STAGING
from keras_sharedfeed.io.storage.store import File, Store, any_remote, in_parallel, is_visible
from keras_sharedfeed.io.tables.index import Index

_FORMATS = {
    "csv": re.compile(r"(?i)\.[ct]sv\b"),
    "jsonl": re.compile(r"(?i)\.(jsonl|ndjson)\b"),
    "parquet": re.compile(r"(?i)\.(parquet|pq)\b"),
    "tfrecord": re.compile(r"(?i)\.tfrec"),
    "workbook": re.compile(r"(?i)\.xlsx?$"),
}
# Such files may hold the rows of a text format. To any other reader they describe the data.
_TEXT = re.compile(r"(?i)\.(?:txt|log|json)\b")
_MAY_HOLD = {"csv": (".txt", ".log"), "jsonl": (".txt", ".log", ".json")}
_DESCRIPTION = re.compile(
    r"(?i)((readme|licen[cs]e)(\.txt)?|(?-i:LICEN[CS]E[-.](APACHE|BSD|GPL|MIT))"
    r"|(dataset_infos?|features)\.json|desktop\.ini|thumbs\.db)"
    r"|.*\.(md|rst|html|pdf|docx|ya?ml|py|ipynb|png|jpe?g|idx|index|crc|md5|sha\d+|log|txt|json)"
)
_SPLIT = re.compile(r"(?i)(?<![a-z])(train|test|val|dev|eval)(?:ing|id|idation)?(?![a-z])")
_NUMBERED = re.compile(r"(.*)-\d+-of-(\d+)")
# These are the logs of Delta Lake, Hudi and Iceberg.
_LOGS = re.compile(r"_delta_log|\.hoodie|.*\.metadata\.json")

Value: TypeAlias = int | str | None

_NULL = "__HIVE_DEFAULT_PARTITION__"


def find_files(paths: Paths, options: StorageOptions, format: str) -> list[File]:
    given = [paths] if isinstance(paths, str | os.PathLike) else paths
    if not isinstance(given, Sequence) or not all(isinstance(p, str | os.PathLike) for p in given):
        kind = type(paths).__name__
        raise BadType(f"paths must be a path, a URL, a glob or a list of them. Received: {kind}.")
    places = [*map(Stores(options).locate, given)]
    found = in_parallel(lambda one: _expand(one, format), places, any_remote(places))
    if not (files := [file for some in found for file in some]):
        raise BadValue("paths must name at least one file, but the list is empty.")
    counts = Counter(file.store.key(file.path) for file in files)
    if twice := next((file for file in files if counts[file.store.key(file.path)] > 1), None):
        raise BadValue(f"Each row comes once a pass, but paths names {twice} twice. Drop one.")
    return files


def _expand(place: File, format: str) -> list[File]:
    store, path, _ = place
    if (kind := store.kind(path)) == "file":
        paths, base = [path], ""
    elif kind == "folder":
        base = store.bare_name(path := store.absolute(path))
        paths = _of_folder(store, path, format)
    else:
        paths = store.glob(path).files
        base = os.path.dirname(MAGIC.split(store.bare_name(store.absolute(path)))[0])
    if not paths:
        raise no_match(place)
    return [File(store, store.absolute(path), base) for path in paths]


def _of_folder(store: Store, folder: str, format: str) -> list[str]:
    name, seen = store.bare_name(folder), set[str]()

    def may_hold_rows(last: str) -> bool:
        seen.add(last)
        return is_visible(last) and (not last.startswith("_") or "=" in last)

    def is_description(path: str) -> bool:
        last = store.last_name(path)
        match = _DESCRIPTION.fullmatch(last)
        return bool(match and (match[1] or not last.lower().endswith(_MAY_HOLD.get(format, ()))))

    everything = sorted(store.walk(folder, may_hold_rows).files, key=store.name)
    if log := next(filter(_LOGS.fullmatch, seen), None):
        raise BadValue(
            f"{name} is a table whose log, {log!r}, says which of its files are current. Pass a "
            "list of those from the table's own library, such as DeltaTable(path).file_uris()."
        )
    paths = [path for path in everything if not is_description(path)]
    if STAGING in seen and (shards := staged_shards.committed(store, folder)):
        paths = [path for path in paths if not staged_shards.is_shard(path)] + shards
    inner = [store.bare_name(path)[len(name) + 1 :] for path in paths]
    _check_one_format(name, inner, format)
    _check_one_split(name, inner, is_tfds="dataset_info.json" in seen)
    _check_no_shard_is_missing(name, [one.removeprefix(f"{STAGING}/") for one in inner])
    return paths


def _check_one_format(folder: str, paths: list[str], format: str) -> None:
    """A text reader would take any file for rows, so it accepts only one kind of suffix."""
    own, foreign, unsure = list[str](), list[str](), dict[str, str]()  # The last is by suffix.
    for name in map(os.path.basename, paths):
        if match := _FORMATS[format].search(name):
            own = own or [match[0]]
        elif any(other.search(name) for other in _FORMATS.values()):
            foreign.append(name)
        elif format in _MAY_HOLD:
            unsure.setdefault("".join(_TEXT.findall(name)[-1:]), name)
    suffix, *others = [*own, *unsure] or [f".{format}"]
    if odd := [*foreign, *map(unsure.get, others)]:
        raise BadValue(
            f"A folder is read whole, but {folder} holds {odd[0]!r}, which may be no {format} "
            f"table. Pass a glob of the files to read, such as '{folder}/**/*{suffix}*'."
        )


def _check_one_split(folder: str, paths: list[str], *, is_tfds: bool) -> None:
    """A partition such as `split=test` becomes a column, and so does not count."""
    firsts: dict[tuple[str, ...], str] = {}
    for path in paths:
        stem = _NUMBERED.match(path) if is_tfds else None
        words = _SPLIT.findall(re.sub(r"[^/\\]*=[^/\\]*[/\\]", "", path).lower())
        firsts.setdefault(stem.groups() if stem else tuple(words), path)
    if len(firsts) > 1:
        one, other, *_ = sorted(firsts.values(), key=lambda path: "train" not in path.lower())
        glob = re.sub(r"\d+", "*", one)
        raise BadValue(
            f"{folder} holds several splits of a data set, such as {one!r} and {other!r}. Pass a "
            f"glob of one split, such as '{folder}/{glob}', or '{folder}/**/*' to read them all."
        )


def _check_no_shard_is_missing(folder: str, paths: list[str]) -> None:
    sets = Counter(match.groups() for match in map(_NUMBERED.match, paths) if match)
    for (stem, count), present in sets.items():
        is_spread = sum(n for (_, own), n in sets.items() if own == count) == int(count)
        if present < int(count) and not is_spread:
            raise BadValue(
                f"{folder} holds {present} of {int(count)} shards of {stem!r}. Write them again, "
                "or pass a glob to read just these."
            )


def partitions(indexes: list[Index]) -> list[dict[str, Value]]:
    """Returns each file's partitions: its folders below the named one, or below that of all."""
    tops = [_parts(i.file.base) if i.file.base else _parts(i.file.bare_name)[:-1] for i in indexes]
    levels = (len({*names}) == 1 for names in zip(*tops, strict=False))
    depth = sum(itertools.takewhile(bool, levels))
    folders = (
        [f.partition("=") for f in _parts(i.file.bare_name)[depth:-1] if "=" in f] for i in indexes
    )
    found = [{unquote(key): unquote(value) for key, _, value in own} for own in folders]
    texts = {
        key
        for own in found
        for key, value in own.items()
        if value != _NULL and not _is_int32(value)
    }
    return [
        {
            key: None if value == _NULL else value if key in texts else int(value)
            for key, value in own.items()
            if key
        }
        for own in found
    ]


def _parts(name: str) -> list[str]:
    return name.replace(os.sep, "/").rstrip("/").split("/")


def _is_int32(text: str) -> bool:
    return bool(re.fullmatch(r"-?[0-9]{1,10}", text)) and -(2**31) <= int(text) < 2**31
