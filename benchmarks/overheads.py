"""What the package itself costs: sampling, start-up, memory, and how they scale."""

import functools
import itertools
import os
import tempfile
import time

import numpy as np
import psutil
from harness import causes
from harness.rounds import alternate, print_table, row, spread
from harness.timing import pss, trivial_model
from harness.workloads import Small, Waiting

import keras_sharedfeed as sf
from keras_sharedfeed.producers.contents import Contents
from keras_sharedfeed.sources.detect import as_source

ROWS = 250_000  # With 1,000 floats in each, they take 1 GB.


def sampling(rounds):
    """Producers fill every core, so the CPU time of their samplers is taken from their work."""

    def cpu_seconds():
        producers = psutil.Process().children()
        threads = [one for p in producers for one in p.threads() if one.id == p.pid]
        return np.array(
            [sum(sum(p.cpu_times()[:2]) for p in producers), np.sum(threads, 0)[1:].sum()]
        )

    def one_run(load):
        with (
            tempfile.TemporaryDirectory() as logs,
            sf.SharedQueueDataset(range(10**6), causes.BATCH, transform=load) as data,
        ):
            batches = sf.FeedMonitor(logs, verbose=0).watch(data)
            sum(1 for _ in itertools.islice(batches, 10))
            before = cpu_seconds()
            sum(1 for _ in itertools.islice(batches, 1000))
            return cpu_seconds() - before

    for load in (causes.python, causes.c_with_gil, causes.c_without_gil):
        times = np.transpose([one_run(load) for _ in range(rounds)])
        row(
            f"producers' CPU time on `{load.__name__}`, with their samplers and without",
            *times,
            "s",
            2,
        )


def first_batch(source):
    with sf.SharedQueueDataset(source, 32) as data:
        began = time.perf_counter()
        next(iter(data))
        return time.perf_counter() - began


def start_up(rounds):
    large = np.ones((ROWS, 1000), "float32")

    def copy():
        with open(os.memfd_create("copy"), "wb") as memory:
            began = time.perf_counter()
            memory.write(large.data)
            return time.perf_counter() - began

    small, *times = alternate(
        [lambda: first_batch(Small()), lambda: first_batch(large), copy], rounds
    )
    print(f"| the first batch | {spread(small, 2)} s | | |")
    row("the first batch of a 1 GB array, and copying it to shared memory", *times, "s", 2)


def small_arrays(rounds, **options):
    x, y = np.ones((64_000, 100), "float32"), np.ones(64_000, "float32")

    def timer(*data):
        model = trivial_model((100,), **options)

        def epoch():
            began = time.perf_counter()
            model.fit(*data, verbose=0)
            return time.perf_counter() - began

        epoch()
        return epoch

    with sf.SharedQueueDataset((x, y), 32) as data:
        times = alternate([timer(data), timer(x, y)], 2 * rounds)
    given = "".join(f" with `{name}={value}`" for name, value in options.items())
    row(f"an epoch of 64,000 x 100 floats{given}, and the same as plain arrays", *times, "s", 2)


def executions(rounds):
    small_arrays(2 * rounds, steps_per_execution=32)


def changes(rounds):
    """A trivial model makes the shortest epochs, beside which a look for changes costs most."""
    x, y = np.ones((ROWS, 1000), "float32"), np.ones(ROWS, "float32")
    model, source = trivial_model((1000,)), as_source((x, y))

    def milliseconds(function, *args, **kwargs):
        began = time.perf_counter()
        function(*args, **kwargs)
        return 1000 * (time.perf_counter() - began)

    with sf.SharedQueueDataset((x, y), 32) as data:
        model.fit(data, steps_per_epoch=10, verbose=0)
        epoch = functools.partial(milliseconds, model.fit, data, verbose=0)
        looks = [functools.partial(milliseconds, Contents.of, source, large=n) for n in (1, 0)]
        whole, brief, passes = alternate([*looks, epoch], rounds)
    row("hashing a 1 GB array for changes, and a pass over it", whole, passes, "ms")
    steps = [100 * one / len(data) for one in passes]
    row("a look for changes in mid-pass, and 100 steps", brief, steps, "ms", 2)


def memory(rounds):
    def producer():
        with sf.SharedQueueDataset(np.ones((10_000, 100)), 32, transform=np.sqrt) as data:
            sum(1 for _ in data)
            return max(p.memory_full_info().uss for p in psutil.Process().children()) / 1e6

    def array():
        before = pss()
        with sf.SharedQueueDataset(large, 32, shuffle=True, workers=4) as data:
            sum(1 for _ in data)
            return pss() - before

    large = np.ones((ROWS, 1000), "float32")
    own, added = alternate([producer, array], rounds)
    print(f"| a NumPy-only producer's own memory | {spread(own)} MB | | |")
    row("memory added by 4 producers over a 1 GB array, and its size", added, [1000], "MB")


def more_samples(rounds):
    def run(batches):
        work, before = Small(), pss()
        work.batches = batches
        with sf.SharedQueueDataset(work, 32, shuffle=True, workers=2) as data:
            per_sample = 1e6 / samples_a_second(data, 200, 10_000)
            return per_sample, pss() - before

    many, few = np.array(alternate([lambda: run(3_000_000), lambda: run(300_000)], rounds))
    row("time a sample, with 96 and with 9.6 million of them", many[:, 0], few[:, 0], "us", 2)
    row("memory, likewise", many[:, 1], few[:, 1], "MB")


def samples_a_second(data, warm_up, count):
    batches = iter(data)
    sum(1 for _ in itertools.islice(batches, warm_up))
    began = time.perf_counter()
    samples = sum(len(x) for x, _ in itertools.islice(batches, count))
    return samples / (time.perf_counter() - began)


def waiting_producers(rounds):
    def rate(workers):
        with sf.SharedQueueDataset(Waiting(), 32, workers=workers) as data:
            return samples_a_second(data, 20 * workers, 40 * workers)

    rates = alternate([lambda: rate(16), lambda: rate(1)], rounds)
    row("16 producers that wait, and one", *rates, "samples/s")


if __name__ == "__main__":
    everything = [
        sampling,
        start_up,
        small_arrays,
        executions,
        changes,
        memory,
        more_samples,
        waiting_producers,
    ]
    print_table(__doc__, everything, rounds=3)
