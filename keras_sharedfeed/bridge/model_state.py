"""Saves and restores all that training changes in a model, and tells `fit` where to resume.

The order in which optimizers and variables are found here is part of the backup's format.
"""

import contextlib
import io
import itertools
import sys
from types import FrameType
from typing import TYPE_CHECKING, TypeAlias

import keras
import numpy as np

from keras_sharedfeed.batches.batch import Array
from keras_sharedfeed.bridge.compat import find, member, replaced
from keras_sharedfeed.bridge.feed import Feed
from keras_sharedfeed.bridge.step_function import is_own, trace_step
from keras_sharedfeed.errors import warn
from keras_sharedfeed.system.imports import is_a

if TYPE_CHECKING:
    import torch

_TORCH = "torch optimizers"  # Each is stored as the bytes of its state dict.
_MOST = 256  # So many items of a list or dict are searched. A longer one holds data.

Values: TypeAlias = dict[str, list[Array]]  # These are the values of variables, by their kind.
# These number the model's variables that each optimizer trains. An unbuilt optimizer has None.
Targets: TypeAlias = list[list[int] | None]


def _held(model: "keras.Model", *, nested: bool) -> list[object]:
    """Returns the attributes of all layers, and with `nested` what their lists and dicts hold.

    A GAN keeps its optimizers in such places.
    """
    held = [value for layer in member(model, "_flatten_layers")() for value in vars(layer).values()]
    seen: dict[int, object] = {}
    for value in held:
        if id(value) not in seen and nested and isinstance(value, list | tuple | dict):
            held += itertools.islice(value.values() if isinstance(value, dict) else value, _MOST)
        seen[id(value)] = value
    return list(seen.values())


def optimizers(model: "keras.Model", *, nested: bool = True) -> list["keras.Optimizer"]:
    """Returns every Keras optimizer that the model holds, and not only the compiled one."""
    return [o for o in _held(model, nested=nested) if isinstance(o, keras.optimizers.Optimizer)]


def _variables(model: "keras.Model", *, nested: bool = True) -> dict[str, list["keras.Variable"]]:
    """Returns the variables by kind. The model's include the seed state of layers like Dropout."""
    metrics = list(model.metrics_variables)
    of_metrics = set(map(id, metrics))
    return {
        "model": [v for v in model.variables if id(v) not in of_metrics],
        "optimizer": [v for one in optimizers(model, nested=nested) for v in one.variables],
        "metrics": metrics,
        "seed": [_global_seed()],
    }


def _global_seed() -> "keras.Variable":
    """Returns the state of Keras's global seed generator, which is made at its first use.

    It is made outside the distribution, since JAX refuses to spread a value that differs by
    process.
    """
    distribution = keras.distribution.distribution()
    if distribution is None or keras.backend.backend() != "jax":
        return find("global_seed_generator")().state
    keras.distribution.set_distribution(None)
    try:
        return find("global_seed_generator")().state
    finally:
        keras.distribution.set_distribution(distribution)


def take(model: "keras.Model", feed: Feed | None) -> tuple[Values, Targets]:
    """Returns the values of all variables, and which variables each optimizer trains."""
    variables = _variables(model)
    numbers = {id(variable): number for number, variable in enumerate(variables["model"])}
    targets: Targets = [
        [numbers.get(id(v), -1) for v in member(one, "_trainable_variables")] if one.built else None
        for one in optimizers(model)
    ]
    values = {kind: [*map(_whole, listed)] for kind, listed in variables.items()}
    if of_torch := _torch_optimizers(model):
        values[_TORCH] = [*map(_torch_state, of_torch)]
    if feed and _counts_apart(feed):
        parts = feed.peers.exchange_arrays(values["metrics"])
        values["metrics"] = [np.asarray(np.sum(one, 0, one[0].dtype)) for one in parts]
    return values, targets


def _whole(variable: "keras.Variable") -> Array:
    """Returns a variable's value. If several processes hold its parts, all must call this."""
    value = variable.value
    if not getattr(value, "is_fully_addressable", True) and not value.is_fully_replicated:
        from jax.experimental import multihost_utils

        return np.asarray(multihost_utils.process_allgather(value, tiled=True))
    return np.asarray(keras.ops.convert_to_numpy(variable))


def _counts_apart(feed: Feed) -> bool:
    return feed.device is not None and feed.device.counts_apart


def _torch_optimizers(model: "keras.Model") -> list["torch.optim.Optimizer"]:
    return [one for one in _held(model, nested=True) if is_a(one, "torch.optim", "Optimizer")]


