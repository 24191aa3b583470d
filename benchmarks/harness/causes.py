"""Loading code with a planted cause. In each function the first line is slow, and the second less.

It imports no framework, so that producers start quickly.
"""

import inspect
import time
import timeit

import numpy as np

BATCH, WIDTH = 8, 4
NUMBERS = np.random.default_rng(0).random(400_000)


def sample(index):
    return np.full(WIDTH, index % 7, "float32"), np.float32(index % 2)


def python(index):
    for number in range(100_000): number * number  # fmt: skip  # noqa: E701
    sum(range(60_000))
    return sample(index)


def c_with_gil(index):
    sum(range(280_000))
    time.sleep(0.001)
    return sample(index)


def c_without_gil(index):
    np.sort(NUMBERS)
    for number in range(30_000): number * number  # fmt: skip  # noqa: E701
    return sample(index)


def sleep(index):
    time.sleep(0.004)
    for number in range(20_000): number * number  # fmt: skip  # noqa: E701
    return sample(index)


def batch(load, index):
    return tuple(
        map(np.stack, zip(*map(load, range(index * BATCH, (index + 1) * BATCH)), strict=True))
    )


class Samples:
    def __init__(self, load, count):
        self.load, self.count = load, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.load(index)


def truth(load):
    """Returns the slow line, and its share when each of the two lines is timed by itself."""
    (_, *lines, _), first = inspect.getsourcelines(load)
    scope = load.__globals__
    rounds = [
        [timeit.timeit(line.strip(), globals=scope, number=5) for line in lines] for _ in range(20)
    ]
    slow, other = np.median(rounds, 0)
    return f"causes.py:{first + 1}", slow / (slow + other)
