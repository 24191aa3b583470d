"""Starts child Pythons that end with their parent, and handles signals and forks.

A child is no fork of its parent, which is unsafe once TensorFlow runs, and multiprocessing's spawn
would run the user's script again. `ChildProcess` is for producers, and needs POSIX.
"""

import contextlib
import ctypes
import faulthandler
import json
import os
import re
import select
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol, TypeAlias

from keras_sharedfeed.system.machine import HAS_POSIX
from keras_sharedfeed.system.memory import SharedFile

if HAS_POSIX:
    import fcntl

    READABLE, _STACK_SIGNAL = select.POLLIN, signal.SIGUSR1

PAGE_SIZE = 1024  # Parent and child share so many bytes. A dump of the stack follows them.
_STACK_SECONDS = 0.5
_PROGRAM = (
    "import json, sys; sys.path[:], fds, sys.argv[:] = json.loads(sys.argv[1]); "
    "from {} import main; main(*fds)"
)

Closable: TypeAlias = socket.socket | BinaryIO | SharedFile

is_child = False
_closed_in_forks: "weakref.WeakSet[Closable]" = weakref.WeakSet()


class Descriptors(NamedTuple):
    """The file descriptors that a child inherits. Each keeps its number."""

    passed: Sequence[int]  # These are arguments of the child's `main`.
    others: Sequence[int] = ()


class Started(Protocol):
    """A process that has been started, as `subprocess.Popen` shows it."""

    pid: int
    returncode: int | None

    def wait(self, timeout: float, /) -> int: ...

    def send_signal(self, number: int, /) -> None: ...


class ChildProcess:
    """A child Python that dies with its parent, and can show its stack however it is stuck.

    The two share a socket, `channel`, and a few bytes of memory, `page`.
    """

    def __init__(
        self,
        module: str,
        fds: Descriptors,
        cwd: str,
        env: Mapping[str, str],
        fork: Callable[[Descriptors], Started | None] | None = None,
    ) -> None:
        """Runs `module.main`, which must pass all its arguments to `join_parent`.

        `fork` may start that in a quicker way.
        """
        self._page_file = SharedFile()
        self._page_file.reserve(0, PAGE_SIZE, "a producer's status")
        self.page = memoryview(self._page_file.map(0, PAGE_SIZE)).cast("B")
        self.channel, theirs = socket.socketpair()
        sentinel, held = os.pipe()
        self._ends: list[Closable] = [
            os.fdopen(held, "wb", buffering=0),
            self.channel,
            self._page_file,
        ]
        close_in_forks(*self._ends)
        passed = [sentinel, theirs.fileno(), self._page_file.fd, *fds.passed]
        program = _PROGRAM.format(module), json.dumps([import_path(), passed, sys.argv[:1]])
        try:
            forked = fork(fds._replace(passed=passed)) if fork else None
            # In a session of its own, it gets no Ctrl-C and can be killed with its children.
            self._popen: Started = forked or subprocess.Popen(
                [sys.executable, "-u", "-c", *program],
                stdin=subprocess.DEVNULL,
                pass_fds=[*passed, *fds.others],
                cwd=cwd if os.path.isdir(cwd) else None,
                env=env,
                start_new_session=True,
            )
        finally:
            theirs.close()
            os.close(sentinel)
        self.pid, self._is_killed = self._popen.pid, False

    def has_exited(self, within: float = 0.0) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._popen.wait(within)
        return self._popen.returncode is not None

    def stack(self) -> str:
        """Asks the child for the stacks of its threads, and returns them as text."""
        fd = self._page_file.fd
        os.ftruncate(fd, PAGE_SIZE)
        os.lseek(fd, PAGE_SIZE, os.SEEK_SET)
        self._popen.send_signal(_STACK_SIGNAL)
        text, deadline = b"", time.perf_counter() + _STACK_SECONDS
        while time.perf_counter() < deadline:
            time.sleep(0.05)
            text, before = os.pread(fd, 1 << 14, PAGE_SIZE), text
            if text and text == before:
                break
        return _brief(text.decode(errors="replace").rstrip()) or "(it did not answer)"

    def kill(self) -> None:
        """Kills the child and all processes that it has started, which may have outlived it."""
        if not self._is_killed:
            self._is_killed = True  # A second kill might hit another group with this number.
            kill_group(self.pid)

    def stop(self, grace: float = 0.0) -> str:
        """Kills the child if it has not ended after `grace` seconds, and says how it ended."""
        lingered = not self.has_exited(grace)
        self.kill()
        for end in self._ends:
            end.close()
        self.has_exited(5)  # It ends at once, unless it is stuck in the kernel.
        status = self._popen.returncode
        if lingered and status == -signal.SIGKILL and grace:
            return "it closed its connection to the trainer"
        if status is None or status >= 0:
            return f"exit status {status}"
        return signal.Signals(-status).name if -status in [*signal.Signals] else f"signal {-status}"


