"""Everything in a model that training changes, and the parts of `fit` that a resume must set."""

from types import FrameType
from typing import Any

import keras
import numpy as np

from keras_sharedfeed.batches.batch import Array
from keras_sharedfeed.bridge import tensors
from keras_sharedfeed.bridge.compat import find, member
from keras_sharedfeed.bridge.feed import Feed


def _variables(model: Any) -> dict[str, list[Any]]:
    """By kind. The model's own include the seed state of layers such as Dropout."""
    # A GAN keeps its optimizers as attributes, or on the models inside it.
    layers = member(model, "_flatten_layers")()
    held = (value for layer in layers for value in vars(layer).values())
    optimizers = {id(o): o for o in held if isinstance(o, keras.optimizers.Optimizer)}
    metrics = list(model.metrics_variables)
    of_metrics = set(map(id, metrics))
    return {
        "model": [v for v in model.variables if id(v) not in of_metrics],
        "optimizer": [v for optimizer in optimizers.values() for v in optimizer.variables],
        "metrics": metrics,
        "seed": [find("global_seed_generator")().state],
    }


def take(model: Any) -> dict[str, list[Array]]:
    return {
        kind: [np.asarray(keras.ops.convert_to_numpy(variable)) for variable in variables]
        for kind, variables in _variables(model).items()
    }


def misfit(model: Any, values: dict[str, list[Array]]) -> str | None:
    """Why `values` cannot be assigned, if they cannot."""
    own = _variables(model)
    for kind, arrays in values.items():
        if len(arrays) != len(own[kind]):
            return f"it has {len(arrays)} {kind} variables, and this one {len(own[kind])}"
        for variable, array in zip(own[kind], arrays, strict=True):
            if tuple(variable.shape) != array.shape:
                return f"{variable.path} is {array.shape} there, and {tuple(variable.shape)} here"
    return None


def assign(model: Any, values: dict[str, list[Array]]) -> None:
    own = _variables(model)
    for kind, arrays in values.items():
        for variable, array in zip(own[kind], arrays, strict=True):
            variable.assign(array)


def build(model: Any, feed: Feed | None) -> None:
    """Create the variables that would otherwise appear only with the first step."""
    if feed is not None:
        member(model, "_symbolic_build")(data_batch=tensors.converter()(feed.peek()))
    elif model.built and model.optimizer is not None and not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)


def start_at(model: Any, epoch: int | None) -> None:
    """Set the epoch that the running `fit` starts with. It must be unset once that has begun."""
    member(model, "_initial_epoch")
    vars(model)["_initial_epoch"] = epoch


def is_fitting(model: Any, frame: FrameType | None) -> bool:
    """Keras tells its callbacks nothing when `fit` raises, so ask the stack."""
    while frame is not None:
        if frame.f_code.co_name == "fit" and frame.f_locals.get("self") is model:
            return True
        frame = frame.f_back
    return False
