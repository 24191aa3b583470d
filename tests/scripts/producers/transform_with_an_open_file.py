"""Reads with a transform that writes to a file and never closes it.

The arguments say what holds the file ("global" or "attribute") and its kind ("plain" or "gzip").
"""

import gzip
import os
import sys

import keras_sharedfeed as sf

opener, file = {"plain": open, "gzip": gzip.open}[sys.argv[2]], None


def to_a_global(sample):
    global file
    file = file or opener(f"{os.getpid()}.log", "wt")
    print(sample, file=file)
    return sample


class ToAnAttribute:
    file = None

    def __call__(self, sample):
        self.file, self.cycle = self.file or opener(f"{os.getpid()}.log", "wt"), self
        print(sample, file=self.file)
        return sample


transform = to_a_global if sys.argv[1] == "global" else ToAnAttribute()
data = sf.SharedQueueDataset(range(32), 4, transform=transform, workers=2)
list(data)
