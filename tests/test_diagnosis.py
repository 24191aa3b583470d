"""Each diagnosis, provoked. Those of a starved worker are with the cluster tests."""

import itertools
import os
import re
import threading
import time
import uuid

import keras
import numpy as np
import pytest
import tensorflow as tf
from models import SlowStep, linear, slow_to_trace
from queue_hosts import Server
from support import regression, scalars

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
def diagnose(tmp_path, capsys):
    """The last epoch's text, and what was printed."""

    def run(data, step, verbose=1, model=None, **options):
        callbacks = [SlowStep(step), sf.FeedMonitor(tmp_path, verbose=verbose)]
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
    text, printed = diagnose(dataset((X, Y), 1), 0.03)
    assert re.fullmatch(r"Healthy: .* Input is not the problem\.", text)
    assert not printed


def test_too_few_steps_are_not_judged(dataset, diagnose):
    assert diagnose(dataset((X, Y), 20), 0)[0].startswith("Too short to judge")


def test_a_source_that_waits_gets_a_count_beyond_the_cores(dataset, diagnose, one_core):
    class Disk:
        def __len__(self):
            return len(X)

        def __getitem__(self, index):
            return time.sleep(0.06) or (X[index], Y[index])

    text, printed = diagnose(dataset(Disk(), 1, workers=1), 0.015)
    assert text.startswith("Producers wait on I/O")
    assert "The source took" in text
    assert 4 <= number("workers=#", text) <= 6
    assert number("Estimated gain: #x", text) == pytest.approx(4, rel=0.25)
    assert re.fullmatch(r"FeedMonitor: Producers wait on I/O\. workers=.*\n", printed)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs a second core")
def test_a_computing_transform_gets_the_free_cores(dataset, diagnose):
    text, _ = diagnose(dataset((X, Y), 1, transform=computing(0.04), workers=1), 0.01)
    assert text.startswith("Producers are short of CPU")
    assert "The transform took" in text
    assert 2 <= number("workers=#", text) <= len(os.sched_getaffinity(0))


@pytest.mark.parametrize("workers", [1, 3, "auto"])
def test_more_producers_are_not_advised_when_the_cores_are_full(
    dataset, diagnose, one_core, workers
):
    text, _ = diagnose(dataset((X, Y), 1, transform=computing(0.03), workers=workers), 0.005)
    assert text.startswith("Producers are short of CPU")
    assert "More producers cannot help" in text
    assert "workers=" not in text


def test_a_generator_is_told_of_shard_and_verbose_0_is_silent(dataset, diagnose):
    data = dataset(lambda: zip(X, Y, strict=True), 1, transform=waiting(0.03))
    text, printed = diagnose(data, 0.005, verbose=0)
    assert "With a `shard` parameter on the generator, workers=" in text
    assert not printed


def test_producers_that_rest_during_tracing_are_not_taken_for_idle(dataset, diagnose):
    model = slow_to_trace()
    data = dataset((X, Y), 1, transform=waiting(0.03), workers=1)
    assert re.fullmatch(
        r"FeedMonitor: Producers wait on I/O.*\n", diagnose(data, 0, model=model)[1]
    )


def test_building_in_the_trainer(dataset, diagnose):
    text, _ = diagnose(dataset((X, Y), 1, transform=waiting(0.02), workers=0), 0.02)
    assert text.startswith("Input-bound in the trainer")
    assert 'workers="auto"' in text


def test_a_slow_tf_data_pipeline(dataset, diagnose):
    nap = lambda x, y: (tf.ensure_shape(tf.numpy_function(waiting(0.03), [x], x.dtype), [4]), y)  # noqa: E731
    pipeline = tf.data.Dataset.from_tensor_slices((X, Y)).map(nap).batch(1)
    text, _ = diagnose(dataset(pipeline), 0.005)
    assert text.startswith("Input-bound in the tf.data pipeline")
    assert "workers=" not in text


def test_bursts_ask_for_a_deeper_queue(dataset, diagnose):
    hiccup = lambda index: time.sleep(0.2 * (index % 20 == 10)) or (X[index], Y[index])  # noqa: E731
    data = dataset(range(40), 1, transform=hiccup, workers=2, capacity=3, shuffle=False)
    text, _ = diagnose(data, 0.02)
    assert text.startswith("Bursts that a deeper queue would absorb")
    assert 8 <= number("capacity=#", text) <= 16  # a hiccup lasts ten steps


def test_a_stream_with_short_passes(dataset, diagnose):
    def slow_to_open():
        time.sleep(0.2)
        yield from zip(X[:10], Y[:10], strict=True)

    text, _ = diagnose(dataset(slow_to_open, 1, capacity=2), 0.03)
    assert text.startswith("Waiting at the start of each pass")
    assert "capacity=" not in text


def test_a_queue_deeper_than_needed(dataset, diagnose):
    text, _ = diagnose(dataset((X, Y), 1, workers=1, capacity=100), 0.03)
    assert text.startswith("Queue deeper than needed")
    assert number("capacity=#", text) <= 5


def test_stale_data(dataset, diagnose):
    endless = lambda: itertools.cycle(zip(X, Y, strict=True))  # noqa: E731
    text, _ = diagnose(dataset(endless, 1, capacity=20, max_age=0.2), 0.03, steps_per_epoch=20)
    assert text.startswith("Stale data")
    assert 2 <= number("capacity=#", text) <= 6


def test_a_shared_queue_that_is_filled_too_slowly(dataset, diagnose):
    stop = threading.Event()

    def fill():
        while not stop.wait(0.04):
            queue.put((X, Y))

    with sf.SharedQueue(uuid.uuid4().hex, 1, when_full="drop_oldest") as queue:
        filler = threading.Thread(target=fill)
        filler.start()
        try:
            text, _ = diagnose(dataset(queue), 0.01, steps_per_epoch=20)
        finally:
            stop.set()
            filler.join()
    assert text.startswith("The queue is filled too slowly")
    assert number("Run # times", text) == pytest.approx(4, rel=0.4)


@pytest.mark.parametrize(
    ("transform", "finding"),
    [(None, "Batches are slow to fetch"), (waiting(0.02), "Input-bound in the trainer")],
)
def test_a_full_local_queue_is_not_blamed_on_its_fillers(dataset, diagnose, transform, finding):
    with sf.SharedQueue(uuid.uuid4().hex, 80) as queue:
        for _ in range(80):
            queue.put((X, Y))
        text, _ = diagnose(dataset(queue, transform=transform), 0, steps_per_epoch=40)
    assert text.startswith(finding)


def test_steps_that_are_quicker_than_the_hand_over(dataset, diagnose):
    class Idle(keras.Sequential):
        def train_step(self, data):
            return {}

    model = Idle([keras.layers.Identity()])
    model.compile(run_eagerly=True)
    text, _ = diagnose(dataset(regression(300), 1, workers=1, capacity=600), 0, model=model)
    assert text.startswith("Steps are quicker than the hand-over")


def test_a_slow_remote_queue(dataset, diagnose):
    model = keras.Sequential([keras.layers.Lambda(lambda x: x[:, :4]), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    with Server() as server, server.queue() as queue:
        for _ in range(20):
            queue.put((np.zeros((2, 2_000_000), "float32"), Y[:2]))
        text, _ = diagnose(dataset(queue), 0, model=model, steps_per_epoch=10)
    assert text.startswith("Slow remote queue")
    assert "although the queue held batches" in text
