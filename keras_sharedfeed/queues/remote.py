"""The client of a queue on a TensorFlow server. Batches travel as typed tensors.

`graph.py` builds the ops that run on the server. `Session` runs them and notices a dead or frozen
server. `RemoteEndpoint` turns them into `put` and `get`.
"""

import contextlib
import functools
import hashlib
import json
import queue
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from keras_sharedfeed.batches.arrays import TEXT, tensorflow_dtype
from keras_sharedfeed.batches.batch import Array, Batch
from keras_sharedfeed.batches.spec import BatchSpec
from keras_sharedfeed.errors import BadValue, FeedError, QueueFinished, warn
from keras_sharedfeed.queues.endpoint import (
    ASK_SECONDS,
    GRACE_SECONDS,
    Endpoint,
    HostLost,
    HostSilent,
    Options,
    Status,
    delete_command,
    reach,
)
from keras_sharedfeed.queues.graph import DELETED, ControlOps, Register, TransferOps
from keras_sharedfeed.system.memory import keep_freed_buffers

_SIGNAL_SECONDS = 2.0  # A lost signal holds a client up for this long at most.
_FIRST_WAIT_SECONDS = 0.02
_LATENCY_SECONDS = 0.5  # A step gets at least this long to reach the server.
_TRANSFER_LIMIT = 2**31 - 2**24  # A protocol buffer can hold no more bytes.

_THREADS = "sharedfeed rpc"
_POLL_SECONDS = 0.25
_PROBE_SECONDS = 0.01
STEP_SECONDS = 60  # If a step that does not wait takes longer, the server counts as hung.
_GONE = (
    tf.errors.UnavailableError,
    tf.errors.DeadlineExceededError,
    tf.errors.CancelledError,
    tf.errors.AbortedError,  # The server has been restarted, and does not know this session.
)

_building = threading.Lock()


class Session:
    """A TensorFlow session whose steps end soon after the server dies or freezes.

    TensorFlow's client waits for a dead server to come back, and cannot be interrupted. So a step
    runs in a thread, while the caller checks now and then whether the server still answers. A step
    that is given up stays under way, and no other is sent until it has ended.
    """

    def __init__(self, address: str) -> None:
        keep_freed_buffers()
        self._graph = tf.Graph()
        self._address = address
        self._idle: list[queue.SimpleQueue[Any]] = []
        # Without a filter, a session needs every other task of the server's cluster to be up.
        config = tf.compat.v1.ConfigProto(device_filters=["/job:none"])
        config.operation_timeout_in_ms = 10_000
        config.graph_options.rewrite_options.disable_meta_optimizer = True  # It may reorder ops.
        self._session = tf.compat.v1.Session(f"grpc://{address}", self._graph, config)
        self._closed = False
        self._overdue: Future[Any] | None = None
        self._looked = 0.0

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """Makes ops go into this session's graph, with TensorFlow 1's control flow.

        The newer control flow would start TensorFlow's runtime in this process, which takes the
        memory of every GPU. The switch does not affect a `tf.function` in another thread.
        """
        with _building, self._graph.as_default():
            was_on = tf.compat.v1.control_flow_v2_enabled()
            tf.compat.v1.disable_control_flow_v2()
            try:
                yield
            finally:
                if was_on:
                    tf.compat.v1.enable_control_flow_v2()

    def run(
        self,
        fetches: Any,
        feeds: dict[Any, Any] | None = None,
        until: float | None = None,
        late: Callable[[Any], None] | None = None,
    ) -> Any:
        """Runs a step. After `until`, it raises `HostSilent` unless the server still answers.

        If the step is given up and ends later, `late` is called with its result.
        """
        if until is None:
            self.catch_up(0.0)
            until = time.perf_counter() + ASK_SECONDS
        try:
            return self._run(fetches, feeds, STEP_SECONDS, until, late)
        except _GONE as error:
            raise HostLost(error.message.strip().partition("\n")[0][:200]) from error
        except tf.errors.OpError as error:
            raise FeedError(f"The server at {self._address} failed: {error.message}") from error

    def wait_for(self, fetches: Any, seconds: float) -> Any:
        """Runs a step that waits on a semaphore. Returns None if that times out or is closed."""
        try:
            return self._run(fetches, None, seconds, time.perf_counter() + seconds, None)
        except tf.errors.OpError:
            return None  # The next step finds out whether anything is wrong.

    def close(self) -> None:
        self._closed = True
        while self._idle:
            self._idle.pop().put(None)
        closer = threading.Thread(target=self._close, name=_THREADS, daemon=True)
        with contextlib.suppress(RuntimeError):  # No thread can start while Python exits.
            closer.start()
            closer.join(2 * _POLL_SECONDS)

    def _close(self) -> None:
        with contextlib.suppress(tf.errors.OpError):
            self._session.close()

    def _run(
        self,
        fetches: Any,
        feeds: dict[Any, Any] | None,
        seconds: float,
        until: float,
        late: Callable[[Any], None] | None,
    ) -> Any:
        options = tf.compat.v1.RunOptions(timeout_in_ms=max(1, round(seconds * 1000)))
        self.catch_up(until)
        future = self._in_thread(lambda: self._session.run(fetches, feeds, options))
        deadline = time.perf_counter() + seconds + STEP_SECONDS
        try:
            while not wait([future], _POLL_SECONDS).done:
                if time.perf_counter() > deadline:
                    raise HostLost("it does not answer")
                answers = self._answers(GRACE_SECONDS - _POLL_SECONDS)
                if not (answers or future.done()) and time.perf_counter() >= until:
                    self._overdue = future
                    raise HostSilent
        except BaseException:
            if late:
                future.add_done_callback(lambda f: None if f.exception() else late(f.result()))
            raise
        return future.result()

    def catch_up(self, until: float) -> None:
        """Waits for the step that was given up, if there is one."""
        if self._closed:
            raise HostLost("the connection was closed")
        while (overdue := self._overdue) is not None:
            left = until - time.perf_counter()
            if wait([overdue], min(max(0.0, left), _POLL_SECONDS)).done:
                self._overdue = None
            elif self._has_woken():
                wait([overdue], _POLL_SECONDS)  # The server has only just woken up.
                self._overdue = None
            elif left <= 0:
                raise HostSilent

    def _has_woken(self) -> bool:
        is_due = time.perf_counter() - self._looked > _POLL_SECONDS
        return is_due and self._answers(_PROBE_SECONDS)

    def _answers(self, seconds: float) -> bool:
        if self._closed:
            raise HostLost("the connection was closed")
        try:
            reach(self._address, seconds)
        except HostSilent:
            return False
        finally:
            self._looked = time.perf_counter()
        return True

    def _in_thread(self, step: Callable[[], Any]) -> "Future[Any]":
        # A ThreadPoolExecutor would not do: Python waits for its threads at exit.
        try:
            steps = self._idle.pop()
        except IndexError:
            steps = queue.SimpleQueue()
            threading.Thread(target=self._serve, args=[steps], name=_THREADS, daemon=True).start()
        future: Future[Any] = Future()
        steps.put((step, future))
        return future

    def _serve(self, steps: "queue.SimpleQueue[Any]") -> None:
        while not self._closed and (work := steps.get()):
            step, future = work
            try:
                result, deliver = step(), future.set_result
            except Exception as error:
                result, deliver = error, future.set_exception
            self._idle.append(steps)
            deliver(result)
            del work, step, future, result, deliver


