"""Reads a stream: one producer for each of its shards, which give their batches in turn."""

import itertools
import weakref
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

from keras_sharedfeed.batches.batch import Batch, Position
from keras_sharedfeed.delivery.position import ReadOptions, is_replayed
from keras_sharedfeed.delivery.reader import Moved, Passes, Reader
from keras_sharedfeed.delivery.replay import Replay
from keras_sharedfeed.errors import CannotLoad, FeedError, warn
from keras_sharedfeed.measure.counters import ProducerTotals, QueueFill
from keras_sharedfeed.plan.randomness import PassStarts, Randomness
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.producers import trial
from keras_sharedfeed.producers.jobs import SEED_ANEW, Effect, StreamJob
from keras_sharedfeed.producers.pool import Pool, Task
from keras_sharedfeed.producers.pools import Pools
from keras_sharedfeed.producers.streams import lane_count
from keras_sharedfeed.sources.source import Division, Stream

_in_training: "weakref.WeakSet[StreamPasses]" = weakref.WeakSet()


class StreamPasses(Passes):
    def __init__(self, source: Stream, settings: Settings, counts: ProducerTotals) -> None:
        self.lanes = lane_count(source.traits, settings)
        self.backlog = source.backlog(settings, counts)
        super().__init__(Pools(self.backlog or source, settings, counts))
        is_cut = source.traits.shards_itself and not source.traits.is_live
        self.parts = self.lanes * settings.shard.count if is_cut else 1
        self.samples, self.visits = source.length(), itertools.count()
        self.starts = PassStarts()  # of the generators that the stream holds
        if is_replayed(source.traits, settings) and not source.traits.has_live_part:
            self.replay = Replay(settings.shard)
        self.resumed_pass: int | None = None
        self._idle: deque[Pool] = deque()
        self.is_unread = True  # The present producers have delivered nothing.
        is_divided = source.traits.division is Division.BY_PRODUCER
        if (settings.workers or 0) > self.lanes and not is_divided:
            warn(
                f"workers={settings.workers} has no effect: this stream is read by one producer, "
                "or it would be duplicated. A generator function with a `shard` parameter runs "
                "in all of them."
            )
        elif (settings.workers or 0) > self.lanes and source.traits.pieces:
            warn(
                f"workers={settings.workers} is more than this stream can use: it has only "
                f"{source.traits.pieces} files or shards to divide. Write it in more of them."
            )

    def length(self, options: ReadOptions, pass_: int) -> int | None:
        is_cut = self.parts > 1 and not (options.every_sample and self.traits.has_order)
        if self.samples is None or is_cut or self.settings.age_limit(options.every_sample):
            return None
        size = self.settings.batch_size or 1
        return options.limited(self.settings.batches_in(self.samples, size, options.every_sample))

    def reader(self, options: ReadOptions, start: Position) -> Reader:
        if not options.role:
            _in_training.add(self)
        return StreamReader(self, options, start)

    def shares_generators(self) -> bool:
        """Whether its producers have copies of generators that training draws from too."""
        own = self._generators() if self.settings.runs_in == "processes" else set()
        return any(own & other._generators() for other in _in_training)  # noqa: SLF001

    def _generators(self) -> set[int]:
        held = Randomness.held_by(self.pools.source.user_code())
        return {id(generator.target) for _, generator in held.numbered}

    def close(self) -> None:
        super().close()
        if self.backlog and self.pools.closed:  # A forked child leaves them to its parent.
            self.backlog.close(peeked=any(self.peeked))

    def catch_up(self, position: Position, *, large: bool) -> None:
        # An import may add to the environment, which is no reason to read a pass again.
        changes = self.pools.changes(large=large)
        if not (
            changes.source or changes.transforms or (changes.interpreter and not position.batch)
        ):
            return
        if self.settings.runs_in != "processes":
            # Any other stream might lose the batch that Keras has looked at, if it began again.
            self.version += self.traits.is_mutable and not position.batch
            return
        self.restart()
        if position.pass_ in self.starts:  # New producers go on with the old ones' generators.
            self.resumed_pass = position.pass_
        if position.batch and self.may_move():  # Or each such change would read the pass again.
            self.move_to_thread("The stream or a transform has changed in the middle of a pass")
        self.version += 1

    def restart(self) -> None:
        self.is_unread = True
        self.pools.renew()
        while self._idle:
            self.pools.stop(self._idle.pop())

    def may_move(self) -> bool:
        """Whether one thread would give the same parts of the stream as the producers do."""
        return self.settings.executor is None and self.parts == 1

    def save(self, position: Position, *, epoch_done: bool) -> dict[str, Any]:
        digest = self.replay and self.replay.save(position)
        parts = {"generators": self.starts.get(position.pass_), "digest": digest}
        return {key: part for key, part in parts.items() if part}

    def restore(self, position: Position, state: Mapping[str, Any]) -> None:
        self.starts = PassStarts({position.pass_: state.get("generators", "")})
        self.resumed_pass = position.pass_
        if self.replay:
            self.replay.restore(position, state.get("digest", ()))

    def acquire(self) -> Pool:
        """A producer for one reader alone, so that two readers never share a generator."""
        return self._idle.popleft() if self._idle else self.pools.start(1)

    def release(self, pool: Pool, *, broken: bool) -> None:
        if pool.is_reusable and not broken:
            self._idle.append(pool)
        else:
            self.pools.stop(pool)


