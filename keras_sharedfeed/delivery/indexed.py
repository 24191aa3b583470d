"""Reads an indexed source: a window of tasks, built in any order and delivered in theirs."""

import weakref
from collections import deque

from keras_sharedfeed.batches.batch import Batch
from keras_sharedfeed.batches.slots import LOANS, STRIDE
from keras_sharedfeed.delivery.pipeline import Pipeline
from keras_sharedfeed.delivery.reader import Reader
from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.measure.counters import QueueFill
from keras_sharedfeed.plan.order import Position
from keras_sharedfeed.plan.plan import Plan, ReadOptions, SampledPlan
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.producers.indexed import IndexedBuilder
from keras_sharedfeed.producers.jobs import Job, Task
from keras_sharedfeed.producers.pool import InlinePool, Pool
from keras_sharedfeed.producers.processes.pool import ProcessPool
from keras_sharedfeed.producers.shared_pickle import SharedPickle, share_source
from keras_sharedfeed.producers.status import ProducerStatus
from keras_sharedfeed.sources.source import Indexed

_PLANS_KEPT = 8
_TASK_BYTES, _TASK_SECONDS = 1 << 26, 0.5  # at most, for a task of several batches


class IndexedPipeline(Pipeline[Indexed]):
    def __init__(self, source: Indexed, settings: Settings) -> None:
        super().__init__(source, settings, settings.workers)
        self.readers: weakref.WeakSet[IndexedReader] = weakref.WeakSet()
        self.parked: IndexedReader | None = None  # at the start of a pass, its batches coming
        self._plans: dict[tuple[int, bool], Plan] = {}
        self._editions: deque[tuple[int, list[Task]]] = deque()
        self._editions_made = 0
        self._first_length = len(settings.rows or source)
        if settings.sampler is None and not len(self.plan(ReadOptions(), 0)):
            raise BadValue(
                f"drop_remainder=True leaves no batch: there are {self.samples()} samples and "
                f"batch_size is {settings.batch_size}. Lower batch_size, or keep the remainder."
            )

    def samples(self) -> int | None:
        return self._first_length

    def parts(self) -> int:
        return self.settings.shard.count if self.settings.whole_batches else 1

    def length(self, route: ReadOptions, pass_: int) -> int:
        length = len(self.plan(route, pass_))
        return min(length, route.limit or length)

    def after(self, route: ReadOptions, position: Position, batches: int = 1) -> Position:
        pass_, batch = position
        if batch + batches < self.length(route, pass_):
            return Position(pass_, batch + batches)
        return Position(0 if route.rewind else pass_ + 1)

    def plan(self, route: ReadOptions, pass_: int) -> Plan:
        sampled = self.settings.sampler is not None
        # Without a sampler the trainer needs only a plan's length, which no shuffle changes.
        key = (pass_ if sampled else len(self.source)), route.every_sample
        if key not in self._plans:
            rows = self.settings.rows or self.source.rows()
            kind = SampledPlan if sampled else Plan
            self._plans = dict(list(self._plans.items())[-_PLANS_KEPT:])
            self._plans[key] = kind(rows, self.settings, pass_, route._replace(shuffle=False))
        return self._plans[key]

    def span(self, plan: Plan) -> int:
        """Batches that one task should hold."""
        autotuner = self.autotuner
        if not autotuner.largest or isinstance(plan, SampledPlan):
            return 1
        by_time = _TASK_SECONDS / max(autotuner.transform_seconds, 1e-9)
        wanted = plan.span if plan.span > 1 else autotuner.policy.span
        return max(1, min(wanted, _TASK_BYTES // autotuner.largest, int(by_time)))

    def capacity(self, span: int) -> int:
        """Batches that may be ready or being built."""
        wanted = self.settings.capacity or self.autotuner.policy.depth * span
        affordable = self.autotuner.affordable()
        if affordable is None:
            return min(wanted, self.pool.size) if self.settings.max_bytes is None else 1
        return min(wanted, affordable)

    @property
    def pool(self) -> Pool:
        if not self.pools:
            self.check_usable()
            self.pools.append(self._make_pool())
        return self.pools[0]

    def publish(self) -> int:
        """Ship the source as it is now. The result is a `Job.source_version`."""
        if self.settings.workers == 0:
            self._editions_made += 1
            return self._editions_made
        while self._editions and all(task.done for task in self._editions[0][1]):
            self.slots.discard(self._editions.popleft()[0])
        slot = self.slots.take(fresh=True)
        SharedPickle(self.source, "source", self.slots.file, slot * STRIDE)
        return slot

    def withdraw(self, source_version: int, users: list[Task]) -> None:
        """Free an source_version's memory once these tasks are done. Safe in a finalizer."""
        if self.settings.workers != 0:
            self._editions.append((source_version, users))

    def _make_pool(self) -> Pool:
        source, settings = self.source, self.settings
        if settings.workers == 0:
            return InlinePool(
                lambda: IndexedBuilder(source, settings, ProducerStatus()),
                new_each_pass=source.traits.has_hooks,
            )
        parcels = [
            self.pack_settings(),
            *([] if source.traits.has_hooks else [share_source(source)]),
        ]
        return ProcessPool(
            self.autotuner.policy.workers,
            self.slots,
            parcels,
            self.counts,
            name=source.name,
            timeout=settings.timeout,
            can_rebuild=True,
        )

    def _reader(self, route: ReadOptions, start: Position) -> Reader:
        reader, self.parked = self.parked, None
        if reader is not None and (reader.route, reader.position) == (route, start):
            return reader
        if reader is not None:
            reader.cancel()
        reader = (HookedReader if self.source.traits.has_hooks else IndexedReader)(
            self, route, start
        )
        self.readers.add(reader)
        return reader


class IndexedReader(Reader):
    def __init__(self, pipeline: IndexedPipeline, route: ReadOptions, start: Position) -> None:
        super().__init__(pipeline, route, start)
        self._indexed, self._pool = pipeline, pipeline.pool
        self._window: deque[Task] = deque()
        self._opened: deque[Batch] = deque()  # the rest of a task of several batches
        self._error: BaseException | None = None  # what came after those
        self._ahead: Position | None = start  # the next batch to ask for
        self._pass_ended = False
        self._source_version = -1
        self._capacity = 1
        self._refill_at = 0  # no task fits while more than this are `queued`
        self.queued = 0  # batches in the window, or opened

    def pass_is_over(self) -> bool:
        return self._pass_ended

    def _release(self) -> None:
        pipeline = self._indexed
        at_start = self._cursor.batch == 0 and not self._peeked
        if at_start and self._window and not self.broken and pipeline.parked is None:
            self._pass_ended, self._delivered, self._skipped = False, False, 0
            pipeline.parked = self
        elif pipeline.parked is not self:
            self.cancel()

    def cancel(self) -> None:
        self._pool.cancel(self._window)
        self._window, self._opened, self.queued = deque(), deque(), 0

    def _look(self) -> None:
        self._refill()
        self._pool.poll()
        ready = len(self._opened) + len(self._peeked)
        nbytes = ready * self._opened[0].nbytes if self._opened else 0
        for task in self._window:
            if task.done:
                ready += task.job.batches
                nbytes += task.nbytes
        self._level = QueueFill(ready, nbytes, max(self._capacity, self.queued))

    def _next(self) -> Batch | None:
        if self._pass_ended:
            self._pass_ended = False
            return None
        if not self._opened:
            self._open_task()
        batch = self._opened.popleft()
        self.queued -= 1
        self._cursor = self._indexed.after(self.route, self._cursor)
        self._pass_ended = self._cursor.batch == 0
        self._indexed.autotuner.weigh(batch)
        self._refill()
        return batch

    def _open_task(self) -> None:
        if self._error is None:
            if not self._window:
                self._ahead = self._cursor
                self._refill()
            outcome = self._pool.collect(self._window[0], self.loans)
            self._window.popleft()
            self._opened.extend(outcome.batches)
            self._error = outcome.error
        if self._error is not None and not self._opened:
            raise self._error

    def _may_cross_passes(self) -> bool:
        return self.route.ahead and self._pool.size > 0

    def _refill(self) -> None:
        pipeline, route = self._indexed, self.route
        while self._ahead is not None and self.queued <= self._refill_at:
            pass_, batch = self._ahead
            plan = pipeline.plan(route, pass_)
            span = pipeline.span(plan)
            self._capacity = capacity = self._room(span)
            pipeline.autotuner.span = span = max(1, min(span, capacity // (self._pool.size + 1)))
            count = min(span, pipeline.length(route, pass_) - batch)
            if plan.span > 1:
                count = min(count, plan.span - batch % plan.span)
            self._refill_at = max(0, capacity - count)
            if self.queued > self._refill_at:
                return
            self._submit(self._job(self._ahead, count), plan)
            self._ahead = pipeline.after(route, self._ahead, count)
            if self._ahead.batch == 0 and not self._may_cross_passes():
                self._ahead = None

    def _room(self, span: int) -> int:
        pipeline = self._indexed
        if not self._pool.size:
            return 1
        capacity = pipeline.capacity(span)
        if (
            len(pipeline.readers) > 1
            and (affordable := pipeline.autotuner.affordable()) is not None
        ):
            others = sum(reader.queued for reader in pipeline.readers if reader is not self)
            capacity = max(1, min(capacity, affordable - others))
        pipeline.slots.trim(keep=capacity // span + LOANS)
        return capacity

    def _job(self, position: Position, count: int) -> Job:
        needs_fields = self._pipeline.settings.shard.count > 1 and not (self._blank or self.queued)
        shuffle, strict = self.route.shuffle, self.route.every_sample
        return Job(*position, count, shuffle, strict, self._source_version, False, needs_fields)

    def _submit(self, job: Job, plan: Plan) -> None:
        task = Task(job, plan.whole(job.batch) if isinstance(plan, SampledPlan) else None)
        self._window.append(task)
        self.queued += job.batches
        self._pool.submit(task)


class HookedReader(IndexedReader):
    """For a source that changes between passes: nothing is built until its hooks have run."""

    def __init__(self, pipeline: IndexedPipeline, route: ReadOptions, start: Position) -> None:
        super().__init__(pipeline, route, start)
        self._ahead = None

    def peek(self) -> Batch | None:
        # Keras looks at a batch before its callbacks have run, too early to begin the pass.
        probe = IndexedReader(self._indexed, self.route._replace(ahead=False, limit=1), Position())
        with self._pipeline.lock:
            probe._source_version = self._indexed.publish()
            try:
                return probe.peek()
            finally:
                self._indexed.withdraw(probe._source_version, list(probe._window))
                probe.cancel()

    def _release(self) -> None:
        self._end_edition()
        self.cancel()

    def _may_cross_passes(self) -> bool:
        return False

    def _next(self) -> Batch | None:
        pipeline = self._indexed
        if self._pass_ended:
            self._end_edition()
            pipeline.source.end_pass()
        elif self._source_version < 0:
            own_pass = None if self.route.rewind else self._cursor.pass_
            pipeline.source.begin_pass(pipeline.settings.key, own_pass)
            self._source_version = pipeline.publish()
        return super()._next()

    def _end_edition(self) -> None:
        if self._source_version >= 0:
            self._indexed.withdraw(self._source_version, list(self._window))
            self._source_version = -1
