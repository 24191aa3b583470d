"""Turns our batches into a `tf.data.Dataset`, for `as_tf_dataset`."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from keras_sharedfeed.batches import composite
from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.arrays import dtype_name, tensorflow_dtype
from keras_sharedfeed.batches.batch import Batch, to_numpy
from keras_sharedfeed.batches.composite import RAGGED, Composite
from keras_sharedfeed.errors import BadBatch, empty_source


def to_tf_dataset(
    batches: Callable[[], Iterator[Batch]], examples: list[Batch], length: int | None, padded: bool
) -> Any:
    """Returns a dataset over `batches`, whose signature is worked out from `examples`.

    An axis has a fixed size if the examples agree on it, since `layer.adapt` needs to know the
    size.
    """
    import tensorflow as tf

    _leave_gpus_to_the_backend(tf)
    if not examples:
        raise empty_source("this stream gave none")
    tree = examples[0].tree
    columns = zip(*(batch.leaves for batch in examples), strict=True)
    specs = [_spec(tf, column, padded) for column in columns]

    def checked() -> Iterator[Any]:
        for batch in batches():
            leaves = [
                composite.to_tensorflow(v) if type(v) is Composite else to_numpy(v)
                for v in batch.leaves
            ]
            for number, (leaf, spec) in enumerate(zip(leaves, specs, strict=True)):
                if not spec.shape.is_compatible_with(leaf.shape):
                    raise BadBatch(
                        f"as_tf_dataset() took {trees.field_name(tree, number)} for {spec.shape} "
                        f"from the first batches, but a later one is {leaf.shape}. Use "
                        "tf.data.Dataset.from_generator with an output_signature of your own."
                    )
            yield trees.unflatten(tree, leaves)

    dataset = tf.data.Dataset.from_generator(checked, output_signature=trees.unflatten(tree, specs))
    return dataset.apply(tf.data.experimental.assert_cardinality(length)) if length else dataset


def _leave_gpus_to_the_backend(tf: Any) -> None:
    """Hides the GPUs from TensorFlow under another backend, since it takes all their memory."""
    keras = sys.modules.get("keras")
    backend = keras.backend.backend() if keras else os.environ.get("KERAS_BACKEND")
    if backend and backend != "tensorflow":
        with contextlib.suppress(RuntimeError):  # The program has started TensorFlow already.
            tf.config.set_visible_devices([], "GPU")


def _spec(tf: Any, column: tuple[Any, ...], padded: bool) -> Any:
    first = column[0]
    dtype = tf.as_dtype(tensorflow_dtype(dtype_name(first)))
    sizes = zip(*(leaf.shape for leaf in column), strict=True)
    shape = [axis[0] if len(set(axis)) == 1 else None for axis in sizes]
    # The number of rows is always left open, and so is the length of a padded sequence.
    free = 2 if padded and (not dtype.is_floating or len(shape) > 2) else 1
    shape = [None if axis < free else size for axis, size in enumerate(shape)]
    if type(first) is not Composite:
        return tf.TensorSpec(shape, dtype)
    if first.origin == RAGGED:
        return tf.RaggedTensorSpec(shape, dtype, len(first.splits), first.splits[0].dtype)
    return tf.SparseTensorSpec(shape, dtype)
