"""Runs the ps and worker tasks of a parameter-server cluster, until the chief is done."""

import atexit
import contextlib
import json
import os
import sys
import time
from collections.abc import Mapping, Sized
from typing import TYPE_CHECKING, Any

from keras_sharedfeed.bridge.compat import find, member
from keras_sharedfeed.delivery.pipeline import Pipeline
from keras_sharedfeed.distributed.shard import as_dataset, served
from keras_sharedfeed.errors import BadValue, warn
from keras_sharedfeed.system import sockets
from keras_sharedfeed.system.machine import allowed_cores
from keras_sharedfeed.system.sockets import listens

if TYPE_CHECKING:
    import tensorflow as tf

_NOTICE_SECONDS = 60
_FAREWELL_SECONDS = 10


def serve(*datasets: Any, cluster_resolver: Any = None) -> None:
    """In a parameter-server cluster, keeps ps and worker tasks here until the chief is done.

    ```python
    sf.serve(train, validation)  # only the chief goes on past this line
    strategy = tf.distribute.ParameterServerStrategy(resolver)
    ```

    Anywhere else it returns at once, so one script serves for every strategy. If all of the
    cluster's addresses are on loopback, only this machine can reach the servers. Otherwise they
    listen on every interface and have no authentication: keep them behind a firewall. They get the
    settings that have been made through `tf.config` by now.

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
    os.environ.setdefault("GRPC_FAIL_FAST", "use_caller")  # Else a call to a dead worker waits.
    spec = resolver.cluster_spec()
    names = [(job, n) for job in ("worker", "ps") if job in jobs for n in spec.task_indices(job)]
    tasks = {f"/job:{job}/task:{n}": spec.task_address(job, n) for job, n in names}
    # A program that has started all the servers itself, as in a notebook, is no task of theirs.
    is_host = not resolver.task_type and "chief" not in jobs and all(map(listens, tasks.values()))
    _check_jobs({**jobs, "chief": ["this program"]} if is_host else jobs)
    port = _private_port(resolver)
    if resolver.task_type in ("ps", "worker"):
        _stay(resolver, [pipeline for _, pipeline in wrapped], port)
    elif resolver.task_type != "evaluator":
        from keras_sharedfeed.distributed.strategies import sharded

        if port:
            sockets.confine_when_started(port, sockets.LOOPBACK)
        sharded.install()
        _await(tasks)
        atexit.register(_dismiss, tasks)


def _check_jobs(jobs: Mapping[str, Sized]) -> None:
    """Raises if the cluster lacks a chief or a worker. Every task sees that, so all raise."""
    counts = {job: len(addresses) for job, addresses in jobs.items()}
    if counts.get("chief") != 1:
        raise BadValue(
            f'A cluster with "ps" tasks needs one "chief", but this one has {counts}. The chief '
            "runs the rest of the script, and the others only serve it. List it in every task's "
            "TF_CONFIG or cluster resolver, and start it."
        )
    if not counts.get("worker"):
        raise BadValue(
            f'A cluster with "ps" tasks needs a "worker" to take the steps, but this one has '
            f"{counts}. List one in every task's TF_CONFIG or cluster resolver, and start it."
        )


def _private_port(resolver: "tf.distribute.cluster_resolver.ClusterResolver") -> int | None:
    """Returns this task's port, if the cluster names no other machine that must reach it."""
    spec = resolver.cluster_spec()
    addresses = (address for job in spec.jobs for address in spec.job_tasks(job) if address)
    is_local = all(sockets.is_loopback(address.rpartition(":")[0]) for address in addresses)
    if not (is_local and resolver.task_type in spec.jobs):
        return None
    remedy = "give the tasks this machine's network address, or launch them with --host 0.0.0.0"
    sockets.require_confinement(sockets.LOOPBACK, remedy)
    return int(spec.task_address(resolver.task_type, resolver.task_id or 0).rpartition(":")[2])


def _stay(resolver: Any, pipelines: list[Pipeline], private_port: int | None) -> None:
    """Runs this ps or worker task's server until the chief is done, and then exits."""
    import tensorflow as tf

    from keras_sharedfeed.distributed.strategies import service

    service.offer(enumerate(pipelines))
    spec, task = resolver.cluster_spec(), (resolver.task_type, resolver.task_id)
    protocol = resolver.rpc_layer or "grpc"
    server = tf.distribute.Server(spec, *task, protocol, _server_config(), start=False)
    if private_port:
        sockets.confine(private_port, sockets.LOOPBACK)
    server.start()
    (chief,) = spec.job_tasks("chief")
    try:
        while not service.finished.wait(_NOTICE_SECONDS):
            if not listens(chief):
                warn(f"Still waiting for the chief at {chief} to start and make its strategy.")
        time.sleep(1)  # This lets the answer reach the chief.
    finally:
        service.close()
    del server
    sys.exit(0)


def _server_config() -> object:
    """Returns what has been set through `tf.config`, which a server does not read by itself."""
    config = member(find("context")(), "config")
    asked = str(config.inter_op_parallelism_threads or os.environ.get("TF_NUM_INTEROP_THREADS", ""))
    if asked == "1":
        warn(
            "This task's server gets 2 inter-op threads, and not the 1 that was set: one of them "
            "waits for each step, which would never end. Set 2 or more."
        )
    if asked == "1" or (not asked and len(allowed_cores()) == 1):
        config.inter_op_parallelism_threads = 2
    return config


def _await(tasks: dict[str, str]) -> None:
    """Waits until all tasks listen. The strategy's constructor can stall silently otherwise."""
    notice = time.perf_counter() + _NOTICE_SECONDS
    while tasks := {task: address for task, address in tasks.items() if not listens(address)}:
        if time.perf_counter() > notice:
            notice += _NOTICE_SECONDS
            warn(f"Still waiting for these tasks to reach sf.serve: {tasks}.")
        time.sleep(0.2)


def _dismiss(tasks: dict[str, str]) -> None:
    """Tells the tasks to exit. A new session for each also reaches one that has restarted."""
    import tensorflow as tf

    from keras_sharedfeed.distributed.strategies.service import ask_op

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
