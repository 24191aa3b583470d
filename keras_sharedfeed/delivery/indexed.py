"""Reads an indexed source: a window of tasks, built in any order and delivered in theirs."""

import weakref
from collections import deque
from collections.abc import Mapping
from typing import Any

from keras_sharedfeed.batches.batch import Batch, Position
from keras_sharedfeed.delivery.position import ReadOptions
from keras_sharedfeed.delivery.reader import Moved, Passes, Reader
from keras_sharedfeed.delivery.sampler import Sampler
from keras_sharedfeed.errors import BadValue, CannotLoad, Unpicklable
from keras_sharedfeed.measure.counters import ProducerTotals, QueueFill
from keras_sharedfeed.plan.plan import Plan, SampledPlan
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.producers import trial
from keras_sharedfeed.producers.jobs import Effect, IndexedJob, Outcome
from keras_sharedfeed.producers.pool import Pool, Task
from keras_sharedfeed.producers.pools import Pools
from keras_sharedfeed.sources.hooks import EpochHooks
from keras_sharedfeed.sources.source import Indexed

_PLANS_KEPT = 8


class IndexedPasses(Passes):
    def __init__(self, source: Indexed, settings: Settings, counts: ProducerTotals) -> None:
        super().__init__(Pools(source, settings, counts))
        self.source = source
        self.published = -1  # This is the version of the user's objects that new jobs name.
        self._pool: Pool | None = None
        self._source_length = len(source)
        self._is_untried = self._is_unread = True  # in producers: at all, and as last published
        self.windows: weakref.WeakSet[Window] = weakref.WeakSet()
        self.parked: IndexedReader | None = None  # at the start of a pass, its batches coming
        self._plans: dict[tuple[int, bool], Plan | SampledPlan] = {}
        self._sampler = None if settings.sampler is None else Sampler(settings)
        self.samples = len(settings.rows or source)
        self.parts = settings.shard.count if settings.whole_batches else 1
        if settings.sampler is None and not self.length(ReadOptions(), 0):
            raise BadValue(
                f"drop_remainder=True leaves no batch: there are {self.samples} samples and "
                f"batch_size is {settings.batch_size}. Lower batch_size, or keep the remainder."
            )

    @property
    def pool(self) -> Pool:
        """All readers share one."""
        if self._pool is None:
            self._refresh()
            self._pool, self.published = self.pools.start(self.autotuner.policy.workers), -1
            self._is_unread = True
            if self.source.hooks:
                self.publish(source=True)
        return self._pool

    def publish(self, *, source: bool, transforms: bool = False) -> None:
        """Makes later jobs use the user's objects as they are now."""
        if self._pool is None:
            return
        try:
            version = self._pool.publish(source=source, transforms=transforms)
        except Unpicklable:  # A new pool falls back to a thread, or raises this again.
            version = None
        if version is None:
            self.restart()
        else:
            self.published, self._is_unread = version, True

    def collect(self, pool: Pool, task: Task, loans: int) -> Outcome:
        """Raises `Moved` if the job shows that producer processes would get the batches wrong."""
        try:
            outcome = pool.collect(task, loans)
        except CannotLoad as error:
            outcome = Outcome([], error)
        if self.settings.executor is None and self.settings.runs_in == "processes":
            if reason := self._objection(task, outcome):
                self.move_to_thread(reason)
                self.restart()
                raise Moved
            self._is_untried = self._is_unread = False
        return outcome

    def _objection(self, task: Task, outcome: Outcome) -> str | None:
        if isinstance(outcome.error, CannotLoad):
            return str(outcome.error).partition("\n")[0]
        if outcome.effect is Effect.ORDER and not self._is_unread:
            raise trial.too_late()
        if outcome.effect is Effect.ORDER:
            return trial.DEPENDS_ON_ORDER
        is_due = self._is_untried and trial.is_on_trial(self.source, self.settings)
        assert isinstance(task.job, IndexedJob)
        return self.pools.compare_with_trainer(task.job, outcome) if is_due else None

    def restart(self) -> None:
        pool, self._pool = self._pool, None
        self._drop_parked()
        self.pools.renew()
        if pool:
            self.pools.stop(pool)

    def length(self, options: ReadOptions, pass_: int) -> int:
        return options.limited(len(self.plan(options, pass_)))

    def plan(self, options: ReadOptions, pass_: int) -> Plan | SampledPlan:
        settings, every_sample = self.settings, options.every_sample
        # Without a sampler the trainer needs only a plan's length, which no shuffle changes.
        key = (len(self.source) if settings.sampler is None else pass_), every_sample
        if key not in self._plans:
            rows = settings.rows or self.source.rows()
            self._plans = dict(list(self._plans.items())[-_PLANS_KEPT:])
            if self._sampler is None:
                self._plans[key] = Plan(rows, settings, pass_, False, every_sample)
            else:
                drawn = self._sampler.draw(pass_, len(rows))
                self._plans[key] = SampledPlan(rows, settings, drawn, every_sample)
        return self._plans[key]

    def reader(self, options: ReadOptions, start: Position) -> Reader:
        if self.source.hooks:
            return HookedReader(self, options, start, self.source.hooks)
        if (parked := self.parked) and (parked.options, parked.position) == (options, start):
            self.parked = None
            return parked
        self._drop_parked()
        return IndexedReader(self, options, start)

    def close(self) -> None:
        super().close()
        self.parked = None

    def catch_up(self, position: Position, *, large: bool) -> None:
        if self._sampler and self._sampler.has_changed(large=large or not position.batch):
            begun = position.pass_ if position.batch else None
            self._plans = {key: plan for key, plan in self._plans.items() if key[0] == begun}
            self._renew()
        changes = self.pools.changes(large=large)
        if changes.interpreter:
            self.restart()
        if changes.source:
            self._refresh()
        if changes.source or changes.transforms:
            is_new = changes.source or bool(self.source.hooks)
            self.publish(source=is_new, transforms=changes.transforms)
        if any(changes) and not self.source.hooks:  # With hooks, nothing has been built ahead.
            self._renew()

    def _refresh(self) -> None:
        self.source.refresh()
        if (length := len(self.source)) == self._source_length or self.source.hooks:
            return
        self.source.check(self.settings)
        if self.settings.rows is None:
            self.samples, self._plans = length, {}
        elif length < self._source_length:
            raise BadValue(
                f"A split or a subset names samples by their places, but its source has shrunk "
                f"from {self._source_length} to {length}. Make the dataset again."
            )
        self._source_length = length

    def _renew(self) -> None:
        self.version += 1
        self._drop_parked()

    def save(self, position: Position, *, epoch_done: bool) -> dict[str, Any]:
        if self.source.hooks:
            return self.source.hooks.save(position, epoch_done=epoch_done)
        generators = self._sampler and self._sampler.save(position.pass_)
        return {"generators": generators} if generators else {}

    def restore(self, position: Position, state: Mapping[str, Any]) -> None:
        if self.source.hooks:
            self.source.hooks.restore(state)
        if self._sampler:
            self._sampler.restore(position.pass_, state.get("generators"))
            self._plans = {}
            self._drop_parked()

    def _drop_parked(self) -> None:
        if parked := self.parked:
            self.parked = None
            parked.window.cancel()


