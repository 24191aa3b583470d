"""Puts every third number from the given one, and prints whether TensorFlow was imported."""

import sys

import numpy as np
from queue_client import connect

shared = connect()
for number in range(int(sys.argv[1]), 3000, 3):
    shared.put({"id": np.full(50, number)})
print("tensorflow" in sys.modules)
