"""Puts large batches until it is killed."""

import numpy as np
from queue_client import connect

shared = connect()
for number in range(10**6):
    shared.put(np.full(2_000_000, number))
