"""Puts one batch. It leaves the import of the package to `connect`, which sets the clocks."""

import numpy as np
from queue_client import connect

shared = connect()
shared.put(np.ones(1))
