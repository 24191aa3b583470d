"""Feeds KerasHub's tasks, which would turn their input into tf.data before Keras sees it."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType

import keras
import numpy as np

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.batch import Batch
from keras_sharedfeed.bridge.call import Call, refusal, refusal_of_split
from keras_sharedfeed.bridge.compat import HUB, patch
from keras_sharedfeed.bridge.expectations import check_targets
from keras_sharedfeed.bridge.step_function import is_own
from keras_sharedfeed.delivery.pipeline import pipeline_of
from keras_sharedfeed.errors import FeedError, ProducerError
from keras_sharedfeed.plan.settings import Settings

_BUILDER = "_build_dataset"  # Releases before 0.32 lack it.


def install(module: ModuleType) -> None:
    """Lets our datasets pass unchanged through `module`, which is `compat.HUB`."""
    if hasattr(module, _BUILDER):
        patch(_BUILDER, lambda stock, x, *rest: x if pipeline_of(x) else stock(x, *rest))
    for name in ("fit", "evaluate", "predict"):
        patch(f"PipelineModel.{name}", _check_arguments)


def preprocessor_of(call: Call, settings: Settings) -> Callable[[Batch], Batch] | None:
    """Returns the function that a task applies to each batch, or None if there is none."""
    model = call.model
    if HUB not in sys.modules or not isinstance(model, sys.modules[HUB].PipelineModel):
        return None
    if getattr(model, "preprocessor", None) is None and not is_own(model, "preprocess_samples"):
        return None
    return functools.partial(_preprocess, call, settings)


def _check_arguments(stock: Callable[..., object], *args: object, **kwargs: object) -> object:
    """Refuses the arguments that KerasHub would drop before Keras sees them."""
    given = inspect.signature(stock).bind(*args, **kwargs).arguments
    is_ours = any(pipeline_of(given.get(name)) for name in ("x", "validation_data"))
    if is_ours and not hasattr(sys.modules[HUB], _BUILDER):
        raise FeedError("A SharedQueueDataset needs KerasHub 0.32. Install that release.")
    if (pipeline := pipeline_of(given.get("x"))) and given.get("validation_split"):
        raise refusal_of_split(given["validation_split"], pipeline)
    for name in ("y", "sample_weight", "batch_size"):
        if pipeline and given.get(name) is not None:
            raise refusal(name, given[name])
    return stock(*args, **kwargs)


def _preprocess(call: Call, settings: Settings, batch: Batch) -> Batch:
    tree = batch.tree
    fields = keras.tree.map_structure(_listed, keras.utils.unpack_x_y_sample_weight(batch.value()))
    try:
        value = call.model.preprocess_samples(*fields)
    except Exception as error:
        if tree[0] == "dict" and set(tree[2]) & set(trees.LABELS):
            check_targets(call, settings, tree, is_raw=True)
        raise ProducerError(
            f"The model's preprocessor failed on a batch of {trees.sketch(tree)}: "
            f"{type(error).__name__}: {error}"
        ) from error
    return Batch.from_value(value, "the result of the model's preprocessor")


def _listed(leaf: object) -> object:
    """Turns an array of text into lists of `str`, which is how KerasHub's layers take text."""
    if not isinstance(leaf, np.ndarray) or leaf.dtype != object:
        return leaf
    texts = [text.decode() if isinstance(text, bytes) else text for text in leaf.flat]
    return np.array(texts, object).reshape(leaf.shape).tolist()
