"""Prints the traceback that comes back from a transform that raises in a producer."""

import keras_sharedfeed as sf


def inner(sample):
    return [1 // sample for _ in "a"]


try:
    list(sf.SharedQueueDataset([0], 1, transform=lambda i: inner(i), workers=1))
except sf.ProducerError as error:
    print(*error.__cause__.__notes__)
