"""Hosts of a SharedQueue that freeze, die, share the load, or outlive a run."""

import queue
import re
import shlex
import signal
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from queue_hosts import LocalHost, Server, drain, fill
from support import PIPES, eventually, finish, python

import keras_sharedfeed as sf
from keras_sharedfeed.cli import main
from keras_sharedfeed.system.sockets import free_ports


@pytest.fixture(scope="module")
def server():
    with Server() as running:
        yield running


def check_calls_on_a_frozen(host, shared):
    """All are made at once, and none may wait for the host."""
    other, closing = (sf.SharedQueue.connect(host.name, host.address) for _ in range(2))
    calls = {
        "get": lambda: other.get(0),
        "put": lambda: shared.put(np.array([-1]), 0.1),
        "wait": lambda: shared.get(0.1),
        "size": shared.size,
        "stats": shared.stats,
        "close": closing.close,
        "connect": lambda: sf.SharedQueue.connect(host.name, host.address, timeout=0.1),
        "dataset": lambda: list(sf.SharedQueueDataset(shared, timeout=0.1)),
    }
    fill(shared, range(4))
    other.get()  # so that its next step is the one that moves a batch
    told = pytest.warns(sf.FeedWarning, match="no answer from")
    with ThreadPoolExecutor(len(calls)) as pool, host.frozen(), told:
        futures = {name: pool.submit(call) for name, call in calls.items()}
        errors = {name: future.exception(9) for name, future in futures.items()}
    kinds = {"get": queue.Empty, "wait": queue.Empty, "put": queue.Full, "dataset": sf.FeedTimeout}
    for name in (*kinds, "size", "connect"):
        assert isinstance(errors[name], kinds.get(name, ConnectionError))
        assert "does not answer" in str(errors[name])
    assert (futures["stats"].result().hosts, errors["close"]) == (0, None)
    eventually(lambda: other.stats().hosts and shared.stats().hosts)
    assert (shared.size(), shared.stats().put, shared.stats().lost) == (3, 4, 0)
    assert [other.get(30)[0] for _ in range(3)] == [1, 2, 3]
    other.close()


@pytest.mark.parametrize("kind", [LocalHost, Server])
def test_a_frozen_host_costs_no_batch_and_a_dead_one_is_counted_and_rejoined(kind, monkeypatch):
    monkeypatch.setattr("keras_sharedfeed.queues.shared_queue._RECONNECT_SECONDS", 0.5)
    with kind() as host, host.queue() as shared:
        check_calls_on_a_frozen(host, shared)
        fill(shared, range(3))
        host.kill()
        began = time.monotonic()
        with (
            pytest.warns(UserWarning, match="about 3 batches"),
            pytest.raises(sf.FeedError, match=host.address or "its host program"),
        ):
            shared.get()
        assert time.monotonic() - began < 20
        assert (shared.stats().lost, shared.stats().hosts) == (3, 0)
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(shared.put, np.array([7]), 120)
            host.start()
            waiting.result()
        assert drain(shared) == [7]


def test_several_servers_share_the_load_and_the_rest_carry_on(server, capsys, monkeypatch):
    monkeypatch.setattr("keras_sharedfeed.queues.admin._WATCH_SECONDS", 0.01)
    with (
        Server() as other,
        sf.SharedQueue("both", 5, address=[server.address, other.address]) as shared,
    ):
        fill(shared, range(8))
        assert [sf.SharedQueue.connect("both", s.address).size() for s in (server, other)] == [4, 4]
        both = ["queue", "both", "--address", f"{server.address},{other.address}"]
        with other.frozen(), pytest.warns(UserWarning, match=f"no answer from .*{other.address}"):
            for _ in range(2):
                shared.put(shared.get(30), 30)
            with pytest.raises(queue.Full):
                for _ in range(2):
                    shared.put(np.array([8]), 0)
        eventually(lambda: shared.stats().hosts == 2)
        assert shared.size() == 9
        other.kill()
        assert main(both) == 1
        out, err = capsys.readouterr()
        assert "5 of 5 batches" in out and f"{other.address}: nothing listens" in err
        with pytest.warns(UserWarning, match=f"lost the server at {other.address}"):
            shared.put(shared.get())
            assert shared.stats().lost == 4
        assert len(drain(shared)) == 5


def test_a_server_stops_on_sigterm_even_as_it_starts():
    process = python(Server().arguments(), **PIPES)
    maps = Path(f"/proc/{process.pid}/maps")
    eventually(lambda: "libtensorflow" in maps.read_text())
    process.send_signal(signal.SIGTERM)
    assert finish(process)[0].startswith("Serving")


def test_a_name_on_a_server_is_joined_or_refused_or_once_finished_used_again(server):
    with sf.SharedQueue("again", 4, address=server.address) as first:
        fill(first, [1])
        assert sf.SharedQueue("again", 4, address=server.address).size() == 1
        with pytest.raises(ValueError, match="capacity=4"):
            sf.SharedQueue("again", 5, address=server.address)
        drain(first)
    with sf.SharedQueue("again", 5, address=server.address) as second:
        second.put(["other", "fields"])
        assert second.get().tolist() == ["other", "fields"]


def test_a_rerun_is_refused_a_finished_queue_which_a_late_reader_can_still_drain(server, capsys):
    make = lambda capacity=4: sf.SharedQueue("a rerun", capacity, address=server.address)  # noqa: E731
    with make() as first:
        fill(first, range(3))
        first.finish()
    with warnings.catch_warnings(action="error", category=sf.FeedWarning):
        late = sf.SharedQueue.connect("a rerun", server.address)
    with pytest.raises(ValueError, match=r"finished with 3 batches left.*connect") as told:
        make()
    assert [late.get()[0], late.get()[0]] == [0, 1]
    for refused in (lambda: fill(late, [3]), lambda: make(5)):
        with pytest.raises(sf.FeedError, match=f"{server.address} --delete"):
            refused()
    command = shlex.split(re.search("`sharedfeed (.*)`", str(told.value))[1])
    assert (main(command), main(command)) == (0, 1)
    out, err = capsys.readouterr()
    assert "dropped: 1" in out and "no queue of that name" in err
    with make(5) as fresh:
        fresh.put(["other", "fields"])
        for call in (late.get, late.stats, late.finish, lambda: fill(late, [3])):
            with pytest.raises(sf.FeedError, match="has been deleted"):
                call()
        assert fresh.get(0).tolist() == ["other", "fields"]


def test_deleting_wakes_those_who_wait(server):
    full, empty = (sf.SharedQueue(name, 1, address=server.address) for name in ("full", "empty"))
    fill(full, [1])
    with full, empty, ThreadPoolExecutor() as pool:
        waits = [pool.submit(fill, full, [2]), pool.submit(list, sf.SharedQueueDataset(empty))]
        for shared in (full, empty):
            assert main(["queue", shared.name, "--address", server.address, "--delete"]) == 0
        assert all("has been deleted" in str(wait.exception(30)) for wait in waits)


def test_the_shell_refuses_a_bad_address_and_names_a_missing_server(capsys):
    assert main(["queue", "any", "--delete", "--address", f"127.0.0.1:{free_ports(1)[0]}"]) == 1
    assert "nothing listens there" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="2"):
        main(["queue", "any", "--address", "nohost"])
