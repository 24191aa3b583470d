"""Times the steps of an input that Keras reads by itself. It only watches.

Keras's own epoch iterator goes on doing all the work. Torch's fetches a batch before its step is
announced, while JAX and TensorFlow fetch inside the step function.
"""

import contextlib
import functools
import itertools
import operator
import time
import weakref
from collections.abc import Callable, Iterator

import keras

from keras_sharedfeed.batches.composite import Foreign
from keras_sharedfeed.bridge import tensors
from keras_sharedfeed.bridge.call import Call
from keras_sharedfeed.bridge.devices.detect import current_device
from keras_sharedfeed.bridge.devices.device import StepFunction
from keras_sharedfeed.bridge.feed import Step
from keras_sharedfeed.bridge.steps import StepClock, Steps, register
from keras_sharedfeed.measure.fetches import FetchTimer, rows_in, shapes_of
from keras_sharedfeed.measure.timeline import CALLBACKS, STEP

_ATTRIBUTE = "sharedfeed_steps"
# Freeing an epoch's `tf.data` iterator waits for its threads, at times for as long as it has lived.
# Keras would do that among the next epoch's callbacks. We hold it until the step, to time that.
_HELD = "sharedfeed_batches"


class PlainSteps(Steps):
    """It lives on Keras's iterator, and does nothing unless a logger calls `watch`."""

    def __init__(self, call: Call, iterator: Foreign) -> None:
        self.call, self.timers, self.is_due = call, [], False
        self._iterator = weakref.ref(iterator)
        setattr(iterator, _ATTRIBUTE, self)

    @property
    def step(self) -> int:
        return self._timer.steps - self._first

    def watch(self) -> None:
        if not self.timers and (iterator := self._iterator()):
            self._timer = timer = FetchTimer()
            self.device, self.timers = current_device(self.call.strategy), [timer]
            self._backend = keras.backend.backend()
            self._adapt: Callable[[StepFunction], StepFunction] = lambda stock: stock
            if self._backend == "tensorflow":
                from keras_sharedfeed.bridge.plain_tensorflow import TimedFetching

                self._adapt = TimedFetching(self.call, timer, self.show).step_function
            iterator.__class__ = _watched(iterator.__class__)
        self.is_due, self._first = True, self._timer.steps

    def epoch(self, stock: Iterator[Step]) -> Iterator[Step]:
        """Yields what Keras's iterator does."""
        assert self.device is not None
        timer, self.is_due = self._timer, False
        is_torch, is_jax = self._backend == "torch", self._backend == "jax"
        must_hold = not is_torch and self.call.role == "train"
        held: list[object] = vars(self._iterator()).setdefault(_HELD, [])
        take = self._take if self.call.steps_per_execution == 1 else self._take_several
        nexts = itertools.repeat(next)
        clock = StepClock(self.call, timer, self.device)
        adapt = functools.partial(self._step_function, held) if must_hold else self._adapt
        with clock.timing(adapt), contextlib.ExitStack() as stack:
            stack.callback(self.settle)  # Or the wait for the last steps would pass for a callback.
            timer.lap()
            while step := timer.wait_for(next, stock, None):
                first, last, batches = step
                if must_hold:
                    must_hold = False
                    held.append(batches)
                if is_torch:
                    for batch in batches:
                        self._take(batch)
                elif is_jax:
                    batches = map(take, map(timer.wait_for, nexts, itertools.repeat(batches)))
                clock.enter(CALLBACKS)
                yield first, last, batches
                clock.enter(STEP)
                timer.lap()
                step = batches = batch = None  # Keras would not hold them through the next fetch.

    def _step_function(self, held: list[object], stock: StepFunction) -> StepFunction:
        """Returns one that first frees the iterator of the epoch before, if that is `held`."""
        function, timer = self._adapt(stock), self._timer

        def step(*arguments: object) -> object:
            if len(held) > 1:
                began = time.perf_counter()
                timer.wait_for(operator.delitem, held, 0)
                timer.closing = time.perf_counter() - began
            return function(*arguments)

        return step

    def _take(self, batch: object) -> object:
        self._timer.note(shapes_of(batch))
        if self.viewers:
            self.show(batch)
        return batch

    def _take_several(self, item: object) -> object:
        """Newer releases of Keras give JAX all batches of an execution as one item."""
        if (group := tensors.jax_group(item)) is not None:
            for batch in group:
                self._take(batch)
            return item
        if self.viewers:
            self.show(keras.tree.map_structure(lambda v: v if v is None else v[0], item))
        count, shapes = self.call.steps_per_execution, tuple(one[1:] for one in shapes_of(item))
        self._timer.note_several(shapes, count * rows_in(shapes), count)
        return item


@functools.cache
def _watched(kind: type) -> type:
    """Returns a subclass of one of Keras's epoch iterators, whose epochs can be timed."""

    class Watched(kind):  # type: ignore[misc]
        """An epoch iterator that has `PlainSteps`."""

        def reset(self) -> None:
            super().reset()
            register(getattr(self, _ATTRIBUTE))  # A callback may have evaluated other input since.

        def __iter__(self) -> Iterator[Step]:
            stock: Iterator[Step] = super().__iter__()
            steps: PlainSteps = getattr(self, _ATTRIBUTE)
            return steps.epoch(stock) if steps.is_due else stock

    return Watched
