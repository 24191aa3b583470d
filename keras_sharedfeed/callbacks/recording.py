"""Writes the points of one loop of steps, whether that loop is Keras's or the user's.

Steps are counted here, on the host. Reading the optimizer's count would make the host wait for
the device, and then the device for the host.
"""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple, TypeAlias

from keras_sharedfeed.bridge.devices.device import Device
from keras_sharedfeed.callbacks import figures
from keras_sharedfeed.callbacks.figures import Interval
from keras_sharedfeed.callbacks.runs import EventWriter, Note
from keras_sharedfeed.delivery.pipeline import Pipeline
from keras_sharedfeed.measure.counters import GpuTimes
from keras_sharedfeed.measure.gpu_idle import GpuWatch
from keras_sharedfeed.measure.timer import StepTimer
from keras_sharedfeed.plan.reading import Reading

UpdateFreq: TypeAlias = int | Literal["auto", "epoch"]

# With "auto", points start close together and spread out as the run gets longer.
_AUTO_SECONDS = (0.1, 2.0)
_AUTO_SHARE_OF_RUN = 0.05


class Trainer(NamedTuple):
    """One of those that take steps, and its run. Without a timer, its input is not ours."""

    timer: StepTimer | None
    run: EventWriter


class RunWriter:
    """The figures of one trainer: since its last point, and since its epoch began."""

    def __init__(
        self, trainer: Trainer, groups: tuple[str, ...], gpus: Callable[[], GpuTimes] = dict
    ) -> None:
        timer, self.run = trainer
        self.worker, self._groups = timer.worker if timer else None, groups
        self.points, self.epochs = Interval(timer, gpus), Interval(timer, gpus)

    def resume(self) -> None:
        self.points.resume()
        self.epochs.resume()

    def pause(self) -> None:
        self.points.pause()
        self.epochs.pause()

    def write(self, step: int) -> None:
        points = figures.points(self.points.cut())
        self.run.scalars(step, {tag: points[tag] for tag in points if tag.startswith(self._groups)})

    def detach(self) -> None:
        self.points.detach()
        self.epochs.detach()


class Schedule:
    """When the next point is due."""

    def __init__(self, update_freq: UpdateFreq) -> None:
        self.unwritten = 0  # So many steps have passed since the last point.
        self._update_freq = update_freq
        self._began = self._written_at = time.perf_counter()

    def is_due(self, *, epoch_ends: bool) -> bool:
        if isinstance(self._update_freq, int):
            return self.unwritten >= self._update_freq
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
        self.writers = [
            RunWriter(one, groups, (one.timer and one.timer.gpus) or own) for one in trainers
        ]
        self._note, self._schedule, self._gpus = note, Schedule(update_freq), gpus
        self._steps, self._steps_an_update = note.step * steps_an_update, steps_an_update
        self._written = note.step
        self._write_note(restarts=True)

    @property
    def step(self) -> int:
        return self._steps // self._steps_an_update

    def begin_epoch(self) -> None:
        self._note.is_finished = False
        self._count(0, was_timed=False)
        for writer in self.writers:
            writer.resume()

    def end_execution(self, steps: int, was_timed: bool) -> None:
        self._count(steps, was_timed)
        if self._schedule.is_due(epoch_ends=False):
            self._write()

    def end_steps(self, steps: int, was_timed: bool, iterations: int = 0) -> None:
        """The epoch's last execution has ended. `iterations` are the optimizer's by now."""
        self._count(steps, was_timed)
        counted = (self._note.offset + iterations) * self._steps_an_update
        self._steps, self._note.iterations = max(self._steps, counted), iterations
        for writer in self.writers:
            writer.pause()
        if self._schedule.is_due(epoch_ends=True):
            self._write()

    def end_epoch(self) -> list[Interval]:
        """Returns each trainer's figures for the epoch."""
        self._write_note()
        return [writer.epochs.cut() for writer in self.writers]

    def finish(self) -> None:
        self._write()
        self._note.is_finished = True
        self._write_note()
        for writer in self.writers:
            writer.run.flush()

    def close(self) -> None:
        if self._gpus:
            self._gpus.close()

    def _count(self, steps: int, was_timed: bool) -> None:
        self._steps += steps
        self._schedule.unwritten += steps
        if self._gpus:
            self._gpus.mark(was_timed)

    def _write(self) -> None:
        # TensorBoard discards the points after a step that does not rise.
        if self.step > self._written:
            for writer in self.writers:
                writer.write(self.step)
            self._written = self._note.step = self.step
            self._schedule.restart()

    def _write_note(self, *, restarts: bool = False) -> None:
        for writer in self.writers:
            writer.run.note(self.step, self._note.to_json(), restarts=restarts)


class Loop:
    """The user's own loop over one dataset. Each pass is an epoch of its recording."""

    def __init__(
        self, pipeline: Pipeline, timer: StepTimer, device: Device, recording: Recording
    ) -> None:
        self.recording = recording
        self._pipeline, self._timer, self._device = pipeline, timer, device

    def one_pass(self, review: Callable[[list[Interval]], None]) -> Iterator[object]:
        """A pass that is left early is written and reviewed too."""
        recording, timer, steps = self.recording, self._timer, 0
        reading = Reading(bool(self._pipeline.settings.shuffle))
        recording.begin_epoch()
        try:
            with contextlib.closing(self._pipeline.iterate(reading, timer)) as batches:
                for batch in batches:
                    if steps:
                        recording.end_execution(steps, timer.was_timed)
                    steps = 1
                    yield batch.value()
                    del batch  # This frees its slot while the next is awaited.
                    timer.timeline.add(self._device.record_event())
                    timer.timeline.hold_back()
        finally:
            if steps and not sys.is_finalizing():
                timer.settle()
                recording.end_steps(steps, timer.was_timed)
                review(recording.end_epoch())
                recording.finish()
