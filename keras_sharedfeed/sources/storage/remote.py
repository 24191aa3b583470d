"""Files behind a URL, through fsspec. Every request is tried again, and no secret is told."""

import contextlib
import fnmatch
import os
import random
import re
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Literal, TypeAlias, TypeVar, cast
from urllib.parse import parse_qsl, unquote

import fsspec

from keras_sharedfeed.errors import BadValue, FeedError, HostUnreachable, writing
from keras_sharedfeed.sources.storage.ranges import Ranges
from keras_sharedfeed.sources.storage.redaction import LOGIN, hide, redacted, without_secrets
from keras_sharedfeed.sources.storage.store import REQUESTS, File, Store
from keras_sharedfeed.system.files import Stamp

T = TypeVar("T")
Info: TypeAlias = dict[str, object]

PAUSES = 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4  # seconds, between the tries of one request
SILENCE = 30  # seconds for which an HTTP server may send nothing
_VERSIONS = "ETag", "etag", "generation", "md5Hash", "sha", "blob_id", "Content-MD5"
_TIMES = "Last-Modified", "LastModified", "last_modified", "mtime", "modify", "updated", "created"
_LASTING = FileNotFoundError, PermissionError, NotADirectoryError, IsADirectoryError, ImportError
_MISUSE = TypeError, ValueError, NotImplementedError
_HTTP = re.compile("https?://")
# These backends have one connection or one file position, which threads cannot share.
_SERIAL = re.compile(r"(?:^|::)(?:s?ftp|ssh|tar|memory)://")

_turn = threading.RLock()


