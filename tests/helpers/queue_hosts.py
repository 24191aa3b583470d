"""Hosts of a SharedQueue that a test can kill and start again, and ways to fill and drain one."""

import contextlib
import signal
import subprocess
import uuid

import numpy as np
import psutil
from clusters import SHAREDFEED
from support import eventually, flat, python

import keras_sharedfeed as sf
from keras_sharedfeed.system.sockets import free_ports


class Host:
    def __init__(self, **options):
        self.name, self._options = str(uuid.uuid4()), options

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.kill()

    def start(self):
        self.process = python(self.arguments(), stdout=subprocess.PIPE, **self._options)
        assert self.process.stdout.readline().startswith("Serving")

    def kill(self):
        self.process.kill()
        self.process.wait()

    @contextlib.contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        threads = psutil.Process(self.process.pid).threads()
        eventually(lambda: all(map(_is_stopped, threads)))
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)


def _is_stopped(thread):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(thread.id).status() == psutil.STATUS_STOPPED
    return True


class LocalHost(Host):
    address = None

    def arguments(self):
        make = f"queue = sf.SharedQueue({self.name!r})"
        return [
            "-c",
            f"import time, keras_sharedfeed as sf; {make}; print('Serving'); time.sleep(600)",
        ]

    def queue(self):
        return sf.SharedQueue.connect(self.name)

    def __exit__(self, *exception):
        self.kill()
        sf.SharedQueue(self.name).close()  # which removes its socket


class Server(Host):
    def __init__(self, forked=True, **options):
        super().__init__(forked=forked, **options)
        (self.port,) = free_ports(1)
        self.address = f"127.0.0.1:{self.port}"

    def arguments(self):
        return [*SHAREDFEED, "queue-server", f"--port={self.port}"]

    def queue(self):
        return sf.SharedQueue(self.name, address=self.address)


def fill(shared, numbers):
    for number in numbers:
        shared.put(np.array([number]))


def drain(shared):
    shared.finish()
    return flat(sf.SharedQueueDataset(shared))
