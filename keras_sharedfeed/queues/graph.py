"""Builds a queue on a TensorFlow server from TensorFlow's own ops. Each client builds this graph.

A step that is cancelled by a time-out may have had its effect all the same. So batches move only in
steps that never wait: they take a mutex, and look before they act. Clients wait on two semaphores
instead, where a lost or a spare signal costs a moment and nothing else.

A step that moves a batch has a time by which it must begin, on the server's clock. So one that lay
unread in a frozen server does nothing when that wakes up, and its client may give it up.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from keras_sharedfeed.queues.endpoint import Options

Node: TypeAlias = Any  # It is a tensor or an op of the graph, or a nest of them.

VERSION = 1
_CONTAINER = f"keras-sharedfeed-{VERSION}"
_BYTES, _PUT, _TAKEN, _DROPPED, _FINISHED = range(5)
DELETED = 2  # It stands in the counts in place of 1, which means finished.
_ops = tf.raw_ops


def _after(*before: Node) -> Node:
    return tf.control_dependencies(tf.nest.flatten(before))


def _named(name: str) -> dict[str, str]:
    return {"container": _CONTAINER, "shared_name": name}


def _variable(name: str, dtype: tf.DType, shape: Sequence[int | None]) -> Node:
    return _ops.VarHandleOp(dtype=dtype, shape=shape, **_named(name))


def _read(variable: Node, dtype: tf.DType) -> Node:
    return _ops.ReadVariableOp(resource=variable, dtype=dtype)


def _assign(variable: Node, value: Node) -> Node:
    return _ops.AssignVariableOp(resource=variable, value=value)


def _when(condition: Node, action: Callable[[], Node]) -> Node:
    def act() -> Node:
        with _after(action()):
            return tf.constant(True)

    return tf.cond(condition, act, lambda: tf.constant(False))


def _locked(name: str, body: Callable[[], Node], inputs: Sequence[Node] = ()) -> Node:
    """Runs `body` under a mutex, which is taken once `inputs` have arrived.

    If the client dies, the mutex is released with its step.
    """
    with _after(*inputs):
        lock = _ops.MutexLock(mutex=_ops.MutexV2(**_named(f"{name}/lock")))
    with _after(lock):
        results = body()
    with _after(results):
        released = _ops.ConsumeMutexLock(mutex_lock=lock)
    with _after(released):
        return tf.nest.map_structure(tf.identity, results)


class Register:
    """A text on the server, with an atomic compare-and-swap."""

    def __init__(self, name: str) -> None:
        variable = _variable(name, tf.string, [])
        self.expected, self.proposed = (tf.compat.v1.placeholder(tf.string, []) for _ in range(2))

        def read() -> Node:
            is_set = _ops.VarIsInitializedOp(resource=variable)
            return tf.cond(is_set, lambda: _read(variable, tf.string), lambda: tf.constant(""))

        def swap() -> Node:
            expected = tf.equal(read(), self.expected)
            with _after(_when(expected, lambda: _assign(variable, self.proposed))):
                return read()

        self.read, self.swap = read(), _locked(name, swap)

    def feeds(self, expected: str | bytes, proposed: str) -> dict[Node, str | bytes]:
        return {self.expected: expected, self.proposed: proposed}


class Semaphore:
    """A counting semaphore that holds `most` signals at most. It is a queue of booleans."""

    def __init__(self, name: str, most: int) -> None:
        self._most = most
        self.tokens = _ops.FIFOQueueV2(component_types=[tf.bool], **_named(name))

    def release(self) -> Node:
        quiet = _ops.QueueSizeV2(handle=self.tokens) < self._most
        return _when(quiet, lambda: _ops.QueueEnqueueV2(handle=self.tokens, components=[True]))

    def wait(self) -> Node:
        return _ops.QueueDequeueV2(handle=self.tokens, component_types=[tf.bool])


def _without(stamps: Node, stamp: Node) -> Node:
    return _ops.ListDiff(x=stamps, y=tf.reshape(stamp, [1])).out


class ControlOps:
    """The ops that need no knowledge of the batches: counts, waiting and finishing.

    A status is a vector in the order of `Status`, followed by the server's time in microseconds.
    """

    def __init__(self, name: str, options: Options) -> None:
        self.name, self.options = name, options
        self.schema = Register(f"{name}/schema")
        self.counts = _variable(f"{name}/counts", tf.int64, [5])
        # These say when each batch was put, since a TensorFlow queue cannot be looked into.
        self.stamps = _variable(f"{name}/stamps", tf.float64, [None])
        self.data_signal = Semaphore(f"{name}/data", options.capacity)
        self.room_signal = Semaphore(f"{name}/room", 1)
        self.create = _locked(name, self._create)
        self.status = self.read_status()
        # `await_data` gives the status from before its wait, and `await_room` that from after.
        with _after(self.status), _after(self.data_signal.wait()):
            self.await_data = tf.identity(self.status)
        with _after(self.room_signal.wait()):
            self.await_room = self.read_status()
        self.ending = tf.compat.v1.placeholder_with_default(tf.constant(1, tf.int64), [])
        self.finish = _locked(name, self._finish)

    def read_status(self) -> Node:
        nbytes, put, taken, dropped, finished = tf.unstack(_read(self.counts, tf.int64), 5)
        now = tf.cast(tf.timestamp() * 1e6, tf.int64)
        return tf.stack([put - taken - dropped, nbytes, put, taken, dropped, finished, now])

    def read_stamps(self) -> "tf.Tensor":
        return tf.reshape(_read(self.stamps, tf.float64), [-1])

    def ages(self) -> Node:
        """Builds a step that gives a status, and the seconds since each batch was put."""

        def body() -> Node:
            return self.read_status(), tf.timestamp() - self.read_stamps()

        return _locked(self.name, body)

    def _create(self) -> Node:
        def ensure(variable: Node, blank: Node) -> Node:
            is_new = ~_ops.VarIsInitializedOp(resource=variable)
            return _when(is_new, lambda: _assign(variable, blank))

        counts, stamps = tf.zeros(5, tf.int64), tf.zeros(0, tf.float64)
        return ensure(self.counts, counts), ensure(self.stamps, stamps)

    def _finish(self) -> Node:
        counts = _read(self.counts, tf.int64)
        ended = tf.tensor_scatter_nd_max(counts, [[_FINISHED]], [self.ending])
        with _after(_assign(self.counts, ended)):
            semaphores = self.data_signal, self.room_signal
            close = lambda: [_ops.QueueCloseV2(handle=one.tokens) for one in semaphores]  # noqa: E731
            with _after(_when(tf.equal(counts[_FINISHED], 0), close)):
                return self.read_status()


class TransferOps:
    """The ops that move batches of one schema.

    An element of the queue is the time at which the batch was put, its bytes, and its leaves.
    """

    def __init__(self, control: ControlOps, dtypes: list[tf.DType]) -> None:
        self._control, self._options = control, control.options
        self._types = [tf.float64, tf.int64, *dtypes]
        kind = _ops.RandomShuffleQueueV2 if control.options.order == "random" else _ops.FIFOQueueV2
        self._queue = kind(component_types=self._types, **_named(f"{control.name}/batches"))
        self.inputs = [tf.compat.v1.placeholder(dtype) for dtype in self._types]
        self.expiry = tf.compat.v1.placeholder(tf.float64, [])
        self.returned = tf.compat.v1.placeholder_with_default(False, [])
        self.put = _locked(control.name, self._put, self.inputs)
        self.get = _locked(control.name, self._get)

    def clear(self) -> Node:
        """Builds a step that drops all batches."""

        def body() -> Node:
            size, counts = self._look()
            _, stamps = self._drop_while(lambda left, _: left > 0, size, counts)
            return self._settle(counts, stamps, self._control.room_signal, tf.constant(False))

        return _locked(self._control.name, body)

    def _dequeue(self) -> Node:
        return _ops.QueueDequeueV2(handle=self._queue, component_types=self._types)

    def _look(self) -> tuple[Node, list[Node]]:
        """Reads the size and the counts. It mends them if a client died before counting a batch."""
        size = tf.cast(_ops.QueueSizeV2(handle=self._queue), tf.int64)
        counts = tf.unstack(_read(self._control.counts, tf.int64), 5)
        missing = counts[_PUT] - counts[_TAKEN] - counts[_DROPPED] - size
        counts[_TAKEN] += tf.maximum(missing, 0)
        counts[_PUT] += tf.maximum(-missing, 0)
        counts[_BYTES] = tf.maximum(counts[_BYTES], 0) * tf.minimum(size, 1)
        return size, counts

    def _drop_while(
        self, must: Callable[[Node, Node], Node], size: Node, counts: list[Node]
    ) -> Node:
        """Drops batches while `must(size, bytes)` holds. Returns the size and the stamps left."""

        def drop(size: Node, held: Node, stamps: Node) -> Node:
            stamp, nbytes, *_ = self._dequeue()
            return size - 1, held - tf.reshape(nbytes, []), _without(stamps, stamp)

        state = size, counts[_BYTES], self._control.read_stamps()
        shapes = tuple(map(tf.TensorShape, [[], [], [None]]))
        left, counts[_BYTES], stamps = tf.while_loop(
            lambda size, held, _: must(size, held), drop, state, shapes, parallel_iterations=1
        )
        counts[_DROPPED] += size - left
        return left, stamps

    def _settle(self, counts: list[Node], stamps: Node, semaphore: Semaphore, moved: Node) -> Node:
        """Stores the counts and stamps, signals a waiter if a batch moved, and gives the status."""
        control = self._control
        counted = _assign(control.counts, tf.stack(counts)), _assign(control.stamps, stamps)
        with (
            _after(counted),
            _after(_when(moved & tf.equal(counts[_FINISHED], 0), semaphore.release)),
        ):
            return control.read_status()

    def _put(self) -> Node:
        options, (age, nbytes, *leaves) = self._options, self.inputs
        nbytes = tf.reshape(nbytes, [])
        size, counts = self._look()
        now = tf.timestamp()
        is_open = tf.equal(counts[_FINISHED], 0) & (now < self.expiry) & ~self.returned

        def is_full(size: Node, held: Node) -> Node:
            return (size >= options.capacity) | ((held + nbytes > options.max_bytes) & (size > 0))

        if options.when_full == "drop_oldest":
            size, stamps = self._drop_while(lambda *state: is_open & is_full(*state), size, counts)
        else:
            stamps = self._control.read_stamps()
        fits, stamp = is_open & ~is_full(size, counts[_BYTES]), tf.reshape(now - age, [])
        fits |= self.returned & (counts[_FINISHED] < DELETED)
        element = [stamp, nbytes, *leaves]
        moved = _when(fits, lambda: _ops.QueueEnqueueV2(handle=self._queue, components=element))
        count = tf.cast(moved, tf.int64)
        returned = count * tf.cast(self.returned, tf.int64)
        counts[_PUT] += count - returned
        counts[_TAKEN] -= returned
        counts[_BYTES] += count * nbytes
        stamps = tf.concat([stamps, tf.fill([count], stamp)], 0)
        return moved, self._settle(counts, stamps, self._control.data_signal, moved)

    def _get(self) -> Node:
        options = self._options
        size, counts = self._look()
        held = counts[_BYTES]
        # When the bytes are full before `min_after_dequeue` is reached, waiting would never end.
        drain = (counts[_FINISHED] > 0) | (held + held // tf.maximum(size, 1) > options.max_bytes)
        moved = size > tf.cast(~drain, tf.int64) * options.min_after_dequeue
        moved &= tf.timestamp() < self.expiry
        blank = lambda: [tf.zeros([], dtype) for dtype in self._types]  # noqa: E731
        stamp, nbytes, *leaves = tf.cond(moved, self._dequeue, blank)
        stamps = _without(self._control.read_stamps(), stamp)
        counts[_TAKEN] += tf.cast(moved, tf.int64)
        counts[_BYTES] -= tf.reshape(nbytes, [])
        with _after(stamp):
            age = tf.timestamp() - stamp
        return moved, self._settle(counts, stamps, self._control.room_signal, moved), age, leaves