class Remote(Store):
    is_remote = True

    def __init__(self, url: str, options: Mapping[str, object]) -> None:
        self._url, self._options = url, dict(options)
        self._is_http = _HTTP.match(url) is not None
        self.is_shared = "memory://" not in url
        self._connection: tuple[int, fsspec.AbstractFileSystem] | None = None
        self._unversioned: set[str] = set()
        self.root = self._ask(url, self._connect)
        # A backend's paths may lack the scheme, the host or the account. These put them back.
        own, self._outer = _links(url)
        whole, root = own.rstrip("/"), self.root.rstrip("/")
        shared = next(n for n in range(len(root), -1, -1) if whole.endswith(root[len(root) - n :]))
        self._url_start = whole[: len(whole) - shared] if root else own.removesuffix("/") + "/"
        self._path_start = root[: len(root) - shared]

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_connection": None}

    def cached_from(self) -> str:
        return self.key(self.root)

    def url(self, path: str) -> str:
        """With its secrets."""
        if "://" in path:
            return path
        return self._url_start + path.removeprefix(self._path_start) + self._outer

    def name(self, path: str) -> str:
        name = without_secrets(self.url(path))
        return unquote(name) if self._is_http else name

    def bare_name(self, path: str) -> str:
        """With the file's own name at its end, even inside an archive."""
        return _links(self.name(path))[0].rstrip("/")

    def path(self, url: str) -> str:
        """Of a URL in the same bucket, host or archive."""
        return (
            url
            if self._is_http
            else str(fsspec.core.strip_protocol(_links(url)[0].rpartition("::")[2]))
        )

    def key(self, path: str) -> str:
        """A new password leads to the same file. Another query may not."""
        return LOGIN.sub(lambda login: login[0].partition(":")[0], self.url(path))

    def kind(self, path: str) -> Literal["file", "folder"] | None:
        bare, _ = self._split(path)
        if "*" in bare or (info := self._info(path)) is None:
            return None
        is_page = info.get("mimetype") == "text/html"
        if is_page and (bare.endswith("/") or any(self.listing(path))):
            return "folder"
        return "folder" if info["type"] == "directory" else "file"

    def glob(self, pattern: str) -> list[str]:
        return sorted(self.matches(pattern)[0], key=self.name)

    def matches(self, pattern: str) -> tuple[list[str], list[str]]:
        """Files and folders. fsspec's glob silently leaves out a folder that it fails to list."""
        pattern, query = self._split(pattern)
        if not (magic := re.search(r"\*" if self._is_http else r"[*?[]", pattern)):
            return [], []
        cut = pattern.rfind("/", 0, magic.start()) + 1
        files: list[str] = []
        folders = [pattern[:cut] + query]
        for part in pattern[cut:].rstrip("/").split("/"):
            if part == "**":
                files, level = [], folders
                while level:
                    listings = [*self.listings(level)]
                    files += (file for some, _ in listings for file in some)
                    folders = folders + (level := [one for _, some in listings for one in some])
            else:
                listings = [*self.listings(folders)]
                files, folders = (
                    [path for both in listings for path in both[side] if self._matches(path, part)]
                    for side in (0, 1)
                )
        return [] if pattern.endswith("/") else files, folders

    def listing(self, folder: str) -> tuple[list[str], list[str]]:
        """Over HTTP, they get the folder's query, which may be its token."""
        bare, query = self._split(folder)
        files: list[str] = []
        folders: list[str] = []
        for entry in self._entries(folder):
            path = str(entry["name"]).replace("/./", "/")
            inner = path.strip("/").removeprefix(bare.strip("/")).strip("/")
            if inner and inner[0] != "." and not (self._is_http and re.search("[?#/]", inner)):
                (folders if entry["type"] == "directory" else files).append(path + query)
        return files, folders

    def listings(self, folders: list[str]) -> Iterator[tuple[list[str], list[str]]]:
        with ThreadPoolExecutor(REQUESTS) as pool:
            return iter([*pool.map(self.listing, folders)])

    def stamp(self, path: str) -> Stamp:
        if (info := self._info(path)) is None:
            raise BadValue(f"{self.name(path)} does not exist. Check the URL.")
        stamp = _stamp(info)
        if not stamp.version:
            self._unversioned.add(path)
        return stamp

    def stamps(self, paths: list[str]) -> list[Stamp | None]:
        """Of many, with None for a missing one. A bucket's listing tells a thousand at a time."""
        folders = set() if self._is_http else {path.rpartition("/")[0] for path in paths}
        with ThreadPoolExecutor(REQUESTS) as pool:
            entries = (entry for some in pool.map(self._entries, folders) for entry in some)
            listed = {entry["name"]: entry for entry in entries}
            infos = pool.map(lambda path: listed.get(path) or self._info(path), paths)
            return [_stamp(info) if info else None for info in infos]

    def read(self, path: str, offset: int, size: int) -> bytes:
        def ask() -> bytes:
            data: bytes = self._fs.cat_file(path, start=offset, end=offset + size)
            if len(data) != size:
                is_cut = (self.stamp(path).size or 0) < offset + size
                raise (ValueError if is_cut else OSError)(f"{len(data):,} bytes came for {size:,}")
            return data

        return self._ask(path, ask)

    def read_whole(self, path: str) -> bytes | None:
        """None if there is no such file."""

        def ask() -> bytes | None:
            with contextlib.suppress(FileNotFoundError):
                return bytes(self._fs.cat_file(path))
            return None

        return self._ask(path, ask)

    def open(self, path: str, size: int | None) -> IO[bytes]:
        return Ranges(self, path, size or 0)  # type: ignore[return-value]

    def has_ranges(self, path: str, size: int | None) -> bool:
        def ask() -> bool:
            with self._fs.open(path, block_size=1, cache_type="none", size=size) as file:
                try:
                    return bool(file.seek(1) and file.read(1))
                except ValueError:  # how fsspec says so, without fetching the whole
                    return False

        if path in self._unversioned:  # a change would go unseen, so the run gets a copy
            return False
        if self._is_http and size:
            return self._ask(path, ask)
        return self.is_shared and size is not None

    def download(self, path: str, target: IO[bytes], advance: Callable[[int], None]) -> None:
        # Without a size fsspec asks for one, and takes any failure of that for a missing file.
        streamed = {"block_size": 0, "size": 1} if self._is_http else {}

        def ask() -> None:
            target.truncate(target.seek(0))
            with self._fs.open(path, **streamed) as file:
                while block := file.read(1 << 20):
                    with writing(self.name(path), tempfile.gettempdir(), "set TMPDIR"):
                        target.write(block)
                        target.flush()
                    advance(len(block))

        self._ask(path, ask)

    def make_folder(self, path: str) -> None:
        def ask() -> None:
            with contextlib.suppress(PermissionError):  # a key may allow files, but no buckets
                self._fs.makedirs(path, exist_ok=True)

        self._ask(path, ask)

    def upload(self, source: str, path: str) -> None:
        self._ask(path, lambda: self._fs.put_file(source, path))

    def move(self, path: str, target: str) -> None:
        """`target` must not exist."""

        def ask() -> None:
            try:
                self._fs.mv(path, target)
            except FileNotFoundError:
                if self._info(target) is None:  # or else only the answer to a try was lost
                    raise

        self._ask(target, ask)

    def remove(self, path: str) -> None:
        def ask() -> None:
            with contextlib.suppress(FileNotFoundError):
                self._fs.rm_file(path)

        self._ask(path, ask)

    @property
    def _fs(self) -> fsspec.AbstractFileSystem:
        if self._connection is None or self._connection[0] != os.getpid():
            self._connect()
        assert self._connection is not None
        return self._connection[1]

    def _connect(self) -> str:
        for protocol in re.findall(r"(?:^|::)([a-zA-Z][\w+.-]+)(?=://|::)", self._url):
            fsspec.get_filesystem_class(protocol)  # which makes its loggers
        hide(self._options)
        fs, root = fsspec.url_to_fs(self._url, **self._settings())
        self._connection = os.getpid(), fs
        return str(root)

    def _settings(self, query: str = "") -> Info:
        if not self._is_http:
            return self._options
        import aiohttp

        timeout = aiohttp.ClientTimeout(sock_connect=SILENCE, sock_read=SILENCE)
        defaults: dict[str, Mapping[str, object]] = {
            "client_kwargs": {"timeout": timeout, "read_bufsize": 1 << 22},
            "headers": {"Accept-Encoding": "identity"},  # or a range is one of the packed bytes
            "params": dict(parse_qsl(query[1:], keep_blank_values=True)),
        }
        return self._options | {
            name: dict(own, **cast(Info, self._options.get(name) or {}))
            for name, own in defaults.items()
        }

    def _split(self, path: str) -> tuple[str, str]:
        """The path itself, and its query. Outside HTTP, ? is a wildcard."""
        bare = path.partition("?")[0] if self._is_http else path
        return bare, path[len(bare) :]

    def _matches(self, path: str, pattern: str) -> bool:
        last = self._split(path)[0].rstrip("/").rpartition("/")[2]
        if self._is_http:
            last, pattern = unquote(last), unquote(pattern)
        return fnmatch.fnmatchcase(last, pattern)

    def _entries(self, folder: str) -> list[Info]:
        bare, query = self._split(folder)

        def ask() -> list[Info]:
            # fsspec would put the names of the files after the query.
            fs = type(self._fs)(**self._settings(query)) if query else self._fs
            fs.invalidate_cache()
            with contextlib.suppress(FileNotFoundError):
                return [*fs.ls(bare, detail=True)]
            return []

        return self._ask(folder, ask)

    def _info(self, path: str) -> Info | None:
        def ask() -> Info | None:
            self._fs.invalidate_cache()
            try:
                return dict(self._fs.info(path))
            except FileNotFoundError as error:  # which over HTTP stands for any failure
                if self._is_http and error.__cause__ and _status(error.__cause__) != 404:
                    raise error.__cause__ from None
                return None

        return self._ask(path, ask)

    def _ask(self, path: str, request: Callable[[], T]) -> T:
        """The error is raised outside the handler, since the original may hold secrets."""
        for pause in (*PAUSES, None):
            try:
                with _turn if _SERIAL.search(self._url) else contextlib.nullcontext():
                    return request()
            except FeedError:
                raise
            except Exception as error:
                cause = redacted(f"{type(error).__name__}: {error}", self._url, path)[:300]
                is_lasting, lacks_package = _is_lasting(error), isinstance(error, ImportError)
            name = without_secrets(path) if path == self._url else self.name(path)
            if lacks_package:
                raise BadValue(f"{name} needs a package that is missing ({cause}). Install it.")
            if is_lasting:
                raise BadValue(
                    f"{name} cannot be used ({cause}). Check the URL and storage_options."
                )
            if pause is not None:
                time.sleep(pause * random.SystemRandom().uniform(0.5, 1.5))
        raise HostUnreachable(
            f"{name} failed {len(PAUSES) + 1} times in a row ({cause}). Check the server and the "
            "network."
        )


