"""Opens the CSV file "a", and is killed while it holds the index."""

import os
import signal

import keras_sharedfeed as sf

rows = sf.read_csv("a")
os.kill(os.getpid(), signal.SIGKILL)
