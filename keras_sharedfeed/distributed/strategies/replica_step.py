"""Runs one step on all replicas of a strategy, exactly, however unevenly the rows divide.

Keras's own step function fails under both cluster strategies, and averages the replicas' mean
losses as if each had as many rows. Parts of the model are overridden, but only while the step is
traced.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from types import SimpleNamespace
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from keras_sharedfeed.bridge.call import Role
from keras_sharedfeed.bridge.compat import member, replaced
from keras_sharedfeed.bridge.graph_loop import Graphs, Trace
from keras_sharedfeed.bridge.model_state import optimizers
from keras_sharedfeed.bridge.step_function import (
    KINDS,
    has_summed_loss,
    own_draws,
    wrapped,
)
from keras_sharedfeed.distributed.strategies.strategy import is_parameter_server
from keras_sharedfeed.errors import BadValue

Method: TypeAlias = Callable[..., Any]

_steps: "weakref.WeakKeyDictionary[object, ReplicaStep]" = weakref.WeakKeyDictionary()


class ReplicaStep:
    """A model's step under its strategy, with the graphs that have been traced for it.

    It does not keep the model alive.
    """

    def __init__(self, model: "keras.Model", role: Role) -> None:
        self._model, self._kind = weakref.proxy(model), KINDS[role]
        self._strategy = model.distribute_strategy
        self._replica = threading.local()  # Each replica is traced in a thread of its own.
        self._graphs = Graphs()

    @classmethod
    def of(cls, model: "keras.Model", role: Role) -> "ReplicaStep":
        """Returns the model's step. Like Keras's function, it lasts until the next `compile`."""
        if role != "predict":
            _check_made_in_scope(model)
        return _steps.setdefault(getattr(model, f"{KINDS[role]}_function"), cls(model, role))

    def installed(self, function: Callable[[Any], Any]) -> contextlib.AbstractContextManager[None]:
        """Makes Keras call `function` for a while, in place of its own step function."""
        return replaced(self._model, f"{self._kind}_function", function)

    def combined(self, results: list[Any]) -> Any:
        """Joins the results of several steps, as one call of Keras's function would return them."""
        if self._kind != "predict":
            return results[-1]
        return keras.tree.map_structure(lambda *parts: tf.concat(parts, 0), *results)

    def traced(self, form: Hashable, specs: list["tf.TypeSpec"], trace: Trace) -> Any:
        """Returns the function that `trace` makes for fields of these specs and any rows."""
        return self._graphs.get(form, [*map(_with_open_rows, specs)], trace)

    def __call__(self, *data: Any, all_rows: "tf.Tensor | None" = None) -> Any:
        """Steps on `data`, which is this worker's batch, whole or in a part for each replica.

        `all_rows` counts the rows of all workers together. It is None if no other takes part in the
        step.
        """
        strategy, rows = self._strategy, tf.add_n([_rows(one) for one in data])
        local = len(strategy.extended.worker_devices)
        all_rows = tf.cast(rows if all_rows is None else all_rows, tf.float32)

        def part(context: "tf.distribute.experimental.ValueContext") -> Any:
            index = context.replica_id_in_sync_group % local
            if len(data) == local:
                return data[index], tf.cast(_rows(data[index]), tf.float32) / all_rows
            size, extra = rows // local, rows % local
            start = index * size + tf.minimum(index, extra)
            count = size + tf.cast(index < extra, size.dtype)
            with tf.device("CPU:0"):
                cut = functools.partial(_cut, start=start, count=count)
                own = keras.tree.map_structure(cut, data[0])
            return own, tf.cast(count, tf.float32) / all_rows

        with contextlib.ExitStack() as stack:
            for override in self._overrides():
                stack.enter_context(override)
            distribute = strategy.experimental_distribute_values_from_function
            parts = (
                distribute(part) if local > 1 else part(SimpleNamespace(replica_id_in_sync_group=0))
            )
            results = strategy.run(self._on_replica, parts)
            if self._kind == "predict":
                return keras.tree.map_structure(self._joined, results)
            return self._averaged(*results)

    def _on_replica(self, data: Any, share: "tf.Tensor") -> Any:
        self._replica.share = share
        result = getattr(self._model, f"{self._kind}_step")(data)
        if self._kind == "predict":
            return result
        scalars = {k: v for k, v in result.items() if tf.is_tensor(v) and v.shape.rank == 0}
        values = tf.stack([0.0, *(tf.cast(value, tf.float32) for value in scalars.values())])
        self._scalars = list(scalars)
        return result, tf.math.multiply_no_nan(values, share)

    def _averaged(self, logs: dict[str, Any], weighted: "tf.Tensor") -> dict[str, Any]:
        """Returns running logs that are alike on all workers. Keras reads exact ones at the end."""
        total = self._strategy.reduce("SUM", weighted, axis=None)
        means = tf.unstack(total, len(self._scalars) + 1)
        own = self._strategy.experimental_local_results(logs)[0]
        return {**own, **dict(zip(self._scalars, means[1:], strict=True))}

    def _joined(self, outputs: Any) -> Any:
        strategy = self._strategy
        if strategy.num_replicas_in_sync > len(strategy.extended.worker_devices):
            return strategy.gather(outputs, axis=0)
        return tf.concat(strategy.experimental_local_results(outputs), axis=0)

    def _overrides(self) -> Iterator[contextlib.AbstractContextManager[None]]:
        """Yields what must differ from stock Keras while the step is traced."""
        model, strategy = self._model, self._strategy
        yield wrapped(model, "compute_loss", self._weighted_loss)
        for layer in member(model, "_flatten_layers")():
            if isinstance(layer, keras.layers.BatchNormalization) and not layer.synchronized:
                yield wrapped(layer, "_moments", functools.partial(_moments_of_no_rows, layer))
        if strategy.num_replicas_in_sync > 1:
            context = tf.distribute.get_replica_context
            yield own_draws(model, lambda: context().replica_id_in_sync_group)
            for optimizer in filter(_clips, set(map(_inner, optimizers(model)))):
                # Keras clips each replica's gradients and then adds them up. We add them first.
                add_up = member(optimizer, "_all_reduce_sum_gradients")
                yield wrapped(optimizer, "_clip_gradients", functools.partial(_clip_sum, add_up))
                yield replaced(optimizer, "_all_reduce_sum_gradients", list)
        if is_parameter_server(strategy):
            yield replaced(strategy.extended, "_allow_run_without_coordinator", True)
            for metric in _outermost(model.metrics):
                yield wrapped(metric, "update_state", functools.partial(_atomic_update, metric))
            if self._kind == "train":
                iterations = member(_inner(model.optimizer), "_iterations")
                yield replaced(iterations, "assign_add", iterations.value.assign_add)

    def _weighted_loss(self, stock: Method, *args: object, **kwargs: object) -> "tf.Tensor":
        loss, share = stock(*args, **kwargs), self._replica.share
        loss = tf.where(share > 0, loss, tf.zeros_like(loss))
        if has_summed_loss(self._model):
            return loss
        # Only the gradient is scaled, so the loss that is tracked stays true. The shares add up to
        # one, which leaves the regularisers' gradient as it was.
        scale = tf.cast(share * self._strategy.num_replicas_in_sync, loss.dtype)
        return tf.custom_gradient(lambda v: (tf.identity(v), lambda dy: dy * scale))(loss)


