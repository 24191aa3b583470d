"""Connects the chief to one worker of a parameter-server cluster."""

import functools
import json
import threading
from typing import Any

import tensorflow as tf

from keras_sharedfeed import errors
from keras_sharedfeed.bridge.compat import find, member
from keras_sharedfeed.distributed.strategies import service
from keras_sharedfeed.distributed.strategies.service import Message
from keras_sharedfeed.producers.failure import Failure, show_cause

_reconnecting = threading.Lock()


class WorkerLost(Exception):
    """The worker has died or cannot be reached. The others can take over its batches."""


class WorkerClient:
    """Sends requests and steps to one worker. Each thread needs an instance of its own."""

    def __init__(self, index: int, servers: int) -> None:
        self.index, self._servers = index, servers
        self._task = f"/job:worker/replica:0/task:{index}"
        self._context = find("context")()
        self._is_alive = member(self._context, "check_alive")
        self._executor = find("new_executor")(enable_async=False)
        self._scope = find("executor_scope")

    def ask(self, request: Message) -> Message:
        """Returns the worker's answer to a request, or raises the error that it reports."""
        answer: Message = json.loads(self.run(_ask(), tf.constant(json.dumps(request))))
        if "failure" in answer:
            kind, message, *cause, _ = answer["failure"]  # We never load a worker's pickle.
            error = Failure(kind, f"On worker {self.index}: {message}", *cause).rebuild()
            show_cause(error)
            raise error
        return answer

    def run(self, function: Any, *args: Any) -> Any:
        """Runs a traced function on the worker, and returns its results as NumPy.

        It raises `WorkerLost` if the fault lies with the worker, and not with the function.
        """
        try:
            return self._call(function, *args)
        except tf.errors.OpError as error:
            for number in range(self._servers):
                if not self._is_alive(f"/job:ps/replica:0/task:{number}"):
                    raise errors.FeedError(
                        f"Parameter server {number} is gone, and its variables with it. Start the "
                        "cluster again; sf.BackupAndRestore resumes it."
                    ) from error
            if service.ASK in str(error) and "Could not find callback" in str(error):
                raise errors.BadValue(
                    f"Worker {self.index} serves no data. Call sf.serve(dataset) in every task, "
                    "in place of starting a tf.distribute.Server."
                ) from None
            passing = tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError
            if isinstance(error, passing) or not self._answers():
                raise WorkerLost from error
            raise

    def reconnect(self) -> bool:
        """Takes the worker back into the cluster if it runs again, and tells whether it does."""
        if not self._is_alive(self._task):
            return False
        with _reconnecting:
            try:
                if not self._answers():
                    cluster = member(self._context, "get_server_def")()
                    member(self._context, "update_server_def")(cluster)
            except tf.errors.OpError:
                return False
        return self._answers()

    def _call(self, function: Any, *args: Any) -> Any:
        with tf.device(f"{self._task}/device:CPU:0"), self._scope(self._executor):
            results = function(*args)
        return tf.nest.map_structure(lambda v: v.numpy() if hasattr(v, "numpy") else v, results)

    def _answers(self) -> bool:
        try:
            self._call(_ask(), tf.constant(json.dumps({"do": "nothing"})))
        except tf.errors.OpError:
            return False
        return True


@functools.cache
def _ask() -> Any:
    function = tf.function(service.ask_op, autograph=False)
    return function.get_concrete_function(tf.TensorSpec((), tf.string))