class Remotes:
    """The stores of many URLs: one for each bucket, host or archive, and one for all of HTTP."""

    def __init__(self, options: Mapping[str, object]) -> None:
        self._options = options
        self._stores: dict[tuple[str, ...], Remote] = {}

    def split(self, url: str) -> tuple[Remote, str]:
        own, outer = _links(url)
        origin = () if _HTTP.match(url) else (*own.split("/")[: 1 if outer else 3], outer)
        store = self._stores.get(origin) or self._stores.setdefault(
            origin, Remote(url, self._options)
        )
        return store, store.path(url)

    def locate(self, url: str) -> File:
        return File(*self.split(url))

    def stamps(self, files: list[File]) -> list[Stamp | None]:
        found: dict[File, Stamp | None] = {}
        for store in self._stores.values():
            own = [file for file in files if file.store is store]
            found.update(zip(own, store.stamps([file.path for file in own]), strict=True))
        return [found[file] for file in files]


def _links(url: str) -> tuple[str, str]:
    """Of "zip://a.csv::s3://b/c.zip", the part before the archive's URL, and the rest."""
    start = url.index("://")
    inner, joint, outer = url[start:].partition("::")
    return (url, "") if _HTTP.match(url) else (url[:start] + inner, joint + outer)


def _stamp(info: Info) -> Stamp:
    """Where a server tells no version, no two stamps have one history."""
    version = next((str(info[key]) for key in (*_VERSIONS, *_TIMES) if info.get(key)), "")
    size = info["size"] if isinstance(info["size"], int) else None
    return Stamp(size, version, "" if version else uuid.uuid4().hex)


def _status(error: BaseException) -> int:
    status = getattr(error, "status", None)
    return status if isinstance(status, int) else 0


def _is_lasting(error: Exception) -> bool:
    if status := _status(error):
        return status < 500 and status not in (408, 429)
    return isinstance(error, _LASTING + _MISUSE) or "Credential" in type(error).__name__
