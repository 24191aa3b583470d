"""Caches samples that depend on a value that no fingerprint sees, and prints the share of hits.

The arguments are that value and the number of jobs that run at once.
"""

import dataclasses
import os
import sys
import time

import numpy as np
from support import eventually, flat

import keras_sharedfeed as sf

sys.hidden = int(sys.argv[1])
UNUSED = np.random.default_rng()


@dataclasses.dataclass
class Numbers:
    count: int
    rng: object = UNUSED

    def __len__(self):
        return self.count

    def __getitem__(self, n):
        time.sleep(0.002)
        return n + sys.hidden


data = sf.SharedQueueDataset(sf.cache(Numbers(200), path="cache"), 10, workers=0)
open(f"ready-{os.getpid()}", "w").close()
eventually(lambda: sum(name.startswith("ready") for name in os.listdir()) >= int(sys.argv[2]))
for _ in range(int(sys.argv[2])):
    assert flat(data) == [n + sys.hidden for n in range(200)]
print(data.stats().cache_hit_fraction)
