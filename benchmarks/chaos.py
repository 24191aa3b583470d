"""Kill a random producer 200 times during one `fit`, and compare its batches with a calm run's."""

import argparse
import contextlib
import random
import sys
import threading
import time
import warnings
import zlib

import keras
import numpy as np
import psutil

import keras_sharedfeed as sf


def augment(index, rng):
    time.sleep(0.001)
    return rng.random(2000, "float32"), np.float32(index)


def train(workers, enough):
    """The checksum of each batch that train_step saw, until `enough(dataset, steps)`."""
    sums = []

    class Witness(keras.Sequential):
        def train_step(self, data):
            sums.append(zlib.crc32(b"".join(field.numpy().tobytes() for field in data)))
            self.stop_training = enough(dataset, len(sums))
            return super().train_step(data)

    model = Witness([keras.Input((2000,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(1e-7), "mse", run_eagerly=True)
    with sf.SharedQueueDataset(range(1000), 32, transform=augment, workers=workers) as dataset:
        model.fit(dataset, epochs=10**6, verbose=0)
        return sums, model.get_weights()[0], dataset.stats().restarts


def kill_producers(kills):
    """None is killed twice, since the run ends only when as many have been replaced."""
    rng, killed = random.Random(0), set()
    while len(killed) < kills:
        time.sleep(rng.uniform(0.1, 0.3))
        with contextlib.suppress(psutil.Error, IndexError):
            # A child that has children is the server from which producers are forked.
            family = psutil.Process().children(recursive=True)
            victim = rng.choice([p for p in family if p not in killed and not p.children()])
            victim.kill()
            killed.add(victim)


def compare(kills):
    """Returns whether the disturbed run got the calm run's batches and weights."""
    warnings.filterwarnings("ignore", "A producer died")

    def disturb(dataset, steps):
        if steps == 1:  # Any sooner, it might kill a child that is no producer and never counts.
            threading.Thread(target=kill_producers, args=[kills], daemon=True).start()
        return dataset.stats().restarts >= kills

    keras.utils.set_random_seed(0)
    disturbed, weights, restarts = train(3, disturb)
    keras.utils.set_random_seed(0)
    calm, calm_weights, _ = train(4, lambda _, steps: steps == len(disturbed))

    differing = sum(ours != theirs for ours, theirs in zip(disturbed, calm, strict=True))
    same_weights = np.array_equal(weights, calm_weights)
    print(
        f"{restarts} producers killed; {differing} of {len(calm)} batches differ; "
        f"same weights: {same_weights}"
    )
    return same_weights and not differing


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    sys.exit(not compare(parser.parse_args().kills))
