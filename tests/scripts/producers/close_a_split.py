"""Closes three datasets in turn, and prints how many copies of their source stay shared."""

import numpy as np
from support import shared_bytes

import keras_sharedfeed as sf

rows = np.ones((100, 10_000))
sides = sf.SharedQueueDataset(rows, 1, capacity=2).split(0.5)
datasets = *sides, sf.SharedQueueDataset(lambda: iter(rows), 1, capacity=2)
for data in datasets:
    sum(map(len, data))
for data in datasets:
    data.close()
    print(shared_bytes() // rows.nbytes)
print(shared_bytes())
