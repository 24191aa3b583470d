"""Hands a batch to a forked child, which looks at it after all the others have been read.

The argument says whether the batches come from a "dataset" or a "queue".
"""

import multiprocessing
import sys
import uuid

import numpy as np

import keras_sharedfeed as sf


def through_a_queue():
    with sf.SharedQueue(uuid.uuid4().hex, 1) as queue:
        for number in range(60):
            queue.put(np.full(5000, number))
            yield queue.get()


def look(batch):
    done.wait(60)
    print(batch.min(), batch.max())


data = sf.SharedQueueDataset(range(60), 1, transform=lambda i: np.full(5000, i), capacity=2)
batches = iter(data) if sys.argv[1] == "dataset" else through_a_queue()
fork = multiprocessing.get_context("fork")
done = fork.Event()
next(batches)
child = fork.Process(target=look, args=[next(batches)])
child.start()  # which lets go of the batch here
print(sum(int(batch.max()) for batch in batches))
data.close()
done.set()
child.join()
