"""Files behind a URL, through fsspec, and on the Hugging Face Hub.

A request is tried again if its failure may pass, and its error is worded without any secret.
"""

import contextlib
import email.utils
import functools
import math
import os
import random
import re
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Mapping
from typing import IO, TYPE_CHECKING, Literal, TypeAlias, TypeVar, cast
from urllib.parse import parse_qsl, quote, unquote

import fsspec
import tenacity
from fsspec.utils import glob_translate

from keras_sharedfeed.errors import BadValue, FeedError, HostUnreachable, writing
from keras_sharedfeed.io.storage.ranges import Ranges
from keras_sharedfeed.io.storage.redaction import LOGIN, hide, redacted, without_secrets
from keras_sharedfeed.io.storage.store import Listing, Store, is_visible
from keras_sharedfeed.system.files import Stamp

if TYPE_CHECKING:
    from aiohttp import ClientResponse

T = TypeVar("T")

TRIES, FIRST_PAUSE = 8, 0.1  # Each pause is about twice as long as the one before.
_LONGEST_PAUSE = 600  # No pause lasts more seconds, whatever a server asks for.
_LASTING = (
    *(FeedError, FileNotFoundError, PermissionError, NotADirectoryError, IsADirectoryError),
    *(ImportError, TypeError, ValueError, NotImplementedError),
)

Info: TypeAlias = dict[str, object]

SILENCE = 30  # An HTTP server may send nothing for so many seconds.
# Cloud Storage's etag follows an object's metadata too, so its generation comes first.
_VERSIONS = "generation", "ETag", "etag", "md5Hash", "sha", "blob_id", "xet_hash", "Content-MD5"
_TIMES = "Last-Modified", "LastModified", "last_modified", "mtime", "modify", "updated", "created"
_HTTP = re.compile("https?://[^/]*")
_UNFIT_FOR_URLS = re.compile(r'[^!-~]|["<>]|%(?![0-9a-fA-F]{2})')
# These backends have one connection or one file position, which threads cannot share.
_SERIAL = re.compile(r"(?:^|::)(?:s?ftp|ssh|tar|memory)://")

_turn = threading.RLock()

HUB_URL = re.compile("hf://(?!buckets/)")


def _retried(request: Callable[[], T], name: Callable[[], str], *urls: str) -> T:
    """`name` gives the file's name for an error, and `urls` hold the secrets to leave out."""
    retrying = tenacity.Retrying(
        stop=tenacity.stop_after_attempt(TRIES),
        wait=_pause,
        retry=tenacity.retry_if_exception(_may_pass),
        reraise=True,
    )
    try:
        return retrying(request)
    except FeedError:
        raise
    except Exception as error:
        cause = redacted(f"{type(error).__name__}: {error}", *urls)[:300]
        may_pass, lacks_package = _may_pass(error), isinstance(error, ImportError)
    # These are raised outside the handler, since the original error may hold secrets.
    if may_pass:
        raise HostUnreachable(
            f"{name()} failed {TRIES} times in a row ({cause}). Check the server and the network."
        )
    if lacks_package:
        raise BadValue(f"{name()} needs a package that is missing ({cause}). Install it.")
    raise BadValue(
        f"{name()} cannot be used ({cause}). Check the URL, your access to it, and storage_options."
    )


def _status(error: BaseException) -> int:
    """Returns the HTTP status behind an error, or 0. Each service's client keeps it elsewhere."""
    if str(error).startswith("Forbidden: "):  # This is all that gcsfs tells.
        return 403
    holders = error, getattr(error, "response", None)
    found = (getattr(one, name, 0) for one in holders for name in ("status", "status_code", "code"))
    return next((code for code in found if isinstance(code, int) and 300 <= code < 600), 0)


def _may_pass(error: BaseException) -> bool:
    if code := _status(error):
        return code >= 500 or code in (408, 429)
    is_denied = re.search("Credential|Authentication|Certificate", type(error).__name__)
    return isinstance(error, Exception) and not (isinstance(error, _LASTING) or is_denied)


