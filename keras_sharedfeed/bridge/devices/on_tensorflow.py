"""Runs steps on TensorFlow, where a step has ended when its logs can be read."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.batch import Batch
from keras_sharedfeed.bridge.devices.device import Device, StepFunction, Transfer
from keras_sharedfeed.bridge.feed import Execution
from keras_sharedfeed.bridge.graph_loop import GraphLoop, can_loop
from keras_sharedfeed.bridge.staging import BlockingCopies
from keras_sharedfeed.bridge.step_function import is_stock
from keras_sharedfeed.bridge.tensors import tensorflow_leaf


class TensorFlowDevice(Device):
    """TensorFlow's default device, or this process's devices in a strategy."""

    def __init__(
        self, strategy: "tf.distribute.Strategy | None" = None, *, may_loop: bool = False
    ) -> None:
        """With `may_loop`, the steps of an execution may run as one `GraphLoop`."""
        super().__init__()
        self._may_loop, self._loops = may_loop, False
        self._names = _device_names(strategy)
        specs = [*map(tf.DeviceSpec.from_string, self._names)]
        used = [spec.device_index for spec in specs if spec.device_type == "GPU"]
        self.gpus = sorted({visible_gpus()[index] for index in used})
        is_on_cpu = all(spec.device_type == "CPU" for spec in specs)
        self.ends_with_logs = not (is_on_cpu and tf.config.experimental.get_synchronous_execution())
        self._copies = BlockingCopies(self.gpus)

    def convert(self, batch: Batch) -> Any:
        return batch if self._loops and can_loop(batch) else self.unpack(batch)

    def stages(self, batch: Batch) -> bool:
        return bool(self.gpus) and not (self._loops and can_loop(batch))

    def await_logs(self, outputs: object) -> None:
        for value in outputs.values() if isinstance(outputs, dict) else ():
            if isinstance(value, tf.Tensor):
                value.numpy()

    def step_function(self, stock: StepFunction) -> StepFunction:
        # A function of the user's own may do anything with its iterator.
        self._loops = self._may_loop and is_stock(stock)
        if not self._loops:
            return stock
        loop = GraphLoop(lambda tree, leaves: stock([trees.unflatten(tree, leaves)]), stock)

        def function(given: Any) -> Any:
            if isinstance(given, Execution):
                return loop.run(given.raw(), lambda value: stock([value]))
            return stock(given)  # A callback has called `train_on_batch` or the like.

        return function

    def send(self, batch: Batch) -> Transfer:
        return self._copies.start(self._copy, batch)

    def _copy(self, batch: Batch) -> Any:
        return trees.unflatten(batch.tree, copy_leaves(batch, self._names[0]))


def host_leaves(batch: Batch) -> list["tf.Tensor"]:
    """Returns the batch's fields as tensors on the CPU."""
    with tf.device("CPU:0"):
        return [tensorflow_leaf()(leaf) for leaf in batch.leaves]


def copy_leaves(batch: Batch, device: str) -> list["tf.Tensor"]:
    """Copies the fields to a device. TensorFlow holds the slot for as long as a copy reads it."""
    leaves = host_leaves(batch)
    with tf.device(device):
        return [tf.identity(leaf) if _can_travel(leaf) else leaf for leaf in leaves]


def visible_gpus() -> list[int]:
    """Returns CUDA's number for each logical GPU. TensorFlow's own numbers skip hidden GPUs."""
    return [
        int(gpu.name.rpartition(":")[2])
        for gpu in tf.config.get_visible_devices("GPU")
        for _ in tf.config.get_logical_device_configuration(gpu) or [gpu]
    ]


def _device_names(strategy: "tf.distribute.Strategy | None") -> Sequence[str]:
    """Returns the device of each replica in this process."""
    try:
        return list((strategy or tf.distribute.get_strategy()).extended.worker_devices)
    except RuntimeError:  # The default strategy has no devices of its own.
        return [tf.identity(0.0).device]


def _can_travel(leaf: object) -> bool:
    """TensorFlow keeps text and int32 in the host's memory, wherever it says that they are."""
    return isinstance(leaf, tf.Tensor) and leaf.dtype not in (tf.string, tf.int32)
