"""What "auto" does with real producers, and what it reads from the machine."""

import itertools
import os
import time

import numpy as np
import psutil
import pytest
from support import eventually, flat, ids, producers, run_script

from keras_sharedfeed.batches.batch import Position
from keras_sharedfeed.delivery.pipeline import pipeline_of
from keras_sharedfeed.distributed.strategies.scheduler import AssignedReader
from keras_sharedfeed.measure.policy import Limits
from keras_sharedfeed.measure.timer import StepTimer
from keras_sharedfeed.plan.reading import Reading
from keras_sharedfeed.producers import autotuner
from keras_sharedfeed.system import machine


def steps(data, seconds):
    """Batches without end, for a consumer that takes `seconds` over each."""
    for batch in itertools.chain.from_iterable(itertools.repeat(data)):
        yield batch
        time.sleep(seconds)


def until(condition, batches, seconds=60):
    taken, deadline = [], time.monotonic() + seconds
    while not taken or not condition():
        assert time.monotonic() < deadline, "the condition did not come true in time"
        taken += ids([next(batches)])
    return taken


@pytest.mark.quiet
def test_producers_come_and_go_with_the_need_and_the_batches_stay_the_same(
    dataset, tmp_path, monkeypatch
):
    # Spare producers stay for ten times as long as they took to start, as test_policy.py checks.
    monkeypatch.setattr(autotuner, "Limits", lambda cores, workers, _: Limits(cores, workers))
    slow = tmp_path / "slow"
    slow.touch()
    nap = lambda sample: time.sleep(0.02 * slow.exists()) or sample  # noqa: E731
    data = dataset(range(200), 4, transform=nap, shuffle=True)
    batches = steps(data, 0.01)
    taken = until(lambda: data.stats().producers >= 7, batches)
    slow.unlink()
    taken += until(lambda: data.stats().producers == len(producers()) == 1, batches)
    inline = steps(dataset(range(200), 4, shuffle=True, workers=0), 0)
    assert taken == ids(itertools.islice(inline, len(taken)))
    assert data.stats().restarts == 0


@pytest.mark.parametrize("limit", [{"capacity": 3}, {"max_bytes": 3 * 80_000}], ids=str)
@pytest.mark.quiet
def test_no_more_producers_than_the_queue_has_places(dataset, limit):
    load = lambda index: time.sleep(0.05) or np.zeros(10_000)  # noqa: E731
    data = dataset(range(500), 1, transform=load, **limit)
    batches = steps(data, 0.001)
    until(lambda: data.stats().producers == 3, batches)
    assert {data.stats().producers for _ in itertools.islice(batches, 80)} == {3}


def test_a_parameter_server_workers_producers_grow_too(dataset):
    data = dataset(range(10**6), 1, transform=lambda index: time.sleep(0.1) or index)
    reader = AssignedReader(pipeline_of(data).passes, Reading())
    batches = pipeline_of(data).open(Reading(), StepTimer(), reader=reader)

    def dealt():
        for first in itertools.count():
            reader.assign([Position(0, first + ahead) for ahead in range(reader.room)])
            yield batches.take().value()

    taken = until(lambda: data.stats().producers > 4, dealt())
    assert taken == [[index] for index in range(len(taken))]


def test_a_stream_keeps_its_producers(dataset):
    def stream(shard):
        for number in range(shard.index, 60, shard.count):
            yield time.sleep(0.04) or number

    data = dataset(stream, 1)
    assert {data.stats().producers for _ in data} == {2}


@pytest.mark.quiet
def test_a_process_pinned_to_one_core_runs_one_computing_producer(tmp_path):
    assert run_script(tmp_path, "producers/pinned_to_one_core.py") == "1\n"


def test_quick_batches_are_right_when_a_transform_reuses_its_buffer(dataset):
    """They are built several to a task."""
    buffer = np.zeros(2, "int64")

    def reuse(batch):
        buffer[:] = batch
        return buffer

    assert flat(dataset(np.arange(60_000), 2, batch_transform=reuse)) == list(range(60_000))


def test_a_late_slow_sample_does_not_stop_the_other_producers(dataset, tmp_path):
    def load(index):
        (tmp_path / str(index)).touch()
        return eventually((tmp_path / "6").exists) and index if index == 3 else index

    assert flat(dataset(range(8), 1, transform=load, workers=2, capacity=4)) == list(range(8))


V2 = {
    "proc/self/cgroup": "0::/pod/trainer\n",
    "sys/fs/cgroup/pod/cpu.max": "50000 100000\n",
    "sys/fs/cgroup/pod/trainer/cpu.max": "max 100000\n",
    "sys/fs/cgroup/pod/memory.max": "max\n",
    "sys/fs/cgroup/pod/trainer/memory.max": "9000\n",
    "sys/fs/cgroup/pod/trainer/memory.current": "5000\n",
    "sys/fs/cgroup/pod/trainer/memory.stat": "anon 4000\ninactive_file 700\nactive_file 300\n",
}
V1 = {  # as in Docker, which mounts the container's own group at the top
    "proc/self/cgroup": "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n3:cpuset:/\n",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000\n",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "9000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "5000\n",
    "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 1000\n",
}


def root_with(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.mark.parametrize("files", [V1, V2], ids=["v1", "v2"])
def test_a_containers_limits_count_and_ranks_share_them(tmp_path, monkeypatch, files):
    root = root_with(tmp_path, files)
    assert (machine.cores(root), machine.free_memory(root)) == (0.5, 5000)
    monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", "2(x3),1")
    assert machine.cores(root) == 0.25


def test_a_container_without_limits_has_the_whole_machine(tmp_path, monkeypatch):
    memory = psutil.virtual_memory()._replace(available=100 * 1024)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    no_limits = {
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "9223372036854771712\n",
    }
    root = root_with(tmp_path, V1 | no_limits)
    assert machine.cores(root) == len(os.sched_getaffinity(0))
    assert machine.free_memory(root) == 100 * 1024
