"""Caches labels that a memoised function reads from a file, and prints the last one.

The arguments are the folder of the file, and "edit" to change the file between two readings.
"""

import functools
import pathlib
import sys

from support import flat

import keras_sharedfeed as sf

ROOT = sys.argv[1]


@functools.cache
def labels():
    return pathlib.Path(f"{ROOT}/labels.txt").read_text().split()


def read():
    cached = sf.cache(range(60), lambda n: int(labels()[n]), path="cache")
    return flat(sf.SharedQueueDataset(cached, 20, workers=0))[-1]


if sys.argv[2] == "edit":
    read()
    pathlib.Path(f"{ROOT}/labels.txt").write_text("0 " * 59 + "77")
print(read())
