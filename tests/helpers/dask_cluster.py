"""A Dask cluster on loopback whose workers are like other machines.

Each has another working directory and another index cache than the trainer. `MOUNT` leads to one
folder in the trainer and to another on the workers, as a path does on two machines.
"""

import contextlib
import os
import socket
import socketserver
import subprocess
import sys
import threading
import time
import warnings

import psutil
from support import ROOT, eventually, library, producers, source_of

MOUNT_FD = 900
MOUNT = f"/proc/self/fd/{MOUNT_FD}"
NODE = ["-c", source_of("distributed/dask_node.py")]


class Cluster:
    def __init__(self, folder):
        self.dask = library("distributed")
        self.here, self.there, self.home = (folder / name for name in ("here", "there", "home"))
        for one in (self.here, self.there, self.home):
            one.mkdir()
        (self.home / "sitecustomize.py").write_text(
            f"import os; os.dup2(os.open({str(self.there)!r}, os.O_RDONLY), {MOUNT_FD})"
        )
        self.local = self.another()
        self.client, self.scheduler = self.connect(), self.local.scheduler
        self.processes = []

    def __enter__(self):
        os.dup2(fd := os.open(self.here, os.O_RDONLY), MOUNT_FD)
        os.close(fd)
        return self

    def __exit__(self, *exception):
        os.close(MOUNT_FD)
        for process in self.processes:
            process.kill()
            process.wait()
        self.client.close()
        self.local.close()

    def another(self, n_workers=0, **options):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Port 8787")
            where = {"host": "127.0.0.1", "dashboard_address": None}
            return self.dask.LocalCluster(n_workers=n_workers, **where, **options)

    def connect(self, address=None):
        return self.dask.Client(address or self.local.scheduler_address, set_as_default=False)

    def start_worker(self, threads=1, has_package=True, path=ROOT, address=None):
        """The worker imports this package from `path`, unless it is to have none."""
        env = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join([str(self.home), str(path)]),
            "SHAREDFEED_CACHE": str(self.home / "cache"),
            # These would take some CPU all the time.
            "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
            "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "1s",
        }
        arguments = ["worker", address or self.local.scheduler_address, str(threads)]
        if not has_package:
            arguments.append("--without-package")
        with open(self.home / "log", "a") as log:
            command = [sys.executable, *NODE, *arguments]
            self.processes.append(subprocess.Popen(command, cwd=self.home, env=env, stderr=log))
        return self.processes[-1]

    def wait_for(self, workers):
        eventually(lambda: len(self.client.nthreads()) == workers)

    def producers(self):
        with contextlib.suppress(psutil.Error):
            alive = [process for process in self.processes if process.poll() is None]
            return [one for process in alive for one in producers(process.pid)]
        return self.producers()

    def leftovers(self):
        def on_worker(dask_worker):
            files = [file.path for file in os.scandir("/proc/self/fd")]
            links = [os.readlink(file) for file in files if os.path.exists(file)]
            with open("/proc/self/maps") as maps:
                shared = [line for line in [*links, *maps] if "memfd:keras_sharedfeed" in line]
            names = [*dask_worker.plugins, *dask_worker.state.tasks, *dask_worker.data, *shared]
            return [*map(str, names)]

        scheduler = self.scheduler
        names = [*scheduler.tasks, *scheduler.plugins, *scheduler.worker_plugins]
        names += [name for found in self.client.run(on_worker).values() for name in found]
        return [name for name in names if "sharedfeed" in str(name)] + self.producers()

    def wait_until_clean(self):
        with contextlib.suppress(AssertionError):
            eventually(lambda: not self.leftovers(), 20)
        assert self.leftovers() == []


@contextlib.contextmanager
def slow_link(address, bytes_a_second):
    """Another address for a scheduler. What the scheduler sends there comes slowly."""
    port, lock = int(address.rpartition(":")[2]), threading.Lock()

    def pump(source, target, is_slow):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 14):
                with lock if is_slow and len(data) > 4096 else contextlib.nullcontext():
                    time.sleep(is_slow * len(data) / bytes_a_second)
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", port)) as far:
                threading.Thread(target=pump, args=(self.request, far, False), daemon=True).start()
                pump(far, self.request, True)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield f"tcp://127.0.0.1:{server.server_address[1]}"
        server.shutdown()


def plain(batches):
    """As nested lists with their dtypes, for `==`."""

    def convert(value):
        if isinstance(value, dict):
            return {key: convert(part) for key, part in value.items()}
        if isinstance(value, tuple):
            return tuple(map(convert, value))
        return str(value.dtype), value.tolist()

    return [*map(convert, batches)]
