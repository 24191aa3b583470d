"""Reads a stream. Each of its producers reads a part, and they give their batches in turn."""

import itertools
import weakref
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from keras_sharedfeed.batches.batch import Batch, Position
from keras_sharedfeed.delivery.position import Item, PassEnd
from keras_sharedfeed.delivery.reader import Items, Passes, Reader
from keras_sharedfeed.delivery.replay import Digests, Replay
from keras_sharedfeed.errors import warn
from keras_sharedfeed.measure.counters import QueueFill
from keras_sharedfeed.plan.randomness import PassStarts, Randomness
from keras_sharedfeed.plan.reading import Reading
from keras_sharedfeed.producers import trial
from keras_sharedfeed.producers.jobs import SEED_ANEW, StreamJob
from keras_sharedfeed.producers.pool import Pool, Task
from keras_sharedfeed.producers.pools import Pools
from keras_sharedfeed.sources.source import Backlog, Division, Location

# Each unfinished part of a stream, in the order of their turns, with its checkpoint. One that has
# given no batch yet has "".
Checkpoints: TypeAlias = list[tuple[int, str]]

_CHECKPOINTS_KEPT = 128  # A step is seldom further behind its reader. If it is, a resume replays.
_in_training: "weakref.WeakSet[StreamPasses]" = weakref.WeakSet()


class StreamPasses(Passes):
    """The passes over a stream. Each reader has producers of its own, so none shares a generator.

    Attributes:
        digests: They check a stream that is read again to resume. None for any other.
        starts: The state of the stream's own generators as each pass began.
        checkpoints: Those of the latest positions, if the stream has a state of its own.
    """

    def __init__(self, pools: Pools) -> None:
        super().__init__(pools)
        source, settings, traits = pools.source, self.settings, self.traits
        self.backlog = source if isinstance(source, Backlog) else None
        self.samples, self.parts = source.length(), pools.parts
        self.starts, self.iterations = PassStarts(), itertools.count()
        # To resume, a stream is read again, unless it is meant to give fresh data.
        self._must_replay = not (traits.is_live or settings.max_age)
        is_replayed = self._must_replay and not traits.has_live_part
        self.digests = Digests(settings.shard) if is_replayed else None
        is_tf_data = traits.location is Location.TRAINER  # It shuffles anew for each iterator.
        self.must_keep_reader = is_replayed and is_tf_data and not settings.shuffle_buffer
        self.checkpoints: dict[Position, Checkpoints] = {}
        self._resumed_pass: int | None = None
        self._own_part = settings.shard.index if traits.shards_itself else 0
        self._idle: deque[Pool] = deque()
        self._looked_at: list[Item] = []  # All cursors of a live stream share this.
        if (settings.workers or 0) > (pools.executor.producer_count() or 1):
            self._warn_of_spare_workers()

    def length(self, reading: Reading, pass_: int) -> int | None:
        is_cut = self.parts > 1 and not (reading.every_sample and self.traits.has_order)
        if self.samples is None or is_cut or self.settings.age_limit(reading.every_sample):
            return None
        size = self.settings.batch_size or 1
        return reading.limited(self.settings.batches_in(self.samples, size, reading.every_sample))

    def reader(self, reading: Reading, start: Position) -> Reader:
        if not reading.role:
            _in_training.add(self)
        if start.batch and self._must_replay and not self.digests:
            warn(
                "Resuming an interleave with a SharedQueue: nothing is passed over, since the "
                "queue's batches would be lost. Its other sources start this pass again."
            )
        return _StreamReader(self, reading, Position(start.pass_) if self.digests else start)

    def seek(self, reader: Reader, start: Position) -> Items:
        if not (self.digests and start.batch):
            return reader
        if isinstance(reader, _StreamReader) and reader.go_to(start):
            self.digests.pass_over()
            return reader
        return Replay(reader, start, self.digests)

    def note(self, position: Position, checkpoints: Checkpoints) -> None:
        self.checkpoints[position] = checkpoints
        if len(self.checkpoints) > _CHECKPOINTS_KEPT:
            del self.checkpoints[next(iter(self.checkpoints))]

    def look_ahead_buffer(self) -> list[Item]:
        """A live stream cannot give a batch again, so the next cursor gets what this one held."""
        return self._looked_at if self.traits.is_live else []

    def catch_up(self, position: Position, *, large: bool) -> None:
        # An import may add to the environment, which is no reason to read a pass again.
        changes = self.pools.changes(large=large)
        if not (
            changes.source or changes.transforms or (changes.interpreter and not position.batch)
        ):
            return
        if not self.pools.executor.has_copies:
            # Any other stream might lose the batch that Keras has looked at, if it began again.
            self.version += self.traits.is_mutable and not position.batch
            return
        self._restart()
        if position.pass_ in self.starts:  # New producers go on with the old ones' generators.
            self._resumed_pass = position.pass_
        if position.batch and self.pools.may_move:  # Or each change would read the pass again.
            reason = "The stream or a transform has changed in the middle of a pass"
            self.pools.move_to_thread(reason)

    def save(self, position: Position, *, epoch_done: bool) -> dict[str, Any]:
        digest = self.digests and self.digests.save(position)
        parts: dict[str, object] = {"generators": self.starts.get(position.pass_), "digest": digest}
        if checkpoints := self.checkpoints.get(position):
            parts["checkpoints"] = {"shard": self._own_part, "parts": [*map(list, checkpoints)]}
        return {key: part for key, part in parts.items() if part}

    def restore(self, position: Position, state: Mapping[str, Any], seed: int) -> None:
        self.starts = PassStarts({position.pass_: state.get("generators", "")})
        self._resumed_pass = position.pass_
        if self.digests:
            self.digests.restore(position, state.get("digest", ()))
        saved = state.get("checkpoints", {})
        self.checkpoints = (
            {position: saved["parts"]} if saved.get("shard") == self._own_part else {}
        )

    def close(self) -> None:
        super().close()
        if self.backlog and self.pools.closed:  # A forked child leaves them to its parent.
            self.backlog.close(peeked=any(isinstance(item, Batch) for item in self._looked_at))

    def generators_for(self, reading: Reading, pass_: int) -> str | None:
        """Returns the `generators` of the first job of an iteration."""
        if pass_ == self._resumed_pass and not reading.rewind:
            return self.starts.get(pass_)
        own = self._generators() if reading.role and self.pools.executor.has_copies else set()
        is_shared = own and any(own & other._generators() for other in _in_training)  # noqa: SLF001
        return SEED_ANEW if is_shared else None

    def acquire(self) -> Pool:
        """Returns a pool of one producer, for one reader alone."""
        return self._idle.popleft() if self._idle else self.pools.start(1)

    def release(self, pool: Pool, *, broken: bool) -> None:
        if pool.is_reusable and not broken:
            self._idle.append(pool)
        else:
            self.pools.stop(pool)

    def _restart(self) -> None:
        self.version += 1
        self.pools.renew()
        while self._idle:
            self.pools.stop(self._idle.pop())

    def _generators(self) -> set[int]:
        held = Randomness.held_by(self.pools.source.user_code())
        return {id(generator.target) for _, generator in held.numbered}

    def _warn_of_spare_workers(self) -> None:
        workers = self.settings.workers
        if self.traits.division is not Division.BY_PRODUCER:
            warn(
                f"workers={workers} has no effect: this stream is read by one producer, or it "
                "would be duplicated. A generator function with a `shard` parameter runs in all "
                "of them."
            )
        elif self.traits.pieces:
            warn(
                f"workers={workers} is more than this stream can use: it has only "
                f"{self.traits.pieces} files or shards to divide. Write it in more of them."
            )


