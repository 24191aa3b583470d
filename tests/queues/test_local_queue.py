"""What is particular to a queue on this machine."""

import contextlib
import signal
import socket
import stat
import struct
import threading
import uuid

import numpy as np
import psutil
import pytest
from queue_hosts import LocalHost
from support import run_script, start_script

import keras_sharedfeed as sf
from keras_sharedfeed.batches.slots import SlotWriter
from keras_sharedfeed.cli import main
from keras_sharedfeed.queues.local import encode
from keras_sharedfeed.system.sockets import socket_path


@pytest.fixture
def shared():
    with sf.SharedQueue(f"/../{uuid.uuid4()}\0" + "x" * 300, 2) as made:
        yield made


def test_a_local_queue_opens_no_port_and_only_its_user_can_reach_it():
    with LocalHost() as host:
        assert not psutil.Process(host.process.pid).net_connections("inet")
        assert stat.S_IMODE(socket_path(host.name).parent.stat().st_mode) == 0o700


def test_the_shell_shows_a_local_queue_without_tensorflow_and_cannot_delete_it(
    shared, capsys, tmp_path
):
    *_, age, result = run_script(tmp_path, "queues/show_a_queue.py").splitlines()
    assert (age.split(), result) == (["age", "none:", "it", "is", "empty"], "0 False")
    with pytest.raises(SystemExit, match="2"):
        main(["queue", shared.name, "--delete"])
    assert "lives in the program that made it" in capsys.readouterr().err
    assert shared.size() == 0


def test_a_live_name_is_refused_and_a_crashed_hosts_is_free():
    with LocalHost() as host:
        with pytest.raises(ValueError, match="already hosts"):
            sf.SharedQueue(host.name)
        host.kill()
        with sf.SharedQueue(host.name) as again:
            assert again.size() == 0
    assert not socket_path(host.name).exists()


RESERVE = encode({"do": "reserve", "seconds": 0, "nbytes": 8, "schema": ["*", [["int64", 1]]]})


@pytest.mark.parametrize(
    "message",
    [
        b"\xff" * 8,
        struct.pack("<I", 3) + b"\xff{]",
        struct.pack("<I", 2) + b"[]",
        encode({"do": "dance"}),
        encode({"do": "get", "seconds": "soon"}),
        encode({"do": "status", "free": [0]}),
        encode({"do": "reserve", "seconds": 0, "nbytes": 10**18, "schema": []}),
        encode({"do": "commit", "batch": {"size": 8}}),
        RESERVE + RESERVE,
    ],
)
def test_a_malformed_message_is_refused_and_harms_nobody(shared, message):
    with socket.socket(socket.AF_UNIX) as stranger, socket.socket(socket.AF_UNIX) as mute:
        for channel, data in [(mute, RESERVE[:9]), (stranger, message)]:
            channel.settimeout(10)
            channel.connect(str(socket_path(shared.name)))
            channel.sendall(data)
        assert b"Malformed message" in stranger.makefile("rb").read()
        for number in range(2):
            shared.put([number], timeout=5)
        assert [shared.get(5).tolist() for _ in range(2)] == [[0], [1]]


def test_a_batch_that_was_handed_to_a_frozen_host_counts_as_put(monkeypatch):
    with LocalHost() as host, host.queue() as shared, contextlib.ExitStack() as stack:
        store = SlotWriter.store
        freezing = lambda *args: stack.enter_context(host.frozen()) or store(*args)  # noqa: E731
        monkeypatch.setattr(SlotWriter, "store", freezing)
        shared.put([5], timeout=30)
        stack.close()
        assert (shared.get(30).tolist(), shared.size()) == ([5], 0)


def test_an_interrupted_get_takes_nothing_and_spoils_no_batch(shared):
    shared.put(np.full(100, 1))
    kept = shared.get()
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            main = threading.get_ident()
            threading.Timer(0.2, signal.pthread_kill, [main, signal.SIGVTALRM]).start()
            shared.get()
    finally:
        signal.signal(signal.SIGVTALRM, before)
    for number in (2, 3):
        shared.put(np.full(100, number))
    assert [shared.get(5)[0], shared.get(5)[0], kept[0]] == [2, 3, 1]


def test_a_forked_child_is_a_client_of_its_own(tmp_path):
    assert run_script(tmp_path, "queues/forked_clients.py") == "[0, 1, 2]\n"


def test_a_forked_child_neither_frees_a_live_hosts_name_nor_keeps_a_dead_ones(tmp_path):
    host = start_script(tmp_path, "queues/forking_host.py")
    child = psutil.Process(int(host.stdout.readline()))
    try:
        with pytest.raises(ValueError, match="already hosts"):
            sf.SharedQueue(str(tmp_path))
        host.kill()
        host.wait()
        sf.SharedQueue(str(tmp_path)).close()
        path = socket_path(str(tmp_path))
        assert not list(path.parent.glob(f"{path.name}*"))
    finally:
        host.kill()
        child.kill()
