"""Reads a stream: one producer for each of its shards, which give their batches in turn."""

import itertools
from collections import deque
from dataclasses import dataclass, field

from keras_sharedfeed.batches.batch import Batch
from keras_sharedfeed.delivery.pipeline import Pipeline
from keras_sharedfeed.delivery.reader import Reader
from keras_sharedfeed.errors import warn
from keras_sharedfeed.measure.counters import QueueFill
from keras_sharedfeed.plan.order import Position
from keras_sharedfeed.plan.plan import ReadOptions
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.producers.jobs import Job, Task
from keras_sharedfeed.producers.pool import InlinePool, Pool, ThreadPool
from keras_sharedfeed.producers.processes.pool import ProcessPool
from keras_sharedfeed.producers.shared_pickle import SharedPickle, share_source
from keras_sharedfeed.producers.status import ProducerStatus
from keras_sharedfeed.producers.streams import StreamBuilder, lane_count
from keras_sharedfeed.sources.source import Location, Stream


class StreamPipeline(Pipeline[Stream]):
    def __init__(self, source: Stream, settings: Settings) -> None:
        self.lanes = lane_count(source, settings)
        super().__init__(source, settings, workers=0 if settings.workers == 0 else self.lanes)
        self.visits = itertools.count()
        self._idle: deque[Pool] = deque()
        self._parcels: list[SharedPickle] = []
        if (settings.workers or 0) > self.lanes:
            warn(
                f"workers={settings.workers} has no effect: this stream is read by one producer, "
                "or it would be duplicated. A generator function with a `shard` parameter runs "
                "in all of them."
            )

    def length(self, route: ReadOptions, pass_: int) -> int | None:
        items, settings = self.source.length(), self.settings
        if items is None or self.parts() > 1 or settings.max_age is not None:
            return None
        size = settings.batch_size or 1
        length = (
            items // size
            if settings.drop_remainder and not route.every_sample
            else -(-items // size)
        )
        return min(length, route.limit or length)

    def samples(self) -> int | None:
        return self.source.length()

    def parts(self) -> int:
        return self.lanes * self.settings.shard.count if self.source.traits.shards_itself else 1

    def hire(self) -> Pool:
        """A producer for one reader alone, so that two readers never share a generator."""
        source, settings = self.source, self.settings
        pool: Pool
        if self._idle:
            return self._idle.popleft()
        if settings.workers == 0:
            pool = InlinePool(
                lambda: StreamBuilder(source, settings, ProducerStatus()), new_each_pass=False
            )
        elif source.traits.location is Location.TRAINER:
            pool = ThreadPool(StreamBuilder(source, settings, ProducerStatus()), settings.timeout)
        else:
            self._parcels = self._parcels or [self.pack_settings(), share_source(source)]
            pool = ProcessPool(
                1,
                self.slots,
                self._parcels,
                self.counts,
                name=lambda index: f"item {index} of the stream",
                timeout=settings.timeout,
                can_rebuild=False,
            )
        self.pools.append(pool)
        return pool

    def dismiss(self, pool: Pool, *, broken: bool) -> None:
        if isinstance(pool, ProcessPool) and not broken and pool in self.pools:
            self._idle.append(pool)
        else:
            self.retire(pool)

    def close(self) -> None:
        super().close()
        self._idle.clear()
        self._parcels = []

    def _reader(self, route: ReadOptions, start: Position) -> Reader:
        return StreamReader(self, route, start)


@dataclass
class _Lane:
    number: int
    pool: Pool
    window: deque[Task] = field(default_factory=deque)

    def cancel(self) -> None:
        self.pool.cancel(self.window)
        self.window = deque()


class StreamReader(Reader):
    """A pass is begun only when it is asked for: calling a generator may have effects."""

    def __init__(self, pipeline: StreamPipeline, route: ReadOptions, start: Position) -> None:
        super().__init__(pipeline, route, start)
        self._stream = pipeline
        self._lanes = [_Lane(number, pipeline.hire()) for number in range(pipeline.lanes)]
        self._turns: deque[_Lane] = deque()  # the lanes that have not ended, the next one first
        self._visit = -1
        self._capacity = 1

    def _release(self) -> None:
        lanes, self._lanes = self._lanes, []
        for lane in lanes:
            lane.cancel()
            self._stream.dismiss(lane.pool, broken=self.broken)

    def pass_is_over(self) -> bool:
        if self._visit < 0 or self._peeked:
            return False
        with self._pipeline.lock:
            self._look()
        heads = [lane.window[0] for lane in self._turns]
        return all(task.done and task.result.ended for task in heads)

    def _look(self) -> None:
        if self._visit < 0:
            self._begin()
        self._refill()
        for lane in self._turns:
            lane.pool.poll()
        tasks = [task for lane in self._turns for task in lane.window if task.done]
        ready = sum(not task.result.ended for task in tasks) + len(self._peeked)
        # Near the end of a pass there are fewer batches left than places for them.
        capacity = max(1, self._capacity - sum(task.result.ended for task in tasks))
        self._level = QueueFill(ready, sum(task.nbytes for task in tasks), capacity)

    def _begin(self) -> None:
        self._visit, self._turns = next(self._stream.visits), deque(self._lanes)
        pass_, trained = self._cursor
        if trained and self._pipeline.settings.max_age is None:
            warn(f"Resuming a stream: its first {trained} batches are read again and passed over.")
            self._cursor = Position(pass_)
            while self._cursor.batch < trained and self._turns:
                self._pull()

    def _next(self) -> Batch | None:
        if self._visit < 0:
            self._begin()
        pass_, count = self._cursor
        if count != self.route.limit and (batch := self._pull()) is not None:
            return batch
        for lane in self._turns:
            lane.cancel()
        self._visit, self._cursor = -1, Position(0 if self.route.rewind else pass_ + 1)
        return None

    def _pull(self) -> Batch | None:
        while self._turns:
            self._refill()
            lane = self._turns[0]
            batches, error, _ = lane.pool.collect(lane.window[0], self.loans)
            lane.window.popleft()
            if error is not None:
                raise error
            if batches:
                self._cursor = Position(self._cursor.pass_, self._cursor.batch + 1)
                self._stream.autotuner.weigh(batches[0])
                self._turns.rotate(-1)
                self._refill()
                return batches[0]
            self._turns.popleft().cancel()
        return None

    def _refill(self) -> None:
        pipeline, route, turns = self._stream, self.route, self._turns
        settings, autotuner = pipeline.settings, pipeline.autotuner
        wanted = settings.capacity or autotuner.policy.depth
        unknown = len(turns) if settings.max_bytes is None else 1
        self._capacity = (
            1 if settings.workers == 0 else min(wanted, autotuner.affordable() or unknown)
        )
        needs_fields = settings.shard.count > 1 and self._blank is None
        # Places are dealt out in the order in which the lanes will be asked.
        for turn, lane in enumerate(turns):
            share = len(range(turn, self._capacity, len(turns)))
            while len(lane.window) < share:
                job = Job(self._cursor.pass_, lane.number, 1, route.shuffle, route.every_sample)
                lane.window.append(
                    Task(job._replace(source_version=self._visit, needs_fields=needs_fields))
                )
                lane.pool.submit(lane.window[-1])