def _pause(state: tenacity.RetryCallState) -> float:
    """Tenacity's own jitter would draw from `random`, which producers seed for the user's code."""
    own = FIRST_PAUSE * 2.0 ** (state.attempt_number - 1) * random.SystemRandom().uniform(0.5, 1.5)
    error = state.outcome and state.outcome.exception()
    headers = getattr(getattr(error, "response", error), "headers", None) or {}
    asked = str(headers.get("Retry-After") or headers.get("RateLimit", "").partition("t=")[2])
    if seconds := re.match(r"\d+(?! )", asked):
        own += int(seconds[0])
    with contextlib.suppress(ValueError):
        own += max(0, email.utils.parsedate_to_datetime(asked).timestamp() - time.time())
    return min(own, _LONGEST_PAUSE)


class RemoteStore(Store):
    """The files behind the URLs of one origin, reached through fsspec."""

    is_remote, separator = True, "/"

    def __init__(self, url: str, options: Mapping[str, object]) -> None:
        self._url, self._options = url, dict(options)
        self._is_http = _HTTP.match(url) is not None
        self.is_shared = "memory://" not in url
        # It serves only the process that has this id.
        self._connection: tuple[int, fsspec.AbstractFileSystem] = 0, None
        self._listed: dict[str, Info] = {}
        root = self._ask(url, self._connect).rstrip("/")
        # The asynchronous backends are HTTP and the clouds' object stores.
        self._is_bucket = not self._is_http and getattr(self._fs, "fs", self._fs).async_impl
        # A backend's paths may lack the scheme, the host or the account. These put them back.
        own, self._outer = _links(url)
        whole = own.rstrip("/")
        shared = next(n for n in range(len(root), -1, -1) if whole.endswith(root[len(root) - n :]))
        self._url_start = whole[: len(whole) - shared] if root else own.removesuffix("/") + "/"
        self._path_start = root[: len(root) - shared]

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_connection": (0, None), "_listed": {}}

    def url(self, path: str) -> str:
        if "://" in path:
            return path
        return self._url_start + path.removeprefix(self._path_start) + self._outer

    def name(self, path: str) -> str:
        name = without_secrets(self.url(path))
        return unquote(name) if self._is_http else name

    def bare_name(self, path: str) -> str:
        return _links(self.name(path))[0].rstrip("/")

    def path(self, url: str) -> str:
        """Returns a URL's path. One of HTTP stays as it is, since a signature may cover it."""
        if host := _HTTP.match(url):
            return host[0] + _UNFIT_FOR_URLS.sub(lambda odd: quote(odd[0]), url[host.end() :])
        return str(fsspec.core.strip_protocol(_links(url)[0].rpartition("::")[2]))

    def key(self, path: str) -> str:
        """A new password leads to the same file. Another query may not."""
        return LOGIN.sub(lambda login: login[0].partition(":")[0], self.url(path))

    def kind(self, path: str) -> Literal["file", "folder"] | None:
        bare, _ = self._split(path)
        if "*" in bare or (info := self._info(path)) is None:
            return None
        self._listed[path] = info
        is_page = info.get("mimetype") == "text/html"
        if is_page and (bare.endswith("/") or any(self.listing(path))):
            return "folder"
        return "folder" if info["type"] == "directory" else "file"

    def glob(self, pattern: str) -> Listing:
        """fsspec's own silently leaves out a folder that it fails to list."""
        pattern, query = self._split(pattern)
        if not (magic := re.search(r"\*" if self._is_http else r"[*?[]", pattern)):
            return Listing([], [])
        cut = pattern.rfind("/", 0, magic.start()) + 1
        top, rest = pattern[:cut] + query, pattern[cut:].rstrip("/")
        found = self.walk(top, depth=math.inf if "**" in rest else rest.count("/") + 1)
        rest = re.sub(
            r"(?<=[^/])\*\*+|\*\*+(?=[^/])", "*", unquote(rest) if self._is_http else rest
        )
        fits, start = re.compile(glob_translate(rest)).match, len(self.bare_name(top))
        files, folders = (
            sorted((p for p in side if fits(self.bare_name(p)[start:].lstrip("/"))), key=self.name)
            for side in found
        )
        return Listing([] if pattern.endswith("/") else files, folders)

    def listing(self, folder: str) -> Listing:
        """Over HTTP, what it lists gets the folder's query, which may be its token."""
        bare, query = self._split(folder)
        # fsspec would put the names of the files after the query.
        fs = type(self._fs)(**self._settings(query)) if query else self._fs
        entries = self._fresh(folder, lambda: fs.ls(bare, detail=True))
        return self._sorted_out(folder, entries or [], lambda _: True)

    def walk(
        self, folder: str, keep: Callable[[str], bool] = is_visible, depth: float = math.inf
    ) -> Listing:
        """A bucket lists all keys below a folder at once, whatever they look like."""
        if depth == 1 or not self._is_bucket:
            return super().walk(folder, keep, depth)
        found = self._fresh(folder, lambda: self._fs.find(folder, withdirs=True, detail=True))
        return self._sorted_out(folder, (found or {}).values(), keep)

    def stamp(self, path: str) -> Stamp:
        if (stamp := _stamp(self._info(path))) is None:
            raise BadValue(f"{self.name(path)} does not exist. Check the URL.")
        return stamp

    def listed_stamp(self, path: str) -> Stamp | None:
        return _stamp(self._listed.get(path) or self._info(path))

    def read(self, path: str, offset: int, size: int) -> bytes:
        """A server may answer with less than the range that was asked for."""

        def ask() -> bytes:
            part = self._fetch(path, start=offset + len(data), end=offset + size)
            if not 0 < len(part) <= size - len(data):
                is_cut = (self.stamp(path).size or 0) < offset + size
                raise (ValueError if is_cut else OSError)(f"{len(part):,} bytes came for {size:,}")
            return part

        data = b""
        while len(data) < size:
            data += self._ask(path, ask)
        return data

    def read_whole(self, path: str) -> bytes | None:
        """Returns the file's bytes, or None if there is no such file."""
        return self._ask(path, lambda: _if_any(lambda: self._fetch(path)))

    def open(self, path: str, size: int | None) -> IO[bytes]:
        return Ranges(functools.partial(self.read, path), size or 0)  # type: ignore[return-value]

    def has_ranges(self, path: str, stamp: Stamp) -> bool:
        def ask() -> bool:
            with self._fs.open(path, block_size=1, cache_type="none", size=stamp.size) as file:
                try:
                    return bool(file.seek(1) and file.read(1))
                except ValueError:  # This is how fsspec says so, without fetching the whole.
                    return False

        # Without a version a change would go unseen, so the run gets a copy.
        is_fit = self.is_shared and bool(stamp.version and stamp.size)
        return is_fit and (not self._is_http or self._ask(path, ask))

    def download(self, path: str, target: str, advance: Callable[[int], None]) -> None:
        def ask() -> None:
            progress = fsspec.Callback()
            progress.relative_update = advance
            # With more than one request at a time, gcsfs first asks for the file's size.
            options = {"concurrency": 1} if self._url.startswith(("gs://", "gcs://")) else {}
            with writing(self.name(path), tempfile.gettempdir(), "set TMPDIR"):
                self._fs.get_file(path, target, callback=progress, **options)

        self._ask(path, ask)

    def make_folder(self, path: str) -> None:
        """A bucket needs no folders, and fsspec would create a mistyped bucket for them."""
        if not self._is_bucket:
            self._ask(path, lambda: self._fs.makedirs(path, exist_ok=True))

    def upload(self, source: str, path: str) -> None:
        self._ask(path, lambda: self._fs.put_file(source, path))

    def move(self, path: str, target: str) -> None:
        """`target` must not exist."""

        def ask() -> None:
            try:
                self._fs.mv(path, target)
            except FileNotFoundError:
                if self._info(target) is None:  # Otherwise only the answer to a try was lost.
                    raise

        self._ask(target, ask)

    def remove(self, path: str) -> None:
        self._ask(path, lambda: _if_any(lambda: self._fs.rm_file(path)))

    @property
    def _fs(self) -> fsspec.AbstractFileSystem:
        if self._connection[0] != os.getpid():
            self._connect()
        return self._connection[1]

    def _connect(self) -> str:
        for protocol in re.findall(r"(?:^|::)([a-zA-Z][\w+.-]+)(?=://|::)", self._url):
            fsspec.get_filesystem_class(protocol)  # This makes its loggers.
        hide(self._options)
        fs, root = fsspec.url_to_fs(self._url, **self._settings())
        self._connection = os.getpid(), fs
        return str(root)

    def _settings(self, query: str = "") -> Info:
        if not self._is_http:
            # With more than one request at a time, s3fs first asks for a file's size.
            is_s3 = self._url.startswith(("s3://", "s3a://"))
            return {"max_concurrency": 1, **self._options} if is_s3 else self._options
        import aiohttp

        client = {"read_bufsize": 1 << 22, "requote_redirect_url": False, "trust_env": True}
        timeout = aiohttp.ClientTimeout(sock_connect=SILENCE, sock_read=SILENCE)
        defaults: dict[str, Mapping[str, object]] = {
            "client_kwargs": {"timeout": timeout, **client},
            "headers": {"Accept-Encoding": "identity"},  # Otherwise a range is of packed bytes.
            "params": dict(parse_qsl(query[1:], keep_blank_values=True)),
        }
        given = self._options
        merged = {k: dict(own, **cast(Info, given.get(k) or {})) for k, own in defaults.items()}
        return {"encoded": True} | given | merged

    def _split(self, path: str) -> tuple[str, str]:
        """Returns the path itself, and its query. Outside HTTP, ? is a wildcard."""
        bare = path.partition("?")[0] if self._is_http else path
        return bare, path[len(bare) :]

    def _fetch(self, path: str, **span: int) -> bytes:
        if not (span and self._is_http):
            return bytes(self._fs.cat_file(path, **span))
        statuses = []

        async def note(reply: "ClientResponse") -> None:
            """aiohttp shows each reply to this hook. fsspec itself tells no status."""
            statuses.append(reply.status)

        data = self._fs.cat_file(path, raise_for_status=note, **span)
        return _checked_range(data, statuses[-1], **span)

    def _sorted_out(
        self, folder: str, entries: Iterable[Info], keep: Callable[[str], bool]
    ) -> Listing:
        """`keep` judges each name below `folder`. Marks of folders and a page's other links go."""
        (bare, query), found = self._split(folder), Listing([], [])
        for entry in entries:
            path, is_folder = str(entry["name"]), entry["type"] == "directory"
            if self._is_http:
                path = self.path(path.replace("/./", "/"))
            elif not is_folder:
                self._listed[path] = entry
            inner = path.strip("/").removeprefix(bare.strip("/")).strip("/")
            is_mark = inner.endswith("_$folder$") or (path.endswith("/") and not is_folder)
            is_own = inner not in ("", ".", "..") and not (
                self._is_http and re.search("[?#/]", inner)
            )
            if is_own and not is_mark and all(map(keep, filter(None, inner.split("/")))):
                found[is_folder].append(path + query)
        return found

    def _info(self, path: str) -> Info | None:
        return self._fresh(path, lambda: dict(self._fs.info(path)))

    def _fresh(self, path: str, question: Callable[[], T]) -> T | None:
        """Returns the server's answer, never one that fsspec has kept, or None if it is missing."""
        return self._ask(path, lambda: self._fs.invalidate_cache() or _if_any(question))

    def _ask(self, path: str, request: Callable[[], T]) -> T:
        name = without_secrets if path == self._url else self.name
        with _turn if _SERIAL.search(self._url) else contextlib.nullcontext():
            return _retried(request, functools.partial(name, path), self._url, path)


