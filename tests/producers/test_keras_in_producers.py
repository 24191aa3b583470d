"""Producers do without Keras if they can, and otherwise share one import of it."""

import importlib
import os
import sys

import keras
import numpy as np
import psutil
import pytest
from marks import linux, unwarned
from support import eventually, flat, is_alive, producers, write_script

from keras_sharedfeed.producers.pickles.pickler import dump
from keras_sharedfeed.system.forks import ForkServer
from keras_sharedfeed.system.process import ChildProcess, Descriptors

pytestmark = linux


def py_dataset():
    class Batches(keras.utils.PyDataset):
        def __init__(self, is_inner=False):
            super().__init__(max_queue_size=7)
            self.is_inner = is_inner

        def __len__(self):
            return 3

        def __getitem__(self, index):
            if self.is_inner:
                return index
            super().on_epoch_end()
            own = self.num_batches, self.max_queue_size, sum(type(self)(True))
            return np.array([[index, *own, "keras" in sys.modules]])

    return Batches()


@unwarned
def test_a_py_dataset_that_does_not_call_keras_has_its_base_class_without_it(dataset):
    batches = dataset(py_dataset(), shuffle=False, executor="processes")
    assert np.concatenate([*batches]).tolist() == [[index, 3, 7, 3, False] for index in range(3)]


def test_keras_is_foreseen_wherever_code_reaches_it(tmp_path, monkeypatch):
    def late(sample):
        from keras import ops

        return ops.abs(sample)

    monkeypatch.syspath_prepend(tmp_path)
    write_script(tmp_path, "from keras.utils import PyDataset\ndef f(x): return x", "with_keras.py")
    in_module, utils = importlib.import_module("with_keras").f, keras.utils
    using = late, in_module, keras.layers.Identity(), lambda x: utils.normalize(x)
    assert all(dump(code, "transform", {}).needs_keras for code in using)
    assert not any(dump(code, "source", {}).needs_keras for code in (py_dataset(), np.sqrt))


@pytest.mark.backends("tensorflow", "jax", "torch")
@pytest.mark.filterwarnings("ignore:A producer died")
def test_producers_that_call_keras_are_forks_of_one_server_and_are_replaced(dataset):
    ops = keras.ops

    def transform(number):
        return np.array([int(ops.abs(-number)), os.getppid()])

    before = {*psutil.Process().children(recursive=True)}
    options = {"workers": 2, "executor": "processes", "shuffle": False}
    both = [dataset(range(40), 2, transform=transform, **options) for _ in "ab"]
    passes = [iter(data) for data in both]
    (server,) = {next(batches)[0, 1] for batches in passes}
    forks = producers(server)
    assert len(forks) == 4 and server != os.getpid()
    for fork in forks:
        fork.kill()
    eventually(lambda: not any(map(is_alive, forks)))
    for batches in passes:
        assert flat(batch[:, 0] for batch in batches) == [*range(2, 40)]
    assert {*flat(batch[:, 1] for batch in both[0])} == {server} and both[0].stats().restarts
    started = {*psutil.Process().children(recursive=True)} - before
    for data in both:
        data.close()
    eventually(lambda: not any(map(is_alive, started)))


PROGRAM = """
import atexit, os, sys
from keras_sharedfeed.system.process import join_parent

IMPORTED_IN, HELD = os.getpid(), os.dup2(0, 700)

def main(*fds):
    channel, _, _ = join_parent(*fds)
    atexit.register(channel.send, b" ended")
    channel.send(b"forked" if IMPORTED_IN != os.getpid() else b"new")
    sys.exit(int(channel.recv(1)))
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    write_script(tmp_path, PROGRAM, "small_program.py")
    servers, children = [], []

    def start(*others):
        servers.append(server := ForkServer.shared(["small_program"], os.environ, "."))
        fds = Descriptors([], others)
        children.append(ChildProcess("small_program", fds, ".", os.environ, server.fork))
        return children[-1], children[-1].channel.recv(9), server

    yield start
    for child in children:
        child.stop()


def test_a_fork_shows_its_stack_and_ends_as_a_program_does(start):
    child, how, _ = start()
    assert how == b"forked" and "small_program.py" in child.stack() and not child.has_exited()
    child.channel.send(b"3")
    assert child.channel.recv(9) == b" ended" and child.stop(30) == "exit status 3"


def test_a_fork_whose_server_dies_counts_as_killed_and_the_next_gets_a_new_server(start):
    child, _, server = start()
    process = psutil.Process(child.pid)
    server.child.kill()
    assert child.has_exited(30) and server.child.has_exited(30) and child.stop() == "SIGKILL"
    eventually(lambda: not is_alive(process))
    assert start()[1] == b"forked"


def test_a_child_whose_descriptor_the_server_uses_is_no_fork(start):
    with open(os.dup2(1, 700), "wb"):
        assert start(700)[1] == b"new"
