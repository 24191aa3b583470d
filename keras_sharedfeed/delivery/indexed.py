"""Reads an indexed source. Its tasks are built in any order, and delivered in theirs."""

import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from keras_sharedfeed.batches.batch import Batch, Position
from keras_sharedfeed.delivery.migration import StreamedPass
from keras_sharedfeed.delivery.position import Item, PassEnd
from keras_sharedfeed.delivery.reader import Passes, Reader
from keras_sharedfeed.delivery.sampler import Sampler
from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.measure.counters import QueueFill
from keras_sharedfeed.plan.order import Rows
from keras_sharedfeed.plan.plan import ListedPlan, Plan, arranged, sampled
from keras_sharedfeed.plan.reading import Reading
from keras_sharedfeed.producers.jobs import IndexedJob
from keras_sharedfeed.producers.pool import Pool, Task
from keras_sharedfeed.producers.pools import Pools
from keras_sharedfeed.sources.hooks import EpochHooks
from keras_sharedfeed.sources.source import Indexed

_PLANS_KEPT = 8
_MANY = 1 << 20  # A list of more samples takes too much memory to keep several.


class IndexedPasses(Passes):
    """The passes over an indexed source. All of its readers share one pool."""

    samples: int

    def __init__(self, source: Indexed, pools: Pools) -> None:
        super().__init__(pools)
        self.source, settings = source, pools.settings
        self.samples = self._rows().pass_length
        self.parts = settings.shard.count if settings.whole_batches else 1
        self.published = -1  # This is the version of the user's objects that new jobs name.
        self.queues: weakref.WeakSet[TaskQueue] = weakref.WeakSet()
        self._pool: Pool | None = None
        self._source_length, self._identity = len(source), source.identity()
        self._parked: IndexedReader | None = None
        self._plans: dict[tuple[int, ...], Plan | ListedPlan] = {}
        self._streamed: StreamedPass | None = None
        self._sampler = None if settings.sampler is None else Sampler(settings)
        self._check_arrangement()
        if settings.drop_remainder and not (self._sampler or self.length(Reading(), 0)):
            raise BadValue(
                f"drop_remainder=True leaves no batch: there are {self.samples} samples and "
                f"batch_size is {settings.batch_size}. Lower batch_size, or keep the remainder."
            )

    @property
    def pool(self) -> Pool:
        if self._pool is None:
            self._refresh()
            self._pool, self.published = self.pools.start(self.pools.autotuner.policy.workers), -1
            if self.source.hooks:
                # A pool that takes no new source has started with this one, just as it is now.
                version = self._pool.publish(source=True, transforms=False)
                self.published = -1 if version is None else version
        return self._pool

    def publish(self, *, source: bool, transforms: bool = False) -> None:
        """Makes later jobs use the user's objects as they are now."""
        if self._pool is None:
            return
        version = self.pools.publish(self._pool, source=source, transforms=transforms)
        if version is None:
            self._restart()
        else:
            self.published = version

    def length(self, reading: Reading, pass_: int) -> int:
        settings = self.settings
        if (settings.balance or settings.buckets) and not settings.max_tokens:  # It needs no list.
            size = settings.batch_size or 1
            return reading.limited(settings.batches_in(self.samples, size, reading.every_sample))
        return reading.limited(len(self.plan(reading, pass_)))

    def plan(self, reading: Reading, pass_: int) -> Plan | ListedPlan:
        settings, every_sample = self.settings, reading.every_sample
        if self._streamed and self._is_streamed(pass_) and not reading.rewind:
            return self._streamed.plan
        key: tuple[int, ...] = pass_, every_sample
        if is_arranged := bool(settings.balance or settings.buckets):
            key += reading.shuffle, reading.seed
        elif self._sampler is None:  # The trainer needs only the plan's size, whatever its order.
            key = len(self.source), every_sample
        if key not in self._plans:
            kept = 1 if is_arranged and self.samples > _MANY else _PLANS_KEPT
            self._plans, rows = dict(list(self._plans.items())[-kept:]), self._rows()
            if self._sampler:
                drawn = self._sampler.draw(reading.seed, pass_, len(rows))
                self._plans[key] = sampled(rows, settings, drawn, every_sample)
            elif is_arranged:
                self._plans[key] = arranged(rows, settings, reading, pass_)
            else:
                self._plans[key] = Plan(rows, settings, reading._replace(shuffle=False), pass_)
        return self._plans[key]

    def reader(self, reading: Reading, start: Position) -> Reader:
        if self.source.hooks:
            return _HookedReader(self, reading, start, self.source.hooks)
        if (parked := self._parked) and (parked.reading, parked.position) == (reading, start):
            self._parked = None
            return parked
        self._drop_parked()
        return IndexedReader(self, reading, start)

    def preview(self, reading: Reading) -> Reader | None:
        """Keras looks at a batch before its callbacks have run, which is too early for hooks."""
        if not self.source.hooks:
            return None
        self.publish(source=True)
        return IndexedReader(self, reading._replace(ahead=False, limit=1), Position())

    def park(self, reader: "IndexedReader") -> bool:
        """Keeps a reader whose next pass is on its way for the next loop, if there is room."""
        has_room = not (self._parked or self.source.hooks)
        if has_room:
            self._parked = reader
        return has_room

    def catch_up(self, position: Position, *, large: bool) -> None:
        if self._sampler and self._sampler.has_changed(large=large or not position.batch):
            begun = position.pass_ if position.batch else None
            self._plans = {key: plan for key, plan in self._plans.items() if key[0] == begun}
            self._outdate()
        changes = self.pools.changes(large=large)
        if changes.interpreter:
            self._restart()
        if changes.source:
            self._refresh()
        if changes.source or changes.transforms:
            is_new = changes.source or bool(self.source.hooks)
            self.publish(source=is_new, transforms=changes.transforms)
        if any(changes) and not self.source.hooks:  # With hooks, nothing has been built ahead.
            self._outdate()

    def save(self, position: Position, *, epoch_done: bool) -> dict[str, Any]:
        if self.source.hooks:
            return self.source.hooks.save(position, epoch_done=epoch_done)
        generators = self._sampler and self._sampler.save(position.pass_)
        extras: dict[str, Any] = {"generators": generators} if generators else {}
        if self.source.traits.is_mixed:
            streamed = self._streamed if self._is_streamed(position.pass_) else None
            extras["streamed"] = streamed.parts if streamed else 0
        return extras

    def restore(self, position: Position, state: Mapping[str, Any], seed: int) -> None:
        if self.source.hooks:
            self.source.hooks.restore(state)
        if self._sampler:
            self._sampler.restore(seed, position.pass_, state.get("generators"))
        self._streamed = StreamedPass.of(state, self.source, self.settings)
        self._plans = {}
        self._drop_parked()

    def close(self) -> None:
        super().close()
        self._parked = None

    def _rows(self) -> Rows:
        return self.settings.rows or self.source.rows()

    def _is_streamed(self, pass_: int) -> bool:
        return self._streamed is not None and self._streamed.pass_ == pass_

    def _check_arrangement(self) -> None:
        balance, buckets, rows = self.settings.balance, self.settings.buckets, self._rows()
        if not (balance or self.settings.max_tokens):
            return
        indices, multiple = rows.indices(), self.settings.pad_to_multiple
        if balance:
            balance.check(indices)
        if buckets and buckets.max_tokens:
            buckets.check(indices, multiple, self.source.name)

    def _restart(self) -> None:
        pool, self._pool = self._pool, None
        self._drop_parked()
        self.pools.renew()
        if pool:
            self.pools.stop(pool)

    def _refresh(self) -> None:
        self.source.refresh()
        length, identity = len(self.source), self.source.identity()
        if (length, identity) == (self._source_length, self._identity) or self.source.hooks:
            return
        self.source.check(self.settings)
        if self.settings.rows is None:
            self.samples, self._plans = self.source.rows().pass_length, {}
        elif length < self._source_length or identity != self._identity:
            change = "shrunk" if length < self._source_length else "changed"
            raise BadValue(
                f"A split or a subset names samples by their places, but its source has {change} "
                f"from {self._source_length} to {length}. Make the dataset again."
            )
        self._source_length, self._identity = length, identity

    def _outdate(self) -> None:
        self.version += 1
        self._drop_parked()

    def _drop_parked(self) -> None:
        if parked := self._parked:
            self._parked = None
            parked.close(broken=True)


