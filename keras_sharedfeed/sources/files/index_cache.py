"""The folder in which indexes are kept: who uses what, and what may go.

Each file has a folder of its own in it. Each reader holds a lease, a locked file that names the
folders it uses. The lock ends with its process, however that ends.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
import tempfile
import time
import uuid
import weakref
from collections.abc import Mapping
from pathlib import Path

from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.sources.needs import MachineBound, Needs, Reduced
from keras_sharedfeed.system.random_access import RandomAccessFile, remove_if_unused

DEFAULT_GIGABYTES = 20
_LOCKING_SECONDS = 60  # for which an empty lease may be one that is about to be locked
_FOLDER = re.compile(r"[0-9a-f]{24}")

# This process's leases. It must not open one again: closing that would end the lock.
_own: dict[Path, list[str]] = {}


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:24]


class IndexCache(MachineBound):
    def __init__(self, versions: Mapping[str, str]) -> None:
        """`versions`: for each folder that will be used, how its current entries' names begin.

        That is "content-history". A reader that is running may use an entry of another history.
        """
        from platformdirs import user_cache_dir  # here, since producers import this module

        chosen = os.getenv("SHAREDFEED_CACHE") or user_cache_dir("keras_sharedfeed")
        self.root = self.writable = Path(chosen).expanduser().absolute()
        self._limit, self._versions = _limit(), versions
        try:
            self._lease(versions)
        except OSError:
            self.writable = _stand_in()
            self._lease(versions)

    def reduce_elsewhere(self, needs: Needs) -> Reduced:
        """That machine's own folder, and a lease on it."""
        return _trimmed, (self._versions,)

    def entries(self, name: str) -> list[Path]:
        """The places where an entry may be, the writable one first."""
        return [root / name for root in dict.fromkeys([self.writable, self.root])]

    def trim(self) -> None:
        """Remove the least recently used folders, while the cache is over its limit."""
        with contextlib.suppress(OSError):
            used = {name for names in self._leases().values() for name in names}
            sizes = {folder: _size(folder) for folder in self._folders()}
            total = sum(sizes.values())
            for folder in sorted(sizes, key=os.path.getmtime):
                if total > self._limit and folder.name not in used:
                    shutil.rmtree(folder, ignore_errors=True)
                    total -= sizes[folder]

    def _lease(self, versions: Mapping[str, str]) -> None:
        self.writable.mkdir(parents=True, exist_ok=True)
        contents = {folder: _names(folder) for folder in self._folders()}
        if any(f.name in versions and not os.access(f, os.W_OK) for f in contents):
            raise PermissionError  # another user has indexed the file
        path = self.writable / f"{uuid.uuid4().hex}.lease"
        _own[path] = []
        try:
            lease = RandomAccessFile.open(str(path), os.O_RDWR | os.O_CREAT)
        except OSError:
            del _own[path]
            raise
        self.release = weakref.finalize(self, _release, path, lease, os.getpid())
        lease.mark_in_use()
        lease.write(memoryview("\n".join(versions).encode()), 0)
        others = self._leases()  # after the listing, so whoever wrote what it shows is among them
        _own[path] = [*versions]
        used = {name for names in others.values() for name in names}
        elsewhere = {name for held, names in others.items() if held not in _own for name in names}
        for folder, names in contents.items():
            with contextlib.suppress(OSError):
                if folder.name not in elsewhere:
                    version = versions.get(folder.name, "")
                    _clear(folder, names, version, is_idle=folder.name not in used)
                if folder.name in versions:
                    os.utime(folder)

    def _leases(self) -> dict[Path, list[str]]:
        """Those whose holders live."""
        found = _own.copy()
        for path in {*self.writable.glob("[0-9a-f]" * 32 + ".lease")} - _own.copy().keys():
            with contextlib.suppress(OSError):
                info = path.stat()
                if info.st_size or time.time() > info.st_mtime + _LOCKING_SECONDS:
                    remove_if_unused(str(path))
                found[path] = path.read_text(errors="replace").split()
        return found

    def _folders(self) -> list[Path]:
        return [path for path in self.writable.iterdir() if _FOLDER.fullmatch(path.name)]


def _trimmed(versions: Mapping[str, str]) -> IndexCache:
    cache = IndexCache(versions)
    cache.trim()
    return cache


def _names(folder: Path) -> set[str]:
    with contextlib.suppress(OSError):
        return set(os.listdir(folder))
    return set()


def _clear(folder: Path, names: set[str], version: str, *, is_idle: bool) -> None:
    """Of what no reader can use again, and of what a killed run had only begun."""
    current = version if is_idle else version.partition("-")[0]
    for name in names:
        stem, suffix = os.path.splitext(name)
        is_orphan = suffix == ".partial" or (suffix == ".blobs" and f"{stem}.index" not in names)
        if not name.startswith(current) or (is_idle and is_orphan):
            (folder / name).unlink(missing_ok=True)
    if is_idle and not version:
        folder.rmdir()  # which fails unless it is empty


def _release(path: Path, lease: RandomAccessFile, holder: int) -> None:
    if os.getpid() == holder:
        lease.close()
        with contextlib.suppress(OSError):
            path.unlink()
        del _own[path]


def _size(folder: Path) -> int:
    with contextlib.suppress(OSError):
        return sum(path.stat().st_size for path in folder.iterdir())
    return 0


def _limit() -> float:
    given = os.getenv("SHAREDFEED_CACHE_GB") or str(DEFAULT_GIGABYTES)
    if not re.fullmatch(r"\d*\.?\d+", given):
        raise BadValue(f"SHAREDFEED_CACHE_GB must be a number, such as 50. Received: {given!r}.")
    return float(given) * 1e9


def _stand_in() -> Path:
    import psutil

    user = digest(psutil.Process().username())
    folder = Path(tempfile.gettempdir(), f"keras_sharedfeed-{user}")
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        folder.chmod(0o700)  # which fails if it is another user's
    except OSError as error:
        raise BadValue(
            f"Files are indexed in a cache, but neither it nor {folder} is writable. Set "
            "SHAREDFEED_CACHE to another folder."
        ) from error
    return folder
