"""The examples run as a user would run them."""

import gzip
import re
import subprocess
import sys

import numpy as np
import pytest
from clusters import SHAREDFEED
from support import ROOT, median, scalars


def run_example(folder, name, *args, launch=()):
    command = [sys.executable, *launch, ROOT / "examples" / name, *args]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=280)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def accuracies(output):
    return [float(number) for number in re.findall(r"[aA]ccuracy:? (\d+\.\d)%", output)]


def test_quickstart(tmp_path):
    output = run_example(tmp_path, "quickstart.py")
    assert len(accuracies(output)) == 2
    assert min(accuracies(output)) >= 95
    assert "tensorboard --logdir logs" in output
    starved, fed = (scalars(tmp_path / "logs/feed" / run) for run in ("starved", "well_fed"))
    assert median(starved["queue/batches"]) < median(fed["queue/batches"])


def test_fashion_mnist_reads_idx_files_plain_or_gzipped(tmp_path):
    labels = np.arange(512, dtype="uint8") % 2
    images = np.broadcast_to(255 * labels[:, None, None], (512, 28, 28))
    for part, suffix, pack in [("train", ".gz", gzip.compress), ("t10k", "", bytes)]:
        for kind, array in [("images-idx3", images), ("labels-idx1", labels)]:
            head = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (tmp_path / f"{part}-{kind}-ubyte{suffix}").write_bytes(pack(head + array.tobytes()))
    assert accuracies(run_example(tmp_path, "fashion_mnist.py", ".", "--epochs=12")) == [100]


@pytest.mark.parametrize(
    ("name", "options"),
    [("multi_worker.py", []), ("parameter_server.py", ["--ps=1"]), ("queue_on_ps.py", ["--ps=1"])],
)
def test_cluster_examples(tmp_path, name, options):
    output = run_example(tmp_path, name, launch=[*SHAREDFEED, "launch", "--workers=2", *options])
    assert min(accuracies(output)) >= 95
    assert {run.name for run in (tmp_path / "logs/feed/train").iterdir()} == {
        "worker_0",
        "worker_1",
    }


def test_self_play_learns_nim(tmp_path):
    assert "Losing positions: [0, 4, 8, 12]" in run_example(tmp_path, "self_play.py")


def test_tabular(tmp_path):
    assert accuracies(run_example(tmp_path, "tabular.py"))[0] >= 95
