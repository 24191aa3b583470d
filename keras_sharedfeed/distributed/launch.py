"""Implements `sharedfeed launch`, which runs a TensorFlow cluster on this machine.

Each task is a process with a free port and its share of the GPUs. It runs this module as a program,
which confines that port and then runs the user's script.
"""

import contextlib
import functools
import itertools
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import IO

from keras_sharedfeed.system import sockets
from keras_sharedfeed.system.imports import run_as_main, when_imported
from keras_sharedfeed.system.launchers import LOCAL_SIZE
from keras_sharedfeed.system.process import (
    Barrier,
    catch_stop_signals,
    die_with_this_thread,
    kill_group,
)
from keras_sharedfeed.system.sockets import free_ports

_GRACE_SECONDS = 10

VISIBLE = "CUDA_VISIBLE_DEVICES"


def launch(command: list[str], workers: int, servers: int, host: str, interface: str | None) -> int:
    """Runs the cluster, and returns the status of the first task that fails, or 0.

    Tasks listen on `interface`, or on all if it is None.
    """
    counts = {"chief": 1, "worker": workers, "ps": servers} if servers else {"worker": workers}
    free, host = iter(free_ports(sum(counts.values()))), f"[{host}]" if ":" in host else host
    ports = {job: [next(free) for _ in range(count)] for job, count in counts.items()}
    cluster = {job: [f"{host}:{port}" for port in ports[job]] for job in ports}
    gpus, notice = divide_gpus(workers)
    if notice:
        print(f"sharedfeed: {notice}", file=sys.stderr)
    signals = catch_stop_signals()
    tasks: dict[str, subprocess.Popen[bytes]] = {}
    relays, barrier = [], os.pipe()
    try:
        for job, count in counts.items():
            for index in range(count):
                config = {"cluster": cluster, "task": {"type": job, "index": index}}
                place = {"TF_CONFIG": json.dumps(config), LOCAL_SIZE: str(workers)}
                devices = gpus[index] if job == "worker" else {VISIBLE: ""}
                confined = ["-m", __name__, ports[job][index], interface, *barrier]
                arguments = [*map(str, confined), *command] if interface else command
                tasks[f"{job} {index}"] = _start(arguments, place | devices, barrier)
        for end in barrier:
            os.close(end)
        for name, task in tasks.items():
            for source, sink in ((task.stdout, sys.stdout), (task.stderr, sys.stderr)):
                args = name, source, sink.buffer
                relays.append(threading.Thread(target=_relay, args=args, daemon=True))
                relays[-1].start()
        return _watch(tasks, signals)
    finally:
        _stop(list(tasks.values()), signals)
        for relay in relays:
            relay.join(2)


def _start(
    command: list[str], variables: dict[str, str], fds: Sequence[int]
) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        [sys.executable, *command],
        env={**os.environ, **variables, "PYTHONUNBUFFERED": "1"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        pass_fds=fds,
        start_new_session=True,  # Otherwise Ctrl-C would print a traceback for each task.
        preexec_fn=die_with_this_thread,
    )


def _relay(name: str, lines: Iterable[bytes], sink: IO[bytes]) -> None:
    """Copies a task's output to ours, with the task's name before each line."""
    for line in lines:
        with contextlib.suppress(BrokenPipeError):  # We keep reading, or the task would block.
            sink.write(f"[{name}] ".encode() + line.removesuffix(b"\n") + b"\n")
            sink.flush()


def _watch(tasks: dict[str, "subprocess.Popen[bytes]"], signals: list[int]) -> int:
    while not signals:
        statuses = {name: task.poll() for name, task in tasks.items()}
        for name, status in statuses.items():
            if status:
                status = status if status > 0 else 128 - status
                notice = f"sharedfeed: {name} ended with status {status}; stopping the rest."
                print(notice, file=sys.stderr)
                return status
        if None not in statuses.values():
            return 0
        time.sleep(0.02)
    return 128 + signals[0]


def _stop(tasks: list["subprocess.Popen[bytes]"], signals: list[int]) -> None:
    """Ends the tasks. SIGTERM lets sf.BackupAndRestore save, unless a second Ctrl-C comes."""
    deadline = time.perf_counter() + _GRACE_SECONDS
    for task in tasks:
        task.terminate()
    while len(signals) < 2 and time.perf_counter() < deadline and None in [t.poll() for t in tasks]:
        time.sleep(0.05)
    for task in tasks:
        kill_group(task.pid)
        task.wait()


def divide_gpus(workers: int) -> tuple[list[dict[str, str]], str | None]:
    """Returns the environment variables for each worker, and a notice for the user, if any."""
    gpus = _visible()
    if not gpus:
        return [{}] * workers, None
    if len(gpus) < workers:
        # Otherwise the first worker on a GPU would take all of its memory.
        growth = {"TF_FORCE_GPU_ALLOW_GROWTH": os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH", "true")}
        shared = [{VISIBLE: gpus[index % len(gpus)], **growth} for index in range(workers)]
        return shared, (
            f"{workers} workers share GPU {','.join(gpus)}. NCCL refuses that, so give "
            "MultiWorkerMirroredStrategy the RING implementation, or start fewer workers."
        )
    each, spare = divmod(len(gpus), workers)
    own = [{VISIBLE: ",".join(gpus[index * each :][:each])} for index in range(workers)]
    if not spare:
        return own, None
    return own, (
        f"GPU {','.join(gpus[-spare:])} stays unused: TensorFlow needs as many on each worker, "
        f"and {len(gpus)} do not divide by {workers}."
    )


def _visible() -> list[str]:
    """Lists the GPUs as CUDA reads its variable: up to the first entry that names none."""
    count = _installed()
    if VISIBLE not in os.environ:
        return [*map(str, range(count or 0))]

    def exists(name: str) -> bool:
        if name.isdecimal():
            return count is None or int(name) < count
        return name.startswith(("GPU-", "MIG-"))

    return [*itertools.takewhile(exists, map(str.strip, os.environ[VISIBLE].split(",")))]


def _installed() -> int | None:
    from keras_sharedfeed.system.nvml import Nvml

    with contextlib.suppress(Exception), contextlib.closing(Nvml()) as nvml:
        return nvml.count()
    return None


def _run_task() -> None:
    """Runs the user's script as one task, with its port confined.

    The arguments are the port, the interface, the two ends of the barrier's pipe, and the script's
    own.
    """
    _, port, interface, reading, writing, *sys.argv[:] = sys.argv
    sockets.confine_when_started(int(port), interface)
    barrier = Barrier(int(reading), int(writing))
    when_imported("tensorflow", functools.partial(_meet_before_the_strategy, barrier))
    run_as_main(sys.argv[0])


def _meet_before_the_strategy(barrier: Barrier, tf: ModuleType) -> None:
    """Makes the workers wait for each other before any of them listens.

    The strategy's constructor starts a server, and then holds the GIL until every worker has come.
    That server could not be confined for as long as the slowest worker takes.
    """
    strategy = tf.distribute.MultiWorkerMirroredStrategy
    stock = strategy.__init__

    @functools.wraps(stock)
    def construct(*args: object, **kwargs: object) -> None:
        barrier.wait()
        stock(*args, **kwargs)

    strategy.__init__ = construct


if __name__ == "__main__":
    _run_task()
