"""The folder in which indexes are kept. Each version of a file has an entry of its own there."""

import os
import re
import tempfile
from pathlib import Path

from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.sources.needs import MachineBound, Needs, Reduced
from keras_sharedfeed.sources.storage.disk import CacheFolder, digest
from keras_sharedfeed.sources.storage.store import File
from keras_sharedfeed.system.files import Stamp

DEFAULT_GIGABYTES = 20
_NAMES = re.compile(r"[0-9a-f]{24}(-[0-9a-f]{32})?")


def entry_name(file: File, stamp: Stamp) -> str:
    return f"{digest(file.store.key(file.path))[:24]}-{digest(stamp)}"


class IndexCache(MachineBound):
    """It leases the entries of one reader."""

    def __init__(self, names: list[str]) -> None:
        from platformdirs import user_cache_dir  # Producers import this module, and need none.

        chosen = os.getenv("SHAREDFEED_CACHE") or user_cache_dir("keras_sharedfeed")
        self._limit, self._names = _limit(), names
        self.root = Path(chosen).expanduser().absolute()
        spare = Path(tempfile.gettempdir(), f"keras_sharedfeed-{digest('')[:24]}")
        for self.writable in (self.root, spare):  # noqa: B020
            try:
                self.release = CacheFolder(self.writable, _NAMES).lease(names, self)
            except OSError:
                continue
            return
        raise BadValue(
            f"Files are indexed in a cache, but neither {self.root} nor {spare} takes private "
            "files. Set SHAREDFEED_CACHE to another folder."
        )

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "release"}

    def reduce_elsewhere(self, needs: Needs) -> Reduced:
        """That machine's own folder, and a lease on it."""
        return _trimmed, (self._names,)

    def entries(self, name: str) -> list[Path]:
        """The places where an entry may be, the writable one first."""
        return [root / name for root in dict.fromkeys([self.writable, self.root])]

    def trim(self) -> None:
        """Removes the other versions of this reader's files, and what is over the limit."""
        files = {name.partition("-")[0] for name in self._names}
        store = CacheFolder(self.writable, _NAMES)
        store.evict(self._limit, lambda name: name.partition("-")[0] in files)


def _trimmed(names: list[str]) -> IndexCache:
    cache = IndexCache(names)
    cache.trim()
    return cache


def _limit() -> float:
    given = os.getenv("SHAREDFEED_CACHE_GB") or str(DEFAULT_GIGABYTES)
    if not re.fullmatch(r"\d*\.?\d+", given):
        raise BadValue(f"SHAREDFEED_CACHE_GB must be a number, such as 50. Received: {given!r}.")
    return float(given) * 1e9