class TaskQueue:
    """The tasks that one reader has asked for, in the order of their batches."""

    def __init__(self, passes: IndexedPasses, reading: Reading) -> None:
        self.queued = 0  # So many batches were asked for, and have not been given.
        self._passes, self._reading, self._pool = passes, reading, passes.pool
        self.tasks: deque[Task] = deque()
        self._collected: deque[Batch] = deque()  # These are the rest of a task of several batches.
        self._error: BaseException | None = None  # This came after those.
        passes.queues.add(self)

    def follow_pool(self) -> bool:
        """If the pool has been replaced, forgets all tasks. The result is whether it has."""
        if self._pool is self._passes.pool:
            return False
        self.cancel()
        self._pool, self._error = self._passes.pool, None
        return True

    def plan_task(self, most: int, cheapest: int = 1) -> tuple[int, int]:
        """See `Autotuner.plan_task`."""
        if not (size := self._pool.size):
            return 1, 1
        queues, autotuner = self._passes.queues, self._passes.pools.autotuner
        others = sum(one.queued for one in queues if one is not self) if len(queues) > 1 else 0
        task_size, capacity = autotuner.plan_task(most, cheapest, size, others, self._reading.burst)
        self._pool.trim(capacity // task_size)
        return task_size, capacity

    def submit(self, position: Position, count: int) -> None:
        passes = self._passes
        job = IndexedJob(
            self._reading,
            position.pass_,
            position.batch,
            count,
            needs_spec=passes.needs_spec and not self.queued,
            source_version=passes.published,
            indices=passes.plan(self._reading, position.pass_).listed(position.batch, count),
            is_profiled=passes.pools.is_profiled,
        )
        self.tasks.append(self._pool.submit(job))
        self.queued += count

    def keep_only(self, positions: Sequence[Position]) -> None:
        """Makes it hold a task for each of these batches, in their order, and gives up others."""
        self.follow_pool()
        held, self.tasks, self.queued = [*self.tasks], deque(), 0
        for position in positions:
            if found := next((task for task in held if task.job[1:3] == position), None):
                held.remove(found)
                self.tasks.append(found)
                self.queued += 1
            else:
                self.submit(position, 1)
        self._pool.cancel(held)

    def fill(self, capacity: int, held: int) -> QueueFill:
        self._pool.poll()
        ready = len(self._collected) + held
        nbytes = ready * self._collected[0].nbytes if self._collected else 0
        for task in self.tasks:
            if task.done:
                ready += task.batches
                nbytes += task.nbytes
        return QueueFill(ready, nbytes, max(capacity, self.queued))

    def is_ready(self) -> bool:
        return bool(self._collected or (self.tasks and self.tasks[0].done))

    def pop(self) -> Batch | None:
        """Waits for the first batch. None says that the pool was replaced, and the tasks lost."""
        if not self._collected and self._error is None:
            if (outcome := self._passes.collect(self._pool, self.tasks[0], self._reading)) is None:
                return None
            self.tasks.popleft()
            self._collected, self._error = deque(outcome.batches), outcome.error
            del outcome
        if self._error is not None and not self._collected:
            try:
                raise self._error
            finally:
                self._error = None  # A reference cycle through this frame would keep the source.
        self.queued -= 1
        self._passes.accept(batch := self._collected.popleft())
        return batch

    def cancel(self) -> None:
        tasks, self.tasks, self._collected, self.queued = self.tasks, deque(), deque(), 0
        self._pool.cancel(tasks)


class IndexedReader(Reader):
    """Asks for the batches of pass after pass, as far ahead as the autotuner allows."""

    def __init__(self, passes: IndexedPasses, reading: Reading, start: Position) -> None:
        self.reading, self.position = reading, start
        self._passes, self._version = passes, passes.version
        self._queue = TaskQueue(passes, reading)
        self._capacity = 1
        self._rewind()

    def next(self, wanted: float, wait: bool) -> Item | None:
        (pass_, number), queue = self.position, self._queue
        if number >= (length := self._passes.length(self.reading, pass_)):
            self.position = self.reading.next_pass(self.position)
            return PassEnd(self.position)
        batch = None
        while batch is None:
            if queue.follow_pool() or not queue.queued:
                self._rewind()
                self._prefetch(max(wait, wanted))
            if not (wait or queue.is_ready()):
                return None
            batch = queue.pop()
        batch.after = self.reading.after(self.position, length)
        self.position = Position(pass_, number + 1)
        self._prefetch(wanted - 1)
        return batch

    def poll(self, wanted: float, held: int) -> None:
        self._prefetch(wanted)
        self.fill = self._queue.fill(self._capacity, held)

    def is_stale(self, position: Position) -> bool:
        return self._version != self._passes.version

    def close(self, *, broken: bool) -> None:
        is_at_start = self._queue.queued and not self.position.batch
        if broken or not (is_at_start and self._passes.park(self)):
            self._queue.cancel()

    def _rewind(self) -> None:
        """Makes the next task begin at `position`, unless the pass ends there."""
        is_in_pass = self.position.batch < self._passes.length(self.reading, self.position.pass_)
        self._to_ask = self.position if is_in_pass else None
        self._refill_at = 0  # No task fits while more batches than this are queued.

    def _prefetch(self, wanted: float) -> None:
        passes, reading, queue = self._passes, self.reading, self._queue
        if queue.follow_pool():
            self._rewind()
        most = passes.read_ahead(wanted)
        while self._to_ask and queue.queued <= self._refill_at and queue.queued < most:
            pass_, batch = self._to_ask
            try:
                plan = passes.plan(reading, pass_)
            except Exception:
                if pass_ == self.position.pass_:
                    raise
                self._to_ask = None  # The sampler fails again when its own pass begins.
                return
            length = reading.limited(len(plan))
            task_size, self._capacity = queue.plan_task(length, plan.block_batches)
            count = int(min(task_size, length - batch, most - queue.queued))
            if plan.block_batches > 1:
                count = min(count, plan.block_batches - batch % plan.block_batches)
            self._refill_at = max(0, self._capacity - count)
            if queue.queued > self._refill_at:
                return
            queue.submit(self._to_ask, count)
            after = reading.after(self._to_ask, length, count)
            may_go_on = after.batch or (reading.ahead and passes.pools.executor.has_copies)
            self._to_ask = after if may_go_on else None


class _HookedReader(Reader):
    """Reads a source that its hooks change between epochs. Nothing is built until they have run."""

    def __init__(
        self, passes: IndexedPasses, reading: Reading, start: Position, hooks: EpochHooks
    ) -> None:
        self.position, self._passes, self._reading = start, passes, reading._replace(ahead=False)
        self._hooks = hooks
        self._inner: IndexedReader | None = None  # It lasts from one run of the hooks to the next.

    def next(self, wanted: float, wait: bool) -> Item | None:
        if self._inner is None and wait:
            passes, shards = self._passes, self._passes.settings.shard.count
            self._hooks.begin(self._reading.seed, self._own_position(), sharded=shards > 1)
            passes.source.refresh()
            passes.source.check(passes.settings)
            passes.publish(source=True)
            self._inner = IndexedReader(passes, self._reading, self.position)
        if item := self._inner.next(wanted, wait) if self._inner else None:
            self.position = item.after
        if isinstance(item, PassEnd):
            self.close(broken=False)
        return item

    def poll(self, wanted: float, held: int) -> None:
        if self._inner:
            self._inner.poll(wanted, held)
        self.fill = self._inner.fill if self._inner else QueueFill(capacity=self.fill.capacity)

    def end_epoch(self) -> None:
        self.close(broken=False)
        self._hooks.end(self._own_position())
        self._passes.source.refresh()

    def close(self, *, broken: bool) -> None:
        if inner := self._inner:
            self._inner = None
            inner.close(broken=broken)

    def _own_position(self) -> Position | None:
        """A reading that rewinds has no place among the dataset's own passes."""
        return None if self._reading.rewind else self.position
