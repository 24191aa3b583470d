"""Steps on a TensorFlow server that end soon after the server does.

TensorFlow's client waits for a dead server to come back, and cannot be interrupted. So steps run in
a thread, while the caller looks now and then whether the server still listens.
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
from keras_sharedfeed.queues.endpoint import HostLost
from keras_sharedfeed.system.memory import keep_freed_buffers
from keras_sharedfeed.system.sockets import listens

_THREADS = "sharedfeed rpc"
_LOOK_SECONDS = 0.5
_STEP_SECONDS = 60  # for a step that does not wait; after that the server counts as hung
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

    def run(self, fetches: Any, feeds: dict[Any, Any] | None = None) -> Any:
        try:
            return self._run(fetches, feeds, _STEP_SECONDS)
        except _GONE as error:
            raise HostLost(error.message.strip().partition("\n")[0][:200]) from error
        except tf.errors.OpError as error:
            raise FeedError(f"The server at {self._address} failed: {error.message}") from error

    def wait_for(self, fetches: Any, seconds: float) -> Any:
        """For steps that wait on a bell. None if the time ran out, or the bell has been closed."""
        try:
            return self._run(fetches, None, seconds)
        except tf.errors.OpError:
            return None  # the step after this one finds out if anything is wrong

    def close(self) -> None:
        self._closed = True
        while self._idle:
            self._idle.pop().put(None)
        closer = threading.Thread(target=self._close, name=_THREADS, daemon=True)
        with contextlib.suppress(RuntimeError):  # Python is exiting
            closer.start()
            closer.join(_LOOK_SECONDS)

    def _close(self) -> None:
        with contextlib.suppress(tf.errors.OpError):
            self._session.close()

    def _run(self, fetches: Any, feeds: dict[Any, Any] | None, seconds: float) -> Any:
        options = tf.compat.v1.RunOptions(timeout_in_ms=max(1, round(seconds * 1000)))
        if self._closed:
            raise HostLost("the connection was closed")
        future = self._in_thread(lambda: self._session.run(fetches, feeds, options))
        deadline = time.perf_counter() + seconds + _STEP_SECONDS
        while not wait([future], _LOOK_SECONDS).done:
            if self._closed or not listens(self._address) or time.perf_counter() > deadline:
                raise HostLost("it does not answer")
        return future.result()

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
