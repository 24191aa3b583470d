"""Reads on Dask with a module and a file from the working folder, and then kills itself."""

import os
import sys

import helper
from distributed import Client

import keras_sharedfeed as sf


def transform(n):
    return helper.double(n) + int(open("offset.txt").read())


client = Client(sys.argv[1])
data = sf.SharedQueueDataset([1, 2, 3], 3, transform=transform, executor=client, workers=1)
print(*data)
os.kill(os.getpid(), 9)
