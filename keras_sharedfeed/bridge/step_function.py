"""Inspects a model's steps, and overrides parts of the model while they run.

A step function is Keras's `train_function`, `test_function` or `predict_function`. One call of it
is an execution, which takes `steps_per_execution` steps. `compat.OVERRIDES` lists what is
overridden.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator

import keras

from keras_sharedfeed.batches.batch import Batch
from keras_sharedfeed.batches.composite import Foreign
from keras_sharedfeed.bridge import tensors
from keras_sharedfeed.bridge.compat import member, replaced

KINDS = {"train": "train", "validation": "test", "evaluate": "test", "predict": "predict"}
_SEEDS_APART = 104_729  # It is large, since people number their layers' seeds in turn.


def wrapped(
    owner: object, name: str, wrapper: Callable[..., object]
) -> contextlib.AbstractContextManager[None]:
    """Makes a method of one object call `wrapper` for a while, with the stock method first."""
    stock = (member if name.startswith("_") else getattr)(owner, name)
    return replaced(owner, name, functools.partial(wrapper, stock))


@contextlib.contextmanager
def own_draws(model: "keras.Model", replica: Callable[[], object]) -> Iterator[None]:
    """Makes the model's seed generators give each replica other seeds, from their one state."""

    def shifted(stock: Callable[..., Foreign], *args: object, **kwargs: object) -> object:
        seed = stock(*args, **kwargs)
        shift = keras.ops.convert_to_tensor([_SEEDS_APART, 0]) * keras.ops.cast(replica(), "int32")
        return seed + keras.ops.cast(shift, seed.dtype)

    layers = member(model, "_flatten_layers")()
    with contextlib.ExitStack() as stack:
        for one in {one for layer in layers for one in member(layer, "_seed_generators")}:
            stack.enter_context(wrapped(one, "next", shifted))
        yield


def is_stock(step_function: object) -> bool:
    """Tells whether a step function is Keras's own."""
    return getattr(step_function, "__module__", "").startswith("keras.")


def is_own(model: "keras.Model", *methods: str) -> bool:
    """Tells whether the user has written any of these methods of the model."""
    homes = (getattr(getattr(model, name), "__module__", None) or "" for name in methods)
    return not all(home.startswith(("keras.", "keras_hub.")) for home in homes)


def has_summed_loss(model: "keras.Model") -> bool:
    """Tells whether the model's losses are sums over the rows, and not means."""
    losses = keras.tree.flatten(model.loss)
    return all(getattr(loss, "reduction", None) == "sum" for loss in losses)


def trace_step(model: "keras.Model", kind: str, batch: Batch) -> bool:
    """Traces the model's step on a batch, and tells whether that has worked.

    This makes the variables that the step would make, and changes none. Only TensorFlow can do it,
    and only outside a strategy, so anywhere else the result is False.
    """
    if keras.backend.backend() != "tensorflow":
        return False
    import tensorflow as tf

    if (
        model.distribute_strategy is not tf.distribute.get_strategy()
        or tf.distribute.has_strategy()
    ):
        return False
    step = getattr(model, f"{kind}_step")
    try:
        with warnings.catch_warnings(action="ignore"):
            tf.function(step).get_concrete_function(tensors.converter()(batch))
    except Exception:
        return False
    return True
