"""The files that cached samples come from, so that a cache can tell when one has changed.

There are two ways to know them. Python tells us what a sample's code opens or lists. Compiled code,
such as OpenCV's, tells us nothing, so any text that the code holds counts too, if it names a file.
"""

import contextlib
import functools
import glob
import itertools
import os
import re
import sys
import threading
import traceback
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import xxhash

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.io.storage.paths import LOCAL
from keras_sharedfeed.system import files
from keras_sharedfeed.system.files import fields_of_stamp

# By path, as the code gave it. They are plain tuples, which load several times as fast.
Stamps: TypeAlias = dict[str, tuple[object, ...] | None]

_WRITES = os.O_WRONLY | os.O_CREAT | os.O_APPEND
_READINGS = {"open", "os.listdir", "os.scandir"}
_OURS = re.compile(r"(\.v\d+\.cache|\.leases-\d+)$")
_LIKE_A_PATH = re.compile(r"[^\n\0]{0,1000}\.\w{1,8}|[^\s\0]{0,1000}[/\\][^\s\0]{1,255}")
_REMEMBERED = _MOST_NAMED = 64


@dataclass
class _Opened:
    """The files that one sample comes from, and those that its code writes."""

    read: Stamps
    written: set[str]
    hears_all: bool = True  # Otherwise only the files that a reader reports count.


class Named(NamedTuple):
    """What the code's settings name."""

    files: Stamps
    folders: list[str]


_recordings: dict[int, _Opened] = {}  # Each thread has its own.
# By fingerprint, the files that code has read once in this process, as they were then.
_kept: dict[str, Stamps] = {}


def stamp(path: str) -> tuple[object, ...] | None:
    try:
        return fields_of_stamp(os.stat(path))
    except (OSError, ValueError):
        return None


def are_current(stamps: Stamps) -> bool:
    return not stamps or [*map(stamp, stamps)] == [*stamps.values()]


def declared(depends_on: object) -> list[object]:
    """Returns each value that the user has listed, with a digest of the files that it names."""
    found: list[object] = []
    for value in depends_on if isinstance(depends_on, list | tuple) else [depends_on]:
        path = os.path.expanduser(value) if isinstance(value, str | os.PathLike) else ""
        paths = [path] if os.path.exists(path) else glob.glob(path, recursive=True)
        if isinstance(value, os.PathLike) and not paths:
            raise BadValue(f"depends_on names {path}, which does not exist. Check the path.")
        below = (file for one in filter(os.path.isdir, paths) for file in LOCAL.walk(one).files)
        stamps = _stamps(one for one in (*paths, *below) if not _OURS.search(one))
        found += [value, xxhash.xxh3_128_digest(repr(sorted(stamps.items())).encode())]
    return found


def named_files(settings: Collection[str], data: Collection[str]) -> tuple[Named, Stamps]:
    """Returns the files that the texts name, alone or within a folder that a setting names."""
    tops = [text for text in sorted(settings) if os.path.isdir(text)]
    inner = (os.path.join(top, text) for top in tops for text in sorted(settings))
    folders = [*dict.fromkeys([*tops, *filter(os.path.isdir, inner)])]
    by_stem = (
        os.path.join(folder, name)
        for folder in (folders if data else ())
        for _, _, names in itertools.islice(os.walk(folder), 1)
        for name in names
        if name in data or os.path.splitext(name)[0] in data
    )
    likely = [*filter(_LIKE_A_PATH.fullmatch, data)]
    found = _stamps(itertools.chain(likely, by_stem))
    nested = [text for text in likely if folders and text not in found and os.path.dirname(text)]
    named = Named(_stamps([*settings, *_within(folders, settings)]), folders)
    found |= _stamps(_within(folders, nested))
    is_data = len(named.files) > _MOST_NAMED
    return (Named({}, folders), found | named.files) if is_data else (named, found)


def report(stamps: Stamps) -> None:
    """Tells an enclosing cache, if there is one, that it depends on these files too."""
    if outer := _recordings and _recordings.get(threading.get_ident()):
        outer.read.update(stamps)


