"""A remote file that can be read at any place, and parts of one that are fetched ahead."""

import bisect
import errno
import io
import itertools
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import IO, TYPE_CHECKING

from keras_sharedfeed.errors import FeedError

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_GAP_BYTES = 1 << 18  # So many are cheaper to fetch than another request.
_REQUEST_BYTES, _REQUESTS = 1 << 22, 8


class Ranges(io.RawIOBase):
    """Each read is one call of `fetch`, which takes an offset and a size.

    A failure is raised again at each `tell` and at the end of the `with` block, because a parser
    in between may take it for damage, and go on.
    """

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._fetch, self.size, self._at = fetch, size, 0
        self._failure: FeedError | None = None

    def __exit__(self, *_: object) -> None:
        self.close()
        self.tell()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if self._failure is not None:
            raise self._failure
        if (place := offset + (0, self._at, self.size)[whence]) < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._at = place
        return place

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer).cast("B")
        try:
            data = self._fetch(self.tell(), max(0, min(len(view), self.size - self._at)))
        except FeedError as error:
            self._failure = error
            raise
        view[: len(data)], self._at = data, self._at + len(data)
        return len(data)

    def readall(self) -> bytes:
        return self.read(max(0, self.size - self._at))

    def download(self, spans: list[range], target: IO[bytes]) -> None:
        """Writes them end to end, from parallel requests. `tell` follows, for a progress bar."""
        parts = [s[n : n + _REQUEST_BYTES] for s in spans for n in range(0, len(s), _REQUEST_BYTES)]
        with ThreadPoolExecutor(_REQUESTS) as pool:
            for first in range(0, len(parts), _REQUESTS):
                some, self._at = parts[first : first + _REQUESTS], parts[first].start
                target.writelines(pool.map(lambda part: self._fetch(part.start, len(part)), some))


def excerpt(spans: list[range], held: IO[bytes]) -> Ranges:
    """It reads like the whole file, but has only `spans`, which lie end to end in `held`."""
    places = [*itertools.accumulate(map(len, spans), initial=0)]

    def fetch(offset: int, size: int) -> bytes:
        number = bisect.bisect(spans, offset, key=lambda span: span.start) - 1
        if number < 0 or offset not in (span := spans[number]):
            return b""
        held.seek(places[number] + offset - span.start)
        return held.read(min(size, span.stop - offset))

    return Ranges(fetch, spans[-1].stop if spans else 0)


def merged(spans: Iterable[range]) -> list[range]:
    found: list[range] = []
    for span in sorted(spans, key=lambda span: span.start):
        if found and span.start <= found[-1].stop + _GAP_BYTES:
            span = range(found[-1].start, max(span.stop, found.pop().stop))
        found.append(span)
    return found
