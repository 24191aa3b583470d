"""Reads a cache on disk, and logs each sample that it has to compute.

The arguments are the seed, the number of jobs to wait for, and `workers`.
"""

import argparse
import dataclasses
import os
import re
import sys
import time

import numpy as np
from support import eventually

import keras_sharedfeed as sf

args = argparse.Namespace(seed=int(sys.argv[1]), scale=2)
WORDS, DIGITS = {"a", "b", "c", frozenset("xyz")}, re.compile("[0-9]")


@dataclasses.dataclass
class Loader:
    log: str

    def __call__(self, index):
        with open(self.log, "a") as log:
            print(index, file=log)
        time.sleep(0.001)
        return np.full(2000, index * args.scale + (DIGITS.pattern in WORDS))


cached = sf.cache(range(600), Loader("calls"), path="cache")
open(f"ready-{os.getpid()}", "w").close()
eventually(lambda: sum(name.startswith("ready") for name in os.listdir()) >= int(sys.argv[2]))
rows = np.concatenate(
    [*sf.SharedQueueDataset(cached, 10, shuffle=True, seed=args.seed, workers=int(sys.argv[3]))]
)
assert (np.sort(rows, axis=0) == np.arange(0, 1200, 2)[:, None]).all()
