"""Starts the servers that benchmarks read from, on loopback."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

from keras_sharedfeed.system.sockets import free_ports


@contextlib.contextmanager
def queue_server(**env):
    """Runs `sharedfeed queue-server` with these variables, and gives its address."""
    (port,) = free_ports(1)
    command = [sys.executable, "-m", "keras_sharedfeed.cli", "queue-server", f"--port={port}"]
    with subprocess.Popen(
        command, env=os.environ | env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        process.stdout.readline()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            process.kill()


def http_server(folder, delay):
    """Returns the tests' server for the files of a folder, which takes `delay` for each request."""
    sys.path.append(str(Path(__file__).parents[2] / "tests" / "helpers"))
    from servers import HttpServer

    return HttpServer(folder, delay=delay)
