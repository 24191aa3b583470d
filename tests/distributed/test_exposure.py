"""Who can reach the servers that we start. Each test has two network namespaces of its own."""

import contextlib
import json
import shutil
import socket
import subprocess
import sys

import pytest
from clusters import SHAREDFEED
from support import PIPES, environment, eventually, finish, write_script

import keras_sharedfeed as sf
from keras_sharedfeed.cli import main

pytestmark = pytest.mark.linux
HOME, AWAY = "10.77.0.1", "10.77.0.2"


class Machine:
    """A network namespace, which lasts as long as its first process."""

    def __init__(self, stack, command):
        self._stack = stack
        self.pid = self._spawn([*command, "sh", "-c", "echo; exec sleep 600"], wait=True).pid
        self.enter = [
            "nsenter",
            f"--target={self.pid}",
            "--user",
            "--net",
            "--preserve-credentials",
        ]

    def _spawn(self, command, wait=False, **options):
        process = self._stack.enter_context(
            subprocess.Popen(command, text=True, **PIPES, **options)
        )
        self._stack.callback(process.kill)
        assert not wait or process.stdout.readline(), process.stderr.read()
        return process

    def shell(self, line):
        return subprocess.check_output([*self.enter, "sh", "-ec", line], text=True, timeout=60)

    def python(self, *arguments, **variables):
        command = [*self.enter, sys.executable, "-u", *map(str, arguments)]
        return self._spawn(command, env=environment(**variables))

    def ports(self):
        lines = self.shell("ss -Hltn").splitlines()
        return [int(line.split()[3].rpartition(":")[2]) for line in lines]

    def reaches(self, host, port):
        code = f"import socket; socket.create_connection(({host!r}, {port}), 20)"
        _, error = finish(self.python("-c", code), status=None)
        assert not error or "ConnectionRefusedError" in error, error
        return not error


@pytest.fixture
def machines():
    """Two of them, joined by a virtual cable."""
    unshare = ["unshare", "--map-root-user", "--net"]
    if not all(map(shutil.which, ["unshare", "ip", "ss"])) or subprocess.call([*unshare, "true"]):
        pytest.skip("it needs iproute2 and user namespaces")
    with contextlib.ExitStack() as stack:
        home = Machine(stack, unshare)
        away = Machine(stack, [*home.enter, "unshare", "--net"])
        home.shell(f"ip link add cable type veth peer name cable netns {away.pid}")
        for machine, address in (home, HOME), (away, AWAY):
            machine.shell(f"ip address add {address}/24 dev cable; ip link set cable up")
            machine.shell("ip link set lo up")
        yield home, away


@pytest.mark.parametrize(
    ("options", "here", "there"),
    [([], True, False), (["--host=0.0.0.0"], True, True), ([f"--host={HOME}"], False, True)],
)
def test_a_queue_server_is_open_only_where_host_says(machines, options, here, there):
    home, away = machines
    server = home.python(*SHAREDFEED, "queue-server", "--port=7000", *options)
    assert server.stdout.readline().startswith("Serving")
    assert (home.reaches("127.0.0.1", 7000), away.reaches(HOME, 7000)) == (here, there)
    server.terminate()
    assert ("open to the network" in finish(server)[1]) == there


@pytest.mark.slow
@pytest.mark.parametrize(("options", "is_open"), [([], False), (["--host=0.0.0.0"], True)])
def test_launched_workers_are_closed_to_other_machines(machines, tmp_path, options, is_open):
    (home, away), go = machines, tmp_path / "go"
    script = "distributed/late_second_worker.py"
    launcher = home.python(*SHAREDFEED, "launch", *options, write_script(tmp_path, script), go)
    assert "at the strategy" in launcher.stdout.readline()
    if not is_open:  # The first worker is not exposed while it waits for the second.
        assert not any(away.reaches(HOME, port) for _ in range(20) for port in home.ports())
    go.touch()
    assert sum("] up" in launcher.stdout.readline() for _ in range(3)) == 2
    eventually(lambda: [away.reaches(HOME, port) for port in home.ports()] == [is_open] * 2, 10)
    assert all(home.reaches("127.0.0.1", port) for port in home.ports())


@pytest.mark.slow
@pytest.mark.parametrize(("host", "is_open"), [("localhost", False), (HOME, True)])
def test_served_tasks_are_open_only_if_the_cluster_says_so(machines, tmp_path, host, is_open):
    (home, away), script = machines, write_script(tmp_path, "distributed/served_task.py")
    ports = {"ps": 7001, "worker": 7002, "chief": 7003}
    cluster = {job: [f"{host}:{port}"] for job, port in ports.items()}
    configs = ({"cluster": cluster, "task": {"type": job, "index": 0}} for job in ports)
    *_, chief = (home.python(script, TF_CONFIG=json.dumps(config)) for config in configs)
    assert chief.stdout.readline() == "up\n"
    eventually(lambda: [away.reaches(HOME, port) for port in ports.values()] == [is_open] * 3, 10)


def test_no_server_starts_on_a_system_that_cannot_confine_it(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(socket, "SO_BINDTODEVICE", 9999)  # The kernel knows no such option.
    for command in ["queue-server", "--port=7000"], ["launch", str(write_script(tmp_path, ""))]:
        with pytest.raises(SystemExit):
            main(command)
        assert "pass --host 0.0.0.0" in capsys.readouterr().err
    cluster = {job: [f"127.0.0.1:{7000 + n}"] for n, job in enumerate(["ps", "worker", "chief"])}
    config = {"cluster": cluster, "task": {"type": "ps", "index": 0}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(config))
    with pytest.raises(sf.FeedError, match="cannot confine"):
        sf.serve()


def test_a_host_that_is_not_this_machines_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["queue-server", "--port=7000", "--host=no-such-host"])
    assert "an IP address of this machine, but is 'no-such-host'" in capsys.readouterr().err
