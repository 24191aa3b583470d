"""sharedfeed launch."""

import json
import re
import signal

import psutil
import pytest
from clusters import launch, start_launcher
from support import eventually, finish, is_alive

from keras_sharedfeed.distributed.launch import divide_gpus

SLEEPERS = """
    import json, os, sys, time

    task = json.loads(os.environ["TF_CONFIG"])["task"]
    print("up")
    time.sleep(600)
"""


def test_each_task_gets_its_place_its_gpus_and_a_label(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-a,GPU-b,GPU-c")
    script = "import os; print(os.environ['CUDA_VISIBLE_DEVICES'], os.environ['TF_CONFIG'])"
    out, err = launch(tmp_path, script, "--workers=2", "--ps=1")
    lines = sorted(re.findall(r"\[(.*?)\] (\S*) (.*)", out))
    configs = {name: json.loads(config) for name, _, config in lines}
    assert [gpus for _, gpus, _ in lines] == ["", "", "GPU-a", "GPU-b"]
    assert "GPU-c stays unused" in err
    assert sorted(configs) == ["chief 0", "ps 0", "worker 0", "worker 1"]
    assert configs["worker 1"]["task"] == {"type": "worker", "index": 1}
    addresses = {
        a for config in configs.values() for job in config["cluster"].values() for a in job
    }
    assert len(addresses) == 4
    assert all(address.startswith("127.0.0.1:") for address in addresses)


@pytest.mark.parametrize(
    ("installed", "visible", "workers", "expected", "notice"),
    [
        (4, None, 2, ["0,1", "2,3"], None),
        (8, "5, 3,6", 1, ["5,3,6"], None),
        (3, None, 2, ["0", "1"], "GPU 2 stays unused"),
        (2, None, 3, ["0", "1", "0"], "3 workers share"),
        (2, "1,0,2,3", 2, ["1", "0"], None),
        (4, "2,-1,3", 2, ["2", "2"], "2 workers share"),
        (4, "", 2, [None, None], None),
        (0, None, 2, [None, None], None),
    ],
)
def test_workers_divide_the_visible_gpus(
    nvml, monkeypatch, installed, visible, workers, expected, notice
):
    nvml.gpus *= installed
    for name in ("CUDA_VISIBLE_DEVICES", "TF_FORCE_GPU_ALLOW_GROWTH"):
        monkeypatch.delenv(name, raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    variables, told = divide_gpus(workers)
    assert [one.get("CUDA_VISIBLE_DEVICES") for one in variables] == expected
    assert notice in told if notice else told is None
    assert ("TF_FORCE_GPU_ALLOW_GROWTH" in variables[0]) == ("share" in str(notice))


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
