"""What goes wrong on a Dask cluster is mended, or named. Nothing waits in silence."""

import asyncio
import gc
import os
import shutil
import signal
import time

import numpy as np
import pytest
from dask_cluster import NODE, Cluster, plain, slow_link
from dask_code import Noisy
from marks import linux
from support import PIPES, ROOT, environment, eventually, finish, flat, python, scalars

import keras_sharedfeed as sf

pytestmark = [linux, pytest.mark.timeout(120)]
IDS = np.arange(40)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("dask")) as made:
        made.start_worker()
        made.wait_for(1)
        yield made


@pytest.fixture
def remote(cluster, dataset):
    return lambda *args, **options: dataset(*args, **{"executor": cluster.client, **options})


def test_a_slow_line_on_a_worker_is_named(remote):
    def read(n):
        time.sleep(0.01)
        return n

    spot = sf.profile(remote(IDS, 4, transform=read), 1.5).hot_spots[0]
    assert (spot.what, spot.is_waiting) == ("time.sleep(0.01)", True) and spot.share > 0.5


def test_an_error_names_the_sample_and_carries_the_traceback(remote):
    def invert(n):
        return 1 / int(n - 7)

    with pytest.raises(sf.ProducerError, match="transform failed on sample 7 in pass 1") as caught:
        list(remote(IDS, 4, transform=invert))
    assert isinstance(cause := caught.value.__cause__, ZeroDivisionError)
    assert "return 1 / int(n - 7)" in cause.__notes__[0]
    assert "Dask worker tcp://127.0.0.1" in caught.value.__notes__[0]


def test_a_sample_that_crashes_is_tried_again_and_then_named(cluster, remote, tmp_path):
    def crash(n):
        if n == 7 or (n == 2 and not os.path.exists(once) and not os.mkdir(once)):
            os.kill(os.getpid(), signal.SIGSEGV)
        return n

    once, workers = str(tmp_path / "once"), cluster.client.nthreads()
    batches = iter(data := remote(IDS[:8], 4, transform=crash, capacity=1))
    with pytest.warns(sf.FeedWarning, match="died on sample 2 .*SIGSEGV"):
        assert flat([next(batches)]) == [0, 1, 2, 3]
    with pytest.raises(sf.ProducerError, match="4 producers in a row died on sample 7 in pass 1"):
        next(batches)
    assert data.stats().restarts == 5
    assert cluster.client.nthreads() == workers


def test_a_timeout_shows_the_stuck_sample_and_frees_the_worker(cluster, remote, tmp_path):
    def stuck(n):
        if n == 0 and not os.path.exists(once) and not os.mkdir(once):
            time.sleep(600)
        return n

    once = str(tmp_path / "once")
    data = remote(IDS[:8], 4, transform=stuck, timeout=1)
    with pytest.raises(sf.FeedTimeout, match=r"(?s)Dask worker \S+ is on sample 0 .*in stuck"):
        list(data)
    assert cluster.client.submit(abs, -1).result(60) == 1


@pytest.mark.quiet
@pytest.mark.parametrize(
    ("finding", "seconds", "width"),
    [("Too few Dask workers", 0.08, 1), ("Slow network", 0, 50_000)],
)
def test_the_diagnosis_tells_too_few_workers_from_a_slow_network(
    cluster, remote, tmp_path, finding, seconds, width
):
    def build(batch):
        time.sleep(seconds)
        return np.zeros((1, width), "uint8")

    monitor = sf.FeedMonitor(tmp_path, verbose=0)
    with (
        slow_link(cluster.scheduler.address, 10**6) as address,
        cluster.connect(address) as client,
        remote(IDS[:16], 1, batch_transform=build, executor=client, capacity=6) as data,
    ):
        list(monitor.watch(data))
    ((_, text),) = scalars(tmp_path / "feed/train")["diagnosis"]
    assert text.decode().startswith(finding)


def test_a_dataset_that_is_collected_in_mid_task_leaves_nothing(cluster):
    slow = lambda n: time.sleep(600 * (n > 3)) or n  # noqa: E731
    data = sf.SharedQueueDataset(IDS, 4, transform=slow, executor=cluster.client)
    next(batches := iter(data))
    assert cluster.leftovers()
    del data, batches
    gc.collect()
    cluster.wait_until_clean()