class Window:
    """The tasks that one reader has asked for, in the order of their batches."""

    def __init__(self, passes: IndexedPasses, options: ReadOptions) -> None:
        self.tasks: deque[Task] = deque()
        self.queued = 0  # batches that were asked for and have not been given
        self._passes, self._options, self._pool = passes, options, passes.pool
        self._opened: deque[Batch] = deque()  # the rest of a task of several batches
        self._error: BaseException | None = None  # what came after those
        passes.windows.add(self)

    def follow_pool(self) -> bool:
        """If the pool has been replaced, forgets all tasks. The result is whether it has."""
        if self._pool is self._passes.pool:
            return False
        self.cancel()
        self._pool, self._error = self._passes.pool, None
        return True

    def room(self, span: int) -> int:
        """Batches that may be ready or being built, in tasks of `span`."""
        autotuner, windows = self._passes.autotuner, self._passes.windows
        if not self._pool.size:
            return 1
        others = sum(w.queued for w in windows if w is not self) if len(windows) > 1 else 0
        capacity = autotuner.capacity(span, others, at_first=self._pool.size)
        self._pool.trim(capacity // span)
        return capacity

    def submit(self, position: Position, count: int) -> None:
        passes, options = self._passes, self._options
        indices = passes.plan(options, position.pass_).listed(position.batch, count)
        how = options.shuffle, options.every_sample, passes.needs_spec and not self.queued
        job = IndexedJob(*position, count, *how, options.role, passes.published, False, indices)
        self.tasks.append(self._pool.submit(job))
        self.queued += count

    def fill(self, capacity: int, peeked: int) -> QueueFill:
        self._pool.poll()
        ready = len(self._opened) + peeked
        nbytes = ready * self._opened[0].nbytes if self._opened else 0
        for task in self.tasks:
            if task.done:
                ready += task.batches
                nbytes += task.nbytes
        return QueueFill(ready, nbytes, max(capacity, self.queued))

    def is_ready(self) -> bool:
        return bool(self._opened or (self.tasks and self.tasks[0].done))

    def pop(self, loans: int) -> Batch:
        """Wait for the first batch."""
        if not self._opened and self._error is None:
            collect = self._passes.collect
            batches, self._error, notices, *_ = collect(self._pool, self.tasks[0], loans)
            self.tasks.popleft()
            self._opened.extend(batches)
            self._passes.pools.tell(notices)
        if self._error is not None and not self._opened:
            try:
                raise self._error
            finally:
                self._error = None  # a cycle through this frame would keep the source
        self.queued -= 1
        return self._opened.popleft()

    def cancel(self) -> None:
        tasks, self.tasks, self._opened, self.queued = self.tasks, deque(), deque(), 0
        self._pool.cancel(tasks)


class IndexedReader(Reader):
    def __init__(self, passes: IndexedPasses, options: ReadOptions, start: Position) -> None:
        self.options, self.position = options, start
        self._passes, self.window = passes, Window(passes, options)
        self._ahead: Position | None = start  # the next batch to ask for
        self._pass_ended = False
        if start.batch >= passes.length(options, start.pass_):  # the source has shrunk
            self.position, self._ahead, self._pass_ended = options.next_pass(start), None, True
        self._capacity = 1
        self._refill_at = 0  # no task fits while more than this are queued

    def look(self, peeked: int) -> None:
        self.prefetch()
        self.fill = self.window.fill(self._capacity, peeked)

    def next(self, loans: int) -> Batch | None:
        if self._pass_ended:
            self._pass_ended = False
            return None
        if self.window.follow_pool() or not self.window.queued:
            self._ahead = self.position
            self._ask(max(1, self.wanted))
        batch = self.window.pop(loans)
        length = self._passes.length(self.options, self.position.pass_)
        batch.after = self.position = self.options.after(self.position, length)
        self._pass_ended = self.position.batch == 0
        return batch

    def is_ready(self) -> bool:
        return not self._pass_ended and self.window.is_ready()

    def prefetch(self) -> None:
        self._ask(self.wanted)

    def _ask(self, most: float) -> None:
        passes, options, window = self._passes, self.options, self.window
        if window.follow_pool():
            self._ahead, self._refill_at = None if self._pass_ended else self.position, 0
        while self._ahead is not None and window.queued <= self._refill_at and window.queued < most:
            pass_, batch = self._ahead
            try:
                plan = passes.plan(options, pass_)
            except Exception:
                if pass_ == self.position.pass_ and not self._pass_ended:
                    raise
                self._ahead = None  # The sampler fails again when its own pass begins.
                return
            autotuner, size = passes.autotuner, passes.pool.size
            length = options.limited(len(plan))
            span = autotuner.wanted_span(plan.span, length)
            self._capacity = capacity = window.room(span)
            autotuner.span = span = max(1, min(span, capacity // (size + 1)))
            count = int(min(span, length - batch, most - window.queued))
            if plan.span > 1:
                count = min(count, plan.span - batch % plan.span)
            self._refill_at = max(0, capacity - count)
            if window.queued > self._refill_at:
                return
            window.submit(self._ahead, count)
            self._ahead = options.after(self._ahead, length, count)
            if self._ahead.batch == 0 and not (
                options.ahead and passes.settings.runs_in == "processes"
            ):
                self._ahead = None

    def pass_is_over(self) -> bool:
        return self._pass_ended

    def close(self, *, broken: bool) -> None:
        passes, is_at_start = self._passes, self.window.tasks and not self.position.batch
        if is_at_start and not (broken or passes.parked or passes.traits.has_hooks):
            self._pass_ended, passes.parked = False, self
        else:
            self.window.cancel()


class HookedReader(Reader):
    """For a source that changes between epochs: nothing is built until its hooks have run."""

    def __init__(
        self, passes: IndexedPasses, options: ReadOptions, start: Position, hooks: EpochHooks
    ) -> None:
        self.position, self._passes, self._options = start, passes, options._replace(ahead=False)
        self._hooks = hooks
        self._pass: IndexedReader | None = None

    def preview(self) -> Reader:
        # Keras looks at a batch before its callbacks have run, too early to begin the pass.
        self._passes.publish(source=True)
        return IndexedReader(self._passes, self._options._replace(limit=1), Position())

    def look(self, peeked: int) -> None:
        if self._pass:
            self._pass.wanted = self.wanted
            self._pass.look(peeked)
        self.fill = self._pass.fill if self._pass else QueueFill(capacity=self.fill.capacity)

    def next(self, loans: int) -> Batch | None:
        if self._pass is None:
            settings, at = self._passes.settings, None if self._options.rewind else self.position
            self._hooks.begin(settings.key, at, sharded=settings.shard.count > 1)
            self._passes.source.refresh()
            self._passes.source.check(settings)
            self._passes.publish(source=True)
            self._pass = IndexedReader(self._passes, self._options, self.position)
        self._pass.wanted = self.wanted
        batch, self.position = self._pass.next(loans), self._pass.position
        if batch is None:
            self.close(broken=False)
            self._end_round()
        return batch

    def is_ready(self) -> bool:
        return self._pass is not None and self._pass.is_ready()

    def end_epoch(self) -> None:
        if not self.pass_is_over():
            self.close(broken=False)
        self._end_round(None if self._options.rewind else self.position)

    def _end_round(self, epoch_ended_at: Position | None = None) -> None:
        self._hooks.end(epoch_ended_at)
        self._passes.source.refresh()

    def prefetch(self) -> None:
        if self._pass:
            self._pass.wanted = self.wanted
            self._pass.prefetch()

    def pass_is_over(self) -> bool:
        return self._pass is not None and self._pass.pass_is_over()

    def close(self, *, broken: bool) -> None:
        if reader := self._pass:
            self._pass = None
            reader.close(broken=broken)
