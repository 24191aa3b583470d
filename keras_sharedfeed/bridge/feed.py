"""What Keras's loops iterate over in place of their own epoch iterator.

A batch is fetched before its step is announced, so an epoch ends without an exception. The
position moves only when the step takes that batch.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import keras

from keras_sharedfeed.batches.batch import Batch
from keras_sharedfeed.batches.slots import LOANS
from keras_sharedfeed.bridge import tensors
from keras_sharedfeed.bridge.call import Call
from keras_sharedfeed.bridge.compat import unsupported
from keras_sharedfeed.dataset import SharedQueueDataset
from keras_sharedfeed.delivery.position import save_state
from keras_sharedfeed.delivery.reader import Reader
from keras_sharedfeed.errors import BadValue, FeedError, warn
from keras_sharedfeed.measure.counters import StepTimer
from keras_sharedfeed.plan.order import Position
from keras_sharedfeed.producers.failure import show_cause

Step: TypeAlias = tuple[int, int, Any]  # the first and last step of an execution, and its batches

_feeds: "weakref.WeakKeyDictionary[Any, dict[bool, weakref.ref[Feed]]]" = (
    weakref.WeakKeyDictionary()
)


def register(call: Call, feed: "Feed | None") -> None:
    """Note what a model is being fed. None stands for any other kind of input."""
    if call.role != "predict":
        feeds = _feeds.setdefault(call.model, {})
        feeds.pop(call.role == "train", None)
        if feed is not None:
            feeds[call.role == "train"] = weakref.ref(feed)


def feed_of(model: Any, *, training: bool) -> "Feed | None":
    validation = None if training else getattr(model, "_eval_epoch_iterator", None)
    if isinstance(validation, Feed):
        return validation
    reference = _feeds.get(model, {}).get(training)
    return reference() if reference else None


class Feed:
    is_alone = True  # no other process must take the same steps

    def __init__(self, dataset: SharedQueueDataset, call: Call) -> None:
        self.dataset, self.call = dataset, call
        self.pipeline = pipeline = dataset._settled()
        pipeline.check_usable()
        self.route = call.route(pipeline.settings)
        self.steps = call.steps
        shard = pipeline.settings.shard
        worker = shard.index if shard.count > 1 else None
        self.timer = StepTimer(
            pipeline.totals, traces=True, producers=pipeline.producer_totals, worker=worker
        )
        self.timers = [self.timer]  # one for each trainer, and so for each run in TensorBoard
        self.position = pipeline.start(self.route)  # after the last batch that a step took
        self.step = 0  # steps taken in this epoch
        self.resumed_step: int | None = None  # where the coming epoch starts
        self.stop_requested = False
        self.waits: list[float] = []  # by worker, where they step together: this epoch's input wait
        self._per_execution: int = call.arguments.get("steps_per_execution", 1)
        self._convert = tensors.converter()
        self._is_jax = keras.backend.backend() == "jax"
        self._readers: list[Reader] = []
        self._restores = pipeline.restores
        self._over, self._epochs = False, 0
        # Keras looks at a batch to build the model, and calls `reset` when it is done looking.
        unbuilt = not all(layer.built for layer in call.model._flatten_layers())
        self._probing = call.role != "predict" or (self._is_jax and unbuilt)
        weakref.finalize(self, _close, self._readers).atexit = False

    # What Keras calls.

    @property
    def num_batches(self) -> int | None:
        if self.call.role == "train" and self.steps:
            return self.steps
        return self.pipeline.length(self.route, self.position.pass_) or self.steps

    @property
    def data_adapter(self) -> "Feed":
        return self

    def get_jax_iterator(self) -> Iterator[Any]:
        return iter([tensors.jax_host(self.peek())])

    def reset(self) -> None:
        self._probing = False

    def __iter__(self) -> Iterator[Step]:
        if self._probing:
            return self._probe()
        self._epochs += 1
        self._probing = self.call.role == "validation"  # which is probed anew each time
        return self._epoch()

    @contextlib.contextmanager
    def catch_stop_iteration(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.settle()

    # What the callbacks call.

    def peek(self) -> Batch:
        try:
            batch = self._reader().peek()
        except FeedError as error:
            show_cause(error)
            raise
        if batch is None:
            raise self._no_data()
        return self.call.weighted(batch)

    def settle(self) -> None:
        """End the step that is being timed."""
        for timer in self.timers:
            timer.lap()

    def get_state(self, *, epoch_done: bool) -> dict[str, Any]:
        position = self.position
        if epoch_done and not self.steps and position.batch:
            position = position._replace(pass_=position.pass_ + 1, batch=0)
        return save_state(self.pipeline, position, self.route.shuffle)

    def at_last_step(self) -> bool:
        """Whether the step just taken is known to be the epoch's last."""
        if self.steps:
            return self.step >= self.steps
        return self._over or self._reader().pass_is_over()

    def should_stop(self) -> bool:
        """Whether `stop_requested` is in force for this step, on every worker alike."""
        return self.stop_requested

    def exchange(self, message: bytes) -> list[bytes]:
        """Every worker's message, in their order."""
        return [message]

    # The epoch.

    def _reader(self) -> Reader:
        restored = self._restores != self.pipeline.restores and not self.route.rewind
        if restored or not self._readers or self._readers[0].broken:
            _close(self._readers)
            self._restores = self.pipeline.restores
            self._readers.append(self.pipeline.open(self.route))
            self._readers[0].loans = LOANS + self._per_execution
            self.position = self._readers[0].position
        return self._readers[0]

    def _probe(self) -> Iterator[Step]:
        yield 0, 0, Execution(self._convert(self.peek()), iter(()))
        raise unsupported("it trains on a batch that it should only have looked at")

    def _begin_epoch(self) -> None:
        if self.route.rewind and self._readers and self._readers[0].position.batch:
            _close(self._readers)  # the last evaluation was stopped short
        self._reader()
        self.step = self.resumed_step or (0 if self.steps else self.position.batch)
        self.resumed_step, self._over, self.waits = None, False, []

    def _epoch(self) -> Iterator[Step]:
        self._begin_epoch()
        first, last = self.step, (self.num_batches or 1 << 62) - 1
        while True:
            self.timer.lap()
            batch = self._fetch()
            if batch is None:
                break
            begin = self.step
            execution, batch = self._execution(batch), None
            yield begin, max(begin, min(last, begin + self._per_execution - 1)), execution
        if self._is_spent() and (self.step > first or self.timer.has_delivered):
            self._run_dry()
        elif self.step == first:
            raise self._no_data()
        if self.route.rewind and self.steps and self.step < self.steps:
            warn(
                f"{self.steps} steps were asked for, but a pass has {self.step}. None is repeated."
            )

    def _is_spent(self) -> bool:
        return self._readers[0].is_spent()

    def _run_dry(self) -> None:
        cut_short = self._epochs < self.call.epochs or self.step < (self.steps or 0)
        if self.call.role == "train" and cut_short:
            self.call.model.stop_training = True
            warn(f"The queue is finished: training ends after {self.step} steps of this epoch.")

    def _execution(self, batch: Batch) -> Any:
        if self._is_jax:
            # All at once: while JAX's step runs, an error would cost the model its variables.
            batches = [batch]
            while len(batches) < self._per_execution and (more := self._fetch(len(batches))):
                batches.append(more)
            return self._taking(tensors.jax_execution(batches, self._per_execution), len(batches))
        return Execution(self._hand_over(batch), self._rest(), self._commit)

    def _hand_over(self, batch: Batch) -> Any:
        return self._convert(batch)

    def _taking(self, values: Iterator[Any], steps: int) -> Iterator[Any]:
        self._commit(steps)
        yield from values

    def _rest(self) -> Iterator[Any]:
        for _ in range(self._per_execution - 1):
            if (batch := self._fetch()) is None:
                return
            self._commit()
            yield self._hand_over(batch)

    def _commit(self, steps: int = 1) -> None:
        self.step += steps
        self.position = self._reached()
        if not self.route.rewind:
            self.pipeline.move(self.position, self.route.shuffle)

    def _reached(self) -> Position:
        return self._readers[0].position

    def _fetch(self, fetched: int = 0) -> Batch | None:
        """The next batch of the epoch. `fetched` are waiting for their step already."""
        training = self.call.role == "train"
        if self._over or (training and self.steps and self.step + fetched >= self.steps):
            return None
        batch = self._take()
        # A resumed stream may turn out to have stood at its very end.
        if batch is None and training and (self.steps or not self.timer.has_delivered):
            batch = self._take()
        if batch is None:
            self._over = True
            if not fetched:
                self._commit(0)
            return None
        return self.call.weighted(batch)

    def _take(self) -> Batch | None:
        try:
            return self._readers[0].take(self.timer)
        except FeedError as error:
            show_cause(error)
            raise

    def _no_data(self) -> FeedError:
        return BadValue(
            f"A pass must hold a batch, but the source gave none for {self.call.role}. A generator "
            "function must start afresh on each call, and drop_remainder needs one full batch."
        )


class Execution:
    """The batches of one call of the step function, in each of the forms that Keras reads."""

    __slots__ = ("_commit", "_first", "_rest")

    def __init__(self, first: Any, rest: Iterator[Any], commit: Callable[[], None] | None = None):
        self._first, self._rest, self._commit = [first], rest, commit

    def __iter__(self) -> "Execution":
        return self

    def __next__(self) -> Any:
        if not self._first:
            return next(self._rest)
        if self._commit:
            self._commit()
        return self._first.pop()

    def __getitem__(self, index: int) -> Any:
        if index or not self._first:
            raise unsupported("it reads a step's batches out of order")
        return next(self)


def _close(readers: list[Reader]) -> None:
    while readers:
        readers.pop().close()
