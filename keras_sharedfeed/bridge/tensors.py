"""Turns a batch into each backend's tensors, without a copy where the backend allows that."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_sharedfeed.batches import composite
from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.batch import ALIGNMENT, Batch, to_numpy
from keras_sharedfeed.batches.composite import RAGGED, Composite, Foreign
from keras_sharedfeed.bridge.compat import find, unsupported

# Keras gives arrays of these dtypes to torch without casting them.
_TORCH_DTYPES = {"bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32"}


def converter() -> Callable[[Batch], Any]:
    """Returns the function that turns a batch into the current backend's tensors."""
    backend = keras.backend.backend()
    if backend == "jax":
        return lambda batch: jax_place(jax_host(batch))
    convert: Callable[[Any], Any] = torch_leaf if backend == "torch" else _dense
    if backend == "tensorflow":
        convert = tensorflow_leaf()
    return lambda batch: trees.unflatten(batch.tree, [convert(leaf) for leaf in batch.leaves])


@functools.cache
def tensorflow_leaf() -> Callable[[Any], Any]:
    """Returns the function that turns one field into a TensorFlow tensor, by DLPack if it can."""
    import tensorflow as tf

    from_dlpack = tf.experimental.dlpack.from_dlpack

    def convert(leaf: Any) -> Any:
        if type(leaf) is not np.ndarray:
            return composite.to_tensorflow(leaf) if type(leaf) is Composite else leaf
        if leaf.dtype == object:
            return tf.constant(leaf, tf.string)
        flags = leaf.flags
        fit = leaf.size and leaf.dtype.kind in "fiub" and flags.c_contiguous and flags.writeable
        # TensorFlow aborts the process if DLPack hands it a pointer that is not aligned.
        if fit and leaf.__array_interface__["data"][0] % ALIGNMENT == 0:
            return from_dlpack(leaf.__dlpack__())
        return tf.convert_to_tensor(leaf)

    return convert


def _dense(leaf: Any) -> Any:
    return np.asarray(to_numpy(leaf))


def torch_leaf(leaf: Any) -> Any:
    """Returns one field as a tensor on Keras's device. Text stays an array."""
    import torch

    array = _dense(leaf)
    if array.dtype == object:
        return array
    if array.dtype == np.float64:  # Keras casts it too, since Apple's GPUs have no float64.
        array = array.astype(keras.config.floatx(), copy=False)
    # Keras would copy an array, but leaves a tensor where it lies.
    shares = array.dtype.name in _TORCH_DTYPES and array.flags.carray
    return keras.ops.convert_to_tensor(torch.from_numpy(array) if shares else array)


def jax_host(batch: Batch) -> Any:
    """Returns the batch as JAX takes it, while it is still in the host's memory."""

    def convert(leaf: Any) -> Any:
        if type(leaf) is Composite and leaf.origin != RAGGED:
            # The number of values is part of the shape, and each shape is compiled.
            return composite.to_jax(leaf, 1 << (len(leaf.values) - 1).bit_length())
        return _dense(leaf)

    return trees.unflatten(batch.tree, [convert(leaf) for leaf in batch.leaves])


def jax_place(value: Any, *, stacked: bool = False) -> Any:
    """Puts the result of `jax_host` on the devices. With `stacked`, its first axis counts steps."""
    distribution = keras.distribution.distribution()
    if distribution is not None:
        import jax

        mesh = distribution.device_mesh
        replicas = mesh.shape[mesh.axis_names.index(distribution.batch_dim_name)]
        uneven = any(leaf.shape[stacked] % replicas for leaf in jax.tree.leaves(value))
        if uneven and jax.process_count() == 1:
            # JAX cannot cut a short batch unevenly, so every device takes all of it.
            everywhere = jax.sharding.NamedSharding(mesh.backend_mesh, jax.sharding.PartitionSpec())
            return jax.device_put(value, everywhere)
    place = find("_data_to_jax_arrays_on_devices")
    return place(value, **({"is_super_batch": True} if stacked else {}))


def jax_execution(batches: Iterable[Batch], steps_per_execution: int) -> Iterator[Any]:
    """Returns what one call of JAX's step function reads. Newer Keras wants the batches stacked."""
    values = map(jax_host, batches)
    if not _jax_stacks():
        return iter([jax_place(value) for value in values])
    unstacked = find("PartialBatchList")
    group = next(find("super_batch_iterator")(values, steps_per_execution))
    if isinstance(group, unstacked):
        return iter([unstacked(map(jax_place, group))])
    return iter([jax_place(group, stacked=True)])


def jax_unstacked(value: object, steps_per_execution: int) -> Iterator[object]:
    """Returns what JAX's step function reads for one step, on a batch that is on the devices."""
    stacks = steps_per_execution > 1 and _jax_stacks()
    return iter([find("PartialBatchList")([value]) if stacks else value])


def jax_group(item: Foreign) -> Sequence[object] | None:
    """Returns the batches in one item that JAX's step function reads, unless they are stacked."""
    if not _jax_stacks():
        return [item]
    return item if isinstance(item, find("PartialBatchList")) else None


@functools.cache
def _jax_stacks() -> bool:
    """Tells whether this release of Keras stacks the batches of an execution."""
    adapter = find("DataAdapter")
    extra = set(inspect.signature(adapter.get_jax_iterator).parameters) - {"self"}
    if extra - {"super_batch"}:
        raise unsupported(f"its JAX iterator takes {sorted(extra)}")
    return bool(extra)
