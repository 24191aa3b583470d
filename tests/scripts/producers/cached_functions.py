"""Reads with transforms of the main script that use the caches of `functools`."""

import functools
import os
import warnings

import keras_sharedfeed as sf

warnings.simplefilter("error")


@functools.cache
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


class Shift:
    @functools.cached_property
    def away(self):
        return int(os.getpid() != trainer)

    @functools.lru_cache(maxsize=2)  # noqa: B019
    def __call__(self, n):
        return fibonacci(n) + self.away


trainer = os.getpid()
for transform in (fibonacci, Shift()):
    print(*sf.SharedQueueDataset([10, 80], 2, transform=transform, workers=1))
