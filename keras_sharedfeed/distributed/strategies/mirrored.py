"""Runs steps under MirroredStrategy and MultiWorkerMirroredStrategy."""

import functools
import itertools
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.batch import Batch
from keras_sharedfeed.batches.tree import Tree
from keras_sharedfeed.bridge.call import Call
from keras_sharedfeed.bridge.devices.device import StepFunction
from keras_sharedfeed.bridge.devices.on_tensorflow import TensorFlowDevice, copy_leaves, host_leaves
from keras_sharedfeed.bridge.feed import Execution
from keras_sharedfeed.bridge.graph_loop import GraphLoop
from keras_sharedfeed.distributed.strategies.replica_step import ReplicaStep
from keras_sharedfeed.distributed.strategies.strategy import lost_worker
from keras_sharedfeed.plan.order import Shard

_PEER_ERRORS = (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError)


class Parts(NamedTuple):
    """A batch as tensors. It is whole, or in a part for each replica on that replica's device."""

    tree: Tree
    leaves: list[list["tf.Tensor"]]  # There is a list of fields for each part.
    all_rows: int  # These are the rows of all workers together, or 0 if there are no others.


class Replicas(TensorFlowDevice):
    """The replicas of this process. Their step function takes `Parts`."""

    def __init__(self, call: Call, place: Shard) -> None:
        # Workers vote before each step, which a graph cannot do for them.
        super().__init__(
            call.model.distribute_strategy, may_loop=call.may_loop and place.count == 1
        )
        self._call = call

    def unpack(self, batch: Batch) -> Parts:
        return Parts(batch.tree, [host_leaves(batch)], sum(batch.part_rows))

    def arrive(self, copied: Parts, batch: Batch) -> Parts:
        return copied._replace(all_rows=sum(batch.part_rows))  # It was staged before the vote.

    def step_function(self, stock: StepFunction) -> StepFunction:
        model = self._call.model
        step = ReplicaStep.of(model, self._call.role)

        run = functools.partial(_run, model, step)
        loop = GraphLoop(lambda tree, leaves: run(Parts(tree, [leaves], 0)), stock)
        self._loops = self._may_loop

        def function(given: Any) -> Any:
            if isinstance(given, Execution) and self._loops:
                return loop.run(given.raw(), run)
            if isinstance(given, Execution) or (type(given) is list and type(given[0]) is Parts):
                return step.combined(list(map(run, given)))
            return stock(given)  # A callback has called `train_on_batch` or the like.

        return function

    def _copy(self, batch: Batch) -> Parts:
        count = len(self._names)
        parts = (batch.slice(*Shard(index, count).bounds(batch.rows)) for index in range(count))
        return Parts(batch.tree, list(map(copy_leaves, parts, self._names)), 0)


def _run(model: "keras.Model", step: ReplicaStep, parts: Parts) -> Any:
    """Takes one step on all replicas, and returns its logs or predictions."""
    tree, count = parts.tree, len(parts.leaves)
    is_alone = not parts.all_rows
    leaves = list(itertools.chain.from_iterable(parts.leaves))

    def run(all_rows: "tf.Tensor", *leaves: "tf.Tensor") -> Any:
        each = len(leaves) // count
        data = [trees.unflatten(tree, leaves[n * each : (n + 1) * each]) for n in range(count)]
        return step(*data, all_rows=None if is_alone else all_rows)

    def trace(specs: list["tf.TypeSpec"]) -> Any:
        signature = [tf.TensorSpec((), tf.int32), *specs]
        return tf.function(run, signature, autograph=False, jit_compile=model.jit_compile)

    specs = [tf.type_spec_from_value(leaf) for leaf in leaves]
    function = run if model.run_eagerly else step.traced((tree, is_alone), specs, trace)
    try:
        return function(tf.constant(parts.all_rows), *leaves)
    except _PEER_ERRORS as error:
        if is_alone:
            raise
        raise lost_worker(error) from error
