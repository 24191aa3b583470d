"""Sends itself the signal that is named while it indexes the CSV file "a"."""

import itertools
import os
import signal
import sys

from support import eventually

import keras_sharedfeed as sf
from keras_sharedfeed.io.tables import index, indexing

is_killed, calls = sys.argv[1] == "SIGKILL", itertools.count()
index._CHECKPOINT_SECONDS = 0 if is_killed else 1000
submit = indexing._ParallelIndexer.submit


def interrupting(indexer, task):
    indexer.lead = 2
    if next(calls) == 3:
        os.kill(os.getpid(), getattr(signal, sys.argv[1]))
        eventually(indexer.stop.is_set)
    return submit(indexer, task)


indexing._ParallelIndexer.submit = interrupting
sf.read_csv("a")
