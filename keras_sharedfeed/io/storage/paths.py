"""From the paths and URLs that users give to the stores that hold them."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

from keras_sharedfeed.errors import BadType, BadValue
from keras_sharedfeed.io.storage.store import File, Store

if TYPE_CHECKING:
    from keras_sharedfeed.io.storage.remote import RemoteStore

Path: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = Path | Sequence[Path]
StorageOptions: TypeAlias = Mapping[str, object] | None

LOCAL = Store()
MAGIC = re.compile(r"[*?[]")
_URL = re.compile(r"(\w+::)*[a-zA-Z][\w+.-]+://")


class Stores:
    """Those of one reader: one for each bucket, host or archive, and one for all of HTTP."""

    def __init__(self, options: StorageOptions) -> None:
        if options is not None and not isinstance(options, Mapping):
            raise BadType(f"storage_options must be a dict. Received: a {type(options).__name__}.")
        self._options = options or {}
        self._remotes: dict[tuple[str, ...], RemoteStore] = {}

    def locate(self, path: Path) -> File:
        """It need not exist."""
        if is_url(text := as_text(path)):
            return File(*self.split(text))
        return File(LOCAL, os.path.expanduser(text))

    def split(self, url: str) -> "tuple[RemoteStore, str]":
        from keras_sharedfeed.io.storage import remote  # Importing fsspec is slow.

        if (store := self._remotes.get(origin := remote.origin(url))) is None:
            kind = remote.HubStore if remote.HUB_URL.match(url) else remote.RemoteStore
            store = self._remotes.setdefault(origin, kind(url, self._options))
        return store, store.path(url)


def is_url(text: str) -> bool:
    return _URL.match(text) is not None


def as_text(path: Path) -> str:
    text = os.fspath(path).removeprefix("file://")
    if not isinstance(path, str) and (mangled := re.match(r"(\w\w+):[/\\](?!/)", text)):
        raise BadValue(
            f"A URL must be a str, but a Path has made {mangled[0]!r} of '{mangled[1]}://'. Pass "
            "the str itself."
        )
    return text


def no_match(place: File) -> BadValue:
    if place.store.is_remote:
        return BadValue(f"No file matches {place.name!r}. Check the URL.")
    return BadValue(f"No local file matches {place.path!r} (from {os.getcwd()}). Check the path.")
