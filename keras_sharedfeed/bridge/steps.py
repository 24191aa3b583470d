"""The steps of a call of `fit` or `evaluate`, as callbacks see them for any kind of input."""

import contextlib
import functools
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from weakref import WeakKeyDictionary

import keras

from keras_sharedfeed.batches.composite import Foreign
from keras_sharedfeed.bridge.call import Call
from keras_sharedfeed.bridge.compat import patch, replaced
from keras_sharedfeed.bridge.devices.device import Device, StepFunction
from keras_sharedfeed.bridge.step_function import KINDS
from keras_sharedfeed.delivery.pipeline import Pipeline
from keras_sharedfeed.measure.timeline import CALLBACKS, STEP
from keras_sharedfeed.measure.timer import CompileDetector, StepTimer

_steps: "WeakKeyDictionary[keras.Model, dict[bool, weakref.ref[Steps]]]" = WeakKeyDictionary()
_compiled: "WeakKeyDictionary[object, CompileDetector]" = WeakKeyDictionary()


class Steps(ABC):
    """A `Feed` takes the steps of our datasets, and `PlainSteps` watches those of other input.

    Attributes:
        timers: There is one for each trainer, and so for each run in TensorBoard.
        device: It is None if the steps run on other machines.
        viewers: Each is shown the next batch, as the model gets it.
        epoch_callbacks: The seconds that callbacks have taken before and after epochs.
    """

    call: Call
    timers: list[StepTimer]
    device: Device | None = None
    pipeline: Pipeline | None = None
    viewers: Sequence[Callable[[object], None]] = ()
    epoch_callbacks = 0.0

    @property
    @abstractmethod
    def step(self) -> int:
        """The number of steps that this epoch has taken."""

    @property
    def waits(self) -> Sequence[float]:
        """The seconds for which each worker in lockstep has waited in this epoch."""
        return ()

    def watch(self) -> None:
        """Makes sure that the coming epoch is timed."""

    def settle(self) -> None:
        """Ends the step that is being timed."""
        for timer in self.timers:
            timer.settle()

    def show(self, batch: object) -> None:
        viewers, self.viewers = self.viewers, ()
        for viewer in viewers:
            viewer(batch)


def register(steps: Steps) -> None:
    """Notes that these are the latest steps of their model, for training or else for evaluation."""
    if (call := steps.call).role != "predict":
        _steps.setdefault(call.model, {})[call.role == "train"] = weakref.ref(steps)


def steps_of(model: "keras.Model", *, training: bool) -> Steps | None:
    reference = _steps.get(model, {}).get(training)
    return reference() if reference else None


@functools.cache
def time_epoch_callbacks() -> None:
    """Makes `epoch_callbacks` count from now on."""

    def timed(stock: Callable[..., None], callbacks: Foreign, *args: object, **kw: object) -> None:
        began = time.perf_counter()
        stock(callbacks, *args, **kw)
        steps = None if callbacks.model is None else steps_of(callbacks.model, training=True)
        # What comes before the first epoch is start-up.
        if steps and (steps.epoch_callbacks or stock.__name__ == "on_epoch_end"):
            steps.epoch_callbacks += time.perf_counter() - began

    patch("CallbackList.on_epoch_begin", timed)
    patch("CallbackList.on_epoch_end", timed)


class StepClock:
    """Tells a timer of each call of the step function, and of the callbacks around it.

    Attributes:
        enter: It is `Timeline.enter`, or does nothing if no logger asks where the time goes.
    """

    def __init__(self, call: Call, timer: StepTimer, device: Device) -> None:
        self._call, self._timer, self._device = call, timer, device
        self.enter: Callable[[int], None] = (
            timer.timeline.enter if timer.watchers else lambda _: None
        )

    @contextlib.contextmanager
    def timing(self, adapt: Callable[[StepFunction], StepFunction]) -> Iterator[None]:
        """Meanwhile, Keras calls what `adapt` makes of the model's step function."""
        model, timer, device = self._call.model, self._timer, self._device
        name = f"{KINDS[self._call.role]}_function"
        function = adapt(stock := getattr(model, name))
        detector = CompileDetector(for_each_shape=self._call.is_jitted)
        timer.compiling = _compiled.setdefault(stock, detector)
        awaits_logs = device.ends_with_logs and bool(timer.watchers)
        begins_late = device.begins_when_launched and self._call.is_jitted

        def step(*arguments: object) -> object:
            self.enter(STEP)
            outputs = function(*arguments)
            if awaits_logs:
                device.await_logs(outputs)
            timer.timeline.add(device.record_event(outputs))
            if begins_late and timer.is_late:
                timer.launched()
            self.enter(CALLBACKS)
            return outputs

        with replaced(model, name, step):
            try:
                yield
            finally:
                # If Keras has left the epoch early, more than callbacks may have run since.
                timer.timeline.part = STEP
                timer.lap()
                timer.tally()
