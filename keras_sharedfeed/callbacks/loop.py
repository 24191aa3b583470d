"""Times the steps of a loop that is the user's own."""

import contextlib
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import TypeVar

from keras_sharedfeed.bridge.devices.device import Device
from keras_sharedfeed.callbacks.recording import Recording
from keras_sharedfeed.delivery.pipeline import Pipeline
from keras_sharedfeed.measure.fetches import FetchTimer, shapes_of
from keras_sharedfeed.measure.timer import StepTimer
from keras_sharedfeed.plan.reading import Reading

T = TypeVar("T")

_END = object()


def our_batches(pipeline: Pipeline, timer: StepTimer) -> Generator[object, None, None]:
    """Yields one pass of a dataset of ours, as iterating over it does."""
    reading = Reading(bool(pipeline.settings.shuffle))
    with contextlib.closing(pipeline.iterate(reading, timer)) as batches:
        for batch in batches:
            yield batch.value()
            del batch  # This frees its slot while the next is awaited.
            timer.timeline.hold_back()


def timed_items(iterable: Iterable[T], timer: FetchTimer) -> Generator[T, None, None]:
    """Yields the items of any other input as they are."""
    timer.lap()
    items = timer.wait_for(iter, iterable)
    while (item := timer.wait_for(next, items, _END)) is not _END:
        timer.note(shapes_of(item))
        yield item
        del item
        timer.lap()


class Loop:
    """The user's loop over one input. Each pass is an epoch of its recording."""

    def __init__(self, device: Device, recording: Recording) -> None:
        self.recording, self.timer, self._device = recording, recording.timer, device

    def one_pass(
        self,
        items: Generator[T, None, None],
        guard: Callable[[], contextlib.AbstractContextManager[None]],
        show: Callable[[object], None],
    ) -> Iterator[T]:
        """A pass that is left early is written and reviewed too. `guard` contains our faults."""
        recording, steps = self.recording, 0
        with guard():
            recording.begin_epoch()
        try:
            with contextlib.closing(items):
                for item in items:
                    with guard():
                        if steps:
                            recording.advance(steps)
                        else:
                            show(item)
                    steps = 1
                    yield item
                    del item
                    self.timer.timeline.add(self._device.record_event())
        finally:
            if steps and not sys.is_finalizing():
                with guard():
                    self.timer.settle()
                    recording.end_steps(steps)
                    recording.end_epoch()
                    recording.finish()
