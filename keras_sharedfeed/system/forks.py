"""Starts children as forks of one server, which has imported some slow modules and run nothing.

    trainer --(arguments, descriptors)--> server --fork--> child
       ^------------------------------------'(exit status)   |(pid)
       ^-----------------------------------------------------'

A fork is set up as a new `ChildProcess` would be. It shares the modules' memory with the others.
"""

import contextlib
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import weakref
from collections.abc import Mapping, Sequence

import numpy as np

from keras_sharedfeed.system import process
from keras_sharedfeed.system.machine import HAS_POSIX
from keras_sharedfeed.system.memory import finalizer
from keras_sharedfeed.system.process import ChildProcess, Descriptors

if HAS_POSIX:
    import fcntl

# On macOS, the system's own libraries do not survive a fork.
CAN_FORK = sys.platform == "linux"
_MESSAGE_BYTES, _MOST_DESCRIPTORS = 1 << 16, 253
_STARTED = b"pid "

_running: "weakref.WeakValueDictionary[str, ForkServer]" = weakref.WeakValueDictionary()


class ForkServer:
    """It ends when nothing refers to it any more."""

    @classmethod
    def shared(cls, modules: Sequence[str], env: Mapping[str, str], cwd: str) -> "ForkServer":
        """Returns a server that has imported the modules. Its forks run `main` of the last."""
        key = json.dumps([modules, {**env}, cwd, process.import_path(), os.getpid()])
        server = _running.get(key)
        if server is None or server.child.has_exited():
            server = _running[key] = cls(modules, env, cwd)
        return server

    def __init__(self, modules: Sequence[str], env: Mapping[str, str], cwd: str) -> None:
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._requests.send(json.dumps(modules).encode())
        with theirs:
            self.child = ChildProcess(__name__, Descriptors([theirs.fileno()]), cwd, env)
        finalizer(self, _stop, self.child, self._requests, os.getpid())

    def fork(self, fds: Descriptors) -> "Fork | None":
        """Waits for the server's imports. None says that the child must be started as usual."""
        news, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with contextlib.suppress(OSError):
            with theirs:
                sent = [theirs.fileno(), *fds.passed, *fds.others]
                socket.send_fds(self._requests, [json.dumps(fds).encode()], sent)
            if (message := news.recv(_MESSAGE_BYTES)).startswith(_STARTED):
                return Fork(int(message.removeprefix(_STARTED)), news)
        news.close()
        return None


class Fork:
    """What a `ChildProcess` needs of `subprocess.Popen`. Only the server can wait for its child."""

    def __init__(self, pid: int, news: socket.socket) -> None:
        self.pid, self._news = pid, news
        self.returncode: int | None = None
        finalizer(self, news.close)

    def wait(self, timeout: float) -> int:
        if self.returncode is None:
            self._news.settimeout(timeout)
            try:
                status = self._news.recv(_MESSAGE_BYTES, socket.MSG_PEEK)
            except (BlockingIOError, TimeoutError):
                raise subprocess.TimeoutExpired("fork", timeout) from None
            if not status:  # The server has died, so nobody could tell of this child's end.
                process.kill_group(self.pid)
            self.returncode = int(status or -signal.SIGKILL)
        return self.returncode

    def send_signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, number)


def _stop(child: ChildProcess, requests: socket.socket, owner: int) -> None:
    requests.close()
    if owner == os.getpid():
        child.stop()


def main(sentinel: int, channel: int, page: int, fd: int) -> None:
    """Serves requests. It returns only in a fork, which then ends as any program does."""
    own, _, _ = process.join_parent(sentinel, channel, page)
    requests, children = socket.socket(fileno=fd), dict[int, int]()
    *_, program = map(importlib.import_module, json.loads(requests.recv(_MESSAGE_BYTES)))

    def reap(*_: object) -> None:
        for pid in [*children]:
            with contextlib.suppress(OSError):  # The trainer may have stopped listening.
                if (ended := os.waitpid(pid, os.WNOHANG))[0]:
                    with socket.socket(fileno=children.pop(pid)) as news:
                        news.send(b"%d" % os.waitstatus_to_exitcode(ended[1]))

    signal.signal(signal.SIGCHLD, reap)
    while True:
        request, received, _, _ = socket.recv_fds(requests, _MESSAGE_BYTES, _MOST_DESCRIPTORS)
        if not request:
            os._exit(0)
        if not (pid := os.fork()):
            break
        for one in received[1:]:
            os.close(one)
        children[pid] = received[0]
        reap()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setsid()
    np.random.seed()
    for one in (own.detach(), requests.detach(), sentinel, page, *children.values()):
        os.close(one)
    passed, others = json.loads(request)
    _take_over(received, [*passed, *others])
    program.main(*passed)


def _take_over(received: list[int], numbers: list[int]) -> None:
    """Gives descriptors the numbers that they have in the trainer, and reports this pid."""
    above = max(*received, *numbers) + 1
    news, *spares = [fcntl.fcntl(one, fcntl.F_DUPFD, above) for one in received]
    for one in received:
        os.close(one)
    for number, spare in dict(zip(numbers, spares, strict=True)).items():
        if fcntl.fcntl(spare, fcntl.F_DUPFD, number) != number:  # A library has that number.
            os._exit(1)
    os.write(news, _STARTED + b"%d" % os.getpid())
    for one in (news, *spares):
        os.close(one)
