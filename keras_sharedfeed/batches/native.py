"""A `Composite` as a sparse or ragged value of TensorFlow, JAX or SciPy.

Outside the bridge a library is imported only to give back a value that the user made with it.
"""

import importlib

import numpy as np

from keras_sharedfeed.batches.composite import RAGGED, Composite, Foreign


def as_given(field: Composite) -> Foreign:
    if field.origin == "jax":
        return to_jax(field, len(field.values))
    if not field.origin.startswith("csr"):
        return to_tensorflow(field)
    make = getattr(importlib.import_module("scipy.sparse"), field.origin)
    return make((field.values, field.coordinates[:, 0], field.splits[0]), shape=field.shape)


def to_tensorflow(field: Composite) -> Foreign:
    import tensorflow as tf

    values = tf.constant(field.values, tf.string if field.dtype.hasobject else None)
    if field.origin != RAGGED:
        return tf.SparseTensor(field.indices(), values, field.shape)
    for splits, size in reversed(list(zip(field.splits, field.shape[1:], strict=False))):
        if size is None:
            values = tf.RaggedTensor.from_row_splits(values, splits, validate=False)
        else:
            size, rows = (splits.dtype.type(n) for n in (size, len(splits) - 1))
            values = tf.RaggedTensor.from_uniform_row_length(values, size, rows, False)
    return values


def to_jax(field: Composite, count: int) -> Foreign:
    """A sparse one with room for `count` values. JAX ignores those that lie outside it."""
    from jax.experimental.sparse import BCOO

    spare = count - len(field.values)
    values = np.concatenate([field.values, np.zeros(spare, field.dtype)])
    indices = np.vstack([field.indices(), np.tile(field.shape, (spare, 1))])
    return BCOO((values, indices), shape=field.shape)
