"""The step function under MirroredStrategy and MultiWorkerMirroredStrategy."""

from typing import Any

import tensorflow as tf

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.batch import Batch
from keras_sharedfeed.bridge.call import Call
from keras_sharedfeed.bridge.cluster.peers import lost_worker
from keras_sharedfeed.bridge.cluster.replica_step import ReplicaStep
from keras_sharedfeed.bridge.devices.device import Device, StepFunction
from keras_sharedfeed.bridge.feed import Execution
from keras_sharedfeed.bridge.tensors import tensorflow_leaf

_PEER_ERRORS = (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError)


class Replicas(Device):
    """This process's. Their step function takes `Batch`es, and splits each among them."""

    def __init__(self, call: Call) -> None:
        super().__init__()
        self._call = call

    def convert(self, batch: Batch) -> Batch:
        return batch

    def step_function(self, stock: StepFunction) -> StepFunction:
        model = self._call.model
        step = ReplicaStep.of(model, self._call.role)

        def function(given: Any) -> Any:
            if isinstance(given, Execution) or (type(given) is list and type(given[0]) is Batch):
                return step.combined([_run(model, step, batch) for batch in given])
            return stock(given)  # a callback has called train_on_batch or its like

        return function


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
