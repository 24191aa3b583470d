"""Lets Keras 3 train the variables that a `variable_partitioner` has cut into shards.

Keras takes such a variable for an ordinary one, and asks it for a handle and a device. Here it
stays one variable to the optimizer, so norms, constraints and saved files are those of the whole.
Its gradient is joined from those of its shards, and the optimizer's own variables are cut like it.
Nothing changes for any other variable.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from keras_sharedfeed.bridge.compat import find, member, patch

Method: TypeAlias = Callable[..., Any]


@functools.cache
def install() -> None:
    """Patches TensorFlow, once in a process. `compat.PATCHES` gives the reason for each patch."""
    kind = find("ShardedVariable")
    for name in ("_unique_id", "_distribute_strategy"):
        setattr(kind, name, _from_first_shard(name))
    kind.__array__ = lambda variable, dtype=None, copy=None: np.asarray(variable.numpy(), dtype)
    patch("ParameterServerStrategyV2Extended.colocate_vars_with", _colocate)
    patch("ParameterServerStrategyV2Extended.update", _update)
    patch("GradientTape.gradient", _gradient)


def _shards(variable: object) -> list[tf.Variable]:
    """Returns the shards of a Keras or TensorFlow variable, and none if it is not sharded."""
    for candidate in (variable, getattr(variable, "value", None)):
        if isinstance(candidate, find("ShardedVariable")):
            return list(candidate.variables)
    return []


def _from_first_shard(name: str) -> property:
    return property(lambda variable: member(variable.variables[0], name))


def _colocate(stock: Method, extended: object, colocate_with_variable: object) -> object:
    if _shards(colocate_with_variable):
        return contextlib.nullcontext()
    return stock(extended, colocate_with_variable)


def _update(
    stock: Method, extended: object, var: object, fn: Method, *rest: object, **options: object
) -> object:
    def on_whole(first: object, *values: object, **named: object) -> object:
        # The stock call has placed all ops beside the first shard.
        with tf.compat.v1.get_default_graph().colocate_with(None, ignore_existing=True):
            return fn(var, *values, **named)

    if shards := _shards(var):
        return stock(extended, shards[0], on_whole, *rest, **options)
    return stock(extended, var, fn, *rest, **options)


def _gradient(
    stock: Method, tape: object, target: object, sources: object, *rest: object, **options: object
) -> object:
    flat = tf.nest.flatten(sources)
    if not any(map(_shards, flat)):
        return stock(tape, target, sources, *rest, **options)
    shards = [_shards(source) or [source] for source in flat]
    gradients = stock(tape, target, shards, *rest, **options)
    return tf.nest.pack_sequence_as(sources, [*map(_joined, gradients, shards)])


def _joined(gradients: list[tf.Tensor | None], shards: list[tf.Variable]) -> tf.Tensor | None:
    """Joins the gradients of a variable's shards. The result is sparse if all of them are."""
    if len(shards) == 1 or all(gradient is None for gradient in gradients):
        return gradients[0]
    sparse = [gradient for gradient in gradients if isinstance(gradient, tf.IndexedSlices)]
    if len(sparse) < len(shards):
        pairs = zip(gradients, shards, strict=True)
        return tf.concat([tf.zeros_like(shard) if g is None else g for g, shard in pairs], 0)
    *starts, rows = itertools.accumulate((shard.shape[0] for shard in shards), initial=0)
    indices = [part.indices + start for part, start in zip(sparse, starts, strict=True)]
    values, shape = [part.values for part in sparse], [rows, *shards[0].shape[1:]]
    return tf.IndexedSlices(tf.concat(values, 0), tf.concat(indices, 0), tf.constant(shape))
