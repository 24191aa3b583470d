"""Defines what the bridge asks of the place where steps run."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from keras_sharedfeed.batches.batch import Batch
from keras_sharedfeed.bridge import tensors
from keras_sharedfeed.measure.timeline import Event

StepFunction: TypeAlias = Callable[..., Any]  # Keras's `train_function` is one.
Transfer: TypeAlias = Callable[[], Any]  # A call waits for a copy to end, and returns the result.


class Device:
    """The place where steps run. Subclasses override what differs from a CPU.

    A CPU reads a batch where it lies, and its step has ended when the call returns.
    """

    gpus: Sequence[int] = ()  # These are CUDA's numbers of the GPUs that run the steps.
    counts_apart = False  # If True, metrics hold this rank's share and not the cluster's sum.
    begins_when_launched = False  # If True, a compiled step begins only as its call returns.
    ends_with_logs = False  # If True, only its logs show when a step has ended.

    def __init__(self) -> None:
        self._convert = tensors.converter()

    def convert(self, batch: Batch) -> Any:
        """Returns the batch as `step_function` takes it: as tensors, unless that unpacks it."""
        return self.unpack(batch)

    def unpack(self, batch: Batch) -> Any:
        """Returns the batch as tensors, for one step."""
        return self._convert(batch)

    def example(self, batch: Batch) -> Any:
        """Returns the batch as tensors, for Keras to build a model with."""
        return self._convert(batch)

    def execution(self, batches: Iterable[Batch], steps_per_execution: int) -> Iterator[Any]:
        """Returns the batches of one call of JAX's step function, which takes them all at once."""
        return tensors.jax_execution(batches, steps_per_execution)

    def stages(self, batch: Batch) -> bool:
        """Tells whether the batch should be sent ahead of its step."""
        return bool(self.gpus)

    def send(self, batch: Batch) -> Transfer:
        """Begins to copy the batch to the device, and holds its arrays until that has ended."""
        value = self.convert(batch)
        return lambda: value

    def arrive(self, copied: Any, batch: Batch) -> Any:
        """Returns what was copied as the step function takes it, right before its step."""
        return copied

    def record_event(self, outputs: object = None) -> Event | None:
        """Returns an event for the end of the step that has just returned, or None if it ended."""
        return None

    def await_logs(self, outputs: object) -> None:
        """Waits for a step's logs, as Keras would next. It is needed if `ends_with_logs`."""

    def step_function(self, stock: StepFunction) -> StepFunction:
        """Returns the function that runs in the place of Keras's own."""
        return stock
