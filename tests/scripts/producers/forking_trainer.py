"""Starts a producer, forks a child that sleeps, and prints the child's process id."""

import os
import time

import keras_sharedfeed as sf

data = sf.SharedQueueDataset([1, 2], 1, workers=1)
list(data)
print(os.fork() or time.sleep(600), flush=True)
time.sleep(600)
