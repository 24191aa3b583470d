"""Keeps 3000 batches under a limit of 1024 descriptors, and prints the shared memory in use."""

import resource

import numpy as np
import psutil

import keras_sharedfeed as sf

resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
data = sf.SharedQueueDataset(
    range(3000), 1, transform=lambda i: np.full(10_000, i), workers=4, max_bytes=10**6
)
kept = list(data)
assert all((batch == i).all() for i, batch in enumerate(kept))
maps = psutil.Process().memory_maps()
assert not [m for m in maps if m.path.startswith("/dev/shm")]
print(sum(m.rss for m in maps if "memfd" in m.path))
