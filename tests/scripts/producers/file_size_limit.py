"""Reads batches of several sizes under limits on the size of files, as `ulimit -f` sets."""

import resource
import uuid

import numpy as np

import keras_sharedfeed as sf


def sizes(size, count, **options):
    fill = lambda i: np.full(size, i % 256, "uint8")
    with sf.SharedQueueDataset(range(count), 1, transform=fill, **options) as data:
        return all((batch == i % 256).all() for i, batch in enumerate(data))


resource.setrlimit(resource.RLIMIT_FSIZE, (10**11,) * 2)
print(sizes(80, 50), sizes(200_000_000, 3), sizes(80, 3000, capacity=2000))
with sf.SharedQueue(uuid.uuid4().hex, 500) as queue:
    for number in range(500):
        queue.put(np.full(1000, number))
    print(all((queue.get() == number).all() for number in range(500)))
resource.setrlimit(resource.RLIMIT_FSIZE, (10**8,) * 2)
print(sizes(100_000, 50))
try:
    sizes(50_000_000, 1)
except sf.FeedError as error:
    print(error)