def test_batches_stay_the_same_while_workers_die_join_and_leave(cluster, remote):
    data = remote(np.arange(120), 2, transform=Noisy(), shuffle=True, capacity=8)
    expected, batches = plain(data.replace(workers=0)), iter(data)

    def take(count):
        return plain(next(batches) for _ in range(count))

    first = cluster.processes[0]
    got = take(10)
    first.kill()  # the only one that has had the source
    cluster.start_worker(), cluster.start_worker(threads=2)
    eventually(lambda: data.stats().restarts == 1)
    with pytest.warns(sf.FeedWarning, match="Dask worker .* has died"):
        got += take(20)
    cluster.wait_for(2)
    got += take(10)
    cluster.client.retire_workers([max(threads := cluster.client.nthreads(), key=threads.get)])
    assert got + plain(batches) == expected
    assert data.stats().restarts == 1
    data.close()
    cluster.wait_for(1)
    cluster.wait_until_clean()


def test_no_workers_then_unfit_ones_and_then_no_scheduler(cluster, dataset, tmp_path):
    cluster.processes.append(process := python([*NODE, "scheduler", "--without-package"], **PIPES))
    ignored = shutil.ignore_patterns("__pycache__", "callbacks")
    shutil.copytree(ROOT / "keras_sharedfeed", tmp_path / "keras_sharedfeed", ignore=ignored)
    client = cluster.connect(address := process.stdout.readline().strip())
    with client, pytest.warns(sf.FeedWarning, match="has no workers"):
        with pytest.raises(sf.FeedTimeout, match=f"{address} has no workers"):
            list(dataset(IDS, 4, executor=client, timeout=0.3))
        data = dataset(IDS, 4, executor=client)
        unfit = {"none": {"has_package": False}, r"version \S+ \(": {"path": tmp_path}}
        for has, how in unfit.items():
            worker = cluster.start_worker(address=address, **how)
            with pytest.raises(
                sf.FeedError, match=f"need the trainer's keras_sharedfeed.* has {has}"
            ):
                list(data)
            worker.kill()
            eventually(lambda: not client.nthreads())
        process.kill()
        with pytest.raises(ConnectionError, match=f"lost .*the scheduler at {address}"):
            list(data)
        data.close()


def test_a_run_goes_on_with_another_client_after_one_is_closed(cluster, remote):
    client = cluster.connect()
    batches = iter(data := remote(IDS, 4, executor=client, capacity=2))
    got = [next(batches)]
    client.close()
    with pytest.raises(ConnectionError, match=r"has been closed.*replace\(executor=client\)"):
        got.extend(batches)
    cluster.wait_until_clean()
    with data.replace(executor=cluster.client) as new:
        new.set_state(data.get_state())
        assert flat([*got, *new]) == IDS.tolist()


def test_a_cluster_inside_the_trainer_leaves_its_generators_alone(cluster, dataset):
    # Over TCP, since Dask's in-process protocol takes no host, and looks for an outside address.
    local = cluster.another(1, processes=False, threads_per_worker=1, protocol="tcp://")
    with local, cluster.connect(local.scheduler_address) as client:
        data = dataset(IDS, 4, transform=Noisy(), executor=client)
        expected, before = plain(data.replace(workers=0)), np.random.get_state()[1].copy()
        assert plain(data) == expected
        data.close()
    np.testing.assert_array_equal(np.random.get_state()[1], before)


def test_an_asynchronous_client_is_refused(cluster):
    async def make():
        options = {"asynchronous": True, "set_as_default": False}
        async with cluster.dask.Client(cluster.scheduler.address, **options) as client:
            sf.SharedQueueDataset(IDS, 4, executor=client)

    with pytest.raises(ValueError, match="asynchronous"):
        asyncio.run(make())


def test_the_dask_example_learns(cluster, tmp_path):
    options = {"cwd": tmp_path, "env": environment(), **PIPES}
    command = [ROOT / "examples/dask_producers.py", cluster.scheduler.address]
    output, _ = finish(python(command, forked=True, **options))
    assert float(output.rpartition("Test accuracy: ")[2].strip("%\n")) >= 90
