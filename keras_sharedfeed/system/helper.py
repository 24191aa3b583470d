"""A child Python that only calls functions of this package, and so works on every system."""

import contextlib
import json
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from typing import TypeVar, cast

from keras_sharedfeed.system.process import import_path

if sys.platform == "linux":
    import fcntl

T = TypeVar("T")

_HELPER_PROGRAM = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    f"from {__name__} import serve_calls; serve_calls()"
)
_PIPE_BYTES = 1 << 20
# A helper starts no idle threads, and keeps its memory for the next call.
_HELPER_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 28),
}


class HelperProcess:
    """Runs functions of this package in a child Python, where they do not hold our GIL.

    Only one thread may use it. The child ends when its input does, so it cannot outlive this
    process.
    """

    def __init__(self) -> None:
        path = json.dumps(import_path())
        pipe, command = subprocess.PIPE, [sys.executable, "-c", _HELPER_PROGRAM, path]
        self._child = subprocess.Popen(
            command,
            stdin=pipe,
            stdout=pipe,
            stderr=subprocess.DEVNULL,
            env=_HELPER_ENVIRONMENT | os.environ,
        )
        assert self._child.stdin and self._child.stdout
        self._in, self._out = self._child.stdin, self._child.stdout
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                fcntl.fcntl(self._in, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)

    def run(self, function: Callable[[], T]) -> T:
        """Returns the function's result. If the child fails in any way, the function runs here."""
        if not self._in.closed:
            try:
                self._in.write(pickle.dumps(function))
                self._in.flush()
                return cast(T, pickle.load(self._out))
            except (OSError, EOFError, pickle.UnpicklingError):
                self.close()
        return function()

    def close(self) -> None:
        self._child.kill()
        self._child.wait()
        self._out.close()
        with contextlib.suppress(OSError):
            self._in.close()


class _WithoutPandas:
    """Hides pandas from pyarrow, whose import of it would take most of a helper's start."""

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def serve_calls() -> None:
    """Runs in a `HelperProcess`, and answers each pickled function with its pickled result."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sys.meta_path.insert(0, _WithoutPandas())
    results, sys.stdout = sys.stdout.buffer, sys.stderr
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        results.write(pickle.dumps(pickle.load(sys.stdin.buffer)()))
        results.flush()
