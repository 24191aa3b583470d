"""Runs each heat of the race in a process of its own.

They are forked from one that has imported Keras and run nothing, which saves most of a heat's time.
"""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
import traceback

import numpy as np
from loaders import LOADERS
from workloads import RACED

TUNED = {"MALLOC_MMAP_MAX_": "0", "MALLOC_ARENA_MAX": "1", "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}
LIMIT_SECONDS = 300


class Track:
    """The parent of all heats with one allocator setting. It ends when its input does."""

    def __init__(self, tuned, **variables):
        env = {**os.environ, **(TUNED if tuned else {}), "TF_CPP_MIN_LOG_LEVEL": "3", **variables}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._parent = subprocess.Popen([sys.executable, "-u", __file__], env=env, **pipes)
        self._parent.stdout.readline()

    def run(self, workload, name, settings):
        with tempfile.NamedTemporaryFile("r") as result, tempfile.NamedTemporaryFile("r") as log:
            order = [log.name, result.name, workload, name, settings]
            print(json.dumps(order), file=self._parent.stdin, flush=True)
            if int(self._parent.stdout.readline()):
                sys.exit(f"{name} {settings} failed on {workload}:\n{log.read()[-3000:]}")
            return json.load(result)


def heat(time_fit, result_file, workload, name, settings):
    work = RACED[workload]()
    with LOADERS[name][0](work, **settings) as data:
        result = time_fit(data, work)
        for x, labels in itertools.islice(data, 2):
            expected = np.stack([work[int(label)][0] for label in labels])
            assert len(set(map(int, labels))) == work.batch_size
            np.testing.assert_allclose(np.asarray(x)[:, ::7], expected[:, ::7], atol=0.01)
        with open(result_file, "w") as file:
            json.dump(result, file)
        os._exit(0)  # some peers hang when they are stopped early


def serve():
    from timing import time_fit

    print("ready")
    for line in sys.stdin:
        log, *order = json.loads(line)
        if not (pid := os.fork()):
            os.setsid()
            signal.alarm(LIMIT_SECONDS)
            for stream in (1, 2):
                os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
            try:
                heat(time_fit, *order)
            finally:
                traceback.print_exc()
                os._exit(1)
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
        print(os.waitpid(pid, 0)[1])


if __name__ == "__main__":
    serve()