class Barrier:
    """Lets processes that have inherited both ends of one pipe wait for each other, once.

    A process that has ended counts as having arrived.
    """

    def __init__(self, reading: int, writing: int) -> None:
        self._reading, self._writing = reading, os.fdopen(writing, "wb")
        os.set_inheritable(writing, False)
        close_in_forks(self._writing)

    def wait(self) -> None:
        self._writing.close()
        os.read(self._reading, 1)


def _brief(stack: str) -> str:
    """Returns a stack as it is, or one line if it is inside an import, whose frames say little."""
    modules = re.findall(r'File "([^"<]+)", line \d+ in <module>', stack)
    if not modules or "<frozen importlib" not in stack:
        return stack
    return f"It is importing {modules[-1]}."


def import_path() -> list[str]:
    """Returns a `sys.path` with which a child finds this package however the parent did."""
    return [*map(str, sys.path), str(Path(__file__).parents[2])]


def poller() -> "select.poll":
    """Returns a poller for the children's channels."""
    return select.poll()


def join_parent(
    sentinel: int, channel: int, page: int, *fds: int
) -> tuple[socket.socket, memoryview, tuple[int, ...]]:
    """Sets up a child. Returns its channel, its page, and the descriptors that it was passed."""
    global is_child
    is_child = True
    _die_with_parent(sentinel)
    # Pre-emption signals every process of a job. The parent needs us until it has saved.
    _ignore_signals({signal.SIGTERM, signal.SIGINT})
    faulthandler.register(_STACK_SIGNAL, page, all_threads=True)
    for fd in (sentinel, channel, page, *fds):
        os.set_inheritable(fd, False)
    file = SharedFile(page)
    file.close.detach()  # It stays open, since the stack is written to it.
    return socket.socket(fileno=channel), memoryview(file.map(0, PAGE_SIZE)).cast("B"), fds


def close_in_forks(*ends: Closable) -> None:
    """Makes each forked child close these. If it kept them, it would hide this process's death."""
    _closed_in_forks.update(ends)


def _ignore_signals(numbers: set[signal.Signals]) -> None:
    """Ignores these signals, but lets forked children act on them as usual."""

    def idle(*_: object) -> None:
        pass

    usual, masks = {number: signal.signal(number, idle) for number in numbers}, threading.local()

    def hold() -> None:  # A signal would be lost until the child has its handlers back.
        masks.before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)

    def release() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, masks.before)

    def in_child() -> None:
        for number, handler in usual.items():
            if signal.getsignal(number) is idle:
                signal.signal(number, handler)
        release()

    os.register_at_fork(before=hold, after_in_parent=release, after_in_child=in_child)


def _die_with_parent(sentinel: int) -> None:
    """Has the kernel kill this process group when the parent's end of the pipe closes.

    That takes no thread, so it works while user code holds the GIL. PR_SET_PDEATHSIG would not do:
    it fires when the thread that started us ends.
    """
    if sys.platform == "linux":
        fcntl.fcntl(sentinel, fcntl.F_SETSIG, signal.SIGKILL)
    else:
        signal.signal(signal.SIGIO, lambda *_: os._exit(1))
    fcntl.fcntl(sentinel, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(sentinel, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    try:
        os.read(sentinel, 1)
    except BlockingIOError:
        return
    os._exit(1)  # The parent had died already.


def die_with_this_thread() -> None:
    """Serves as the `preexec_fn` of a child that does not call `join_parent`."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG


def kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def catch_stop_signals() -> list[int]:
    """From now on, each SIGINT and SIGTERM is only added to the result."""
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: signals.append(received))
    return signals


def _after_fork() -> None:
    for end in list(_closed_in_forks):
        end.close()


if HAS_POSIX:
    os.register_at_fork(after_in_child=_after_fork)
