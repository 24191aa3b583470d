"""Reads one batch with no main guard, and counts the frameworks here and in the producer."""

import sys

import keras_sharedfeed as sf

print("ran")
frameworks = lambda: sum(m in sys.modules for m in ("keras", "tensorflow", "jax", "torch"))
offset = 10
data = sf.SharedQueueDataset([1, 2], 2, transform=lambda i: (i + offset, frameworks()))
unfinished = iter(data)
print([field.tolist() for field in next(unfinished)], frameworks())
