"""What the bridge asks of the place where steps run."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from keras_sharedfeed.batches.batch import Batch
from keras_sharedfeed.bridge import tensors
from keras_sharedfeed.measure.timeline import Event

StepFunction: TypeAlias = Callable[..., Any]  # Keras's `train_function` or its like
Transfer: TypeAlias = Callable[[], Any]  # it has begun. A call waits for it, and gives the copy


class Device:
    """As it stands, a CPU: it reads a batch where that lies, and a step ends with its call."""

    gpus: Sequence[int] = ()  # those that run its steps, by CUDA's numbers
    counts_apart = False  # a metric's variables hold this rank's share, and not the cluster's sum

    def __init__(self) -> None:
        self._convert = tensors.converter()

    def convert(self, batch: Batch) -> Any:
        """The batch as `step_function` takes it: unpacked, unless that function does so."""
        return self.unpack(batch)

    def unpack(self, batch: Batch) -> Any:
        """The batch as tensors, for one step."""
        return self._convert(batch)

    def example(self, batch: Batch) -> Any:
        """The batch as tensors, for Keras to build a model with."""
        return self._convert(batch)

    def execution(self, batches: Iterable[Batch], steps_per_execution: int) -> Iterator[Any]:
        """On JAX, which takes the batches of one call of its step function all at once."""
        return tensors.jax_execution(batches, steps_per_execution)

    def stages(self, batch: Batch) -> bool:
        """Whether the batch should be sent ahead of its step."""
        return bool(self.gpus)

    def send(self, batch: Batch) -> Transfer:
        """Begin to copy it to the device's memory, and hold its arrays until that has ended."""
        value = self.convert(batch)
        return lambda: value

    def arrive(self, copied: Any, batch: Batch) -> Any:
        """What was copied, as the step function takes it. Called right before its step."""
        return copied

    def record_event(self, outputs: object = None) -> Event | None:
        """For the step that has just returned. None: it has ended."""
        return None

    def step_function(self, stock: StepFunction) -> StepFunction:
        """What runs in the place of Keras's own."""
        return stock
