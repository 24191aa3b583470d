"""One consumer's way through a dataset. It checks each batch, and counts what it leaves out."""

import math
import time
from dataclasses import replace

from keras_sharedfeed.batches.batch import Batch, Position
from keras_sharedfeed.batches.slots import LOANS
from keras_sharedfeed.delivery.position import Progress, ReadOptions, batches_to_pass_over
from keras_sharedfeed.delivery.preprocessing import Preprocessing
from keras_sharedfeed.delivery.reader import Moved, Passes, Reader
from keras_sharedfeed.errors import ProducerError, warn
from keras_sharedfeed.measure.timer import StepTimer
from keras_sharedfeed.sources.source import Location

_SKIPS_NAMED = 10
_SKIPS_BEFORE_GIVING_UP = 10_000  # in a pass that has delivered nothing, and may never end


class BatchIterator:
    """It does not move the dataset's position: whoever takes a step on a batch does that."""

    position: Position  # after all that `take` has given
    is_open: bool
    preprocessing: Preprocessing | None = None
    _reader: Reader
    _peeked: list[Batch | None]
    _error: Exception | None = None  # what `upcoming` met, kept for the step that it belongs to

    def __init__(
        self,
        passes: Passes,
        progress: Progress,
        options: ReadOptions,
        timer: StepTimer,
        reader: Reader | None = None,
    ) -> None:
        """Without a `reader` it opens one where `progress` stands."""
        self.loans = LOANS
        self._passes, self._progress, self._options, self._timer = passes, progress, options, timer
        self._max_age = passes.settings.age_limit(options.every_sample)
        self._is_assigned = reader is not None
        self._open(reader)

    def expect_bursts(self, batches: int) -> None:
        """So many will be taken at once, and held together."""
        self.loans = LOANS + batches
        self._passes.autotuner.burst = batches

    def take(self) -> Batch | None:
        """The next batch, or None at the end of a pass. The call after that starts the next."""
        asked, passes = time.perf_counter(), self._passes
        with passes.lock:
            try:
                passes.pools.check_usable()
                if not self._has_begun:
                    self._begin()
                if self._error is not None:
                    raise self._error
                reader = self._reader
                reader.look(len(self._peeked))
                while batch := self._peeked.pop() if self._peeked else self._find(reader):
                    if not batch.is_older_than(self._max_age):
                        self.position = batch.after
                        return self._deliver(batch, asked)
                    passes.counts.dropped += 1
                    reader.wanted += 1
            except BaseException as error:
                self._break(error)
                raise
        self.position = reader.position
        return None

    def peek(self) -> Batch | None:
        """The batch that `take` gives next, or one like it."""
        batch = self._peek()
        return self.preprocessing.start(batch).result() if batch and self.preprocessing else batch

    def _peek(self) -> Batch | None:
        self._follow_progress()
        with self._passes.lock:
            try:
                if not self._has_begun:
                    self._catch_up(large=False)
                if preview := self._reader.preview():
                    return self._preview(preview)
                if not self._peeked:
                    self._reader.look(0)
                    self._peeked.append(self._find(self._reader))
                    if self._passes.settings.runs_in != "processes":
                        self._passes.pools.changes(large=True)  # what that did itself is none
                return self._peeked[0]
            except BaseException as error:
                self._break(error)
                raise

    def upcoming(self) -> Batch | None:
        """The batch that `take` gives next, if it is ready. This neither waits nor fails."""
        with self._passes.lock:
            self._look_ahead(waits=False)
            batch = self._peeked[0] if self._peeked else None
        if batch is None or self.preprocessing is None:
            return batch
        started = self.preprocessing.start(batch)
        return started.result() if started.done() and not started.exception() else None

    def begin_epoch(self) -> None:
        if self._options.rewind and self.position.batch:  # the last one was stopped short
            self.close()
        self._follow_progress()
        with self._passes.lock:
            self._begin()

    def end_epoch(self) -> None:
        with self._passes.lock:
            if self.is_open:
                self._reader.end_epoch()

    def pass_is_over(self) -> bool:
        """Whether `take` gives None next. It waits to learn that of a stream that is not live."""
        with self._passes.lock:
            traits = self._passes.traits
            if not (traits.is_indexed or traits.is_live or traits.has_live_part):
                self._look_ahead(waits=True)
            if self._peeked or self._error or self._held:
                return self._peeked == [None]
            return self._reader.pass_is_over()

    def is_spent(self) -> bool:
        """Whether no pass will ever give a batch again."""
        return not any(self._peeked) and self._reader.is_spent()

    def close(self, *, broken: bool = False) -> None:
        """Safe in a finalizer, and when Python exits."""
        was_open, self.is_open = self.is_open, False
        broken, self._error = broken or self._error is not None, None
        if was_open and not self._passes.pools.closed:
            self._reader.close(broken=broken)

    def _look_ahead(self, *, waits: bool) -> None:
        if not self._peeked and self._error is None:
            try:
                if (batch := self._find(self._reader, waits=waits)) or waits:
                    self._peeked.append(batch)
            except Exception as error:
                self._error = error

    def _deliver(self, batch: Batch, asked: float) -> Batch:
        timer, preprocessing = self._timer, 0.0
        if self.preprocessing:
            began = time.perf_counter()
            timer.timeline.watch()
            batch = self.preprocessing.finish(batch)
            timer.preprocessing += (preprocessing := timer.timeline.idle_since(began))
        wait = timer.deliver(batch, self._reader.fill, asked).wait
        self._passes.autotuner.note(max(0.0, wait - preprocessing), batch.cost)
        return batch

    def _open(self, reader: Reader | None = None) -> None:
        passes, options = self._passes, self._options
        passes.pools.check_usable()
        self._progress.check_order(options, passes.traits, passes.settings)
        self._restores = self._progress.restores
        self.position = start = self._progress.start(options)
        self._peeked = passes.peeked if passes.traits.is_live else []
        self._delivered, self._skipped, self._last_skip = start.batch > 0, 0, ""
        self._has_begun, self._checked_pass = False, -1
        with passes.lock:
            self._place(reader)
        self.is_open, self._version = True, passes.version

    def _place(self, reader: Reader | None = None) -> None:
        """Opens a reader whose next batch for a step is the one at `position`."""
        passes, (pass_, batch) = self._passes, self.position
        self._to_pass_over = batches_to_pass_over(self.position, passes.traits, passes.settings)
        first = Position(pass_, batch - self._to_pass_over)
        self._held: list[Batch] = []  # A shard's empty steps wait here until its fields are known.
        self._reader = reader or passes.reader(self._options, first)
        self._reader.wanted = 0 if passes.settings.in_threads else math.inf
        self._reads_copies = passes.settings.runs_in == "processes"

    def _begin(self) -> None:
        """An epoch's batches are built from the user's objects as they are now."""
        self._has_begun, (pass_, batch) = True, self.position
        # Large data is hashed once a pass, and only if something was built or copied from it.
        is_due = not batch or pass_ != self._checked_pass
        self._catch_up(large=is_due and (self._reads_copies or any(self._peeked)))
        self._checked_pass = pass_
        if self._passes.settings.in_threads:  # which build nothing for an epoch before it begins
            self._reader.wanted = (self._options.epoch_steps or math.inf) - any(self._peeked)

    def _catch_up(self, *, large: bool) -> None:
        passes = self._passes
        passes.catch_up(self.position, large=large)
        is_stale = self._version != passes.version and not self._is_assigned
        if is_stale and (passes.traits.is_indexed or self._reads_copies or not self.position.batch):
            # The end of a pass that is due stays due, or the workers of a cluster would part.
            self._peeked = [None] if passes.traits.is_indexed and self.pass_is_over() else []
            self._reader.close(broken=True)
            self._place()
        self._version = passes.version

    def _follow_progress(self) -> None:
        if self.is_open and not self._progress.was_restored(self._restores, self._options):
            return
        start, passes = self._progress.start(self._options), self._passes
        is_unmoved = self.is_open and self.position == Position(start.pass_) and any(self._peeked)
        is_tf_data = (
            passes.traits.location is Location.TRAINER and not passes.settings.shuffle_buffer
        )
        if is_unmoved and is_tf_data and passes.replay and start.batch and not self._has_begun:
            # Keras has looked at the first batch, and tf.data would shuffle anew for a new reader.
            self._restores, self.position, self._peeked = self._progress.restores, start, []
            self._to_pass_over = batches_to_pass_over(start, passes.traits, passes.settings) - 1
            if not self._to_pass_over:
                passes.replay.check(start)
        else:
            self.close()
            self._open()

    def _break(self, error: BaseException) -> None:
        pools = self._passes.pools
        if pools.closed:
            pools.check_usable()
        if not isinstance(error, Exception):
            for pool in pools.running:
                pool.recover()
        self.close(broken=True)

    def _preview(self, reader: Reader) -> Batch | None:
        before = self._delivered, self._skipped
        try:
            return self._find(reader)
        finally:
            reader.close(broken=False)
            self._delivered, self._skipped = before

    def _find(self, reader: Reader, *, waits: bool = True) -> Batch | None:
        """The next batch that makes a step."""
        passes = self._passes
        sharded = passes.settings.shard.count > 1
        if self._held and passes.spec.empty:
            return self._with_fields(self._held.pop(0))
        while (is_ready := reader.is_ready()) or waits:
            if not is_ready:
                self._timer.timeline.watch()
            try:
                batch = reader.next(self.loans)
            except Moved:
                self._reads_copies = False
                reader.wanted = (self._options.epoch_steps or math.inf) if self._has_begun else 0
                continue
            if passes.replay and self._to_pass_over and (self._to_pass_over == 1 or not batch):
                passes.replay.check(reader.position)
            if not batch:
                break
            passes.autotuner.weigh(batch)
            if batch.leaves:
                passes.spec.check(batch)
            reader.wanted -= bool(batch.rows or sharded) and not self._to_pass_over
            reader.prefetch()
            if self._to_pass_over:
                self._to_pass_over -= 1
                continue
            if batch.skipped:
                self._count_skips(batch.skipped, batch.after.pass_)
            self._delivered = self._delivered or batch.rows > 0
            if sharded:  # Every shard takes every step.
                self._held.append(batch)
                if passes.spec.empty:
                    return self._with_fields(self._held.pop(0))
            elif batch.rows:
                return batch
        if not waits:
            return None
        self._held.clear()
        if self._skipped and not self._delivered and reader.position.batch == 0:
            raise self._all_skipped()
        self._delivered, self._skipped, self._to_pass_over = False, 0, 0
        return None

    def _with_fields(self, batch: Batch) -> Batch:
        empty = self._passes.spec.empty
        if batch.leaves or empty is None:
            return batch
        return replace(empty.emptied(), after=batch.after, marks=batch.marks)

    def _count_skips(self, reasons: tuple[str, ...], pass_: int) -> None:
        counts = self._passes.counts
        for reason in dict.fromkeys(reasons[: max(0, _SKIPS_NAMED - counts.skipped)]):
            warn(f"Skipped: {reason}\nstats().skipped counts these; the first ten are named.")
        counts.skipped += len(reasons)
        self._skipped += len(reasons)
        self._last_skip = reasons[-1]
        hopeless = not self._delivered and self._skipped >= _SKIPS_BEFORE_GIVING_UP
        if hopeless and self._passes.length(self._options, pass_) is None:
            raise self._all_skipped()

    def _all_skipped(self) -> ProducerError:
        return ProducerError(
            f"All {self._skipped} samples of the pass were skipped. The last: {self._last_skip}\n"
            'Pass on_error="raise" to see its traceback.'
        )
