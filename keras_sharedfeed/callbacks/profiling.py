"""Profiles the inputs of one run while its steps are held up, and makes a `Case` of each."""

import dataclasses
import time
from collections.abc import Callable

from keras_sharedfeed.bridge import compat
from keras_sharedfeed.callbacks.diagnosis.case import Case
from keras_sharedfeed.callbacks.diagnosis.loaders import Loader
from keras_sharedfeed.callbacks.diagnosis.stages import SlowStage
from keras_sharedfeed.callbacks.figures import Interval
from keras_sharedfeed.callbacks.tracing import Trace
from keras_sharedfeed.measure.counters import BatchTotals
from keras_sharedfeed.measure.fetches import FetchTimer
from keras_sharedfeed.measure.sampler import ROOTS, StackSampler
from keras_sharedfeed.measure.stacks import Profile, Root
from keras_sharedfeed.measure.timeline import HAND_OVER_SECONDS
from keras_sharedfeed.measure.timer import StepTimer
from keras_sharedfeed.system import machine

_CROWDED = 0.3
_KEPT_SECONDS = 5.0  # So much of an epoch's profile goes into the next, which may be short.
_TRACE_SECONDS = 0.5, 8.0  # A trace lasts for some batches, within these bounds.
_TRACED_BATCHES = 4
_TRACE_AFTER_SECONDS = 0.25  # Steps must have waited for so long in all.
_TRACE_AGAIN_SECONDS = 600.0


def new_sampler() -> StackSampler:
    """Returns a sampler for the trainer's process."""
    fetching = f"{FetchTimer.__module__}.{FetchTimer.wait_for.__qualname__}"
    return StackSampler(
        ROOTS
        | dict.fromkeys([fetching, *compat.LOADING], Root.LOADING)
        | dict.fromkeys(compat.CALLBACKS, Root.CALLBACKS)
        | dict.fromkeys(compat.CALLED_BY_GRAPHS, Root.GRAPH)
    )


class InputProfiler:
    """Finds out where the time of one input goes."""

    def __init__(
        self, describe: Callable[[], Loader], timer: StepTimer, sampler: StackSampler
    ) -> None:
        self.describe, self._timer, self._sampler = describe, timer, sampler
        self._profile = Profile()
        timer.profiles.append(self._profile)
        loader = describe()
        self._tf_data, self._trace_at = loader.tf_data, 0.0
        self._trace: Trace | None = None
        self._stage: SlowStage | None = None
        self._children_cpu = machine.children_cpu() if loader.kind else 0.0

    @property
    def is_tracing(self) -> bool:
        return self._trace is not None and not self._trace.is_done

    def follow(self, recent: BatchTotals | None = None) -> None:
        """This is called before each step. With `recent`, it may trace a `tf.data` pipeline."""
        timer, is_held_up = self._timer, self._timer.is_held_up
        timer.timeline.reads_cpu = is_held_up
        self._sampler.watches_graphs = self._tf_data is not None
        timer.is_crowded = is_held_up and not timer.has_queue and self._sampler.crowding > _CROWDED
        self._sampler.aim(self._profile if is_held_up else None)
        if self._tf_data is None or not (is_held_up and recent and recent.timed > 1):
            return
        is_waiting = recent.wait_fraction > 0.1 and recent.timed_wait > _TRACE_AFTER_SECONDS
        is_slow = (
            recent.timed_wait > 2 * HAND_OVER_SECONDS * recent.timed
            or self._timer.is_always_held_up
        )
        if is_waiting and is_slow and (now := time.perf_counter()) >= self._trace_at:
            self._trace_at, (least, most) = now + _TRACE_AGAIN_SECONDS, _TRACE_SECONDS
            seconds = min(most, max(least, _TRACED_BATCHES * recent.seconds / recent.timed))
            self._trace = Trace(self._tf_data, seconds, self._profile)

    def finish_trace(self) -> None:
        if self._trace:
            self._trace.finish()

    def case(self, interval: Interval, batches: int) -> Case:
        """`batches` is the number that the input has given so far."""
        self._stage = (self._trace and self._trace.stage) or self._stage
        loader, cpu = self.describe(), 0.0
        case = Case(interval, loader, Profile(self._profile), self._stage, batches)
        if case.is_elsewhere:
            cpu = max(0.0, machine.children_cpu() - self._children_cpu) / max(1, batches)
        return dataclasses.replace(case, children_cpu=cpu, closing=self._timer.closing)

    def age(self) -> None:
        """Makes what is known so far count for little beside what follows."""
        if (seconds := sum(self._profile.places().values())) > _KEPT_SECONDS:
            self._profile.add(self._profile, _KEPT_SECONDS / seconds - 1)

    def close(self) -> None:
        self.finish_trace()
        self._timer.profiles[:] = [one for one in self._timer.profiles if one is not self._profile]