@dataclass
class _Connection:
    """A session, and the ops for one queue. A queue that is made anew needs another."""

    session: Session
    control: ControlOps
    register: Register
    entry: bytes  # This is what the register says about this queue.
    spec: BatchSpec | None = None
    transfer: TransferOps | None = None


class RemoteEndpoint(Endpoint):
    """A client of a queue on one TensorFlow server."""

    address: str

    def __init__(self, name: str, address: str, options: Options | None) -> None:
        """With `options`, it makes the queue if the server does not have it."""
        self.host = f"the server at {address}"
        self.options, self._is_creating = options, options is not None
        self._name, self.address = name, address
        self._key = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:32]
        self._connection: _Connection | None = None
        self._is_deleted, self._may_be_old = False, True
        # It is the server's time less ours, erring low.
        self._clock_offset = 0.0
        self._latency = 0.0  # The latest step that moved a batch took so many seconds.
        self._late: deque[Batch] = deque()  # These came after their `get` had given up.

    def open(self) -> None:
        self._disconnect()
        try:
            reach(self.address)
        except HostLost:
            self._may_be_old = False  # A server that starts later holds nothing of an earlier run.
            raise
        session = Session(self.address)
        try:
            self._connection = self._join(session)
        except BaseException:
            session.close()
            raise
        # From now on, a server that comes back empty gets the queue anew.
        self._is_creating = False

    def put(self, batch: Batch, seconds: float, *, returned: bool = False) -> bool:
        connection, deadline = self._connected(), time.perf_counter() + seconds
        if batch.nbytes > _TRANSFER_LIMIT:
            raise BadValue("A batch must take under 2 GB to reach a server. Put smaller ones.")
        transfer = self._transfer(connection, BatchSpec.of(batch), deadline)
        assert transfer is not None and connection.spec is not None
        connection.spec.check(batch)
        leaves = [_encoded(leaf) for leaf in batch.leaves]
        fresh = False  # It says whether `seen` was updated during this call.
        while True:
            # A batch is sent only when there seems to be room, since sending is what takes time.
            if returned or self._has_room(connection, batch) or self.seen.finished:
                values = [time.perf_counter() - batch.finished, batch.nbytes, *leaves]
                feeds = dict(zip(transfer.inputs, values, strict=True))
                feeds[transfer.returned] = returned
                if self._move(connection, transfer.put, feeds, deadline, self._note_late_put)[0]:
                    return True
                if self.seen.finished:
                    raise QueueFinished
                fresh = True
            left = deadline - time.perf_counter()
            if left <= 0 and fresh:
                return False
            # There may be room by now, and another client may have taken the signal for it.
            patience = min(left, _SIGNAL_SECONDS if fresh else _FIRST_WAIT_SECONDS)
            status = (
                connection.session.wait_for(connection.control.await_room, patience)
                if left > 0
                else None
            )
            if status is None:
                status = connection.session.run(connection.control.status, until=deadline)
            self._update(status)
            fresh = True

    def get(self, seconds: float) -> tuple[Batch | None, Status]:
        connection, deadline = self._connected(), time.perf_counter() + seconds
        options, found = connection.control.options, None
        # Waiting on the semaphore serves readers in turn. A well-filled queue needs no turns.
        in_line = 2 * self.seen.size <= options.capacity + options.min_after_dequeue
        while True:
            connection.session.catch_up(deadline)
            with contextlib.suppress(IndexError):
                return self._late.popleft(), self.seen
            left, status = deadline - time.perf_counter(), None
            if in_line and left > 0 and not self.seen.finished:
                status = connection.session.wait_for(
                    connection.control.await_data, min(left, _SIGNAL_SECONDS)
                )
                found = found or (Status() if status is None else _parsed(status))
            in_line = True
            if transfer := self._transfer(connection, None, deadline):
                keep = functools.partial(self._keep_late_batch, connection)
                moved, _, age, leaves = self._move(connection, transfer.get, {}, deadline, keep)
                if moved:
                    batch = _decoded(connection, leaves, age)
                    found = found or Status(self.seen.size + 1, self.seen.nbytes + batch.nbytes)
                    return batch, found
            else:
                self._update(connection.session.run(connection.control.status, until=deadline))
            if self.seen.finished and not self.seen.size:
                raise QueueFinished
            if time.perf_counter() >= deadline:
                return None, self.seen

    def status(self) -> Status:
        connection = self._connected()
        return self._update(connection.session.run(connection.control.status))

    def oldest_age(self) -> float | None:
        connection = self._connected()
        with connection.session.building():
            step = connection.control.ages()
        status, ages = connection.session.run(step)
        return float(ages.max(initial=0.0)) if self._update(status).size else None

    def delete(self) -> int:
        """Deletes the queue, and returns how many batches it held.

        Clients are told first, so that none adds a batch meanwhile.
        """
        connection = self._connected()
        status = connection.session.run(
            connection.control.finish, {connection.control.ending: DELETED}
        )
        if transfer := self._transfer(connection, None, None):
            with connection.session.building():
                clear = transfer.clear()
            connection.session.run(clear)
        connection.session.run(
            connection.register.swap, connection.register.feeds(connection.entry, "")
        )
        return _parsed(status).size

    def finish(self) -> None:
        connection = self._connected()
        self._update(connection.session.run(connection.control.finish))

    def close(self) -> None:
        self._disconnect()
        late, self._late = len(self._late), deque()
        if late:
            warn(
                f"{late} batches of the queue {self._name!r} are lost: they came from {self.host} "
                "after `get` had timed out, and this end has been closed."
            )

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.session.close()

    def _connected(self) -> _Connection:
        if (connection := self._connection) is None:
            raise HostLost("the connection was closed")
        return connection

    def _update(self, status: Array, *, may_be_deleted: bool = False) -> Status:
        """Takes in a status from the server, and raises if the queue has been deleted."""
        *_, ending, microseconds = status.tolist()
        self.seen, self._clock_offset = _parsed(status), microseconds / 1e6 - time.perf_counter()
        self._is_deleted = ending == DELETED
        if self._is_deleted and not may_be_deleted:
            raise FeedError(
                f"The queue {self._name!r} has been deleted from {self.host}, with its batches. "
                "Make it again with SharedQueue, or connect to the one that has its name now."
            )
        return self.seen

    def _move(
        self,
        connection: _Connection,
        step: Any,
        feeds: dict[Any, Any],
        deadline: float,
        late: Callable[[Any], None],
    ) -> Any:
        """Runs the op that puts or gets. The step is given up only once it has expired."""
        assert connection.transfer is not None
        connection.session.catch_up(deadline)
        while True:
            began = time.perf_counter()
            allowed = max(0.0, deadline - began) + _LATENCY_SECONDS + 2 * self._latency
            until = began + min(allowed, STEP_SECONDS)
            expiry = until + self._clock_offset
            result = connection.session.run(
                step, feeds | {connection.transfer.expiry: expiry}, until, late
            )
            moved, status = result[:2]
            self._update(status, may_be_deleted=moved)
            has_expired = not moved and status[-1] / 1e6 >= expiry
            self._latency = min(time.perf_counter() - began, _LATENCY_SECONDS + 2 * self._latency)
            if not has_expired:
                return result

    def _keep_late_batch(self, connection: _Connection, result: Any) -> None:
        moved, _, age, leaves = result
        if moved:
            self._late.append(_decoded(connection, leaves, age))

    def _note_late_put(self, result: Any) -> None:
        if result[0]:
            warn(
                f"A `put` into the queue {self._name!r} was given up, but {self.host} had added "
                "the batch before it fell silent. If it has been put again, it is there twice."
            )

    def _has_room(self, connection: _Connection, batch: Batch) -> bool:
        options, seen = connection.control.options, self.seen
        fits = seen.size < options.capacity and seen.nbytes + batch.nbytes <= options.max_bytes
        return fits or not seen.size or options.when_full == "drop_oldest"

    def _join(self, session: Session) -> _Connection:
        """Attaches to the queue that the name stands for, or makes it.

        A TensorFlow queue cannot be reopened once it is closed. So the name only leads to a
        register, which holds the options and the id of the current queue.
        """
        with session.building():
            register = Register(self._key)
        entry = session.run(register.read)
        connection = self._attach(session, register, entry) if entry else None
        is_spent = self._is_creating and self.seen.finished and not self.seen.size
        if connection is None or self._is_deleted or is_spent:
            if self.options is None:
                raise HostLost("it has no queue of that name")
            proposed = json.dumps({"id": uuid.uuid4().hex, "options": self.options})
            entry = session.run(register.swap, register.feeds(entry, proposed))
            if not entry:  # The queue has been deleted meanwhile.
                return self._join(session)
            connection = self._attach(session, register, entry)
        is_left_over = self._may_be_old and self.seen.finished
        if self._is_creating and (is_left_over or connection.control.options != self.options):
            left = f", finished with {self.seen.size} batches left" * self.seen.finished
            raise BadValue(
                f"The server at {self.address} has a queue {self._name!r} with "
                f"{connection.control.options}{left}. Join it with SharedQueue.connect, "
                "choose another name, or remove it with "
                f"{delete_command(self._name, self.address)}."
            )
        self.options, self.queue_id = connection.control.options, connection.control.name
        return connection

    def _attach(self, session: Session, register: Register, entry: bytes) -> _Connection:
        described = json.loads(entry)
        with session.building():
            control = ControlOps(f"{self._key}/{described['id']}", Options(*described["options"]))
        session.run(control.create)
        self._update(session.run(control.status), may_be_deleted=True)
        return _Connection(session, control, register, entry)

    def _transfer(
        self, connection: _Connection, proposed: BatchSpec | None, until: float | None
    ) -> TransferOps | None:
        """Returns the ops that move batches, or None until some client's `put` sets the schema."""
        if connection.transfer is None:
            register = connection.control.schema
            if proposed is None:
                text = connection.session.run(register.read, until=until)
            else:
                _dtypes(proposed)
                feeds = register.feeds("", json.dumps(proposed.ranks_to_json()))
                text = connection.session.run(register.swap, feeds, until)
            with connection.session.building():
                if text and connection.transfer is None:
                    connection.spec = BatchSpec.from_json(json.loads(text))
                    connection.transfer = TransferOps(connection.control, _dtypes(connection.spec))
        return connection.transfer


