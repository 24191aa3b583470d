"""Runs a cluster on this machine: one process for each task, on free ports."""

import contextlib
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from typing import IO

from keras_sharedfeed.strategies import task as task_program
from keras_sharedfeed.strategies.gpus import VISIBLE, divide_gpus
from keras_sharedfeed.system.launchers import LOCAL_SIZE
from keras_sharedfeed.system.process import catch_stop_signals, die_with_this_thread, kill_group
from keras_sharedfeed.system.sockets import free_ports

_GRACE_SECONDS = 10


def launch(command: list[str], workers: int, servers: int, host: str, interface: str | None) -> int:
    """The status of the first task that fails, or 0. Tasks listen on `interface`, or on all."""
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
                confined = ["-m", task_program.__name__, ports[job][index], interface, *barrier]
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
        start_new_session=True,  # so that Ctrl-C does not print a traceback for each
        preexec_fn=die_with_this_thread,
    )


def _relay(name: str, lines: Iterable[bytes], sink: IO[bytes]) -> None:
    for line in lines:
        with contextlib.suppress(BrokenPipeError):  # keep reading, or the task would block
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
    """SIGTERM lets sf.BackupAndRestore save. A second Ctrl-C does not wait for that."""
    deadline = time.perf_counter() + _GRACE_SECONDS
    for task in tasks:
        task.terminate()
    while len(signals) < 2 and time.perf_counter() < deadline and None in [t.poll() for t in tasks]:
        time.sleep(0.05)
    for task in tasks:
        kill_group(task.pid)
        task.wait()
