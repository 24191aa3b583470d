"""The files that cached samples come from, so that a cache on disk can tell when one has changed.

There are two ways to know them. Python tells us what a sample's code opens. Compiled code, such as
OpenCV's, tells us nothing, so any text that the code holds counts too, if it names a file.
"""

import contextlib
import functools
import itertools
import os
import re
import sys
import threading
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple, TypeAlias

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.system import files
from keras_sharedfeed.system.files import Stamp

Stamps: TypeAlias = dict[str, Stamp | None]  # by path, as the code gave it

_WRITES = os.O_WRONLY | os.O_CREAT | os.O_APPEND
_LIKE_A_PATH = re.compile(r"[^\n\0]{0,1000}\.\w{1,8}|[^\s\0]{0,1000}[/\\][^\s\0]{1,255}")
_REMEMBERED = 64


class _Opened(NamedTuple):
    """While one sample is computed."""

    read: Stamps
    written: set[str]


class Named(NamedTuple):
    """What the code's settings name."""

    files: Stamps
    folders: list[str]


_recordings: dict[int, _Opened] = {}  # by thread


def stamp(path: str) -> Stamp | None:
    """None unless it is a file."""
    return Stamp.of(path) if os.path.isfile(path) else None


def are_current(stamps: Stamps) -> bool:
    return [*map(stamp, stamps)] == [*stamps.values()]


def named_files(settings: Collection[str], data: Collection[str]) -> tuple[Named, Stamps]:
    """Those that each kind of text names, as it is or within a folder that a setting names."""
    tops = [text for text in sorted(settings) if os.path.isdir(text)]
    inner = (os.path.join(top, text) for top in tops for text in sorted(settings))
    folders = [*dict.fromkeys([*tops, *filter(os.path.isdir, inner)])]
    by_stem = (
        os.path.join(folder, name)
        for folder in (folders if data else ())
        for name in _listed(folder)
        if name in data or os.path.splitext(name)[0] in data
    )
    likely = [text for text in data if _LIKE_A_PATH.fullmatch(text)]
    found = _stamps(itertools.chain(likely, by_stem))
    nested = [text for text in likely if text not in found and os.path.dirname(text)]
    named = Named(_stamps([*settings, *_within(folders, settings)]), folders)
    return named, found | _stamps(_within(folders, nested))


def is_recording() -> bool:
    return threading.get_ident() in _recordings


class Recorder:
    def __init__(self, named: Named) -> None:
        """Every sample may depend on the `named` files, unless the code writes them."""
        self._files, self._folders = dict(named.files), ["", *named.folders]
        self._latest: Stamps = {}

    @contextlib.contextmanager
    def recording(self) -> Iterator[Stamps]:
        """The result is complete when the block has ended."""
        _listen()
        read, written = _recordings[threading.get_ident()] = _Opened({}, set())
        stamps = Stamps()
        try:
            yield stamps
        finally:
            del _recordings[threading.get_ident()]
        for path, found in [*read.items()]:
            is_scratch = found and not os.path.exists(path)
            if not (is_scratch or (written and os.path.abspath(path) in written)):
                stamps[path] = found
        if stamps:
            self._latest = dict([*(self._latest | stamps).items()][-_REMEMBERED:])
        else:  # the code may have kept what it read for an earlier sample
            stamps.update(self._latest)
        if written:
            named = self._files.items()
            self._files = {p: found for p, found in named if os.path.abspath(p) not in written}
        stamps.update(self._files)

    def note_names_in(self, sample: object) -> None:
        """For a sample that a function is about to get."""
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
    if event != "open" or not _recordings:
        return
    file, _, flags = arguments
    if not (isinstance(file, str | bytes | os.PathLike) and isinstance(flags, int)):
        return
    path, own = os.fsdecode(file), _recordings.get(threading.get_ident())
    for read, written in [own] if own else [*_recordings.values()]:  # zarr reads in other threads
        if flags & _WRITES:
            written.add(os.path.abspath(path))
        elif not (path.endswith((".py", ".pyc")) or files.is_virtual(path)):
            read.setdefault(path, stamp(path))


def _stamps(paths: Iterable[str]) -> Stamps:
    return {path: found for path in paths if (found := stamp(path))}


def _within(folders: list[str], names: Collection[str]) -> Iterator[str]:
    return (os.path.join(folder, name) for folder in folders for name in names)


def _listed(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []
