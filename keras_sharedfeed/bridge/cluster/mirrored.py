"""The step function under MirroredStrategy and MultiWorkerMirroredStrategy."""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.batch import Batch
from keras_sharedfeed.bridge.call import Call
from keras_sharedfeed.bridge.cluster.peers import lost_worker
from keras_sharedfeed.bridge.cluster.replica_step import ReplicaStep
from keras_sharedfeed.bridge.feed import Execution
from keras_sharedfeed.bridge.tensors import tensorflow_leaf

_PEER_ERRORS = (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError)


@contextlib.contextmanager
def installed(call: Call) -> Iterator[None]:
    """In place of Keras's own, a function that takes `Batch`es and splits them among replicas."""
    step = ReplicaStep.of(call.model, call.role)
    stock = step.keras_function

    def function(given: Any) -> Any:
        if isinstance(given, Execution) or (isinstance(given, list) and type(given[0]) is Batch):
            return step.combined([_run(call.model, step, batch) for batch in given])
        return stock(given)  # a callback has called train_on_batch or its like

    with step.installed(function):
        yield


def _run(model: Any, step: ReplicaStep, batch: Batch) -> Any:
    tree = batch.tree
    with tf.device("CPU:0"):
        leaves = [tensorflow_leaf()(leaf) for leaf in batch.leaves]

    def run(all_rows: Any, *leaves: Any) -> Any:
        return step(trees.unflatten(tree, leaves), all_rows)

    def trace(specs: list[Any]) -> Any:
        signature = [tf.TensorSpec((), tf.int32), *specs]
        return tf.function(run, signature, autograph=False, jit_compile=model.jit_compile)

    specs = [tf.type_spec_from_value(leaf) for leaf in leaves]
    function = run if model.run_eagerly else step.traced(tree, specs, trace)
    try:
        return function(tf.constant(batch.all_rows or batch.rows), *leaves)
    except _PEER_ERRORS as error:
        if batch.all_rows is None:  # there is no other worker
            raise
        raise lost_worker(error) from error
