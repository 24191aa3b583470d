"""Spreads calls over a queue's hosts, carries on without those that die, and takes them back."""

import itertools
import math
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from keras_sharedfeed.batches.batch import Batch
from keras_sharedfeed.errors import FeedError, HostUnreachable, QueueFinished, warn
from keras_sharedfeed.measure.counters import QueueFill
from keras_sharedfeed.queues.endpoint import Endpoint, HostLost, Status

T = TypeVar("T")

_ALONE_SECONDS = 3600.0  # one wait on the only host
_SHARED_SECONDS = 0.05  # one wait on one of several
_RETRY_SECONDS = (0.05, 1.0)  # for a lost host, when there is no other and when there is
_NEWS_SECONDS = 5.0  # how long a call with no time-out hopes for a host that has just died


class Failover:
    def __init__(self, name: str, endpoints: list[Endpoint], patience: float) -> None:
        self.name, self.endpoints, self.patience = name, endpoints, patience
        self.lost = 0  # batches
        self.closed = False
        self._down = dict.fromkeys(endpoints, (-math.inf, "not connected yet"))  # since when, why
        self._turns = itertools.count()
        self._lock = threading.Lock()

    def up(self) -> list[Endpoint]:
        """The hosts that answer, after another try at those that are due one."""
        if self.closed:
            raise FeedError(f"This end of the queue {self.name!r} is closed. Connect again.")
        if self._down:
            with self._lock:
                pause = _RETRY_SECONDS[len(self._down) < len(self.endpoints)]
                for endpoint, (tried, _) in list(self._down.items()):
                    if time.perf_counter() - tried >= pause:
                        self._reopen(endpoint)
        return [endpoint for endpoint in self.endpoints if endpoint not in self._down]

    def await_any(self, seconds: float) -> list[Endpoint]:
        deadline = time.perf_counter() + seconds
        while not (up := self.up()):
            if time.perf_counter() >= deadline:
                reasons = "; ".join(f"{e.host}: {why}" for e, (_, why) in self._down.copy().items())
                raise HostUnreachable(
                    f"The queue {self.name!r} cannot be reached ({reasons}). Start its host, "
                    "and calls will connect to it."
                )
            time.sleep(_RETRY_SECONDS[0])
        return up

    def first(self, call: Callable[[Endpoint, float], T | None], timeout: float | None) -> T | None:
        """The first result that any host gives in time. They take turns at being asked first."""
        deadline = time.perf_counter() + (math.inf if timeout is None else timeout)
        patience, may_wait = self.patience, len(self.endpoints) == 1
        while True:
            up = self.await_any(patience if timeout is None else deadline - time.perf_counter())
            turn, spent = next(self._turns) % len(up), 0
            for endpoint in up[turn:] + up[:turn]:
                longest = _ALONE_SECONDS if len(self.endpoints) == 1 else _SHARED_SECONDS
                seconds = max(0.0, min(deadline - time.perf_counter(), longest * may_wait))
                try:
                    if (result := call(endpoint, seconds)) is not None:
                        return result
                except HostLost as reason:
                    self._lose(endpoint, reason)
                    patience = min(patience, _NEWS_SECONDS)
                except QueueFinished:
                    spent += 1
            if spent == len(up):
                raise QueueFinished(
                    f"The queue {self.name!r} is finished: it takes and gives no more batches."
                )
            if spent:  # the others were down when it was finished
                self.each(lambda endpoint: None if endpoint.seen.finished else endpoint.finish())
            if time.perf_counter() >= deadline and self.await_any(0):
                return None
            may_wait = True

    def each(self, call: Callable[[Endpoint], T]) -> list[T]:
        results = []
        for endpoint in self.up():
            try:
                results.append(call(endpoint))
            except HostLost as reason:
                self._lose(endpoint, reason)
        return results

    def all_that_answer(self, call: Callable[[Endpoint], T]) -> list[T]:
        """Like `each`, but at least one must."""
        while not (results := self.each(call)):
            self.await_any(min(self.patience, _NEWS_SECONDS))
        return results

    def capacity(self) -> int:
        options = next((e.options for e in self.endpoints if e.options), None)
        return options.capacity * max(1, len(self.endpoints) - len(self._down)) if options else 0

    def take(self, timeout: float | None) -> tuple[Batch | None, QueueFill]:
        """A batch, and how full the queue was when it was first asked."""
        found: dict[Endpoint, Status] = {}

        def attempt(endpoint: Endpoint, seconds: float) -> Batch | None:
            batch, status = endpoint.get(seconds)
            found.setdefault(endpoint, status)
            return batch

        batch = self.first(attempt, timeout)
        levels = [found.get(endpoint, endpoint.seen)[:2] for endpoint in self.endpoints]
        size, nbytes = map(sum, zip(*levels, strict=True))
        return batch, QueueFill(size, nbytes, self.capacity())

    def close(self) -> None:
        self.closed = True
        for endpoint in self.endpoints:
            endpoint.close()

    def _reopen(self, endpoint: Endpoint) -> None:
        try:
            endpoint.open()
        except HostLost as reason:
            self._down[endpoint] = time.perf_counter(), str(reason)
        else:
            del self._down[endpoint]

    def _lose(self, endpoint: Endpoint, reason: HostLost) -> None:
        with self._lock:
            if endpoint in self._down or self.closed:
                return
            size = endpoint.seen.size
            self.lost += size
            self._down[endpoint] = -math.inf, str(reason)
        warn(f"Queue {self.name!r} has lost {endpoint.host} ({reason}), and about {size} batches.")
