"""Runs steps on several torch processes. Each steps on its part, and gradients are averaged."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import keras
import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from keras_sharedfeed.batches.batch import Array, Batch
from keras_sharedfeed.batches.spec import BatchSpec
from keras_sharedfeed.bridge.call import Call
from keras_sharedfeed.bridge.compat import member, replaced
from keras_sharedfeed.bridge.devices.detect import current_device
from keras_sharedfeed.bridge.devices.device import Device, StepFunction, Transfer
from keras_sharedfeed.bridge.feed import Execution
from keras_sharedfeed.bridge.peers import Peers
from keras_sharedfeed.bridge.step_function import has_summed_loss, own_draws, wrapped
from keras_sharedfeed.distributed.strategies.strategy import lost_worker
from keras_sharedfeed.measure.timeline import Event
from keras_sharedfeed.plan.order import key_of


def gather(mine: Array) -> Array:
    """Takes this rank's row of int64, and returns the rows of all ranks."""
    rows = torch.empty(dist.get_world_size(), mine.size, dtype=torch.int64, device="cpu")
    try:
        dist.all_gather(list(rows), torch.from_numpy(mine[0]), _host_group(dist.group.WORLD))
    except RuntimeError as error:
        raise lost_worker(error) from error
    return np.asarray(rows)


@functools.lru_cache(1)
def _host_group(world: "dist.ProcessGroup") -> "dist.ProcessGroup":
    """Returns a group between the CPUs, since on a GPU a vote would wait for the step."""
    return dist.new_group(backend="gloo")


class Part(NamedTuple):
    """This rank's part of one step as tensors, with the number of rows of every part."""

    value: object
    part_rows: tuple[int, ...]


class TorchRank(Device):
    """One rank, whose step function takes `Part`s. It leaves copies and events to its device."""

    def __init__(self, call: Call, peers: Peers) -> None:
        super().__init__()
        self._call, self._peers, self._local = call, peers, current_device()
        self.gpus = self._local.gpus

    def stages(self, batch: Batch) -> bool:
        return self._local.stages(batch)

    def send(self, batch: Batch) -> Transfer:
        return self._local.send(batch)

    def record_event(self, outputs: object = None) -> Event | None:
        return self._local.record_event(outputs)

    def step_function(self, stock: StepFunction) -> StepFunction:
        def function(given: Iterator[Part]) -> object:
            if not isinstance(given, Execution):  # A callback has called `train_on_batch`.
                return stock(given)
            results = [self._step(stock, part) for part in given]
            if self._call.role != "predict":
                return results[-1]
            return keras.tree.map_structure(lambda *parts: np.concatenate(parts), *results)

        return function

    def _step(self, stock: StepFunction, part: Part) -> object:
        outputs = stock([part.value])
        return self._fetched(outputs, part.part_rows) if self._call.role == "predict" else outputs

    def _fetched(self, outputs: object, part_rows: Sequence[int]) -> object:
        """Returns the predictions of all ranks in order, unless each has data of its own."""
        peers, leaves = self._peers, [v for v in keras.tree.flatten(outputs) if v is not None]
        arrays = [*map(keras.ops.convert_to_numpy, leaves)]
        if not part_rows[peers.shard.index] and not peers.join_arrays:
            arrays = [array[:0] for array in arrays]  # This drops the stand-in row.
        if peers.join_arrays or not peers.have_own_data:
            wanted = peers.rows_to_predict(part_rows)
            arrays = [np.concatenate(parts)[wanted] for parts in peers.exchange_arrays(arrays)]
        rest = iter(arrays)
        return keras.tree.map_structure(lambda v: v if v is None else next(rest), outputs)