def origin(url: str) -> tuple[str, ...]:
    """What the URLs of one store have in common."""
    own, outer = _links(url)
    return () if _HTTP.match(url) else (*own.split("/")[: 1 if outer else 3], outer)


def _checked_range(data: bytes, status: int, start: int, end: int) -> bytes:
    """Any reply but 206 is the whole file or some other page, such as a proxy's."""
    if status != 206 and (start or len(data) != end):
        raise OSError(f"a range was answered with status {status} and {len(data):,} bytes")
    return data


def _if_any(request: Callable[[], T]) -> T | None:
    """Returns None if the file is not there. Over HTTP, fsspec's `info` calls any failure that."""
    try:
        return request()
    except Exception as error:
        is_missing = isinstance(error, FileNotFoundError)
        is_http = is_missing and _HTTP.match(str(error))
        cause = error.__cause__ if is_http and error.__cause__ else error
        if _status(cause) in (404, 410) or isinstance(cause, FileNotFoundError):
            return None
        raise cause from None


def _links(url: str) -> tuple[str, str]:
    """Splits "zip://a.csv::s3://b/c.zip" into the part before the archive's URL, and the rest."""
    start = url.index("://")
    inner, joint, outer = url[start:].partition("::")
    return (url, "") if _HTTP.match(url) else (url[:start] + inner, joint + outer)


