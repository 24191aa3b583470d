"""Follows one run for `FeedMonitor`: divides its time, and diagnoses it now and then."""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Sequence

from keras_sharedfeed.callbacks.diagnosis.case import Case
from keras_sharedfeed.callbacks.diagnosis.loaders import Loader
from keras_sharedfeed.callbacks.diagnosis.report import Diagnosis, markdown
from keras_sharedfeed.callbacks.diagnosis.rules import LEAST_STEPS, diagnose
from keras_sharedfeed.callbacks.figures import Interval, RunWriter
from keras_sharedfeed.callbacks.profiling import InputProfiler, new_sampler
from keras_sharedfeed.measure.counters import BatchTotals
from keras_sharedfeed.measure.stacks import Mark, Profile
from keras_sharedfeed.system import machine

# Within an epoch, a diagnosis comes so long after the start, and then so long after the last one.
_FIRST_SECONDS, _LATER_SECONDS = 20.0, 60.0
_SETTLED_SECONDS = 2.0  # A profile of fewer is too rough to be printed.
_MEMORY_SECONDS, _MEMORY_COST = 1.0, 0.001  # Reading memory takes this share of a core at most.


class Review:
    """It hears of each step, and writes the text of each trainer's run.

    Attributes:
        waits: It gives the seconds for which each worker in lockstep has waited in this epoch.
        epoch_callbacks: It gives the seconds that callbacks have taken before and after epochs.
    """

    def __init__(
        self,
        writers: Sequence[RunWriter],
        describe: Callable[[], Loader],
        began: float,
        tell: Callable[[Diagnosis, bool], None] | None,
    ) -> None:
        """`tell` gets each diagnosis, and whether it is fit to print. Without it, none is made."""
        self.waits: Callable[[], Sequence[float]] = tuple
        self.epoch_callbacks: Callable[[], float] = float
        self._writers, self._began, self._tell = writers, began, tell
        self._sampler = new_sampler()
        self._training = InputProfiler(describe, writers[0].timer, self._sampler)
        self._validation: tuple[InputProfiler, Sequence[RunWriter]] | None = None
        self._has_begun = self._is_validating = False
        self._validated: Interval | None = None
        self._judged: list[Interval] = []  # The latest diagnosis was made of these.
        self._found: Diagnosis | None = None
        self._epochs, self._due = 0, began + _FIRST_SECONDS
        self._memory: dict[str, float] = {}
        self._memory_due = 0.0

    def begin_epoch(self) -> None:
        self._training.follow()

    def before_step(self, step: int) -> None:
        is_validating = self._is_validating and self._validation
        profiler, writers = is_validating or (self._training, self._writers)
        profiler.follow(writers[0].whole if self._tell else None)
        if not (self._has_begun or self._judged or is_validating):
            self._has_begun = True
            for writer in writers:  # The first step's CPU time says nothing of the later ones.
                writer.window.cut()
        if self._tell and (now := time.perf_counter()) >= min(self._due, self._memory_due):
            if now >= self._memory_due and writers[0].whole.batches:
                self._memory_due = float("inf")
                threading.Thread(target=self._read_memory, name="sharedfeed memory").start()
            if now >= self._due and writers[0].window.totals.timed > 1:
                self._diagnose(step, [writer.window.peek() for writer in self._writers])

    def between_epochs(self) -> None:
        """Callbacks are sampled after the first epoch, and after later ones if they are slow."""
        is_slow = self.epoch_callbacks() > 0.05 * (time.perf_counter() - self._began)
        self._sampler.aim(Profile() if self._tell and (is_slow or not self._epochs) else None)

    def begin_validation(
        self, describe: Callable[[], Loader], writers: Sequence[RunWriter]
    ) -> None:
        if self._validation is None or self._validation[1] is not writers:
            self._validation = InputProfiler(describe, writers[0].timer, self._sampler), writers
        self._is_validating = True
        self._validation[0].age()

    def end_validation(self) -> None:
        if self._validation and self._is_validating:
            self._is_validating, self._validated = False, self._validation[1][0].window.cut()

    def end_epoch(self, step: int) -> None:
        """Epochs of a few steps are judged together."""
        self._epochs += 1
        is_enough = _is_enough(intervals := [writer.window.peek() for writer in self._writers])
        if self._tell and (is_enough or not _is_enough(self._judged)):
            self._diagnose(step, intervals)
        for writer in self._writers if is_enough else ():
            writer.window.cut()
        self._training.age()

    def finish(self, step: int) -> None:
        """The last diagnosis also has the last epoch's callbacks, and a trace that was running."""
        self._training.finish_trace()
        if self._validation:
            self._validation[0].finish_trace()
        rest = [writer.window.peek() for writer in self._writers]
        if self._tell:
            intervals = rest if _is_enough(rest) else self._judged or rest
            self._diagnose(step, intervals, is_last=True)

    def close(self) -> None:
        self._sampler.close()
        self._training.close()
        if self._validation:
            self._validation[0].close()

    def points(self, writer: RunWriter) -> dict[str, float]:
        """Returns the points that are about the whole run."""
        seconds = self._seconds(writer)
        total = sum(seconds.values())
        return {f"time/{part}": time / total for part, time in seconds.items()} | self._memory

    def _seconds(self, writer: RunWriter) -> dict[str, float]:
        training, callbacks = writer.whole, self._in_callbacks(writer)
        held = self._validation[1][0].whole if self._validation else BatchTotals()
        seconds = {
            "steps": training.working_seconds - callbacks,
            "input_wait": training.wait - training.first_wait,
            "validation": held.working_seconds,
            "validation_wait": held.wait,
            "callbacks": callbacks + self.epoch_callbacks(),
            "compiling": training.compile_seconds + held.compile_seconds,
        }
        seconds["start_up"] = time.perf_counter() - self._began - sum(seconds.values())
        return {part: max(0.0, time) for part, time in seconds.items()}

    def _in_callbacks(self, writer: RunWriter) -> float:
        """Callbacks are not to blame if they mostly wait for a core or the GIL that loading has."""
        seen, whole = self._sampler.callbacks, writer.whole
        if not seen[Mark.WATCHED]:
            return whole.callbacks
        blocked = sum(time for at, time in seen.places().items() if at.is_waiting is not False)
        computing = writer.timer.timeline.callbacks_cpu
        own = computing + blocked * max(1, whole.seconds / seen[Mark.WATCHED])
        return own if own < whole.callbacks / 2 else whole.callbacks

    def _diagnose(self, step: int, intervals: list[Interval], *, is_last: bool = False) -> None:
        assert self._tell is not None
        self._judged, self._due = intervals, time.perf_counter() + _LATER_SECONDS
        epoch = self._writers[0].in_epoch("all_seconds") or 1.0
        shares = [min(1.0, wait / epoch) for wait in self.waits()]
        shares = shares or [interval.totals.wait_fraction for interval in intervals]
        diagnoses = []
        for writer, interval in zip(self._writers, intervals, strict=True):
            seconds = self._seconds(writer)
            case = dataclasses.replace(
                self._training.case(interval, writer.whole.batches),
                callbacks=self._sampler.callbacks,
                seconds=seconds,
                validation=self._validation_case(seconds),
                worker=writer.worker,
                waits=shares,
            )
            diagnoses.append(diagnose(case))
        found = max(diagnoses, key=lambda one: (bool(one.advice), one.input_wait or 0.0))
        before, self._found = self._found, found
        if not (is_last and before and _gist(before) == _gist(found)):
            for writer, one in zip(self._writers, diagnoses, strict=True):
                writer.run.text(step, "diagnosis", markdown(one))
        tracing = self._training.is_tracing or (self._validation and self._validation[0].is_tracing)
        is_long = sum(seconds.values()) - seconds["start_up"] > _SETTLED_SECONDS
        self._tell(found, is_last or (is_long and not tracing))

    def _validation_case(self, seconds: dict[str, float]) -> Case | None:
        if self._validation is None:
            return None
        profiler, (writer, *_) = self._validation
        interval = writer.window.peek() if self._is_validating else self._validated
        if interval is None or not interval.totals.timed:
            return None
        case = profiler.case(interval, writer.whole.batches)
        return dataclasses.replace(case, seconds=seconds, parts=("validation", "validation_wait"))

    def _read_memory(self) -> None:
        """It runs in a thread, since a large process takes long to measure."""
        began = time.perf_counter()
        with contextlib.suppress(Exception):  # The plot ends here.
            own, children = machine.family_memory()
            self._memory = {"memory/trainer_bytes": own, "memory/producers_bytes": children}
            now = time.perf_counter()
            self._memory_due = now + max(_MEMORY_SECONDS, (now - began) / _MEMORY_COST)


def _is_enough(intervals: Sequence[Interval]) -> bool:
    return sum(one.totals.timed for one in intervals) >= LEAST_STEPS * max(1, len(intervals))


def _gist(found: Diagnosis) -> tuple[str, bool]:
    return found.bottleneck, bool(found.hot_spots)
