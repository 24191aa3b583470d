"""Starts a strategy and sleeps. The second worker first waits for the file that is named."""

import json
import os
import sys
import time

import tensorflow as tf

if json.loads(os.environ["TF_CONFIG"])["task"]["index"]:
    while not os.path.exists(sys.argv[1]):
        time.sleep(0.05)
print("at the strategy")
tf.distribute.MultiWorkerMirroredStrategy()
print("up")
time.sleep(600)
