"""Trains with a backup, and prints the weights, the steps of each epoch and a metric as JSON.

At step `at` it is killed, is killed during the next save, or pauses until a line of input comes.
"""

import json
import os
import signal
import sys

import keras
from support import regression

import keras_sharedfeed as sf

backup, workers, save_freq, fault, at = sys.argv[1:]
keras.utils.set_random_seed(1)
layers = [keras.layers.Dense(8), keras.layers.Dropout(0.5), keras.layers.Dense(1)]
model = keras.Sequential([keras.Input((4,)), *layers])
model.compile("adam", "mse", metrics=["mae"])
noisy = lambda sample, rng: (sample[0] + rng.normal(size=4).astype("f4"), sample[1])
data = sf.SharedQueueDataset(regression(), 8, transform=noisy, workers=int(workers))
steps = []


class Fault(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        steps.append(0)

    def on_train_batch_begin(self, batch, logs=None):
        steps[-1] += 1
        if int(self.model.optimizer.iterations) == int(at):
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            elif fault == "kill in save":
                os.fsync = lambda fd: os.kill(os.getpid(), signal.SIGKILL)
            else:
                print("now", flush=True)
                sys.stdin.readline()


saver = sf.BackupAndRestore(backup, int(save_freq) or "epoch")
history = model.fit(data, epochs=4, callbacks=[Fault(), saver], verbose=0).history
weights = [w.tolist() for w in model.get_weights()]
print(json.dumps({"weights": weights, "steps": steps, "mae": history["mae"]}))
