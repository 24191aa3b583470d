"""Prints what the sampler finds for four kinds of line, each beside its true share."""

import json
import time

import numpy as np

import keras_sharedfeed as sf
from keras_sharedfeed.measure import sampler

NUMBERS = np.random.default_rng(0).random(300_000)
spent = np.zeros(4)


def in_python():
    for number in range(100_000): number * number  # fmt: skip  # noqa: E701


def items():
    while True:
        times = [time.perf_counter()]
        in_python(), times.append(time.perf_counter())
        sum(range(400_000)), times.append(time.perf_counter())
        np.sort(NUMBERS), times.append(time.perf_counter())
        time.sleep(0.006), times.append(time.perf_counter())
        spent[:] += np.diff(times)
        yield 0


sampler._SLOWS_AFTER = 10**6  # With 400 samples, chance moves a share by 0.025.
spots = sf.profile(items(), 4).hot_spots
starts = "for number", "sum(", "np.sort(", "time.sleep("
found = [next(one for one in spots if one.what.startswith(start)) for start in starts]
print(json.dumps([[*map(vars, found)], (spent / spent.sum()).tolist()]))
