"""Some parts of a file, fetched ahead for a parser that would ask bit by bit."""

import bisect
import io
import itertools
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import IO

_GAP_BYTES = 1 << 18  # that are cheaper to fetch than another request
_REQUEST_BYTES, _REQUESTS = 1 << 22, 8


def merged(spans: Iterable[range]) -> list[range]:
    found: list[range] = []
    for span in sorted(spans, key=lambda span: span.start):
        if found and span.start <= found[-1].stop + _GAP_BYTES:
            span = range(found[-1].start, max(span.stop, found.pop().stop))
        found.append(span)
    return found


def download(fetch: Callable[[int, int], bytes], spans: list[range], target: IO[bytes]) -> None:
    """In parallel."""
    parts = [s[n : n + _REQUEST_BYTES] for s in spans for n in range(0, len(s), _REQUEST_BYTES)]
    with ThreadPoolExecutor(_REQUESTS) as pool:
        for first in range(0, len(parts), _REQUESTS):
            some = parts[first : first + _REQUESTS]
            target.writelines(pool.map(lambda part: fetch(part.start, len(part)), some))


class Excerpt(io.RawIOBase):
    """It reads like the whole file, but has only `spans`, which lie end to end in `held`."""

    def __init__(self, spans: list[range], held: IO[bytes]) -> None:
        self._spans, self._held, self._at = spans, held, 0
        self._places = [*itertools.accumulate(map(len, spans), initial=0)]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._spans[-1].stop if self._spans else 0)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        number = bisect.bisect(self._spans, self._at, key=lambda span: span.start) - 1
        if number < 0 or self._at not in (span := self._spans[number]):
            return b""
        self._held.seek(self._places[number] + self._at - span.start)
        data = self._held.read(min(size, span.stop - self._at))
        self._at += len(data)
        return data
