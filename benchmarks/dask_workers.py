"""Producers on a Dask cluster on loopback: how they scale, and what they cost the trainer.

The transform waits and does not compute, so that two cores can stand for many machines. Each
cluster's scheduler has a process of its own, so the CPU that is counted is the trainer's alone.
"""

import argparse
import contextlib
import functools
import logging
import multiprocessing
import statistics
import time
import warnings

import dask
import numpy as np
from distributed import Client, LocalCluster
from harness.rounds import alternate, spread

import keras_sharedfeed as sf

WAIT, BATCH, MANY = 0.02, 32, 8
BATCHES_A_WORKER = 8
TINY, LARGE = (1, 4), (64, 224, 224, 3)  # batches of bytes
SECONDS = 2.5  # of each measurement of a cost
# Dask's own monitoring takes some 4% of a core in each worker, and here they all share the cores.
QUIET = {"distributed.worker.profile.enabled": False, "distributed.admin.tick.interval": "500ms"}


def serve(workers, pipe):
    warnings.filterwarnings("ignore", "Port 8787")
    dask.config.set(QUIET)
    options = {"threads_per_worker": 1, "memory_limit": 0, "silence_logs": logging.CRITICAL}
    with LocalCluster(
        n_workers=workers, host="127.0.0.1", dashboard_address=None, **options
    ) as one:
        pipe.send(one.scheduler_address)
        with contextlib.suppress(EOFError):
            pipe.recv()


@contextlib.contextmanager
def cluster(workers):
    """Its scheduler's address."""
    context = multiprocessing.get_context("spawn")
    mine, theirs = context.Pipe()
    (process := context.Process(target=serve, args=(workers, theirs))).start()
    theirs.close()
    try:
        yield mine.recv()
    finally:
        mine.close()
        process.join()


def waiting(index):
    time.sleep(WAIT)
    return np.full((64, 64, 3), index % 256, "uint8")


def samples_a_second(data):
    """Of the second pass. Nothing rests between batches, so the queue is empty when it begins."""
    for _ in data:
        pass
    began = time.perf_counter()
    return sum(map(len, data)) / (time.perf_counter() - began)


def scaling(one, many, rounds):
    def run(address, workers):
        source = np.arange(BATCHES_A_WORKER * workers * BATCH)
        with (
            Client(address) as client,
            sf.SharedQueueDataset(source, BATCH, transform=waiting, executor=client) as data,
        ):
            return samples_a_second(data)

    runs = [functools.partial(run, one, 1), functools.partial(run, many, MANY)]
    few, more = alternate(runs, rounds)
    print("| Dask workers | samples/s | at best |\n| --: | --: | --: |")
    for workers, rates in (1, few), (MANY, more):
        print(f"| {workers} | {spread(rates)} | {workers / WAIT:.0f} |")
    ratio = statistics.median(more) / statistics.median(few)
    print(f"\n{MANY} workers give {ratio:.2f} times one. The target is 6.5.\n", flush=True)


def cost(address, shape, direct=False, **options):
    """Batches a second, and the trainer's seconds of CPU for each."""
    source = np.arange(10**6)[:, None]
    options |= {"batch_transform": lambda _: np.zeros(shape, "uint8")}
    with (
        Client(address, direct_to_workers=direct) as client,
        sf.SharedQueueDataset(source, 1, executor=client, **options) as data,
    ):
        batches = iter(data)
        next(batches)
        for seconds in 1.0, SECONDS:  # the first lets the tasks reach their length
            count, began, cpu = 0, time.perf_counter(), time.process_time()
            while (elapsed := time.perf_counter() - began) < seconds:
                next(batches)
                count += 1
        return count / elapsed, (time.process_time() - cpu) / count


def costs(address, rounds):
    cases = {
        "a task (one tiny batch in each)": (TINY, {"capacity": 3}),
        "a tiny batch (many in a task)": (TINY, {}),
        "a MB, through the scheduler": (LARGE, {}),
        "a MB, with direct_to_workers=True": (LARGE, {"direct": True}),
    }
    runs = [functools.partial(cost, address, shape, **how) for shape, how in cases.values()]
    print("| for each | the trainer's CPU | how many a second |\n| --- | --: | --: |")
    for name, results in zip(cases, alternate(runs, rounds), strict=True):
        units = np.prod(LARGE) / 1e6 if "MB" in name else 1
        cpu = statistics.median(seconds for _, seconds in results) / units
        print(f"| {name} | {cpu * 1000:.2f} ms | {spread([rate * units for rate, _ in results])} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with cluster(1) as one:
        with cluster(MANY) as many:
            scaling(one, many, args.rounds)
        costs(one, args.rounds)
