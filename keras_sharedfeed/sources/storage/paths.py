"""From a path, a URL, a glob, a folder or a list of them to files."""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias, TypeVar

from keras_sharedfeed.errors import BadType, BadValue, FeedError, warn
from keras_sharedfeed.sources.storage import staged_shards
from keras_sharedfeed.sources.storage.store import REQUESTS, File, Store

Path: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = Path | Sequence[Path]
StorageOptions: TypeAlias = Mapping[str, object] | None

T = TypeVar("T")

LOCAL = Store()
_URL = re.compile(r"(\w+::)*[a-zA-Z][\w+.-]+://")
_NUMBERED = re.compile(r"(.*)-\d+-of-(\d+)")
_SUFFIXES = {
    *(".csv", ".tsv", ".txt", ".json", ".jsonl", ".parquet", ".tfrecord", ".md", ".rst", ".html"),
    *(".pdf", ".xlsx", ".yaml", ".yml", ".py", ".ipynb", ".png", ".jpg", ".idx", ".index", ".crc"),
}


def is_url(path: Path) -> bool:
    return isinstance(path, str) and _URL.match(path) is not None


def checked_options(options: StorageOptions) -> Mapping[str, object]:
    if options is not None and not isinstance(options, Mapping):
        raise BadType(f"storage_options must be a dict. Received: a {type(options).__name__}.")
    return options or {}


def as_text(path: Path) -> str:
    text = os.fspath(path).removeprefix("file://")
    if not isinstance(path, str) and (mangled := re.match(r"(\w\w+):[/\\](?!/)", text)):
        raise BadValue(
            f"A URL must be a str, but a Path has made {mangled[0]!r} of '{mangled[1]}://'. Pass "
            "the str itself."
        )
    return text


def locate(path: Path, options: StorageOptions) -> File:
    """It need not exist."""
    settings, text = checked_options(options), as_text(path)
    if not is_url(text):
        return File(LOCAL, os.path.expanduser(text))
    from keras_sharedfeed.sources.storage.remote import Remote  # fsspec takes a while

    store = Remote(text, settings)
    return File(store, store.root)


def find_files(paths: Paths, options: StorageOptions, suffixes: Collection[str]) -> list[File]:
    """In a folder, a file is passed over if its suffix is well known and not among `suffixes`."""
    given = [paths] if isinstance(paths, str | os.PathLike) else paths
    if not isinstance(given, Sequence) or not all(isinstance(p, str | os.PathLike) for p in given):
        kind = type(paths).__name__
        raise BadType(f"paths must be a path, a URL, a glob or a list of them. Received: {kind}.")
    places = [locate(path, options) for path in given]
    found = in_parallel(lambda place: place.store.kind(place.path), places)
    files = [f for p, kind in zip(places, found, strict=True) for f in _expand(p, kind, suffixes)]
    if not files:
        raise BadValue("paths must name at least one file, but the list is empty.")
    counts = Counter(file.store.key(file.path) for file in files)
    if twice := next((file for file in files if counts[file.store.key(file.path)] > 1), None):
        raise BadValue(f"Each row comes once a pass, but paths names {twice} twice. Drop one.")
    return files


def in_parallel(ask: Callable[[File], T], files: Sequence[File]) -> list[T]:
    """For questions that wait for a server."""
    if not any(file.store.is_remote for file in files):
        return [*map(ask, files)]
    with ThreadPoolExecutor(REQUESTS) as pool:
        return [*pool.map(ask, files)]


def files_below(store: Store, folders: list[str], keep: Callable[[str], bool]) -> list[str]:
    """At any depth. `keep` judges the last name of each file and folder."""
    files = []
    while folders:
        listings = [*store.listings(folders)]
        files += [path for some, _ in listings for path in some if keep(last_name(store, path))]
        folders = [path for _, some in listings for path in some if keep(last_name(store, path))]
    return files


def last_name(store: Store, path: str) -> str:
    return os.path.basename(store.name(path).partition("::")[0].rstrip("/"))


def no_match(place: File) -> BadValue:
    if place.store.is_remote:
        return BadValue(f"No file matches {place.name!r}. Check the URL.")
    return BadValue(f"No local file matches {place.path!r} (from {os.getcwd()}). Check the path.")


def _expand(place: File, kind: str | None, suffixes: Collection[str]) -> list[File]:
    store, path, base = place
    absolute = str if store.is_remote else os.path.abspath
    if kind == "folder":
        paths, base = _of_folder(store, absolute(path), suffixes), store.name(absolute(path))
    else:
        paths = [path] if kind else store.glob(path)
        if not kind:
            base = store.name(absolute(os.path.dirname(re.split(r"[*?[]", path)[0])))
    if not paths:
        raise no_match(place)
    return [File(store, absolute(path), base) for path in paths]


def _of_folder(store: Store, folder: str, suffixes: Collection[str]) -> list[str]:
    def is_data(name: str) -> bool:
        return not name.startswith("_") or "=" in name

    def is_foreign(path: str) -> bool:
        suffix = os.path.splitext(last_name(store, path))[1].lower()
        return suffix in _SUFFIXES and suffix not in suffixes

    top, inner = (
        [p for p in some if is_data(last_name(store, p))] for some in store.listing(folder)
    )
    name = store.name(folder).rstrip("/")
    if all(map(is_foreign, top)) or any("=" in last_name(store, path) for path in inner):
        top += files_below(store, inner, is_data)
    elif inner:
        warn(
            f"{name} holds files, so its folder {last_name(store, min(inner))!r} is passed over. "
            f"Pass '{name}/**' to read the files in folders too, or '{name}/*' not to."
        )
    paths = sorted([path for path in top if not is_foreign(path)] or top, key=store.name)
    others = sorted(last_name(store, path) for path in {*top} - {*paths})
    numbered = (_NUMBERED.match(store.name(path)) for path in paths)
    sets = Counter(match.groups() for match in numbered if match)
    missing = _missing_shards(sets)
    if missing or all(map(is_foreign, top)):
        with contextlib.suppress(FeedError):  # A server may refuse to show a hidden folder.
            if shards := staged_shards.committed(store, folder):
                rest = (p for p in top if not (is_foreign(p) or staged_shards.is_shard(p)))
                return [*sorted(rest, key=store.name), *shards]
    if "dataset_info.json" not in others:
        if others:
            warn(
                f"{name} holds files of another kind, which are passed over: {others!r:.200}. "
                "Pass a glob to choose the files."
            )
    elif len(sets) > 1:  # TensorFlow Datasets keeps all splits in one folder
        stems = [os.path.basename(stem) for stem, _ in sets]
        warn(f"{name} holds the splits {stems}, and all are read. Pass a glob to choose one.")
    if missing:
        raise BadValue(f"{missing}. Write them again, or pass a glob to read just these.")
    return paths


def _missing_shards(sets: Counter[tuple[str, ...]]) -> str | None:
    """Describes the first set that is not whole. `sets` counts files by stem and stated total."""
    for (stem, count), present in sets.items():
        is_spread = sum(n for (_, own), n in sets.items() if own == count) == int(count)
        if present < int(count) and not is_spread:
            return f"{os.path.dirname(stem)} holds {present} of {int(count)} shards"
    return None
