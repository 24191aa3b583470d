"""Steps on a TensorFlow server that end soon after the server dies or freezes.

TensorFlow's client waits for a dead server to come back, and cannot be interrupted. So steps run in
a thread, while the caller looks now and then whether the server still answers. A step that is given
up stays under way, and no other is sent until it has ended.
"""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any

import tensorflow as tf

from keras_sharedfeed.errors import FeedError
from keras_sharedfeed.queues.endpoint import ASK_SECONDS, GRACE_SECONDS, HostLost, HostSilent
from keras_sharedfeed.queues.remote.server import reach
from keras_sharedfeed.system.memory import keep_freed_buffers

_THREADS = "sharedfeed rpc"
_LOOK_SECONDS = 0.25
_GLANCE_SECONDS = 0.01
STEP_SECONDS = 60  # for a step that does not wait; after that the server counts as hung
_GONE = (
    tf.errors.UnavailableError,
    tf.errors.DeadlineExceededError,
    tf.errors.CancelledError,
    tf.errors.AbortedError,  # it has been started anew, and does not know this session
)

_building = threading.Lock()


class Session:
    def __init__(self, address: str) -> None:
        keep_freed_buffers()
        self._graph = tf.Graph()
        self._address = address
        self._idle: list[queue.SimpleQueue[Any]] = []
        # Without a filter, a session needs every other task of the server's cluster to be up.
        config = tf.compat.v1.ConfigProto(device_filters=["/job:none"])
        config.operation_timeout_in_ms = 10_000
        config.graph_options.rewrite_options.disable_meta_optimizer = True  # the order is ours
        self._session = tf.compat.v1.Session(f"grpc://{address}", self._graph, config)
        self._closed = False
        self._overdue: Future[Any] | None = None
        self._looked = 0.0

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """Ops that are made meanwhile go into this session's graph.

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
        """After `until`, it raises `HostSilent` unless the server shows that it is at work.

        `late` is given the result, if that still comes.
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
        """For steps that wait on a bell. None if the time ran out, or the bell has been closed."""
        try:
            return self._run(fetches, None, seconds, time.perf_counter() + seconds, None)
        except tf.errors.OpError:
            return None  # the step after this one finds out if anything is wrong

    def close(self) -> None:
        self._closed = True
        while self._idle:
            self._idle.pop().put(None)
        closer = threading.Thread(target=self._close, name=_THREADS, daemon=True)
        with contextlib.suppress(RuntimeError):  # Python is exiting
            closer.start()
            closer.join(2 * _LOOK_SECONDS)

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
            while not wait([future], _LOOK_SECONDS).done:
                if time.perf_counter() > deadline:
                    raise HostLost("it does not answer")
                answers = self._answers(GRACE_SECONDS - _LOOK_SECONDS)
                if not (answers or future.done()) and time.perf_counter() >= until:
                    self._overdue = future
                    raise HostSilent
        except BaseException:
            if late:
                future.add_done_callback(lambda f: None if f.exception() else late(f.result()))
            raise
        return future.result()

    def catch_up(self, until: float) -> None:
        """Wait for the step that was given up, if there is one."""
        if self._closed:
            raise HostLost("the connection was closed")
        while (overdue := self._overdue) is not None:
            left = until - time.perf_counter()
            if wait([overdue], min(max(0.0, left), _LOOK_SECONDS)).done:
                self._overdue = None
            elif self._has_woken():
                wait([overdue], _LOOK_SECONDS)  # it has only just woken up
                self._overdue = None
            elif left <= 0:
                raise HostSilent

    def _has_woken(self) -> bool:
        is_due = time.perf_counter() - self._looked > _LOOK_SECONDS
        return is_due and self._answers(_GLANCE_SECONDS)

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
        # Not an executor's: Python would wait for those threads at exit.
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
