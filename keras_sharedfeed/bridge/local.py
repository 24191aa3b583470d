"""Feeds the steps that run in this process.

A batch is fetched before its step is announced, so an epoch ends without an exception. The
position moves only when the step takes that batch.
"""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import keras

from keras_sharedfeed.batches.batch import Batch
from keras_sharedfeed.batches.spec import BatchSpec
from keras_sharedfeed.bridge.call import Call
from keras_sharedfeed.bridge.devices.device import Device
from keras_sharedfeed.bridge.feed import Execution, Feed, Step
from keras_sharedfeed.bridge.peers import Peers
from keras_sharedfeed.bridge.staging import Stager
from keras_sharedfeed.bridge.steps import StepClock
from keras_sharedfeed.delivery.pipeline import Pipeline
from keras_sharedfeed.delivery.position import no_data
from keras_sharedfeed.errors import FeedError
from keras_sharedfeed.measure.timeline import CALLBACKS, STEP, TRANSFER
from keras_sharedfeed.producers.failure import show_cause


class LocalFeed(Feed):
    """Takes each batch from the pipeline, and has the device convert it for its step."""

    device: Device

    def __init__(self, pipeline: Pipeline, call: Call, peers: Peers, device: Device) -> None:
        super().__init__(pipeline, call, peers)
        self.device, self._stager = device, Stager(device)
        self._per_execution = call.steps_per_execution
        self._stacks = keras.backend.backend() == "jax" and self._per_execution > 1
        self._timer = timer = pipeline.timer()
        self.timers = [timer]
        self._batches = pipeline.open(self.reading, timer, preprocessor=self._preprocessor)
        weakref.finalize(self, self._batches.close).atexit = False

    def catch_stop_iteration(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def peek(self) -> Batch:
        try:
            batch = self._batches.peek()
        except FeedError as error:
            show_cause(error)
            raise
        is_live = self.pipeline.traits.is_live
        if batch is None and self.epochs.position.batch and not self.pipeline.example:
            self.pipeline.examples(self.reading.shuffle, 1)  # A stream has sought its very end.
        if batch is None and (example := self.pipeline.example):
            batch = BatchSpec.of(example).zeros(1)  # The epoch itself deals with the end.
        if batch is None:
            raise no_data(self.call.role, spent=is_live)
        return self._hand_over(batch)

    def at_last_step(self) -> bool:
        return self.epochs.is_at_last_step(self._batches.pass_is_over)

    def _epoch(self) -> Iterator[Step]:
        self.epochs.begin(self._batches.begin_epoch())
        last = (self.num_batches or 1 << 62) - 1
        clock = StepClock(self.call, self._timer, self.device)
        with clock.timing(self.device.step_function), contextlib.closing(self._stager):
            while True:
                self._timer.timeline.hold_back()
                self._timer.lap()
                if (batch := self._fetch([])) is None:
                    break
                if self.viewers:
                    self.show(self._hand_over(batch).value())
                begin = self.epochs.step
                execution, batch = self._execution(batch), None
                clock.enter(CALLBACKS)
                yield begin, max(begin, min(last, begin + self._per_execution - 1)), execution
                clock.enter(STEP)
        self.settle()
        self._batches.end_epoch()
        self._end_epoch(spent=self._batches.is_spent())

    def _fetch(self, waiting: list[Batch]) -> Batch | None:
        try:
            return self.epochs.fetch(self._batches, waiting)
        except FeedError as error:
            show_cause(error)
            raise

    def _execution(self, batch: Batch) -> Iterator[Any]:
        if not self._stacks:
            commit = functools.partial(self.epochs.commit, batch.after)
            return Execution(self._receive(batch), self._rest(), commit, self.device.unpack)
        # They are fetched first: an error inside JAX's step would cost the model its variables.
        batches = [batch]
        while len(batches) < self._per_execution and (more := self._fetch(batches)):
            batches.append(more)
        values = self.device.execution(map(self._hand_over, batches), self._per_execution)
        commit = functools.partial(self.epochs.commit, batches[-1].after, len(batches))
        return Execution(next(values), values, commit)

    def _rest(self) -> Iterator[Any]:
        for _ in range(self._per_execution - 1):
            self._timer.timeline.add(self.device.record_event())
            if (batch := self._fetch([])) is None:
                return
            value = self._receive(batch)
            self.epochs.commit(batch.after)
            yield value

    def _receive(self, batch: Batch) -> Any:
        """Returns the batch for the coming step, and sends the one after it on its way."""
        # Only the diagnosis of a GPU asks what the transfer has cost.
        if is_timed := self.device.gpus and self._timer.watchers:
            self._timer.timeline.enter(TRANSFER)
        value = self._stager.receive(batch, self._hand_over)
        if (self._stager.follows(batch) or self._preprocessor) and self.epochs.has_room(1):
            self._stager.stage(self._batches.upcoming(), self._hand_over)
        if is_timed:
            self._timer.timeline.enter(STEP)
        return value
