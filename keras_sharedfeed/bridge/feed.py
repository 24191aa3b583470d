"""What Keras's loops iterate over in place of their own epoch iterator, and callbacks can ask."""

import contextlib
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import keras

from keras_sharedfeed.batches.batch import Batch
from keras_sharedfeed.bridge import hub, tensors
from keras_sharedfeed.bridge.call import Call
from keras_sharedfeed.bridge.compat import member, unsupported, warn_if_untested
from keras_sharedfeed.bridge.expectations import handover_for
from keras_sharedfeed.bridge.handover import Handover
from keras_sharedfeed.bridge.peers import Peers
from keras_sharedfeed.bridge.steps import Steps, register, steps_of
from keras_sharedfeed.delivery.pipeline import Pipeline
from keras_sharedfeed.delivery.position import Epochs, warn_if_validation_is_live

# These are the first and the last step of an execution, and its batches.
Step: TypeAlias = tuple[int, int, Any]


def feed_of(model: Any, *, training: bool) -> "Feed | None":
    """Returns what the model is being fed, if that is a dataset of ours."""
    return steps if isinstance(steps := steps_of(model, training=training), Feed) else None


class Feed(Steps):
    """The steps of one Keras call, in the place of Keras's own epoch iterator.

    `LocalFeed` runs them in this process, and `ParameterServerFeed` on remote workers.
    """

    pipeline: Pipeline

    def __init__(self, pipeline: Pipeline, call: Call, peers: Peers) -> None:
        pipeline.check_usable()
        warn_if_untested(keras.backend.backend())
        self.pipeline, self.call, self.peers = pipeline, call, peers
        self.reading = call.reading(pipeline)
        self._preprocessor = hub.preprocessor_of(call, pipeline.settings)
        self._handover: Handover | None = None
        self._is_first_epoch = call.role == "train"
        if call.role == "train":
            pipeline.begin_fit(call.model, call.initial_epoch, self.reading)
        self.epochs = Epochs(pipeline.progress, self.reading, call.steps, call.epochs)
        if call.role == "validation":
            warn_if_validation_is_live(pipeline.traits, call.steps)
        # Keras looks at a batch to build the model, and calls `reset` when it is done looking.
        unbuilt = not all(layer.built for layer in member(call.model, "_flatten_layers")())
        self._probing = call.role != "predict" or (keras.backend.backend() == "jax" and unbuilt)

    # What Keras calls.

    @property
    def num_batches(self) -> int | None:
        return self.epochs.length(self.pipeline.length(self.reading, self.epochs.position.pass_))

    @property
    def data_adapter(self) -> "Feed":
        return self

    def get_jax_iterator(self) -> Iterator[Any]:
        return iter([tensors.jax_host(self.peek())])

    def reset(self) -> None:
        self._probing = False
        register(self)  # A callback may have evaluated on other input since.

    def __iter__(self) -> Iterator[Step]:
        if self._probing:
            return self._probe()
        # Keras's own BackupAndRestore sets this epoch when training begins.
        if self._is_first_epoch and (epoch := getattr(self.call.model, "_initial_epoch", None)):
            self.pipeline.begin_fit(self.call.model, epoch, self.reading)
        self._is_first_epoch = False
        self._probing = self.call.role == "validation"  # Keras probes validation anew each time.
        return self._epoch()

    @abstractmethod
    def catch_stop_iteration(self) -> contextlib.AbstractContextManager[None]:
        """Keras runs each epoch inside it."""

    # What the callbacks call.

    @property
    def step(self) -> int:
        return self.epochs.step

    @property
    def waits(self) -> Sequence[float]:
        return self.peers.waits

    @abstractmethod
    def peek(self) -> Batch:
        """Returns a batch to build the model with. No step loses it."""

    @abstractmethod
    def at_last_step(self) -> bool:
        """Whether the step just taken is known to be the epoch's last."""

    def example(self) -> Any:
        """What `peek` gives, as tensors."""
        return (self.device.example if self.device else tensors.converter())(self.peek())

    def get_state(self, *, epoch_done: bool) -> dict[str, Any]:
        position = self.epochs.saved_position(epoch_done=epoch_done)
        return self.pipeline.state_at(position, self.reading.shuffle, epoch_done=epoch_done)

    def set_state(self, state: Mapping[str, Any]) -> None:
        self.pipeline.set_state(state)

    # The epoch.

    def _hand_over(self, batch: Batch) -> Batch:
        """Returns the batch as the model expects it. The first one decides what that takes."""
        if self._handover is None:
            layout = None if self._preprocessor else self.pipeline.source.layout()
            self._handover = handover_for(self.call, self.pipeline.settings, layout, batch)
        return self._handover(batch)

    @abstractmethod
    def _epoch(self) -> Iterator[Step]: ...

    def _end_epoch(self, *, spent: bool) -> None:
        if self.epochs.end(self.call.role, spent=spent):
            self.call.model.stop_training = True

    def _probe(self) -> Iterator[Step]:
        yield 0, 0, Execution(self.example(), iter(()))
        raise unsupported("it trains on a batch that it should only have looked at")


class Execution(Iterator[Any]):
    """The batches of one call of the step function, in each of the forms that Keras reads."""

    __slots__ = ("_commit", "_first", "_rest", "_unpack")

    def __init__(
        self,
        first: Any,
        rest: Iterator[Any],
        commit: Callable[[], None] | None = None,
        unpack: Callable[[Batch], Any] = Batch.value,
    ) -> None:
        """A value is tensors, or a `Batch` that is left packed for a reader of `raw`."""
        self._first, self._rest, self._commit, self._unpack = [first], rest, commit, unpack

    def __next__(self) -> Any:
        value = self._take()
        return self._unpack(value) if type(value) is Batch else value

    def raw(self) -> Iterator[Any]:
        yield self._take()
        yield from self._rest

    def _take(self) -> Any:
        if not self._first:
            return next(self._rest)
        if self._commit:
            self._commit()
        return self._first.pop()

    def __getitem__(self, index: int) -> Any:
        if index or not self._first:
            raise unsupported("it reads a step's batches out of order")
        return next(self)