def report_file(path: str) -> None:
    """A reader is about to read this file for one sample."""
    if _recordings:
        report({path: stamp(path)})


def hear_all(hears_all: bool) -> None:
    """Sets whether each file that this thread's sample opens from now on counts."""
    _recordings[threading.get_ident()].hears_all = hears_all


class Recorder:
    """Notes the files that a sample is computed from."""

    def __init__(self, named: Named, code: str) -> None:
        """Every sample may depend on the `named` files, unless the `code` writes them."""
        self._named, self._code, self._folders = named, code, ["", *named.folders]
        self._files, self._kept = _stamps(named.files), _kept.setdefault(code, {})
        self._latest: Stamps = {}
        self._read: dict[int, Stamps] = {}  # This is what each thread's last sample has opened.

    def __reduce__(self) -> tuple[type["Recorder"], tuple[Named, str]]:
        return Recorder, (self._named, self._code)

    @contextlib.contextmanager
    def recording(self, *, is_repeat: bool = False) -> Iterator[Stamps]:
        """The result is complete when the block has ended.

        What a sample opens only the first time, the code has kept, and later samples use it too.
        """
        _listen()
        outer = _recordings.get(thread := threading.get_ident())
        _recordings[thread] = _Opened(read := Stamps(), written := set[str]())
        try:
            yield (stamps := Stamps())
        finally:
            del _recordings[thread]
            _recordings.update({thread: outer} if outer else {})
        own = {
            path: found
            for path, found in [*read.items()]
            if (not found or os.path.exists(path))  # Otherwise it was a scratch file.
            and not (written and os.path.abspath(path) in written)
        }
        before, self._read[thread] = self._read.get(thread, {}), own
        self._kept.update({path: before[path] for path in before.keys() - own} if is_repeat else {})
        if own:
            self._kept.update({path: own[path] for path in own.keys() & self._kept.keys()})
            self._latest = dict([*(self._latest | own).items()][-_REMEMBERED:])
        if written:
            named = self._files.items()
            self._files = {p: found for p, found in named if os.path.abspath(p) not in written}
        # A sample that opens nothing may come from a file that an earlier one has loaded.
        stamps.update(self._files | self._kept | (own or self._latest))

    def note_names_in(self, sample: object) -> None:
        """Notes the files whose names are in a sample that a function is about to get."""
        _, leaves = trees.flatten(sample)
        values = (one for leaf in leaves for one in (leaf if type(leaf) is list else [leaf]))
        texts = (str(value) for value in values if isinstance(value, str | os.PathLike))
        likely = [*filter(_LIKE_A_PATH.fullmatch, texts)]
        _recordings[threading.get_ident()].read.update(_stamps(_within(self._folders, likely)))


@functools.cache
def _listen() -> None:
    sys.addaudithook(_hear)


def _hear(event: str, arguments: tuple[object, ...]) -> None:
    """A file is stamped before it is read, so a change meanwhile makes the record outdated."""
    if not _recordings or event not in _READINGS:
        return
    file, flags = arguments[0], arguments[2] if event == "open" else 0
    if not (isinstance(file, str | bytes | os.PathLike) and isinstance(flags, int)):
        return
    path, own = os.fsdecode(file), _recordings.get(threading.get_ident())
    callers = (
        frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe())
    )
    is_code = path.endswith((".py", ".pyc")) or "importlib._bootstrap" in callers
    if is_code or _OURS.search(path) or files.is_virtual(path):
        return
    # Libraries such as zarr read files in threads of their own.
    is_helper = threading.current_thread() is not threading.main_thread()
    for opened in [own] if own else [*_recordings.values()] * is_helper:
        if flags & _WRITES:
            opened.written.add(os.path.abspath(path))
        elif opened.hears_all:
            opened.read.setdefault(path, stamp(path))


def _stamps(paths: Iterable[str]) -> Stamps:
    return {path: stamp(path) for path in paths if os.path.isfile(path)}


def _within(folders: list[str], names: Collection[str]) -> Iterator[str]:
    """A name may begin with a slash, as in `f"{root}/labels.json"`."""
    return (
        os.path.join(top, name.lstrip("/") if top else name) for top in folders for name in names
    )