def _parsed(status: Array) -> Status:
    *counts, ending, _ = status.tolist()
    return Status(*counts)._replace(finished=bool(ending))


def _dtypes(spec: BatchSpec) -> list[tf.DType]:
    try:
        return [tf.as_dtype(tensorflow_dtype(name)) for name, _ in spec.fields]
    except TypeError as error:
        raise BadValue(
            f"A server holds only TensorFlow's dtypes: {error} Convert the field."
        ) from None


def _encoded(leaf: Array) -> Array:
    if leaf.dtype != object:
        return leaf
    encode = lambda v: v if isinstance(v, bytes) else v.encode(errors="surrogatepass")  # noqa: E731
    return np.array([*map(encode, leaf.flat)], object).reshape(leaf.shape)


def _decoded(connection: _Connection, leaves: list[Array], age: float) -> Batch:
    assert connection.spec is not None
    arrays = []
    for leaf, (name, _) in zip(leaves, connection.spec.fields, strict=True):
        array = np.asarray(leaf, object if name in TEXT else None)
        if name == "str":
            text = [value.decode(errors="surrogatepass") for value in array.flat]
            array = np.array(text, object).reshape(array.shape)
        arrays.append(array)
    batch = Batch.of(connection.spec.tree, arrays)
    batch.finished -= max(0.0, float(age))
    return batch
