"""Times a loop of the user's own: a step is all that it does between two batches."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from keras_sharedfeed.bridge.devices.device import Device
from keras_sharedfeed.callbacks.figures import Interval
from keras_sharedfeed.callbacks.recording import Recording
from keras_sharedfeed.delivery.pipeline import Pipeline
from keras_sharedfeed.measure.timer import StepTimer
from keras_sharedfeed.plan.reading import Reading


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
