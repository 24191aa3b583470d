"""Runs steps on several JAX processes, as one program on one array that is spread over all.

Such an array must divide evenly. A batch that does not is padded on its way there, and the program
itself takes the true rows out of it. So the model sees just what it would see in one process.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeAlias

import jax
import keras
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from keras_sharedfeed.batches.batch import Array, Batch
from keras_sharedfeed.bridge import tensors
from keras_sharedfeed.bridge.call import Call
from keras_sharedfeed.bridge.devices.device import Transfer
from keras_sharedfeed.bridge.devices.on_jax import JaxDevice
from keras_sharedfeed.bridge.feed import Execution
from keras_sharedfeed.bridge.peers import Peers
from keras_sharedfeed.distributed.strategies.strategy import lost_worker

State: TypeAlias = tuple[list["jax.Array"], ...]
Stock: TypeAlias = Callable[[State, Iterator[object]], tuple[object, State]]


def gather(mine: Array) -> Array:
    """Takes this rank's row of int64, and returns the rows of all ranks."""
    try:
        rows = _gatherer()(mine.view(np.int32))  # JAX would cut int64 down to 32 bits.
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        raise lost_worker(error) from error
    return rows.view(np.int64)


@functools.cache
def _gatherer() -> Callable[[Array], Array]:
    """Gathers between the CPUs if it can, since on a GPU a vote would wait for the step."""
    try:
        devices = jax.devices("cpu")
    except RuntimeError:
        devices = jax.devices()
    firsts = {device.process_index: device for device in reversed(devices)}
    mesh = Mesh([firsts[rank] for rank in sorted(firsts)], ["rank"])
    split, whole = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in (["rank"], []))
    spread = jax.jit(lambda rows: rows, out_shardings=whole)
    return lambda mine: np.asarray(spread(jax.make_array_from_process_local_data(split, mine)))


class Placed(NamedTuple):
    """One step's batch, which is on the devices already."""

    value: object
    true_rows: Array | None  # These index the rows that are no padding. It is None if all are.
    part_rows: tuple[int, ...]


class JaxRank(JaxDevice):
    """This process's devices. Its step function takes a list of `Placed`, or what Keras's takes."""

    def __init__(self, call: Call, peers: Peers, replicas: int) -> None:
        super().__init__(is_jitted=call.is_jitted)
        self._call, self._peers = call, peers
        self._local_replicas = replicas // peers.shard.count

    def example(self, batch: Batch) -> object:
        return tensors.jax_host(batch.slice(0, 1))

    def unpack(self, batch: Batch) -> object:
        return _Steps([self._place(batch)])

    def send(self, batch: Batch) -> Transfer:
        """It sends before the ranks have voted, and so assumes that their parts are equal."""
        is_even = batch.rows and batch.rows % self._local_replicas == 0
        value = tensors.jax_place(_dense(batch)) if is_even else None
        return lambda: value

    def arrive(self, copied: object, batch: Batch) -> object:
        is_right = copied is not None and self._is_even(batch)
        return _Steps([Placed(copied, None, batch.part_rows)]) if is_right else self.unpack(batch)

    def execution(self, batches: Iterable[Batch], steps_per_execution: int) -> Iterator[object]:
        batches = list(batches)
        if self._call.role != "predict" and all(map(self._is_even, batches)):
            return super().execution(map(Batch.densified, batches), steps_per_execution)
        return iter([_Steps(map(self._place, batches))])

    def step_function(self, stock: Stock) -> Stock:
        def function(state: State, given: Iterator[object]) -> tuple[object, State]:
            if not isinstance(given, Execution):  # A callback has called `train_on_batch`.
                return stock(state, given)
            if not isinstance(steps := next(given), _Steps):
                return stock(state, itertools.chain([steps], given))
            results = []
            for step in steps:
                outputs, state = self._step(stock, state, step)
                results.append(outputs)
            if self._call.role != "predict":
                return results[-1], state
            pairs = zip(results, steps, strict=True)
            fetched = [self._fetched(outputs, step.part_rows) for outputs, step in pairs]
            return keras.tree.map_structure(lambda *parts: np.concatenate(parts), *fetched), state

        return function

    def _is_even(self, batch: Batch) -> bool:
        return set(batch.part_rows) == {batch.rows} and batch.rows % self._local_replicas == 0

    def _place(self, batch: Batch) -> Placed:
        if self._is_even(batch):
            return Placed(tensors.jax_place(_dense(batch)), None, batch.part_rows)
        size = -(-max(batch.part_rows) // self._local_replicas) * self._local_replicas

        def padded(leaf: Array) -> Array:
            return np.pad(leaf, [(0, size - len(leaf)), *[(0, 0)] * (leaf.ndim - 1)])

        true_rows = [part * size + np.arange(rows) for part, rows in enumerate(batch.part_rows)]
        value = tensors.jax_place(jax.tree.map(padded, _dense(batch)))
        return Placed(value, np.concatenate(true_rows), batch.part_rows)

    def _step(self, stock: Stock, state: State, step: Placed) -> tuple[object, State]:
        per_execution = self._call.steps_per_execution
        if step.true_rows is None:
            return stock(state, tensors.jax_unstacked(step.value, per_execution))
        distribution = keras.distribution.distribution()
        by_rows = distribution.get_data_layout((1,)).backend_layout

        def whole(state: State, value: object, rows: Array) -> tuple[object, State]:
            # Within a program an array may divide unevenly, so no device holds more than its share.
            return stock(state, tensors.jax_unstacked(_take(value, rows, by_rows), per_execution))

        if not self._call.is_jitted or keras.config.is_nnx_enabled():
            value = _take_alone(step.value, step.true_rows, _everywhere(by_rows.mesh))
            return stock(state, tensors.jax_unstacked(value, per_execution))
        # The program is kept on Keras's own function, so that it lasts until the next `compile`.
        if "uneven" not in vars(stock):
            shardings = None, jax.tree.map(lambda array: array.sharding, state)
            vars(stock)["uneven"] = jax.jit(whole, donate_argnums=0, out_shardings=shardings)
        result: tuple[object, State] = vars(stock)["uneven"](state, step.value, step.true_rows)
        return result

    def _fetched(self, outputs: object, part_rows: tuple[int, ...]) -> object:
        """Returns the predictions that this rank is to report, as NumPy."""
        wanted = self._peers.rows_to_predict(part_rows)
        whole = _everywhere(keras.distribution.distribution().device_mesh.backend_mesh)
        return keras.tree.map_structure(
            lambda v: v if v is None else np.asarray(jax.device_put(v, whole))[wanted], outputs
        )


class _Steps(list[Placed]):
    """The batches of one execution. The class tells them from what Keras's function takes."""


def _everywhere(mesh: "Mesh") -> "NamedSharding":
    return NamedSharding(mesh, PartitionSpec())


def _take(value: object, rows: Array, sharding: "NamedSharding") -> object:
    return jax.tree.map(lambda v: jax.lax.with_sharding_constraint(v[rows], sharding), value)


_take_alone = jax.jit(_take, static_argnums=2)


def _dense(batch: Batch) -> object:
    return tensors.jax_host(batch.densified())
