"""Runs a script in a process of its own, forked from a server that has imported TensorFlow.

That saves the seconds of import. The server runs nothing, so a fork of it is as good as a new
Python, but for two things: it cannot choose its backend, and it skips the interpreter's teardown.
"""

import atexit
import multiprocessing
import os
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection

SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(["keras", "sklearn.datasets", "tensorflow"])


class Forked:
    """As much of `subprocess.Popen` as the tests use. `command` is what would follow `python`."""

    def __init__(self, command, cwd=".", env=None, stdin=None, stdout=None, stderr=None):
        ends = {}
        for fd, wanted in enumerate([stdin, stdout, stderr]):
            mine = None
            if wanted == subprocess.PIPE:
                read, write = os.pipe()
                mine = os.fdopen(read) if fd else os.fdopen(write, "w")
                ends[fd] = Connection(write if fd else read)
            elif wanted or fd:
                ends[fd] = Connection(os.dup(wanted.fileno() if wanted else fd))
            setattr(self, ["stdin", "stdout", "stderr"][fd], mine)
        arguments = [*map(str, command)], cwd, env or dict(os.environ), ends
        self._process = SERVER.Process(target=_run, args=arguments)
        self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill
        self.terminate = self._process.terminate
        for end in ends.values():
            end.close()

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def send_signal(self, number):
        os.kill(self.pid, number)

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            self.kill()
            raise subprocess.TimeoutExpired(self._process.name, timeout)
        return self.returncode

    def communicate(self, timeout=None):
        if self.stdin:
            self.stdin.close()
        with ThreadPoolExecutor() as pool:
            texts = [pipe and pool.submit(pipe.read) for pipe in (self.stdout, self.stderr)]
            self.wait(timeout)
        return tuple(text and text.result() for text in texts)


def _run(command, cwd, env, ends):
    for fd, end in ends.items():
        os.dup2(end.fileno(), fd)
        end.close()
    sys.stdin = os.fdopen(0)
    sys.stdout, sys.stderr = (os.fdopen(fd, "w", buffering=1) for fd in (1, 2))
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    try:
        if command[0] == "-m":
            sys.argv[:] = command[1:]
            runpy.run_module(command[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv[:] = command
            sys.path.insert(0, os.path.dirname(command[0]))
            runpy.run_path(command[0], run_name="__main__")
    finally:
        atexit._run_exitfuncs()