class DataParallelRank(TorchRank):
    """A rank that holds the whole model, and weights its gradients by its share of the rows."""

    counts_apart = True

    def unpack(self, batch: Batch) -> Part:
        # A rank with no rows must still step, or the others would wait for its gradients.
        stepped = batch if batch.rows else BatchSpec.of(batch.densified()).zeros(1)
        return Part(super().unpack(stepped), batch.part_rows)

    def arrive(self, copied: object, batch: Batch) -> Part:
        if not batch.rows:
            return self.unpack(batch)
        return Part(self._local.arrive(copied, batch), batch.part_rows)

    def _step(self, stock: StepFunction, part: Part) -> object:
        share = part.part_rows[self._peers.shard.index] / sum(part.part_rows)
        with contextlib.ExitStack() as stack:
            self._draw_apart(stack)
            if self._call.role != "predict":
                self._weigh(stack, share)
            outputs = super()._step(stock, part)
        if self._call.role == "train":
            _average_statistics(self._call.model, share)
        return outputs

    def _draw_apart(self, stack: contextlib.ExitStack) -> None:
        """Gives this rank its own dropout masks, also where they come from torch's generators."""
        stack.enter_context(own_draws(self._call.model, lambda: self._peers.index))
        key = key_of(int(torch.randint(1 << 62, (), device="cpu")), self._peers.index)
        gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        stack.enter_context(torch.random.fork_rng(gpus))
        torch.default_generator.manual_seed(key)
        if gpus:
            torch.cuda.manual_seed(key)

    def _weigh(self, stack: contextlib.ExitStack, share: float) -> None:
        """Scales the gradients, so that their mean over the ranks is that of the whole batch."""
        model, scale = self._call.model, share * self._peers.shard.count
        if not share:
            stack.enter_context(_without_effect(model))
        elif has_summed_loss(model):
            whole = functools.partial(_as_if_of_all_rows, model, share)
            stack.enter_context(wrapped(model, "compute_loss", whole))
        if self._call.role == "train" and abs(scale - 1) > 1e-9:
            scaled = (lambda gradient: gradient * scale) if share else torch.zeros_like
            for weight in model.trainable_weights:
                stack.enter_context(weight.value.register_hook(scaled))


class ModelParallelRank(TorchRank):
    """A rank that takes each batch as one DTensor.

    Keras's means go wrong if a DTensor divides unevenly, so every rank gets all of such a batch.
    """

    def unpack(self, batch: Batch) -> Part:
        if self._is_even(batch):
            return self._part(super().unpack(batch), batch, self._mesh_axis)
        columns = self._peers.exchange_arrays(batch.densified().leaves)
        whole = Batch.of(batch.tree, [*map(np.concatenate, columns)])
        return self._part(super().unpack(whole), batch, None)

    def arrive(self, copied: object, batch: Batch) -> Part:
        if not self._is_even(batch):
            return self.unpack(batch)
        return self._part(self._local.arrive(copied, batch), batch, self._mesh_axis)

    @property
    def _mesh_axis(self) -> str:
        name: str = keras.distribution.distribution().batch_dim_name
        return name

    def _is_even(self, batch: Batch) -> bool:
        return set(batch.part_rows) == {batch.rows}

    def _part(self, value: object, batch: Batch, axis: str | None) -> Part:
        """Makes DTensors whose rows are divided along a mesh's axis, or not at all for None."""
        mesh = keras.distribution.distribution().device_mesh
        layout = keras.distribution.TensorLayout([axis], mesh).backend_layout
        placed = functools.partial(
            DTensor.from_local, device_mesh=layout.device_mesh, placements=layout.placements
        )
        tensors = keras.tree.map_structure(lambda v: v if v is None else placed(v), value)
        return Part(tensors, batch.part_rows)


def _average_statistics(model: "keras.Model", share: float) -> None:
    """Averages BatchNormalization's moving statistics, so that ranks evaluate and save alike."""
    layers = member(model, "_flatten_layers")()
    norms = [one for one in layers if isinstance(one, keras.layers.BatchNormalization)]
    values = [
        v.value.data
        for one in norms
        if one.trainable
        for v in (one.moving_mean, one.moving_variance)
    ]
    if values:
        dist.all_reduce(total := torch.cat(values) * share)
        for value, mean in zip(values, total.split([*map(len, values)]), strict=True):
            value.copy_(mean)


def _as_if_of_all_rows(
    model: "keras.Model", share: float, compute_loss: StepFunction, *args: object, **kwargs: object
) -> "torch.Tensor":
    """Scales up a loss that is summed over the rows, so that it can be averaged like any other."""
    loss, added = compute_loss(*args, **kwargs), sum(map(keras.ops.sum, model.losses))
    return (loss - added) / share + added


@contextlib.contextmanager
def _without_effect(model: "keras.Model") -> Iterator[None]:
    """Keeps a step on a stand-in row out of all metrics and moving statistics."""
    before = [(weight, weight.value.clone()) for weight in model.non_trainable_weights]
    with contextlib.ExitStack() as stack:
        for metric in model.metrics:
            stack.enter_context(replaced(metric, "update_state", lambda *_, **__: None))
        yield
    for weight, value in before:
        weight.assign(value)