@dataclass
class _Lane:
    number: int
    pool: Pool
    tasks: deque[Task] = field(default_factory=deque)

    def cancel(self) -> None:
        self.pool.cancel(self.tasks)
        self.tasks = deque()


class StreamReader(Reader):
    """A pass is begun only when it is asked for: calling a generator may have effects."""

    def __init__(self, passes: StreamPasses, options: ReadOptions, start: Position) -> None:
        self.position = start
        self._passes, self._options, self._backlog = passes, options, passes.backlog
        self._lanes = [_Lane(number, passes.acquire()) for number in range(passes.lanes)]
        self._turns: deque[_Lane] = deque()  # the lanes that have not ended, the next one first
        self._visit: int | None = None
        self._capacity = 1

    def look(self, peeked: int) -> None:
        self.prefetch()
        for lane in self._turns:
            lane.pool.poll()
        tasks = [task for lane in self._turns for task in lane.tasks if task.done]
        ended = sum(task.ended for task in tasks)
        # Near the end of a pass there are fewer batches left than places for them.
        ready, capacity = len(tasks) - ended + peeked, max(1, self._capacity - ended)
        own = QueueFill(ready, sum(task.nbytes for task in tasks), capacity)
        self.fill = self._backlog.fill if self._backlog else own

    def next(self, loans: int) -> Batch | None:
        self._ask(max(1, self.wanted))
        while self._turns and self.position.batch != self._options.limit:
            if batch := self._collect(self._turns[0], loans):
                batch.after = self.position = self._options.after(self.position)
                if self._passes.replay and not self._options.rewind:
                    self._passes.replay.note(batch)
                self._turns.rotate(-1)
                return batch
            self._turns.popleft().cancel()
            self._ask(max(1, self.wanted))
        for lane in self._turns:
            lane.cancel()
        self._visit, self.position = None, self._options.next_pass(self.position)
        return None

    def is_ready(self) -> bool:
        """Never on a live queue: a batch taken early is lost to others if training stops."""
        if self._backlog or not self._turns or self.position.batch == self._options.limit:
            return False
        tasks = self._turns[0].tasks
        return bool(tasks) and tasks[0].done and not tasks[0].ended

    def prefetch(self) -> None:
        if self.wanted > 0:
            self._ask(self.wanted)

    def _ask(self, most: float) -> None:
        passes, options = self._passes, self._options
        generators = None  # for a visit's first job
        if self._visit is None:
            self._visit, self._turns = next(passes.visits), deque(self._lanes)
            if self.position.pass_ == passes.resumed_pass and not options.rewind:
                generators = passes.starts.get(self.position.pass_)
            elif options.role and passes.shares_generators():
                generators = SEED_ANEW
        turns = self._turns
        has_producers = any(lane.pool.size for lane in turns)
        self._capacity = passes.autotuner.capacity(at_first=len(turns)) if has_producers else 1
        # Most streams cannot go on from where they stand, and start again.
        first = self.position.batch if self._backlog or passes.traits.can_seek else 0
        how = options.shuffle, options.every_sample, passes.needs_spec, options.epoch_steps or 0
        places = int(min(self._capacity, most))
        # Places are dealt out in the order in which the lanes will be asked.
        for turn, lane in enumerate(turns):
            while len(lane.tasks) < len(range(turn, places, len(turns))):
                job = StreamJob(
                    self.position.pass_,
                    lane.number,
                    self._visit,
                    first,
                    *how,
                    options.role,
                    generators,
                )
                lane.tasks.append(lane.pool.submit(job))
                generators = None

    def pass_is_over(self) -> bool:
        if self._visit is None:
            return False
        self.look(0)
        return all(lane.tasks and lane.tasks[0].ended for lane in self._turns)

    def is_spent(self) -> bool:
        return self._backlog is not None and self._backlog.is_spent()

    def close(self, *, broken: bool) -> None:
        lanes, self._lanes = self._lanes, []
        for lane in lanes:
            lane.cancel()
            self._passes.release(lane.pool, broken=broken)

    def _collect(self, lane: _Lane, loans: int) -> Batch | None:
        if backlog := self._backlog:
            # Here and not in the job: waiting for other programs is no cost of building.
            made, self.fill = backlog.wait(self._options.every_sample), backlog.fill
        passes = self._passes
        try:
            batches, error, notices, generators, effect = lane.pool.collect(lane.tasks[0], loans)
        except CannotLoad as refusal:
            self._move_to_thread(str(refusal).partition("\n")[0], refusal)
        if effect is Effect.ORDER:
            self._move_to_thread(trial.DEPENDS_ON_ORDER, trial.too_late())
        passes.is_unread = False
        lane.tasks.popleft()
        self._passes.pools.tell(notices)
        if generators and not (self._options.rewind or error):
            self._passes.starts.note(self.position.pass_ + (not batches), generators)
        if error is not None:
            try:
                raise error
            finally:
                del error  # a cycle through this frame would keep the caller's batch
        if batches and backlog:
            batches[0].finished = made
        return batches[0] if batches else None

    def _move_to_thread(self, reason: str, refusal: FeedError) -> NoReturn:
        passes = self._passes
        if not (passes.may_move() and passes.is_unread):
            raise refusal
        self.close(broken=True)
        passes.move_to_thread(reason)
        self._lanes, self._turns, self._visit = [_Lane(0, passes.acquire())], deque(), None
        raise Moved from None
