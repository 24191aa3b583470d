"""Spreads calls over a queue's hosts, carries on without those that die, and takes them back."""

import itertools
import math
import threading
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from keras_sharedfeed.batches.batch import Batch
from keras_sharedfeed.errors import FeedError, HostUnreachable, QueueFinished, warn
from keras_sharedfeed.measure.counters import QueueFill
from keras_sharedfeed.queues.endpoint import (
    GRACE_SECONDS,
    Endpoint,
    HostLost,
    HostSilent,
    Status,
    delete_command,
)

T = TypeVar("T")

_ALONE_SECONDS = 3600.0  # one wait on the only host
_SHARED_SECONDS = 0.05  # one wait on one of several
_RETRY_SECONDS = (0.05, 1.0)  # for a lost host, when there is no other and when there is
_NEWS_SECONDS = 5.0  # how long a call with no time-out hopes for a host that has just died
_SILENT_SECONDS = 60.0  # after which a host that does not answer counts as lost
_RETRY_COST = 0.05  # the most of its time that a client spends on one lost host of several


class _Outage(NamedTuple):
    reason: str
    tried: float = -math.inf  # when the latest attempt to connect ended
    cost: float = 0.0  # the seconds that it took


class Failover:
    def __init__(self, name: str, endpoints: list[Endpoint], connect_seconds: float) -> None:
        self.name, self.endpoints, self.connect_seconds = name, endpoints, connect_seconds
        self.lost = 0  # batches
        self.closed = False
        self._down = dict.fromkeys(endpoints, _Outage("not connected yet"))
        self._silent: dict[Endpoint, float] = {}  # since when
        self._written_off: dict[Endpoint, tuple[str | None, int]] = {}  # its life, and batches
        self._turns = itertools.count()
        self._lock = threading.Lock()

    def up(self) -> list[Endpoint]:
        """The hosts that are not lost, after another try at those that are due one."""
        if self.closed:
            raise FeedError(f"This end of the queue {self.name!r} is closed. Connect again.")
        if self._down:
            with self._lock:
                has_others = len(self._down) < len(self.endpoints)
                for endpoint, (_, tried, cost) in list(self._down.items()):
                    pause = max(_RETRY_SECONDS[has_others], has_others * cost / _RETRY_COST)
                    if time.perf_counter() - tried >= pause:
                        self._reopen(endpoint)
        return [endpoint for endpoint in self.endpoints if endpoint not in self._down]

    def await_any(self, seconds: float) -> list[Endpoint]:
        deadline = time.perf_counter() + seconds
        while not (up := self.up()):
            if time.perf_counter() >= deadline:
                raise self._unreachable()
            time.sleep(_RETRY_SECONDS[0])
        return up

    def first(self, call: Callable[[Endpoint, float], T | None], timeout: float | None) -> T | None:
        """The first result that any host gives in time. They take turns at being asked first."""
        deadline = time.perf_counter() + (math.inf if timeout is None else timeout)
        connect_seconds, may_wait = self.connect_seconds, len(self.endpoints) == 1
        while True:
            up = self.await_any(
                connect_seconds if timeout is None else deadline - time.perf_counter()
            )
            turn, spent = next(self._turns) % len(up), 0
            for endpoint in up[turn:] + up[:turn]:
                longest = _ALONE_SECONDS if len(self.endpoints) == 1 else _SHARED_SECONDS
                is_avoided = len(up) > 1 and endpoint in self._silent and not self.is_silent()
                seconds = min(deadline - time.perf_counter(), longest * may_wait * (not is_avoided))
                try:
                    for result in self._answer(call, endpoint, max(0.0, seconds)):
                        if result is not None:
                            return result
                except QueueFinished:
                    spent += 1
            if spent == len(up):
                raise QueueFinished(self._finished_message())
            if self._down.keys() & up:
                connect_seconds = min(connect_seconds, _NEWS_SECONDS)
            if spent:  # the others were down when it was finished
                self.each(lambda endpoint: None if endpoint.seen.finished else endpoint.finish())
            if time.perf_counter() >= deadline and self.await_any(0):
                return None
            if spent + len(self._silent) >= len(up):  # none of those calls has waited
                time.sleep(_RETRY_SECONDS[0])
            may_wait = True

    def each(self, call: Callable[[Endpoint], T]) -> list[T]:
        return [result for endpoint in self.up() for result in self._answer(call, endpoint)]

    def all_that_answer(self, call: Callable[[Endpoint], T]) -> list[T]:
        """Like `each`, but at least one must."""
        deadline = time.perf_counter() + min(self.connect_seconds, _NEWS_SECONDS)
        while not (results := self.each(call)):
            if self.is_silent() and time.perf_counter() >= deadline - GRACE_SECONDS:
                raise self._unreachable()
            self.await_any(deadline - time.perf_counter())
            time.sleep(_RETRY_SECONDS[0])
        return results

    def is_silent(self) -> bool:
        """Whether no host has answered its latest call."""
        return all(e in self._silent or e in self._down for e in self.endpoints)

    def explain(self) -> str:
        """Why hosts cannot be used."""
        reasons = {endpoint: outage.reason for endpoint, outage in self._down.copy().items()}
        reasons |= dict.fromkeys(self._silent.copy(), str(HostSilent()))
        listed = "; ".join(f"{endpoint.host}: {why}" for endpoint, why in reasons.items())
        return f"The queue {self.name!r} cannot be reached ({listed})."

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

    def _unreachable(self) -> HostUnreachable:
        return HostUnreachable(f"{self.explain()} Start its host, and calls will connect to it.")

    def _finished_message(self) -> str:
        message = f"The queue {self.name!r} is finished: it takes and gives no more batches."
        if addresses := [e.address for e in self.endpoints if e.address and e.seen.size]:
            command = delete_command(self.name, *addresses)
            return f"{message} If an earlier run has left it so, remove it with {command}."
        return message

    def _answer(self, call: Callable[..., T], endpoint: Endpoint, *seconds: float) -> list[T]:
        """The result of the call, in a list that is empty if the host is lost or silent."""
        asked = time.perf_counter()
        try:
            result = call(endpoint, *seconds)
        except HostLost as reason:
            self._lose(endpoint, reason)
        except HostSilent as reason:
            if (since := self._silent.setdefault(endpoint, asked)) == asked:
                warn(f"Queue {self.name!r} gets no answer from {endpoint.host}. Is it frozen?")
            elif asked - since > _SILENT_SECONDS:
                self._lose(endpoint, reason)
        except FeedError:
            self._silent.pop(endpoint, None)
            raise
        else:
            self._silent.pop(endpoint, None)
            return [result]
        return []

    def _reopen(self, endpoint: Endpoint) -> None:
        began = time.perf_counter()
        try:
            endpoint.open()
        except (HostLost, HostSilent) as reason:
            now = time.perf_counter()
            self._down[endpoint] = _Outage(str(reason), now, now - began)
        else:
            del self._down[endpoint]
            life, batches = self._written_off.pop(endpoint, (None, 0))
            self.lost -= batches * (life == endpoint.life)  # it has kept them after all

    def _lose(self, endpoint: Endpoint, reason: Exception) -> None:
        with self._lock:
            if endpoint in self._down or self.closed:
                return
            size = endpoint.seen.size
            self.lost += size
            self._written_off[endpoint] = endpoint.life, size
            self._silent.pop(endpoint, None)
            self._down[endpoint] = _Outage(str(reason))
        warn(f"Queue {self.name!r} has lost {endpoint.host} ({reason}), and about {size} batches.")
