"""Times TensorFlow's fetches from an input that is not ours, which its step function makes."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from keras_sharedfeed.bridge.call import Call
from keras_sharedfeed.bridge.compat import replaced
from keras_sharedfeed.bridge.devices.device import StepFunction
from keras_sharedfeed.bridge.step_function import is_stock
from keras_sharedfeed.measure.fetches import FetchTimer, rows_in, shapes_of


class TimedFetching:
    """Makes step functions that take the same batches as Keras's own, and time each fetch."""

    def __init__(self, call: Call, timer: FetchTimer, show: Callable[[object], None]) -> None:
        self._call, self._timer, self._show = call, timer, show

    def step_function(self, stock: StepFunction) -> StepFunction:
        count, is_eager = self._call.steps_per_execution, self._call.model.run_eagerly
        takes_our_fetch = is_stock(stock) and (count == 1 or not is_eager)

        def function(iterator: object) -> object:
            if takes_our_fetch and isinstance(iterator, tf.data.Iterator):
                first, _, batch = self._timer.wait_for(_unpacked, iterator.get_next_as_optional)
                if batch is None:
                    raise StopIteration
                self._timer.note(shapes_of(batch))
                self._show(batch)
                return stock([batch]) if count == 1 else self._loop(stock, first, iterator)
            if not isinstance(iterator, tf.data.Iterator | tf.distribute.DistributedIterator):
                return stock(iterator)  # A callback has called `train_on_batch` or the like.
            # Only the fetches that such a function makes outside a graph can be seen.
            fetch = functools.partial(self._fetch, iterator.get_next_as_optional)
            with replaced(iterator, "get_next_as_optional", fetch):
                return stock(iterator)

        return function

    def _fetch(self, fetch: Callable[[], "tf.experimental.Optional"]) -> "tf.experimental.Optional":
        """Returns the next `Optional` with its answers ready, since each costs an operation."""
        if not tf.executing_eagerly():
            return fetch()
        optional, has_value, batch = self._timer.wait_for(_unpacked, fetch)
        if batch is not None:
            replicas = _by_replica(batch)
            shapes = [*map(shapes_of, replicas)]
            self._timer.note(sum(shapes, ()), sum(map(rows_in, shapes)))
            self._show(replicas[0])
            vars(optional).update(has_value=lambda: has_value, get_value=lambda: batch)
        return optional

    def _loop(
        self, stock: StepFunction, first: "tf.experimental.Optional", rest: "tf.data.Iterator"
    ) -> object:
        """Runs Keras's graph of several steps, which fetches all batches but the first itself."""
        metrics = self._call.model.metrics_variables
        written = metrics[0].value if metrics else self._sums
        logs = stock(_InGraph(tf.constant(0), first, rest, self._sums, written))
        wait, rows, steps = self._sums.numpy().tolist()
        self._sums.assign([0.0, 0.0, 0.0])
        self._timer.note_several(self._timer.shapes, int(rows), int(steps), wait)
        return logs

    @functools.cached_property
    def _sums(self) -> "tf.Variable":
        with tf.device("CPU:0"):
            return tf.Variable([0.0, 0.0, 0.0], trainable=False, dtype=tf.float64)


class _Arguments(NamedTuple):
    """What `tf.function` passes into the graph of several steps.

    Attributes:
        marker: It lies in the outermost graph, where Keras asks for the first batch.
        sums: These are the seconds of waiting, the rows and the batches.
        written: A variable that each step writes, so that reading it waits for the step.
    """

    marker: "tf.Tensor"
    first: "tf.experimental.Optional"
    rest: "tf.data.Iterator"
    sums: "tf.Variable"
    written: "tf.Variable"


class _InGraph(_Arguments, tf.distribute.DistributedIterator):  # type: ignore[misc]
    """Times its fetches inside a graph. Keras takes it for an iterator, and TensorFlow a tuple."""

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def get_next_as_optional(self) -> "tf.experimental.Optional":
        if tf.compat.v1.get_default_graph() is self.marker.graph:
            return self.first
        with tf.control_dependencies([self.written.read_value()]):
            asked = tf.timestamp()
        with tf.control_dependencies([asked]):
            optional = self.rest.get_next_as_optional()
        with tf.control_dependencies([has_value := optional.has_value()]):
            wait = tf.timestamp() - asked
        rows = tf.cond(has_value, lambda: _rows(optional.get_value()), lambda: 0)
        counts = [tf.cast(count, tf.float64) for count in (rows, has_value)]
        self.sums.assign_add([wait, *counts], read_value=False)
        return optional


def _unpacked(
    fetch: Callable[[], "tf.experimental.Optional"],
) -> tuple["tf.experimental.Optional", "tf.Tensor", object]:
    has_value = (optional := fetch()).has_value()
    return optional, has_value, optional.get_value() if has_value else None


def _rows(batch: object) -> "tf.Tensor | int":
    kinds = tf.Tensor, tf.SparseTensor, tf.RaggedTensor
    fields = [one for one in tf.nest.flatten(batch) if isinstance(one, kinds) and one.shape.rank]
    return tf.shape(fields[0])[0] if fields else 0


def _by_replica(batch: object) -> list[object]:
    """Returns the part of each of this process's replicas, or the batch alone."""
    fields = tf.nest.flatten(batch)
    if not all(isinstance(field, tf.distribute.DistributedValues) for field in fields):
        return [batch]
    parts = zip(*(field.values for field in fields), strict=True)
    return [tf.nest.pack_sequence_as(batch, part) for part in parts]
