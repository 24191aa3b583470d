"""Trains as a worker with a backup. At the given step, worker 1 waits for a file named "go"."""

import os
import sys
import time

import keras
import numpy as np
from clusters import report
from mirrored import Worker
from models import classification

import keras_sharedfeed as sf

x, y = classification()
worker = Worker()
me = worker.index


def pause(batch, logs):
    if me == 1 and model.optimizer.iterations.numpy() == int(sys.argv[1]):
        open("paused", "w").close()
        while not os.path.exists("go"):
            time.sleep(0.01)


model = worker.model_of()
pauser = keras.callbacks.LambdaCallback(on_train_batch_begin=pause)
callbacks = [pauser, sf.BackupAndRestore(f"backup{me}")]
data = worker.part((x, y), workers=1)
history = model.fit(data, epochs=2, callbacks=callbacks, verbose=0).history
weights = np.concatenate([weight.ravel() for weight in model.get_weights()])
report(f"{me}.json", weights=weights, loss=history["loss"])
