"""What the bridge asks of the place where steps run."""

from collections.abc import Callable
from typing import Any, TypeAlias

from keras_sharedfeed.batches.batch import Batch
from keras_sharedfeed.bridge import tensors
from keras_sharedfeed.measure.timeline import Event

StepFunction: TypeAlias = Callable[..., Any]  # Keras's `train_function` or its like


class Device:
    """As it stands, a CPU: it reads a batch where that lies, and a step ends with its call."""

    def __init__(self) -> None:
        self._convert = tensors.converter()

    def convert(self, batch: Batch) -> Any:
        """The batch as the step function takes it."""
        return self._convert(batch)

    def record_event(self, outputs: object = None) -> Event | None:
        """For the step that has just returned. None: it has ended."""
        return None

    def step_function(self, stock: StepFunction) -> StepFunction:
        """What runs in the place of Keras's own."""
        return stock
