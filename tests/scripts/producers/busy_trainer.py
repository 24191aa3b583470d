"""Reads from two producers that each start a child and then block while they hold the GIL.

With the argument "go-on" it catches Ctrl-C and reads the dataset again.
"""

import ctypes
import pathlib
import subprocess
import sys

from support import first_time

import keras_sharedfeed as sf


def busy(i):
    if i < 2 and first_time(f"busy{i}"):
        subprocess.Popen(["sleep", "600"])
        pathlib.Path(f"ready{i}").touch()
        ctypes.PyDLL(None).sleep(600)
    return i


data = sf.SharedQueueDataset(list(range(4)), 1, transform=busy, workers=2)
try:
    list(data)
except KeyboardInterrupt:
    if "go-on" not in sys.argv:
        raise
    print([int(batch[0]) for batch in data], data.stats().restarts)
