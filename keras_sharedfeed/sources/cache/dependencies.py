"""The files that cached samples come from, so that a cache on disk can tell when one has changed.

There are two ways to know them. Python tells us what a sample's code opens. Compiled code, such as
OpenCV's, tells us nothing, so any text that the code holds counts too, if it names a file.
"""

import contextlib
import functools
import itertools
import os
import re
import stat
import sys
import threading
from collections.abc import Collection, Iterable, Iterator
from typing import TypeAlias

Stamp: TypeAlias = tuple[int, int, int, int]
Stamps: TypeAlias = dict[str, Stamp]  # by path, as the code gave it

_WRITES = os.O_WRONLY | os.O_CREAT | os.O_APPEND
_LIKE_A_PATH = re.compile(r"[^\n\0]{0,1000}\.\w{1,8}|[^\s\0]{0,1000}[/\\][^\s\0]{1,255}")
_REMEMBERED = 64


class _Opened(threading.local):
    read: Stamps | None = None  # while a sample is computed
    written: set[str]


_opened = _Opened()


def stamp(path: str) -> Stamp | None:
    """None unless it is a file."""
    try:
        info = os.stat(path)
    except (OSError, ValueError):
        return None
    is_file = stat.S_ISREG(info.st_mode)
    return (info.st_size, info.st_mtime_ns, info.st_ctime_ns, info.st_ino) if is_file else None


def are_current(stamps: Stamps) -> bool:
    return [*map(stamp, stamps)] == [*stamps.values()]


def named_files(settings: Collection[str], data: Collection[str]) -> tuple[Stamps, Stamps]:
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
    return _stamps([*settings, *_within(folders, settings)]), found | _stamps(
        _within(folders, nested)
    )


def is_recording() -> bool:
    return _opened.read is not None


class Recorder:
    def __init__(self, named: Stamps) -> None:
        """Every sample may depend on the `named` files, unless the code writes them."""
        self._named, self._written = named, set[str]()
        self._latest: Stamps = {}

    @contextlib.contextmanager
    def recording(self) -> Iterator[Stamps]:
        """The result is complete when the block has ended."""
        _listen()
        _opened.read = stamps = Stamps()
        _opened.written = written = set[str]()
        try:
            yield stamps
        finally:
            _opened.read = None
        self._written.update(path for path in written if path in self._named)
        for path in written:
            stamps.pop(path, None)
        if stamps:
            self._latest = dict([*(self._latest | stamps).items()][-_REMEMBERED:])
        else:  # the code may have kept what it read for an earlier sample
            stamps.update(self._latest)
        stamps.update({p: s for p, s in self._named.items() if p not in self._written})


@functools.cache
def _listen() -> None:
    sys.addaudithook(_hear)


def _hear(event: str, arguments: tuple[object, ...]) -> None:
    """A file is stamped before it is read, so a change meanwhile makes the record outdated."""
    if event != "open" or _opened.read is None:
        return
    file, _, flags = arguments
    if isinstance(file, str | bytes | os.PathLike) and isinstance(flags, int):
        path = os.fsdecode(file)
        if flags & _WRITES:
            _opened.written.add(path)
        elif not path.endswith((".py", ".pyc")) and (found := stamp(path)):
            _opened.read.setdefault(path, found)


def _stamps(paths: Iterable[str]) -> Stamps:
    return {path: found for path in paths if (found := stamp(path))}


def _within(folders: list[str], names: Collection[str]) -> Iterator[str]:
    return (os.path.join(folder, name) for folder in folders for name in names)


def _listed(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []
