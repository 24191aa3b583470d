"""sharedfeed launch."""

import json
import signal

import psutil
import pytest
from clusters import launch, start_launcher
from support import eventually, finish, is_alive

SLEEPERS = """
    import json, os, sys, time

    task = json.loads(os.environ["TF_CONFIG"])["task"]
    print("up")
    time.sleep(600)
"""


def test_each_task_gets_its_place_and_a_label(tmp_path):
    out, _ = launch(tmp_path, "import os; print(os.environ['TF_CONFIG'])", "--workers=2", "--ps=1")
    configs = {
        line[1:].split("] ")[0]: json.loads(line.split("] ", 1)[1]) for line in out.splitlines()
    }
    assert sorted(configs) == ["chief 0", "ps 0", "worker 0", "worker 1"]
    assert configs["worker 1"]["task"] == {"type": "worker", "index": 1}
    addresses = {
        a for config in configs.values() for job in config["cluster"].values() for a in job
    }
    assert len(addresses) == 4
    assert all(address.startswith("127.0.0.1:") for address in addresses)


def test_one_failure_stops_the_rest_and_gives_its_status(tmp_path):
    script = SLEEPERS.replace('print("up")', "task['index'] and sys.exit(7)")
    assert "worker 1 ended with status 7" in launch(tmp_path, script, status=7)[1]


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_the_tasks_go_with_the_launcher(tmp_path, number, status):
    launcher = start_launcher(tmp_path, SLEEPERS)
    assert [launcher.stdout.readline()[-3:] for _ in range(2)] == ["up\n"] * 2
    tasks = psutil.Process(launcher.pid).children()
    launcher.send_signal(number)
    assert "Traceback" not in finish(launcher, status)[1]
    eventually(lambda: not any(map(is_alive, tasks)), 10)


def test_bad_options_are_refused(tmp_path):
    assert "--workers must be 1 or more" in launch(tmp_path, "", "--workers=0", status=2)[1]
