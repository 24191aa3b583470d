"""Writes the points of one loop of steps, whether that loop is Keras's or the user's.

Steps are counted here, on the host. Reading the optimizer's count would make the host wait for
the device, and then the device for the host.
"""

import math
import time
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from keras_sharedfeed.callbacks.figures import RunWriter
from keras_sharedfeed.callbacks.review import Review
from keras_sharedfeed.callbacks.runs import EventWriter, Note
from keras_sharedfeed.measure.gpu_idle import GpuWatch
from keras_sharedfeed.measure.timer import StepTimer

UpdateFreq: TypeAlias = int | Literal["auto", "epoch"]

# With "auto", points start close together and spread out as the run gets longer.
_AUTO_SECONDS = (0.1, 2.0)
_AUTO_SHARE_OF_RUN = 0.05


class Trainer(NamedTuple):
    """One of those that take steps, and its run."""

    timer: StepTimer
    run: EventWriter


class Schedule:
    """When the next point is due."""

    def __init__(self, update_freq: UpdateFreq) -> None:
        self.unwritten = 0  # So many steps have passed since the last point.
        self.most_unwritten = update_freq if isinstance(update_freq, int) else math.inf
        self._update_freq = update_freq
        self._began = self._written_at = time.perf_counter()

    def is_due(self, *, epoch_ends: bool) -> bool:
        if isinstance(self._update_freq, int):
            return self.unwritten >= self.most_unwritten
        if epoch_ends or self._update_freq == "epoch":
            return epoch_ends
        now, (least, most) = time.perf_counter(), _AUTO_SECONDS
        gap = min(most, max(least, (now - self._began) * _AUTO_SHARE_OF_RUN))
        return now - self._written_at >= gap

    def restart(self) -> None:
        self.unwritten, self._written_at = 0, time.perf_counter()


class Recording:
    """Counts the steps of one `fit` or loop, and writes a point to each run when one is due."""

    def __init__(
        self,
        trainers: Sequence[Trainer],
        note: Note,
        groups: tuple[str, ...],
        update_freq: UpdateFreq,
        gpus: GpuWatch | None,
        steps_an_update: int = 1,
    ) -> None:
        """TensorBoard's step is an update, of which gradient accumulation makes fewer."""
        own = gpus.totals if gpus else dict
        self.writers = [RunWriter(*one, groups, one.timer.gpus or own) for one in trainers]
        self.review: Review | None = None
        self._note, self._schedule, self._gpus = note, Schedule(update_freq), gpus
        self._steps, self._steps_an_update = note.step * steps_an_update, steps_an_update
        self.timer, self._written, self._marks = trainers[0].timer, note.step, 0
        self._write_note(restarts=True)

    @property
    def step(self) -> int:
        return self._steps // self._steps_an_update

    def begin_epoch(self) -> None:
        self._note.is_finished = False
        if self._gpus:
            self._gpus.mark(False)
        for writer in self.writers:
            writer.resume()
        if self.review:
            self.review.begin_epoch()

    def advance(self, steps: int) -> None:
        """Most quick steps are only counted. All else waits until the timer has added them up."""
        schedule = self._schedule
        self._steps += steps
        schedule.unwritten += steps
        if self.timer.untallied and schedule.unwritten < schedule.most_unwritten:
            return
        self._tally()
        if schedule.is_due(epoch_ends=False):
            self._write()
        if self.review:
            self.review.before_step(self.step)

    def end_steps(self, steps: int, iterations: int = 0) -> None:
        """The epoch's last execution has ended. `iterations` are the optimizer's by now."""
        self._steps += steps
        self._schedule.unwritten += steps
        self._tally()
        counted = (self._note.offset + iterations) * self._steps_an_update
        self._steps, self._note.iterations = max(self._steps, counted), iterations
        for writer in self.writers:
            writer.pause()
        if self._schedule.is_due(epoch_ends=True):
            self._write()

    def end_epoch(self) -> None:
        self._write_note()
        if self.review:
            self.review.end_epoch(self.step)

    def finish(self) -> None:
        self._write()
        self._note.is_finished = True
        self._write_note()
        for writer in self.writers:
            writer.run.flush()

    def close(self) -> None:
        if self.review:
            self.review.close()
        for writer in self.writers:
            writer.detach()
        if self._gpus:
            self._gpus.close()

    def _tally(self) -> None:
        """Brings the timer's totals and the GPUs' training time up to date."""
        self.timer.tally()
        self._marks += 1
        if self._gpus:  # If the steps cannot be timed, all but the first count.
            is_timed = self.writers[0].whole.batches
            self._gpus.mark(self.timer.was_timed if is_timed else self._marks > 1)

    def _write(self) -> None:
        # TensorBoard discards the points after a step that does not rise.
        if self.step > self._written:
            for writer in self.writers:
                writer.write(self.step, self.review.points(writer) if self.review else {})
            self._written = self._note.step = self.step
            self._schedule.restart()

    def _write_note(self, *, restarts: bool = False) -> None:
        for writer in self.writers:
            writer.run.note(self.step, self._note.to_json(), restarts=restarts)
