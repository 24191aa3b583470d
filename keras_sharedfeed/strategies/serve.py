"""Runs the ps and worker tasks of a parameter-server cluster, until the chief is done."""

import atexit
import contextlib
import json
import os
import sys
import time
from typing import Any

from keras_sharedfeed.delivery.pipeline import Pipeline
from keras_sharedfeed.errors import BadValue, warn
from keras_sharedfeed.strategies.shard import as_dataset, served
from keras_sharedfeed.system.sockets import listens

_NOTICE_SECONDS = 60
_FAREWELL_SECONDS = 10


def serve(*datasets: Any, cluster_resolver: Any = None) -> None:
    """In a parameter-server cluster, keep ps and worker tasks here until the chief is done.

    ```python
    sf.serve(train, validation)  # only the chief goes on past this line
    strategy = tf.distribute.ParameterServerStrategy(resolver)
    ```

    Anywhere else it returns at once, so one script serves for every strategy. The servers listen
    on every interface and have no authentication: keep them behind a firewall.

    Args:
        *datasets: All that the model will read, the same in every task.
        cluster_resolver: Describes the cluster. None: TF_CONFIG does.
    """
    wrapped = [as_dataset(dataset) for dataset in datasets]
    if any(pipeline.placement for _, pipeline in wrapped):
        raise BadValue("sf.serve takes whole datasets. Call it before sf.shard.")
    served.update((dataset, number) for number, dataset in enumerate(datasets))
    if cluster_resolver is None and "TF_CONFIG" not in os.environ:
        return
    import tensorflow as tf

    resolver = cluster_resolver or tf.distribute.cluster_resolver.TFConfigClusterResolver()
    jobs = resolver.cluster_spec().as_dict()
    if not jobs.get("ps"):
        return
    os.environ.setdefault("GRPC_FAIL_FAST", "use_caller")  # or a call to a dead worker waits
    if resolver.task_type in ("ps", "worker"):
        _stay(resolver, [pipeline for _, pipeline in wrapped])
    elif resolver.task_type != "evaluator":
        names = [(job, n) for job in ("worker", "ps") for n in range(len(jobs.get(job, [])))]
        tasks = {f"/job:{job}/task:{n}": jobs[job][n] for job, n in names}
        _await(tasks)
        atexit.register(_dismiss, tasks)


def _stay(resolver: Any, pipelines: list[Pipeline]) -> None:
    import tensorflow as tf

    from keras_sharedfeed.bridge.cluster.service import WorkerService

    service = WorkerService(pipelines)
    task = resolver.task_type, resolver.task_id
    server = tf.distribute.Server(resolver.cluster_spec(), *task, resolver.rpc_layer or "grpc")
    try:
        service.finished.wait()
        time.sleep(1)  # for the answer to reach the chief
    finally:
        service.close()
    del server
    sys.exit(0)


def _await(tasks: dict[str, str]) -> None:
    """The strategy's constructor can stall, saying nothing, on a task that is not up yet."""
    notice = time.perf_counter() + _NOTICE_SECONDS
    while tasks := {task: address for task, address in tasks.items() if not listens(address)}:
        if time.perf_counter() > notice:
            notice += _NOTICE_SECONDS
            warn(f"Still waiting for these tasks to reach sf.serve: {tasks}.")
        time.sleep(0.2)


def _dismiss(tasks: dict[str, str]) -> None:
    """By sessions of their own, which also reach a worker that restarted and has not rejoined."""
    import tensorflow as tf

    from keras_sharedfeed.bridge.cluster.service import ask_op

    for task, address in tasks.items():
        if listens(address):
            config = tf.compat.v1.ConfigProto(device_filters=[task])
            config.operation_timeout_in_ms = 1000 * _FAREWELL_SECONDS
            with (
                contextlib.suppress(tf.errors.OpError),
                tf.Graph().as_default(),
                tf.device(task),
                tf.compat.v1.Session(f"grpc://{address}", config=config) as session,
            ):
                session.run(ask_op(json.dumps({"do": "finish"})))