def _stamp(info: Info | None) -> Stamp | None:
    """Where a server tells no version, no two stamps have one history."""
    if info is None:
        return None
    version = next((str(info[key]) for key in (*_VERSIONS, *_TIMES) if info.get(key)), "")
    # Cloud Storage tells the packed size of such an object, but sends it unpacked and whole.
    size = None if info.get("contentEncoding") == "gzip" else info["size"]
    history = 0 if version else uuid.uuid4().int
    return Stamp(size if isinstance(size, int) else None, version.strip('"'), history)


class HubStore(RemoteStore):
    """Repositories of the Hugging Face Hub, which limits the calls of its API.

    A reader keeps to the commit that it first saw. So each folder is listed once, no file can
    change, and fetching a range needs no call.
    """

    can_change = False

    def __init__(self, url: str, options: Mapping[str, object]) -> None:
        self._commits: dict[tuple[str, str, str], str] = {}
        super().__init__(url, {"skip_instance_cache": True, **options})
        self._is_bucket = True

    def _fresh(self, path: str, question: Callable[[], T]) -> T | None:
        """One thread asks at a time, so that the others find its listing."""
        with _turn:
            is_there = self._ask(path, lambda: _if_any(lambda: self._pinned_url(path)))
            return self._ask(path, lambda: _if_any(question)) if is_there else None

    def _fetch(self, path: str, **span: int) -> bytes:
        """The client's `cat_file` would list the folder, and read 5 MB beyond the range."""
        from huggingface_hub import utils

        headers = utils.build_hf_headers(token=self._fs.token)
        if span:
            headers["Range"] = f"bytes={span['start']}-{span['end'] - 1}"
        url = self._pinned_url(path)
        response = utils.get_session().get(url, headers=headers, timeout=SILENCE)
        utils.hf_raise_for_status(response)
        data = bytes(response.content)
        return _checked_range(data, response.status_code, **span) if span else data

    def _pinned_url(self, path: str) -> str:
        from huggingface_hub import HfApi, hf_hub_url

        with _turn:
            fs = self._fs
            at = fs.resolve_path(path)
            options = {"repo_type": at.repo_type, "revision": at.revision}
            if (key := (at.repo_id, at.repo_type, at.revision)) not in self._commits:
                info = HfApi(fs.endpoint, fs.token).repo_info(at.repo_id, **options)
                self._commits[key] = info.sha or at.revision
        options |= {"revision": self._commits[key], "endpoint": fs.endpoint}
        return str(hf_hub_url(at.repo_id, at.path_in_repo, **options))
