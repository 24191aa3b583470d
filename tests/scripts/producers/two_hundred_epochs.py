"""Reads 200 epochs, some in part. Prints the growth of private memory, and the shared memory."""

import numpy as np
from footprint import counts, private_bytes
from support import shared_bytes

import keras_sharedfeed as sf

data = sf.SharedQueueDataset(
    np.zeros((64, 10_000)), 8, transform=lambda row: row + 1, workers=2, capacity=6
)
for epoch in range(200):
    for number, _ in enumerate(data):
        if number == 3 and epoch % 3 == 0:
            break
    if epoch == 50:
        before = counts(), private_bytes()
assert counts() == before[0], (counts(), before)
print(private_bytes() - before[1], shared_bytes())
