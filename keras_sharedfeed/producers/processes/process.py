"""The trainer's handle on one producer process.

A producer is a fresh interpreter: forking is unsafe once TensorFlow runs, and multiprocessing's
spawn would run the user's script again.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import weakref
from pathlib import Path

from keras_sharedfeed.errors import FeedError
from keras_sharedfeed.producers.jobs import ProducerStatus, Ticket
from keras_sharedfeed.producers.processes import producer, wire
from keras_sharedfeed.system.memory import SharedFile

_PROGRAM = (
    "import json, sys; sys.path[:], fds, sys.argv[:] = json.loads(sys.argv[1]); "
    "from keras_sharedfeed.producers.processes.producer import main; main(*fds)"
)
_ONE_THREAD = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
    "TF_NUM_INTRAOP_THREADS",
    "TF_NUM_INTEROP_THREADS",
)
_DEFAULTS = {
    **dict.fromkeys(_ONE_THREAD, "1"),
    # Keep freed memory, since fresh pages for every sample cost more than filling them.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
    # Large copies go past the cache, which saves reading each line of a slot before writing it.
    "GLIBC_TUNABLES": f"glibc.cpu.x86_non_temporal_threshold={1 << 18}",
    "TF_CPP_MIN_LOG_LEVEL": "2",
}
_NO_ACCELERATORS = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
_STACK_SECONDS = 0.5

_running: "weakref.WeakSet[Process]" = weakref.WeakSet()


class Process:
    def __init__(self, shared: list[int], cwd: str) -> None:
        if producer.active:
            raise FeedError(
                "A producer cannot start producers. A module that it imported reads a dataset: "
                'move that code under `if __name__ == "__main__":`, or pass workers=0 there.'
            )
        # One page for the status, and after it room for a dump of the stack.
        self._desk = SharedFile()
        self._desk.reserve(0, ProducerStatus.SIZE, "a producer's status")
        self.status = ProducerStatus(self._desk.map(0, ProducerStatus.SIZE))
        self.status.cells[ProducerStatus.SAMPLE] = -1
        self.channel, theirs = socket.socketpair()
        self.inbox = wire.Inbox(self.channel)
        lifeline, held = os.pipe()
        self._lifeline = os.fdopen(held, "wb", buffering=0)
        self.started_at = time.monotonic()
        self.ready_at: float | None = None
        _running.add(self)
        fds = [lifeline, theirs.fileno(), self._desk.fd, *shared]
        path = [*map(str, sys.path), str(Path(__file__).parents[3])]
        try:
            # Its own session: Ctrl-C is for the trainer, and its children die with it.
            self._popen = subprocess.Popen(
                [sys.executable, "-u", "-c", _PROGRAM, json.dumps([path, fds, sys.argv[:1]])],
                stdin=subprocess.DEVNULL,
                pass_fds=fds,
                cwd=cwd if os.path.isdir(cwd) else None,
                env={**_DEFAULTS, **os.environ, **_NO_ACCELERATORS},
                start_new_session=True,
            )
        finally:
            theirs.close()
            os.close(lifeline)
        self.pid = self._popen.pid

    @property
    def ticket(self) -> Ticket:
        """The last one that it took."""
        return Ticket.unpack(self.status.ticket)

    def has_exited(self) -> bool:
        return self._popen.poll() is not None

    def seconds(self) -> tuple[float, float]:
        """How long it has been building, and how long it has been able to."""
        alive = 0.0 if self.ready_at is None else time.monotonic() - self.ready_at
        return self.status.busy_seconds(), alive

    def stack(self) -> str:
        fd = self._desk.fd
        os.ftruncate(fd, ProducerStatus.SIZE)
        os.lseek(fd, ProducerStatus.SIZE, os.SEEK_SET)
        self._popen.send_signal(producer.STACK_SIGNAL)
        text, deadline = b"", time.monotonic() + _STACK_SECONDS
        while time.monotonic() < deadline:
            time.sleep(0.05)
            text, before = os.pread(fd, 1 << 14, ProducerStatus.SIZE), text
            if text and text == before:
                break
        return text.decode(errors="replace").rstrip() or "(it did not answer)"

    def kill(self) -> None:
        if self._popen.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

    def stop(self, grace: float = 0.0) -> str:
        """End it if it has not ended after `grace` seconds, and say how it ended."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._popen.wait(grace)
        self.kill()
        self.let_go()
        with contextlib.suppress(subprocess.TimeoutExpired):  # stuck in the kernel
            self._popen.wait(5)
        status = self._popen.returncode
        if status is None or status >= 0:
            return f"exit status {status}"
        return signal.Signals(-status).name if -status in [*signal.Signals] else f"signal {-status}"

    def let_go(self) -> None:
        self._lifeline.close()
        self.channel.close()
        self._desk.close()


def _after_fork() -> None:
    """A forked child that held a lifeline would keep a producer alive past the trainer."""
    for process in list(_running):
        process.let_go()


os.register_at_fork(after_in_child=_after_fork)
