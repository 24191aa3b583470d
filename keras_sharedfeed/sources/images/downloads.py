"""Fetches the images of a list of URLs, a batch at a time."""

import threading

import xxhash

from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.sources.shared_list import Texts
from keras_sharedfeed.sources.storage.paths import Stores
from keras_sharedfeed.sources.storage.store import in_parallel


class Downloads:
    """The files of a list of URLs. Each thread holds those that it is about to decode."""

    def __init__(self, urls: list[str], stores: Stores) -> None:
        self._urls, self._stores, self.size = Texts(urls, str), stores, len(urls)
        self._held = _Held()
        self._versions: str | None = None
        # No producer process could fetch these, so they travel with the source.
        self._carried = dict(self._fetch(n) for n, url in enumerate(urls) if "memory://" in url)

    def item(self, index: int) -> str:
        """Its name."""
        return self._stores.locate(self._urls.item(index)).name

    def preload(self, indices: list[int]) -> None:
        wanted, held = dict.fromkeys(indices), self._held.files
        for index in held.keys() - wanted:  # These go before the new ones come.
            del held[index]
        held |= in_parallel(
            self._fetch, [n for n in wanted if n not in held and n not in self._carried]
        )

    def read(self, index: int) -> bytes:
        known = self._carried if index in self._carried else self._held.files
        if (data := known[index] if index in known else self._fetch(index)[1]) is None:
            raise FileNotFoundError(f"{self.item(index)} does not exist")
        return data

    def cached_from(self, is_lasting: bool) -> object:
        """For a cache that outlasts the run, the files' versions as they were at the first call."""
        if is_lasting and self._versions is None:
            versions = "".join(in_parallel(self._version, range(self.size)))
            self._versions = xxhash.xxh3_128_hexdigest(versions.encode())
        return self._versions if is_lasting else self._urls

    def _version(self, index: int) -> str:
        store, path = self._stores.split(self._urls.item(index))
        if (stamp := store.listed_stamp(path)) and not stamp.version:
            raise BadValue(
                "A cache with a path must notice when a file changes, but the server of "
                f"{store.name(path)} gives neither an ETag nor a time. Drop path, or download the "
                "files."
            )
        return repr((store.key(path), stamp))

    def _fetch(self, index: int) -> tuple[int, bytes | None]:
        store, path = self._stores.split(self._urls.item(index))
        return index, store.read_whole(path)


class _Held(threading.local):
    def __init__(self) -> None:
        self.files: dict[int, bytes | None] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Held, ()
