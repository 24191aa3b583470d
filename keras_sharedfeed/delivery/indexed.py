"""Reads an indexed source: a window of tasks, built in any order and delivered in theirs."""

import functools
import weakref
from collections import deque

from keras_sharedfeed.batches.batch import Batch, Position
from keras_sharedfeed.delivery.position import ReadOptions
from keras_sharedfeed.delivery.reader import Passes, Reader
from keras_sharedfeed.errors import BadValue, FeedError
from keras_sharedfeed.measure.counters import ProducerTotals, QueueFill
from keras_sharedfeed.plan.plan import Plan, SampledPlan
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.producers.jobs import IndexedJob
from keras_sharedfeed.producers.pool import Pool, Task
from keras_sharedfeed.sources.source import Indexed

_PLANS_KEPT = 8


class IndexedPasses(Passes):
    def __init__(self, source: Indexed, settings: Settings, counts: ProducerTotals) -> None:
        super().__init__(source, settings, counts, settings.workers)
        self.source = source
        self.windows: weakref.WeakSet[Window] = weakref.WeakSet()
        self.parked: IndexedReader | None = None  # at the start of a pass, its batches coming
        self._plans: dict[tuple[int, bool], Plan | SampledPlan] = {}
        self._first_length = len(settings.rows or source)
        if settings.sampler is None and not self.length(ReadOptions(), 0):
            raise BadValue(
                f"drop_remainder=True leaves no batch: there are {self.samples()} samples and "
                f"batch_size is {settings.batch_size}. Lower batch_size, or keep the remainder."
            )

    @functools.cached_property
    def pool(self) -> Pool:
        """All readers share one."""
        return self.pools.start(self.autotuner.policy.workers)

    def length(self, options: ReadOptions, pass_: int) -> int:
        return options.limited(len(self.plan(options, pass_)))

    def samples(self) -> int:
        return self._first_length

    def parts(self) -> int:
        return self.settings.shard.count if self.settings.whole_batches else 1

    def plan(self, options: ReadOptions, pass_: int) -> Plan | SampledPlan:
        settings, every_sample = self.settings, options.every_sample
        # Without a sampler the trainer needs only a plan's length, which no shuffle changes.
        key = (len(self.source) if settings.sampler is None else pass_), every_sample
        if key not in self._plans:
            rows = settings.rows or self.source.rows()
            self._plans = dict(list(self._plans.items())[-_PLANS_KEPT:])
            if settings.sampler is None:
                self._plans[key] = Plan(rows, settings, pass_, False, every_sample)
            else:
                self._plans[key] = SampledPlan(rows, settings, pass_, every_sample)
        return self._plans[key]

    def reader(self, options: ReadOptions, start: Position) -> Reader:
        if self.traits.has_hooks:
            return HookedReader(self, options, start)
        parked, self.parked = self.parked, None
        if parked is not None:
            if (parked.options, parked.position) == (options, start):
                return parked
            parked.window.cancel()
        return IndexedReader(self, options, start)


