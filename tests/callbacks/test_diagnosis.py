"""Real runs get the right diagnosis. test_diagnosis_rules.py has each one, on made-up numbers."""

import os
import re
import time
import uuid

import keras
import numpy as np
import pytest
from models import BusyDevice, linear
from queue_hosts import Server
from support import library, regression, scalars

import keras_sharedfeed as sf

pytestmark = pytest.mark.quiet
X, Y = regression(40)


def waiting(seconds):
    return lambda sample: time.sleep(seconds) or sample


def computing(seconds):
    def compute(sample):
        until = time.thread_time() + seconds
        while time.thread_time() < until:
            pass
        return sample

    return compute


@pytest.fixture
def diagnose(tmp_path, capsys, no_autotuner):
    """The last epoch's text, and what was printed."""

    def run(data, step, verbose=1, model=None, **options):
        run.device = BusyDevice(step)
        callbacks = [run.device, sf.FeedMonitor(tmp_path, verbose=verbose)]
        (model or linear()).fit(data, epochs=2, callbacks=callbacks, verbose=0, **options)
        _, (_, text) = scalars(tmp_path / "feed/train")["diagnosis"]
        return text.decode(), capsys.readouterr().out

    return run


@pytest.fixture
def one_core():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    yield
    os.sched_setaffinity(0, cores)


def number(pattern, text):
    return float(re.search(pattern.replace("#", r"(\d+\.?\d*)"), text)[1])


def test_a_healthy_run_is_told_so_and_prints_nothing(dataset, diagnose):
    text, printed = diagnose(dataset((X[:20], Y[:20]), 1), 0.03)
    assert text.startswith("Healthy")
    assert not printed


def test_a_source_that_waits_gets_a_count_beyond_the_cores(dataset, diagnose, one_core):
    class Disk:
        def __len__(self):
            return 20

        def __getitem__(self, index):
            return time.sleep(0.06) or (X[index], Y[index])

    text, printed = diagnose(dataset(Disk(), 1, workers=1), 0.015)
    assert text.startswith("Producers wait on I/O")
    assert "The source takes" in text
    gain = 0.06 / np.mean(diagnose.device.took[20:])  # On a busy host, steps take over 0.015 s.
    assert gain <= number("workers=#", text) <= 6
    assert number("that many: #x", text) == pytest.approx(gain, rel=0.25)
    assert (
        printed.count("FeedMonitor: Producers wait on I/O: ") == 1 and "time.sleep(0.06)" in printed
    )


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_computing_data_loader_gets_advice_for_one(dataset, diagnose, one_core, is_wrapped):
    torch, compute = library("torch"), computing(0.02)
    options = {"num_workers": 1, "multiprocessing_context": "fork", "persistent_workers": True}
    samples = [*zip(torch.tensor(X[:, None]), torch.tensor(Y[:, None]), strict=True)]
    loader = torch.utils.data.DataLoader(samples, None, collate_fn=compute, **options)
    text, _ = diagnose(dataset(loader) if is_wrapped else loader, 0.002, shuffle=False)
    assert text.startswith("Input-bound in the DataLoader") and "sf.profile(loader.dataset)" in text
    assert "cheaper" in text and not re.search("shard|I/O|num_workers", text)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_py_dataset_that_draws_is_not_told_to_store(dataset, diagnose, one_core, is_wrapped):
    compute = computing(0.02)

    class Noisy(keras.utils.PyDataset):
        def __len__(self):
            return 20

        def __getitem__(self, index):
            return compute((X + np.random.normal(), Y))

    text, _ = diagnose(dataset(Noisy()) if is_wrapped else Noisy(), 0.001)
    assert "time.thread_time()" in text and "cache" not in text
    assert "cheaper" in text or (not is_wrapped and "SharedQueueDataset(dataset)" in text)


def test_full_cores_are_seen_and_verbose_0_is_silent(dataset, diagnose, one_core):
    text, printed = diagnose(
        dataset((X, Y), 1, transform=computing(0.02), workers=3), 0.005, verbose=0
    )
    assert not printed
    assert "The transform takes" in text
    assert text.startswith("Producers are short of CPU")
    assert "More producers cannot help" in text
    assert "workers=" not in text


@pytest.mark.parametrize(
    ("transform", "finding"),
    [(None, "Batches are slow to fetch"), (waiting(0.005), "Input-bound in the trainer")],
)
def test_a_full_local_queue_is_not_blamed_on_its_fillers(dataset, diagnose, transform, finding):
    with sf.SharedQueue(uuid.uuid4().hex, 80) as queue:
        for _ in range(80):
            queue.put((X, Y))
        text, _ = diagnose(dataset(queue, transform=transform), 0, steps_per_epoch=40)
    assert text.startswith(finding)


def test_a_slow_remote_queue(dataset, diagnose):
    model = keras.Sequential([keras.layers.Lambda(lambda x: x[:, :4]), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    with Server() as server, server.queue() as queue:
        for _ in range(20):
            queue.put((np.zeros((2, 2_000_000), "float32"), Y[:2]))
        text, _ = diagnose(dataset(queue), 0, model=model, steps_per_epoch=10)
    assert text.startswith("Slow remote queue")
    assert "although the queue holds batches" in text


def test_the_cache_that_is_advised_has_the_size_that_it_was_given(dataset, diagnose, one_core):
    compute = computing(0.01)

    class Costly:
        def __len__(self):
            return 20

        def __getitem__(self, index):
            return compute((X[index], Y[index], np.zeros(100_000)))

    options = {"transform": lambda sample: sample[:2], "workers": 1}
    _, printed = diagnose(dataset(Costly(), 1, **options), 0.001)
    assert "`sf.cache(source)` in place of the source. It would need about 16.0 MB" in printed
