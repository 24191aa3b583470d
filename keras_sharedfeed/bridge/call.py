"""One call of `fit`, `evaluate` or `predict`, as seen from where Keras sets up its input."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Literal, Self, TypeAlias

import keras

from keras_sharedfeed.batches.composite import Foreign
from keras_sharedfeed.bridge.compat import unsupported
from keras_sharedfeed.checks import optional_number
from keras_sharedfeed.delivery.pipeline import Pipeline
from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.plan.reading import Reading

Role: TypeAlias = Literal["train", "validation", "evaluate", "predict"]
Predicate: TypeAlias = Callable[[object], bool]

_REMEDIES = {
    "y": "Put the targets in the source: SharedQueueDataset((x, y), ...)",
    "sample_weight": "Put the weights in the source: SharedQueueDataset((x, y, weights), ...)",
    "batch_size": "Drop it: the dataset has its own batch_size",
    "validation_batch_size": "Drop it: the validation dataset has its own batch_size",
}


def refusal(name: str, value: Any) -> BadValue:
    shown = f"{name}={value!r}" if isinstance(value, int | float) else name
    return BadValue(f"{shown} cannot apply to a SharedQueueDataset. {_REMEDIES[name]}.")


def refusal_of_split(fraction: float, pipeline: Pipeline) -> BadValue:
    """Returns the error for `validation_split`. Its remedy holds out the same rows as Keras."""
    remedy = "Pass validation_data instead"
    if pipeline.traits.is_indexed and pipeline.samples:
        kept = math.floor(pipeline.samples * (1 - fraction))
        remedy = (
            f"To hold out the same last rows, train on `dataset.subset(slice({kept}))` and pass "
            f"`validation_data=dataset.subset(slice({kept}, None))`"
        )
    return BadValue(f"validation_split={fraction} cannot apply to a SharedQueueDataset. {remedy}.")


@dataclass(frozen=True)
class Call:
    """What Keras's `fit`, `evaluate` or `predict` has been asked to do.

    Attributes:
        arguments: Those that it gives to its `EpochIterator`.
        began: When it did so, by `time.perf_counter`.
    """

    model: Any
    role: Role
    arguments: Mapping[str, Any]
    epochs: int = 1
    initial_epoch: int = 0
    validation_data: object = None
    began: float = field(default_factory=time.perf_counter)

    @classmethod
    def seen_from(
        cls, frame: FrameType, arguments: dict[str, Any], trains: Predicate
    ) -> Self | None:
        """Keras tells its iterator neither the model nor the purpose, but its caller has both."""
        role: Any = frame.f_code.co_name
        if role not in ("fit", "evaluate", "predict") or "self" not in (scope := frame.f_locals):
            return None
        if role == "fit":
            # Training reads `fit`'s own x. If validation reads it too, that comes second.
            is_first = not any(map(trains, scope.values()))
            role = "train" if is_first and arguments.get("x") is scope.get("x") else "validation"
        if role == "validation":  # It inherits `batch_size`.
            arguments = {**arguments, "validation_batch_size": scope.get("validation_batch_size")}
        first = scope.get("initial_epoch", 0)
        epochs, held = scope.get("epochs", 1) - first, scope.get("validation_data")
        return cls(scope["self"], role, arguments, epochs, first, held)

    @property
    def strategy(self) -> Foreign:
        """The model's `tf.distribute.Strategy`, or None on another backend."""
        return self.arguments.get("distribute_strategy")

    @property
    def steps(self) -> int | None:
        steps = self.arguments.get("steps_per_epoch")
        steps = optional_number("The number of steps", None if steps == -1 else steps, 1)
        cap = getattr(keras.config, "max_steps_per_epoch", lambda: None)()
        return min(steps or cap, cap) if cap else steps

    @property
    def steps_per_execution(self) -> int:
        return int(self.arguments.get("steps_per_execution") or 1)

    @property
    def may_loop(self) -> bool:
        """Keras's `predict` puts the steps of an execution into one graph itself."""
        is_graph = not self.model.run_eagerly and self.role != "predict"
        return is_graph and self.steps_per_execution > 1

    @property
    def is_jitted(self) -> bool:
        """Whether XLA compiles the step, as it does for each shape."""
        is_xla = self.model.jit_compile and keras.backend.backend() != "torch"
        return bool(is_xla and not self.model.run_eagerly)

    @property
    def class_weight(self) -> list[tuple[int, float]]:
        weights = self.arguments.get("class_weight") or {}
        if not isinstance(weights, Mapping):
            raise BadValue(f"class_weight must be a dict by class. Received: {weights!r:.80}.")
        return [(int(label), float(weight)) for label, weight in weights.items()]

    def refuse_what_cannot_apply(self) -> None:
        size = "validation_batch_size" if self.role == "validation" else "batch_size"
        for name in ("y", "sample_weight", size):
            if self.arguments.get(name) is not None:
                raise refusal(name, self.arguments[name])
        known = {*_REMEDIES, "x", "shuffle", "class_weight", "distribute_strategy"}
        if unknown := set(self.arguments) - known - {"steps_per_epoch", "steps_per_execution"}:
            raise unsupported(f"its iterator takes a new argument, {min(unknown)}")

    def reading(self, pipeline: Pipeline) -> Reading:
        settings = pipeline.settings
        asked = self.arguments.get("shuffle") if settings.shuffle is None else settings.shuffle
        if self.role == "train":
            reading = Reading(bool(asked), steps=self.steps)
        elif self.role == "predict":
            reading = Reading.for_prediction(self.steps)._replace(role=next(pipeline.predictions))
        else:
            again = self.role == "validation"
            reading = Reading.for_evaluation(bool(asked), self.steps, again=again)._replace(role=1)
        return reading._replace(burst=self.steps_per_execution)
