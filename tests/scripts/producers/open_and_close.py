"""Opens and closes fifty datasets, and prints how many producers are left."""

import numpy as np
from footprint import counts
from support import producers, shared_bytes

import keras_sharedfeed as sf


def cycle(number):
    source = np.zeros((8, 10_000)) if number % 2 else lambda: iter(range(8))
    with sf.SharedQueueDataset(source, 2, workers=1) as data:
        next(iter(data))


cycle(0)
before = counts(), shared_bytes()
for number in range(50):
    cycle(number)
assert (counts(), shared_bytes()) == before, (counts(), shared_bytes(), before)
print(len(producers()))
