"""Several sources as one stream, which is what `interleave` makes of them if one is a stream.

Sources in fixed proportions are mixed without threads, so timing decides nothing. Other streams are
mixed as their items come, so that a slow one holds up no other.
"""

import copy
import heapq
import itertools
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace

from keras_sharedfeed.plan.mixing import quotas
from keras_sharedfeed.plan.order import Shard, key_of
from keras_sharedfeed.plan.randomness import leave_globals_alone
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.sources.source import (
    Division,
    Iteration,
    Location,
    Source,
    Stream,
    Traits,
)

_READ_AHEAD = 4  # So many items of each source are read ahead.


def _own_items(source: Source, iteration: Iteration) -> Iterator[object]:
    """Gives this shard's items, whether or not the source can divide itself."""
    index, count = iteration.shard if source.traits.division is Division.NONE else (0, 1)
    yield from itertools.islice(source.items(iteration), index, None, count)


def _counted(
    sources: Sequence[Source],
    iterations: Sequence[Iteration],
    weights: Sequence[float],
    totals: list[int],
) -> Iterator[object]:
    """Mixes indexed sources, which give `totals` items among all shards."""
    shard, streams = iterations[0].shard, [*map(_endless, sources, iterations)]
    for number in _turns([len(range(shard.index, n, shard.count)) for n in totals], weights):
        yield next(streams[number])


def _until_spent(
    sources: Sequence[Source],
    iterations: Sequence[Iteration],
    weights: Sequence[float],
    repeat: bool,
) -> Iterator[object]:
    """Mixes any sources, whose ends show only when they come."""
    streams, rounds = [*map(_own_items, sources, iterations)], [0] * len(sources)
    left = [-1] * len(sources)
    for number in _turns(left, weights):
        if not (taken := [*itertools.islice(streams[number], 1)]):
            rounds[number] += 1
            if all(rounds):
                return
            if repeat:
                streams[number] = _own_items(
                    sources[number], _round(iterations[number], rounds[number])
                )
                taken = [*itertools.islice(streams[number], 1)]
        if taken:
            yield taken[0]
        else:
            left[number] = 0


def _turns(left: list[int], weights: Sequence[float]) -> Iterator[int]:
    """Each goes to the source that is furthest behind its share, until none has any `left`."""
    due = sorted((0.5 / weight, number) for number, weight in enumerate(weights) if left[number])
    while due:
        time, number = heapq.heappop(due)
        left[number] -= 1
        yield number
        if left[number]:
            heapq.heappush(due, (time + 1 / weights[number], number))


def _endless(source: Source, iteration: Iteration) -> Iterator[object]:
    """The rounds are laid end to end, and a shard takes one item in `count`."""
    length, (place, count) = source.length() or 1, iteration.shard
    while True:
        round_, first = divmod(place, length)
        yield from source.items(_round(iteration, round_)._replace(shard=Shard(first, count)))
        place += len(range(first, length, count)) * count


def _round(iteration: Iteration, number: int) -> Iteration:
    return iteration._replace(key=key_of(iteration.key, "round", number)) if number else iteration


class _Reader:
    """A few items of one source, read ahead by a thread."""

    def __init__(self, items: Iterator[object], change: threading.Condition) -> None:
        self.ready: deque[object] = deque()
        self.ended = False
        self._error: BaseException | None = None
        self._change = change
        threading.Thread(target=self._read, args=[items], name="interleave", daemon=True).start()

    def take(self) -> list[object]:
        """Wait for the next item. The list is empty when the source is spent."""
        with self._change:
            self._change.wait_for(lambda: self.ready or self.ended)
            self._change.notify_all()
            if not self.ready and self._error is not None:
                raise self._error
            return [self.ready.popleft()] if self.ready else []

    def stop(self) -> None:
        with self._change:
            self.ended = True
            self._change.notify_all()

    def _read(self, items: Iterator[object]) -> None:
        leave_globals_alone()
        try:
            for item in items:
                item = copy.deepcopy(item)  # A generator may yield one buffer again and again.
                with self._change:
                    self.ready.append(item)
                    self._change.notify_all()
                    self._change.wait_for(lambda: len(self.ready) < _READ_AHEAD or self.ended)
                    if self.ended:
                        return
        except BaseException as error:
            self._error = error
        self.stop()


def _as_they_come(streams: list[Iterator[object]]) -> Iterator[object]:
    change = threading.Condition()
    readers = [_Reader(items, change) for items in streams]
    turns = deque(readers)
    try:
        while turns:
            with change:
                reader = change.wait_for(
                    lambda: next((t for t in turns if t.ready or t.ended), None)
                )
            assert reader is not None
            turns.remove(reader)
            for item in reader.take():
                turns.append(reader)
                yield item
    finally:
        for reader in readers:
            reader.stop()


class Interleaved(Stream):
    """Several sources as one stream, in which each has its share of the items."""

    def __init__(
        self, sources: Sequence[Source], weights: Sequence[float] | None, repeat: bool
    ) -> None:
        self.sources, self._weights, self._repeat = sources, weights, repeat
        self._shares = weights or [1] * len(sources)
        traits = [source.traits for source in sources]
        self._is_counted = all(t.is_indexed and not (t.has_hooks or t.is_mixed) for t in traits)
        portable = all(one.location is not Location.TRAINER for one in traits)
        # Timing decides an unweighted order, so it cannot be split by leaving out rows.
        each_shards = all(one.shards_itself or one.is_mixed for one in traits)
        division = Division.BY_PRODUCER if each_shards else Division.BY_WORKER
        live = any(one.is_live or one.has_live_part for one in traits)
        location = Location.ANYWHERE if portable else Location.TRAINER
        self.traits = Traits(division, location, has_live_part=live)

    def classes(self) -> Sequence[str]:
        return max((source.classes() for source in self.sources), key=len)

    def check(self, settings: Settings) -> None:
        needs_no_buffer = all(source.traits.is_indexed for source in self.sources)
        shuffle = None if needs_no_buffer and settings.shuffle else settings.shuffle
        super().check(replace(settings, shuffle=shuffle))

    def length(self) -> int | None:
        if self._repeat:
            return sum(self._totals()) if self._is_counted else None
        lengths = [source.length() for source in self.sources]
        return None if None in lengths else sum(filter(None, lengths))

    def given(self) -> object:
        return [source.given() for source in self.sources]

    def identity(self) -> dict[str, object]:
        weights = self._weights and [round(float(w / sum(self._weights)), 9) for w in self._weights]
        parts = [{"length": source.length(), **source.identity()} for source in self.sources]
        repeat = {"repeat": True} if self._repeat else {}
        return {"interleave": {"weights": weights, "sources": parts, **repeat}}

    def items(self, iteration: Iteration) -> Iterator[object]:
        sources, iteration = self.sources, iteration._replace(checkpoint=None)
        iterations = [iteration._replace(key=key_of(iteration.key, n)) for n in range(len(sources))]
        if self._is_counted:
            return _counted(sources, iterations, self._shares, self._totals())
        if self._weights is None and not self._repeat:
            return _as_they_come([*map(_own_items, sources, iterations)])
        return _until_spent(sources, iterations, self._shares, self._repeat)

    def _totals(self) -> list[int]:
        lengths = [source.length() or 0 for source in self.sources]
        return quotas(lengths, self._shares) if self._repeat else lengths
