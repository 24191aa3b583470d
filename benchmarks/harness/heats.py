"""Runs each heat of the race in a process of its own.

They are forked from one that has imported Keras and run nothing, which saves most of a heat's time.
"""

import contextlib
import faulthandler
import importlib
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import numpy as np

from harness.limits import TUNED
from harness.loaders import LOADERS
from harness.workloads import RACED

LIMIT_SECONDS = 60
# The benchmarks' folder replaces the current one, so that PYTHONPATH decides which package is run.
PROGRAM = (
    f"import sys; sys.path[0] = {str(Path(__file__).resolve().parents[1])!r}; "
    f"from {__name__} import serve; serve()"
)

never_closed = contextlib.ExitStack()  # some peers hang when they are stopped early


class Track:
    """The parent of all heats with one allocator setting. It ends when its input does."""

    def __init__(self, tuned, **variables):
        env = {**os.environ, **(TUNED if tuned else {}), "TF_CPP_MIN_LOG_LEVEL": "3", **variables}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._parent = subprocess.Popen([sys.executable, "-u", "-c", PROGRAM], env=env, **pipes)
        self._parent.stdout.readline()

    def run(self, workload, name, settings):
        return self.call(heat, workload, name, settings)

    def call(self, function, *arguments):
        """In a process of its own. The arguments and the result travel as JSON."""
        script = Path(function.__code__.co_filename).stem
        module = script if function.__module__ == "__main__" else function.__module__
        with tempfile.NamedTemporaryFile("r") as result, tempfile.NamedTemporaryFile("r") as log:
            order = [log.name, result.name, module, function.__name__, arguments]
            print(json.dumps(order), file=self._parent.stdin, flush=True)
            status = int(self._parent.stdout.readline())
            if status == signal.SIGALRM and "DataLoader" in str(arguments):
                # It forks its workers from a process in which TensorFlow runs.
                print(f"{arguments} hung, and is run again:\n{log.read()[-3000:]}", file=sys.stderr)
                return self.call(function, *arguments)
            if status:
                sys.exit(f"{arguments} failed ({status}):\n{log.read()[-3000:]}")
            return json.load(result)


def heat(workload, name, settings):
    from harness.timing import time_fit

    work = RACED[workload]()
    data = never_closed.enter_context(LOADERS[name][0](work, **settings))
    result = time_fit(data, work)
    for x, labels in itertools.islice(batches := iter(data), 2):
        expected = np.stack([work[int(label)][0] for label in labels])
        assert len(set(map(int, labels))) == work.batch_size
        np.testing.assert_allclose(np.asarray(x)[:, ::7], expected[:, ::7], atol=0.01)
    never_closed.callback(id, batches)
    return result


def serve():
    from harness import timing  # noqa: F401 (and Keras with it)

    print("ready")
    for line in sys.stdin:
        log, result_file, module, function, arguments = json.loads(line)
        if not (pid := os.fork()):
            os.setsid()
            # Where a producer's buffers lie in memory can move its speed by a tenth. This shifts
            # them in each heat, so that no track keeps a lucky or an unlucky layout.
            os.environ["HEAT_PADDING"] = "x" * random.randrange(1 << 14)
            signal.alarm(LIMIT_SECONDS)
            faulthandler.register(signal.SIGALRM, chain=True)
            for stream in (1, 2):
                os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
            try:
                result = getattr(importlib.import_module(module), function)(*arguments)
                Path(result_file).write_text(json.dumps(result))
                os._exit(0)
            finally:
                traceback.print_exc()
                os._exit(1)
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
        print(os.waitpid(pid, 0)[1])
