"""Input wait, "auto", the estimated gain and the monitor's cost, on a simulated JAX device."""

import functools
import math
import os
import re
import tempfile
import time
import warnings

os.environ["KERAS_BACKEND"] = "jax"

import numpy as np
from harness.readings import last_points
from harness.rounds import alternate, row
from harness.simulated import Truth, slow_model

import keras_sharedfeed as sf

STEP, STEPS = 0.05, 100
BUILDS = 0.02, 0.04, 0.05, 0.055, 0.1, 0.22


def train(model, build, workers):
    """The last epoch's true idle share, its seconds, and what was logged for it."""
    source = np.ones((2000, 4), "float32"), np.ones(2000, "float32")
    pause = lambda batch: time.sleep(build) or batch  # noqa: E731
    data = sf.SharedQueueDataset(source, 2, batch_transform=pause, workers=workers)
    with data, tempfile.TemporaryDirectory() as logs:
        callbacks = [truth := Truth(), sf.FeedMonitor(logs, "epoch", verbose=0)]
        model.fit(data, steps_per_epoch=STEPS, epochs=2, callbacks=callbacks, verbose=0)
        return truth.idle[-1], truth.seconds[-1], last_points(logs)


def monitor_cost(rounds=5):
    """The host prepares a step while the device runs the one before, which can hide its work."""
    model, arrays = slow_model(0.005), (np.ones((800, 4), "float32"), np.ones(800, "float32"))

    def milliseconds(*callbacks):
        model.fit(*arrays, 2, epochs=2, callbacks=[truth := Truth(), *callbacks], verbose=0)
        return 1000 * truth.seconds[-1] / 400

    with tempfile.TemporaryDirectory() as logs:
        watched = functools.partial(milliseconds, sf.FeedMonitor(logs, verbose=0))
        times = alternate([watched, milliseconds], rounds)
    print("\n| | measured | reference | ratio |\n| --- | --: | --: | --: |")
    row("a step on arrays, with `FeedMonitor` and without", *times, "ms", 2)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*GPU")
    model = slow_model(STEP)
    print('| a batch | true idle | input wait | producers needed | "auto" | estimate | gain |')
    print("| --: | --: | --: | --: | --: | --: | --: |")
    for build in BUILDS:
        idle, seconds, logged = train(model, build, 1)
        producers = train(model, build, "auto")[2]["producers/count"]
        gains = "none | "
        if advice := re.search(r"workers=(\d+).* (\S+)x\.", logged["diagnosis"].decode()):
            gains = f"{advice[2]} | {seconds / train(model, build, int(advice[1]))[1]:.2f}"
        print(
            f"| {build * 1000:.0f} ms | {idle:.1%} | {logged['idle/input_wait_fraction']:.1%} "
            f"| {math.ceil(build / STEP)} | {producers:.0f} | {gains} |",
            flush=True,
        )
    monitor_cost()
