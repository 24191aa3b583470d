"""Runs `sharedfeed queue` on a local queue, and prints whether that imported TensorFlow."""

import sys
import uuid

import keras_sharedfeed as sf
from keras_sharedfeed.cli import admin, main

admin._WATCH_SECONDS = 0.01
shared = sf.SharedQueue(uuid.uuid4().hex)
print(main(["queue", shared.name]), "tensorflow" in sys.modules)
