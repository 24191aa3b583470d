"""Trains on two devices of one process, and checks that a trained model can be collected."""

import gc
import weakref

import tensorflow as tf
from clusters import report
from mirrored import use_two_devices
from models import classification, classifier, outcome

import keras_sharedfeed as sf

x, y = classification()
use_two_devices()
with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
    model = classifier()
model.steps_per_execution = 2
report("0.json", **outcome(model, sf.SharedQueueDataset((x, y), 5, seed=0)))
model.steps_per_execution = 1
model.fit(x, y, verbose=0)  # Keras's own way still works
with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
    model = classifier()
model.fit(sf.SharedQueueDataset((x, y), 50, workers=0), verbose=0)
model = weakref.ref(model)
gc.collect()
assert model() is None, "the traced step keeps its model alive"
