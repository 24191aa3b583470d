"""Some parts of a remote file, fetched in parallel, for a parser that would ask bit by bit."""

import bisect
import io
import itertools
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import IO

_GAP_BYTES = 1 << 18  # that are cheaper to fetch than another request
_REQUEST_BYTES, _REQUESTS = 1 << 22, 8


class Excerpt(io.RawIOBase):
    """It reads like the whole file, but has only `spans`. If they are large, they go to disk."""

    def __init__(
        self, fetch: Callable[[int, int], bytes], spans: Iterable[tuple[int, int]]
    ) -> None:
        merged: list[range] = []
        for start, end in sorted(spans):
            if merged and start <= merged[-1].stop + _GAP_BYTES:
                last = merged.pop()
                start, end = last.start, max(end, last.stop)
            merged.append(range(start, end))
        self._spans, self._at = merged, 0
        self._places = [*itertools.accumulate(map(len, merged), initial=0)]
        parts = [
            s[n : n + _REQUEST_BYTES] for s in merged for n in range(0, len(s), _REQUEST_BYTES)
        ]
        self._held: IO[bytes] = io.BytesIO()
        if len(parts) == 1:
            self._held = io.BytesIO(fetch(parts[0].start, len(parts[0])))
            return
        if self._places[-1] > _REQUEST_BYTES:
            self._held = tempfile.TemporaryFile()  # noqa: SIM115
        with ThreadPoolExecutor(_REQUESTS) as pool:
            for first in range(0, len(parts), _REQUESTS):
                some = parts[first : first + _REQUESTS]
                self._held.writelines(pool.map(lambda part: fetch(part.start, len(part)), some))

    def close(self) -> None:
        self._held.close()
        super().close()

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
