"""Pins itself to one core, and prints the median number of producers for a computing transform."""

import os
import time

import keras_sharedfeed as sf


def compute(sample):
    until = time.thread_time() + 0.02
    while time.thread_time() < until:
        pass
    return sample


os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
data = sf.SharedQueueDataset(range(100), 1, transform=compute)
counts = [data.stats().producers for _ in data]
print(sorted(counts)[50])