class Window:
    """The tasks that one reader has asked for, in the order of their batches."""

    def __init__(
        self, passes: IndexedPasses, options: ReadOptions, source_version: int = -1
    ) -> None:
        self.tasks: deque[Task] = deque()
        self.queued = 0  # batches that were asked for and have not been given
        self._passes, self._options, self._source_version = passes, options, source_version
        self._pool = passes.pool
        self._opened: deque[Batch] = deque()  # the rest of a task of several batches
        self._error: FeedError | None = None  # what came after those
        passes.windows.add(self)

    def room(self, span: int) -> int:
        """Batches that may be ready or being built, in tasks of `span`."""
        autotuner, windows = self._passes.autotuner, self._passes.windows
        if not self._pool.size:
            return 1
        others = sum(w.queued for w in windows if w is not self) if len(windows) > 1 else 0
        capacity = autotuner.capacity(span, others, at_first=self._pool.size)
        self._pool.trim(capacity // span)
        return capacity

    def submit(self, position: Position, count: int) -> Task:
        passes, options = self._passes, self._options
        indices = passes.plan(options, position.pass_).listed(position.batch)
        how = options.shuffle, options.every_sample, passes.needs_spec and not self.queued
        task = self._pool.submit(
            IndexedJob(*position, count, *how, self._source_version, False, indices)
        )
        self.tasks.append(task)
        self.queued += count
        return task

    def fill(self, capacity: int, peeked: int) -> QueueFill:
        self._pool.poll()
        ready = len(self._opened) + peeked
        nbytes = ready * self._opened[0].nbytes if self._opened else 0
        for task in self.tasks:
            if task.done:
                ready += task.batches
                nbytes += task.nbytes
        return QueueFill(ready, nbytes, max(capacity, self.queued))

    def pop(self, loans: int) -> Batch:
        """Wait for the first batch."""
        if not self._opened and self._error is None:
            batches, self._error = self.tasks[0].result(loans)
            self.tasks.popleft()
            self._opened.extend(batches)
        if self._error is not None and not self._opened:
            raise self._error
        self.queued -= 1
        return self._opened.popleft()

    def cancel(self) -> None:
        tasks, self.tasks, self._opened, self.queued = self.tasks, deque(), deque(), 0
        for task in tasks:
            task.cancel()


class IndexedReader(Reader):
    def __init__(
        self, passes: IndexedPasses, options: ReadOptions, start: Position, source_version: int = -1
    ) -> None:
        self.options, self.position = options, start
        self.window = Window(passes, options, source_version)
        self._passes = passes
        self._ahead: Position | None = start  # the next batch to ask for
        self._pass_ended = False
        self._capacity = 1
        self._refill_at = 0  # no task fits while more than this are queued

    def look(self, peeked: int) -> None:
        self.prefetch()
        self.fill = self.window.fill(self._capacity, peeked)

    def next(self, loans: int) -> Batch | None:
        if self._pass_ended:
            self._pass_ended = False
            return None
        if not self.window.queued:
            self._ahead = self.position
            self.prefetch()
        batch = self.window.pop(loans)
        length = self._passes.length(self.options, self.position.pass_)
        batch.after = self.position = self.options.after(self.position, length)
        self._pass_ended = self.position.batch == 0
        return batch

    def prefetch(self) -> None:
        passes, options, window = self._passes, self.options, self.window
        while self._ahead is not None and window.queued <= self._refill_at:
            pass_, batch = self._ahead
            plan, autotuner, size = passes.plan(options, pass_), passes.autotuner, passes.pool.size
            span = autotuner.wanted_span(plan.span) if passes.settings.sampler is None else 1
            self._capacity = capacity = window.room(span)
            autotuner.span = span = max(1, min(span, capacity // (size + 1)))
            length = options.limited(len(plan))
            count = min(span, length - batch)
            if plan.span > 1:
                count = min(count, plan.span - batch % plan.span)
            self._refill_at = max(0, capacity - count)
            if window.queued > self._refill_at:
                return
            window.submit(self._ahead, count)
            self._ahead = options.after(self._ahead, length, count)
            if self._ahead.batch == 0 and not (options.ahead and size):
                self._ahead = None

    def pass_is_over(self) -> bool:
        return self._pass_ended

    def close(self, *, broken: bool) -> None:
        if self.position.batch or broken or not self.window.tasks or self._passes.parked:
            self.window.cancel()
        else:
            self._pass_ended, self._passes.parked = False, self


class HookedReader(Reader):
    """For a source that changes between passes: nothing is built until its hooks have run."""

    def __init__(
        self,
        passes: IndexedPasses,
        options: ReadOptions,
        start: Position,
        *,
        runs_hooks: bool = True,
    ) -> None:
        self.position = start
        self._passes, self._options, self._runs_hooks = (
            passes,
            options._replace(ahead=False),
            runs_hooks,
        )
        self._pass: IndexedReader | None = None
        self._source_version = -1

    def preview(self) -> Reader:
        # Keras looks at a batch before its callbacks have run, too early to begin the pass.
        return HookedReader(
            self._passes, self._options._replace(limit=1), Position(), runs_hooks=False
        )

    def look(self, peeked: int) -> None:
        self.fill = QueueFill(capacity=self.fill.capacity)
        if self._pass:
            self._pass.look(peeked)
            self.fill = self._pass.fill

    def next(self, loans: int) -> Batch | None:
        passes = self._passes
        if self._pass is None:
            if self._runs_hooks:
                passes.source.begin_pass(passes.settings.key, self._options.own_pass(self.position))
            self._source_version = passes.pool.publish()
            self._pass = IndexedReader(passes, self._options, self.position, self._source_version)
        batch, self.position = self._pass.next(loans), self._pass.position
        if batch is None:
            self.close(broken=False)
            if self._runs_hooks:
                passes.source.end_pass()
        return batch

    def prefetch(self) -> None:
        if self._pass:
            self._pass.prefetch()

    def pass_is_over(self) -> bool:
        return self._pass is not None and self._pass.pass_is_over()

    def close(self, *, broken: bool) -> None:
        if self._pass:
            window, self._pass = self._pass.window, None
            self._passes.pool.withdraw(self._source_version, list(window.tasks))
            window.cancel()