@dataclass
class _Part:
    """The producer of one part of the stream, and the tasks that it has been given."""

    number: int
    pool: Pool
    tasks: deque[Task] = field(default_factory=deque)
    checkpoint: str | None = ""  # This is after its latest batch.

    def cancel(self) -> None:
        self.pool.cancel(self.tasks)
        self.tasks = deque()


class _StreamReader(Reader):
    """It begins a pass only when that is asked for, since calling a generator may have effects."""

    _parts: list[_Part]
    _turns: deque[_Part]  # These have not ended. The next one comes first.
    _iteration: int | None
    _version: int  # This is that of the user's objects, as its producers have them.

    def __init__(self, passes: StreamPasses, reading: Reading, start: Position) -> None:
        self.position, self._passes, self._reading = start, passes, reading
        self._backlog, self._capacity = passes.backlog, 1
        self._acquire()

    def next(self, wanted: float, wait: bool) -> Item | None:
        # A batch that is taken early from a live queue is lost to others if training stops.
        if not wait and (self._backlog or self._iteration is None):
            return None
        while True:
            self._prefetch(max(wait, wanted))
            if not self._turns or self.position.batch == self._reading.limit:
                return self._end_pass()
            part = self._turns[0]
            if not (wait or (part.tasks and part.tasks[0].done)):
                return None
            if batch := self._collect(part):
                self._prefetch(wanted - 1)
                return batch

    def go_to(self, start: Position) -> bool:
        """Has each producer load its checkpoint. If one is not exact, it stays where it was."""
        passes, saved = self._passes, dict(self._passes.checkpoints.get(start, ()))
        if not saved:
            return False
        generators = self._begin_iteration()
        self._turns = deque(self._parts[number] for number in saved)
        loading = [part for part in self._turns if saved[part.number]]
        for part in loading:
            part.checkpoint = saved[part.number]
            job = self._job(part, generators)._replace(checkpoint=part.checkpoint)
            part.tasks.append(part.pool.submit(job))
        for part in loading:
            outcome = passes.collect(part.pool, part.tasks.popleft(), self._reading)
            if outcome is None or outcome.checkpoint != part.checkpoint:
                self.close(broken=True)
                self._acquire()
                return outcome is None and self.go_to(start)
        self.position = start
        return True

    def poll(self, wanted: float, held: int) -> None:
        self._prefetch(wanted)
        for part in self._turns:
            part.pool.poll()
        tasks = [task for part in self._turns for task in part.tasks if task.done]
        ready = sum(task.batches for task in tasks)
        # Near the end of a pass there are fewer batches left than places for them.
        capacity = max(1, self._capacity - (len(tasks) - ready))
        own = QueueFill(ready + held, sum(task.nbytes for task in tasks), capacity)
        self.fill = self._backlog.fill if self._backlog else own

    def is_stale(self, position: Position) -> bool:
        return self._version != self._passes.version and (self._has_copies or not position.batch)

    def is_spent(self) -> bool:
        return self._backlog is not None and self._backlog.is_spent()

    def close(self, *, broken: bool) -> None:
        parts, self._parts = self._parts, []
        for part in parts:
            part.cancel()
            self._passes.release(part.pool, broken=broken or self._version != self._passes.version)

    def _acquire(self) -> None:
        passes, count = self._passes, self._passes.pools.executor.producer_count() or 1
        self._parts = [_Part(number, passes.acquire()) for number in range(count)]
        self._version, self._has_copies = passes.version, passes.pools.executor.has_copies
        self._turns, self._iteration = deque(), None

    def _prefetch(self, wanted: float) -> None:
        passes, reading, generators = self._passes, self._reading, None
        if (most := passes.read_ahead(wanted)) <= 0:
            return
        if self._iteration is None:
            generators = self._begin_iteration()
        turns, self._capacity = self._turns, 1
        if any(part.pool.size for part in turns):
            autotuner = passes.pools.autotuner
            self._capacity = autotuner.capacity(burst=reading.burst, at_first=len(turns))
        places = int(min(self._capacity, most))
        # Places are dealt out in the order in which the producers will be asked.
        for turn, part in enumerate(turns):
            while len(part.tasks) < len(range(turn, places, len(turns))):
                part.tasks.append(part.pool.submit(self._job(part, generators)))
                generators = None

    def _begin_iteration(self) -> str | None:
        """Returns the `generators` of its first job."""
        self._iteration, self._turns = next(self._passes.iterations), deque(self._parts)
        for part in self._parts:
            part.checkpoint = ""
        return self._passes.generators_for(self._reading, self.position.pass_)

    def _job(self, part: _Part, generators: str | None) -> StreamJob:
        assert self._iteration is not None
        return StreamJob(
            self._reading,
            self.position.pass_,
            producer=part.number,
            producers=len(self._parts),
            iteration=self._iteration,
            first=self.position.batch if self._backlog else 0,  # Any other stream starts again.
            needs_spec=self._passes.needs_spec,
            generators=generators,
            is_profiled=self._passes.pools.is_profiled,
        )

    def _collect(self, part: _Part) -> Batch | None:
        """Waits for a producer's next batch. With None it has ended, or has been replaced."""
        passes, made = self._passes, None
        if backlog := self._backlog:
            # This is not done in the job, since waiting for other programs is no cost of building.
            made, self.fill = backlog.wait(self._reading.every_sample), backlog.fill
        if (outcome := passes.collect(part.pool, part.tasks[0], self._reading)) is None:
            self.close(broken=True)
            self._acquire()
            if self.position.batch and not self.go_to(self.position):
                raise trial.too_late()
            return None
        part.tasks.popleft()
        if outcome.error is not None:
            try:
                raise outcome.error
            finally:
                del outcome  # A reference cycle through this frame would keep the caller's batch.
        if outcome.generators and not self._reading.rewind:
            passes.starts.note(self.position.pass_ + (not outcome.batches), outcome.generators)
        if not outcome.batches:
            self._turns.popleft().cancel()
            return None
        (batch,) = outcome.batches
        batch.finished = batch.finished if made is None else made
        batch.after = self.position = self._reading.after(self.position)
        if passes.digests and not self._reading.rewind:
            passes.digests.note(batch)
        passes.accept(batch)
        self._turns.rotate(-1)
        part.checkpoint = outcome.checkpoint
        if part.checkpoint and all(one.checkpoint is not None for one in self._turns):
            passes.note(self.position, [(one.number, one.checkpoint or "") for one in self._turns])
        return batch

    def _end_pass(self) -> PassEnd:
        for part in self._turns:
            part.cancel()
        self._iteration, self.position = None, self._reading.next_pass(self.position)
        return PassEnd(self.position)
