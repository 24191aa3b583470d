"""Images behind URLs: how they are listed, and how they are fetched."""

import os
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby
from typing import Literal

import xxhash

from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.sources.images.listing import HIDDEN_FILE, Listing, Run, is_named_as_image
from keras_sharedfeed.sources.shared_list import Texts
from keras_sharedfeed.sources.storage.paths import is_url, no_match
from keras_sharedfeed.sources.storage.remote import Remotes
from keras_sharedfeed.sources.storage.store import REQUESTS, File


class UrlListing(Listing):
    """Its paths are URLs, with their secrets."""

    def __init__(
        self, stores: Remotes, *, by_class: bool, only: Sequence[str] | None, is_labelled: bool
    ) -> None:
        super().__init__(by_class=by_class, only=only, is_labelled=is_labelled)
        self._stores, self._pool = stores, ThreadPoolExecutor(REQUESTS)
        self._kinds: dict[str, Literal["file", "folder"] | None] = {}
        self._listings: dict[str, Future[tuple[list[str], list[str]]]] = {}

    def runs(self, paths: str | list[str]) -> list[Run]:
        urls = [paths] if isinstance(paths, str) else paths
        if (local := next((url for url in urls if not is_url(url)), None)) is not None:
            raise BadValue(
                f"paths must be all URLs or all local, but has both {local!r} and URLs. Read them "
                "apart, and join them with sf.interleave."
            )
        try:
            unsure = [url for url in urls if not self._is_plain(url)]
            [*self._pool.map(self._kind, unsure)]
            return super().runs(paths)
        finally:
            self._pool.shutdown(cancel_futures=True)

    def _name(self, path: str) -> str:
        return self._stores.locate(path).name

    def _bare(self, path: str) -> str:
        store, inner = self._stores.split(path)
        return store.bare_name(inner)

    def _where(self) -> str:
        return ". Check the URL."

    def _no_match(self, path: str) -> BadValue:
        return no_match(self._stores.locate(path))

    def _depth(self, path: str) -> int:
        return self._bare(path).count("/")

    def _hidden(self, paths: list[str]) -> list[str]:
        return [path for path in paths if HIDDEN_FILE.search(self._bare(path))]

    def _absolute(self, path: str) -> str:
        return path

    def _kind(self, path: str) -> Literal["file", "folder"] | None:
        if path not in self._kinds:
            store, inner = self._stores.split(path)
            self._kinds[path] = store.kind(inner)
        return self._kinds[path]

    def _is_plain(self, path: str) -> bool:
        return is_named_as_image(bare := self._bare(path)) and not re.search(r"[*?[]", bare)

    def _is_file(self, path: str) -> bool:
        return self._is_plain(path) or self._kind(path) == "file"

    def _glob(self, pattern: str) -> list[str]:
        store, inner = self._stores.split(pattern)
        files, folders = ([*map(store.url, some)] for some in store.matches(inner))
        self._kinds |= dict.fromkeys(files, "file")
        self._kinds |= dict.fromkeys(folders, "folder")
        self._ask_for(folders if not files else [])
        return sorted(files + folders, key=self._bare)

    def _scan(self, folder: str) -> tuple[list[str], list[str]]:
        self._ask_for([folder])
        files, folders = self._listings[folder].result()
        self._ask_for(folders)
        return sorted(filter(self._is_image, files), key=self._bare), folders

    def _is_link(self, folder: str) -> bool:
        return False

    def _by_folder(self, files: Iterable[str]) -> Iterator[Run]:
        for folder, some in groupby(files, lambda file: os.path.dirname(self._bare(file))):
            yield Run(os.path.basename(folder), [*some])

    def _ask_for(self, folders: list[str]) -> None:
        """Ahead of their use. One that is never used cannot fail the listing."""

        def listing(folder: str) -> tuple[list[str], list[str]]:
            store, inner = self._stores.split(folder)
            files, below = store.listing(inner)
            return [*map(store.url, files)], [*map(store.url, below)]

        for folder in folders:
            if folder not in self._listings:
                self._listings[folder] = self._pool.submit(listing, folder)


class Downloads:
    """The files of a list of URLs. Each thread holds those that it is about to decode."""

    def __init__(self, urls: list[str], stores: Remotes) -> None:
        self._urls, self._length, self._stores = Texts(urls, str), len(urls), stores
        self._held = _Held()
        self._versions: str | None = None
        # No producer process could fetch these, so they travel with the source.
        local = (n for n, url in enumerate(urls) if "memory://" in url)
        self._carried = self._fetch([*local])

    def item(self, index: int) -> str:
        """Its name."""
        return self._file(index).name

    def preload(self, indices: list[int]) -> None:
        wanted, before = dict.fromkeys(indices), self._held.files
        self._held.files = kept = {index: before[index] for index in wanted if index in before}
        del before
        kept |= self._fetch([n for n in wanted if n not in kept and n not in self._carried])

    def read(self, index: int) -> bytes:
        known = self._carried if index in self._carried else self._held.files
        if (data := (known if index in known else self._fetch([index]))[index]) is None:
            raise FileNotFoundError(f"{self.item(index)} does not exist")
        return data

    def versions(self) -> str:
        """A digest of them, as they were at the first call."""
        if self._versions is None:
            files = [*map(self._file, range(self._length))]
            digest = xxhash.xxh3_128()
            for file, stamp in zip(files, self._stores.stamps(files), strict=True):
                if stamp is not None and not stamp.version:
                    raise BadValue(
                        "A cache with a path must notice when a file changes, but the server of "
                        f"{file.name} gives neither an ETag nor a time. Drop path, or download "
                        "the files."
                    )
                digest.update(repr((file.store.key(file.path), stamp)).encode())
            self._versions = digest.hexdigest()
        return self._versions

    def _file(self, index: int) -> File:
        return self._stores.locate(self._urls.item(index))

    def _fetch(self, indices: list[int]) -> dict[int, bytes | None]:
        def fetch(index: int) -> bytes | None:
            store, path = self._stores.split(self._urls.item(index))
            return store.read_whole(path)

        with ThreadPoolExecutor(REQUESTS) as pool:
            return dict(zip(indices, pool.map(fetch, indices), strict=True))


class _Held(threading.local):
    def __init__(self) -> None:
        self.files: dict[int, bytes | None] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Held, ()
