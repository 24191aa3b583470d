"""What no loader could beat: the bare work on all cores, with no model and no hand-over."""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

from harness.loaders import CORES

SECONDS = 3.0
# Our producers get these, and so do the tuned peers.
TUNED = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 32),
    "GLIBC_TUNABLES": f"glibc.cpu.x86_non_temporal_threshold={1 << 18}",
}


def on_all_cores(prepare, argument):
    """`prepare(argument)` gives a function that does some samples, and returns how many."""
    context = multiprocessing.get_context("spawn")
    with (
        mock.patch.dict(os.environ, TUNED),
        context.Manager() as manager,
        ProcessPoolExecutor(CORES, context) as pool,
    ):
        start = manager.Barrier(CORES)
        rates = [pool.submit(_rate, prepare, argument, start) for _ in range(CORES)]
        return {"samples_per_second": sum(rate.result() for rate in rates)}


def _rate(prepare, argument, start):
    work = prepare(argument)
    work(), work()
    start.wait()
    samples, began = 0, time.perf_counter()
    while (seconds := time.perf_counter() - began) < SECONDS:
        samples += work()
    return samples / seconds