def _torch_state(optimizer: "torch.optim.Optimizer") -> Array:
    sys.modules["torch"].save(optimizer.state_dict(), file := io.BytesIO())
    return np.frombuffer(file.getbuffer(), np.uint8)


def restore(
    model: "keras.Model", feed: Feed | None, values: Values, targets: Targets | None
) -> str | None:
    """Sets all variables but the metrics. If `values` do not fit the model, it returns the reason.

    A backup without `targets`, as 0.1.0 wrote them, lacks the optimizers that are in lists or
    dicts.
    """
    nested, values = targets is not None, dict(values)
    states, of_torch = values.pop(_TORCH, []), _torch_optimizers(model)
    if states and len(states) != len(of_torch):
        return f"it has {len(states)} torch optimizers, and this one {len(of_torch)}"
    _build(model, feed, values, targets)
    own = _variables(model, nested=nested)
    for kind, arrays in values.items():
        if len(arrays) != len(own[kind]):
            return f"it has {len(arrays)} {kind} variables, and this one {len(own[kind])}"
        for variable, array in zip(own[kind], arrays, strict=True):
            if tuple(variable.shape) != array.shape:
                return f"{variable.path} is {array.shape} there, and {tuple(variable.shape)} here"
    lacks_nested = len(optimizers(model, nested=nested)) < len(optimizers(model))
    if lacks_nested or (of_torch and not states):
        warn("The backup lacks torch's optimizers or those in lists or dicts, which start afresh.")
    for optimizer, state in zip(of_torch, states, strict=False):
        load = sys.modules["torch"].load
        optimizer.load_state_dict(load(io.BytesIO(state.tobytes()), "cpu", weights_only=True))
    # Among JAX processes an assignment is a collective, so all must go in the same order.
    for kind in sorted(values.keys() - {"metrics"}):
        _assign(own[kind], values[kind])
    return None


def restore_metrics(model: "keras.Model", feed: Feed | None, arrays: list[Array]) -> None:
    """Sets the metrics. Where each rank counts for itself, only the first gets the saved sums."""
    if not (feed and _counts_apart(feed) and feed.peers.index):
        _assign(model.metrics_variables, arrays)


def _assign(variables: list["keras.Variable"], arrays: list[Array]) -> None:
    for variable, array in zip(variables, arrays, strict=True):
        variable.assign(array)


def _build(
    model: "keras.Model", feed: Feed | None, values: Values, targets: Targets | None
) -> None:
    """Creates the variables that would otherwise appear only with the first step."""

    def lacks(*kinds: str) -> bool:
        own = _variables(model, nested=targets is not None)
        return any(len(own[kind]) < len(values.get(kind, ())) for kind in kinds)

    has_own_step = is_own(model, "train_step")
    if feed is not None:
        batch = feed.example()
        # With a step of its own, a model may have no `call`, and use its optimizer in any way.
        failures = contextlib.suppress(*[RuntimeError] * has_own_step)
        with replaced(model, "optimizer", None), failures:
            member(model, "_symbolic_build")(data_batch=batch)
    if not lacks("model"):
        variables = _variables(model)["model"]
        for optimizer, numbers in zip(optimizers(model), targets or (), strict=False):
            if numbers and min(numbers) >= 0 and not optimizer.built:
                optimizer.build([variables[number] for number in numbers])
    if feed is not None and has_own_step and lacks("model", "optimizer", "metrics"):
        if _steps_eagerly(model):
            model.train_step(batch)  # The backup then overwrites all that this changes.
        else:
            trace_step(model, "train", feed.peek())
    if lacks("optimizer") and model.built and model.optimizer and not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)


def _steps_eagerly(model: "keras.Model") -> bool:
    backend = keras.backend.backend()
    return backend == "torch" or (backend == "tensorflow" and bool(model.run_eagerly))


def start_at(model: "keras.Model", epoch: int | None) -> None:
    """Sets the epoch that the running `fit` starts with. Pass None once that epoch has begun."""
    member(model, "_initial_epoch")
    vars(model)["_initial_epoch"] = epoch


def is_fitting(model: "keras.Model", frame: FrameType | None) -> bool:
    """Tells by the stack whether `fit` still runs, since callbacks are not told when it raises."""
    while frame is not None:
        if frame.f_code.co_name == "fit" and frame.f_locals.get("self") is model:
            return True
        frame = frame.f_back
    return False