def _check_made_in_scope(model: "keras.Model") -> None:
    extended = model.distribute_strategy.extended
    for variable in model.metrics_variables:
        if not extended.variable_created_in_scope(variable.value):
            raise BadValue(
                f"The metric variable {variable.path} was made outside the strategy, and would "
                "count one replica's samples only. Make metrics inside `with strategy.scope():`."
            )


def _clips(optimizer: "keras.Optimizer") -> bool:
    return any((optimizer.clipnorm, optimizer.global_clipnorm, optimizer.clipvalue))


def _inner(optimizer: "keras.Optimizer") -> "keras.Optimizer":
    """Returns the optimizer inside a `LossScaleOptimizer`, or any other one as it is."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def _clip_sum(add_up: Method, clip: Method, gradients: list["tf.Tensor"]) -> object:
    return clip([total for total, _ in add_up([(g, g) for g in gradients])])


def _moments_of_no_rows(
    layer: "keras.Layer", stock: Method, inputs: "tf.Tensor", *args: object, **kwargs: object
) -> list["tf.Tensor"]:
    """Gives a replica with no rows the moving statistics, since its own would be NaN."""
    moving = layer.moving_mean, layer.moving_variance
    pairs = zip(stock(inputs, *args, **kwargs), moving, strict=True)
    return [tf.where(tf.size(inputs) > 0, new, tf.cast(old, new.dtype)) for new, old in pairs]


def _outermost(metrics: list["keras.Metric"]) -> list["keras.Metric"]:
    """Leaves out the metrics that are parts of other metrics."""
    inner = {id(part) for metric in metrics for part in member(metric, "_metrics")}
    return list({id(m): m for m in metrics if id(m) not in inner}.values())


def _atomic_update(metric: "keras.Metric", stock: Method, *args: object, **kwargs: object) -> None:
    """Adds a metric's update in one operation. Keras reads, adds and writes back, which races."""
    zeros = [(v, tf.zeros(v.shape, v.dtype)) for v in metric.variables]
    with keras.StatelessScope(zeros) as scope:
        stock(*args, **kwargs)
    for variable, _ in zeros:
        variable.value.assign_add(scope.get_current_value(variable))


def _rows(data: object) -> "tf.Tensor":
    leaf = next(v for v in keras.tree.flatten(data) if v is not None and v.shape.rank)
    rows = leaf.nrows() if isinstance(leaf, tf.RaggedTensor) else tf.shape(leaf)[0]
    return tf.cast(rows, tf.int32)


def _cut(leaf: "tf.Tensor", start: "tf.Tensor", count: "tf.Tensor") -> "tf.Tensor":
    if isinstance(leaf, tf.SparseTensor):
        rest = leaf.dense_shape[1:]
        begin, size = (tf.cast([n], tf.int64) for n in (start, count))
        part = tf.sparse.slice(leaf, tf.concat([begin, 0 * rest], 0), tf.concat([size, rest], 0))
        part.set_shape(leaf.shape)
        return part
    return leaf if leaf is None or not leaf.shape.rank else leaf[start : start + count]


def _with_open_rows(spec: "tf.TypeSpec") -> "tf.TypeSpec":
    """Leaves the number of rows open, since Keras's losses go wrong if it is known to be 0."""
    if not spec.shape.rank:
        return spec
    shape = [None, *spec.shape[1:]]
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
    return type(spec)(shape, spec.dtype)
