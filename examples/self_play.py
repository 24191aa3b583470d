"""Self-play: player programs fill a queue, and games that have gone stale are dropped.

The game is Nim: take one to three of the counters, and whoever takes the last one wins. The model
learns who wins from each position, and the players move by its latest opinion.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import keras_sharedfeed as sf

COUNTERS = 13


def play(name, opinion_file):
    """A player. It imports no TensorFlow."""
    rng, games = np.random.default_rng(), sf.SharedQueue.connect(name)
    while True:
        wins = np.load(opinion_file)  # by counters left: the chance of the player to move
        positions, outcomes = [], []
        while len(positions) < 64:
            left, game = rng.integers(1, COUNTERS + 1), []
            while left:
                game.append(left)
                options = np.arange(max(0, left - 3), left)
                left = (
                    rng.choice(options) if rng.random() < 0.1 else options[wins[options].argmin()]
                )
            positions += game
            outcomes += [(len(game) - move) % 2 for move in range(len(game))]
        try:
            games.put((np.array(positions[:64]), np.array(outcomes[:64], "float32")))
        except sf.QueueFinished:
            return


def train(opinion_file):
    import keras

    layers = [keras.layers.Embedding(COUNTERS + 1, 1), keras.layers.Activation("sigmoid")]
    model = keras.Sequential([keras.Input((), dtype="int64"), *layers])
    model.compile(keras.optimizers.Adam(0.05), "binary_crossentropy")

    def publish(*_):
        wins = model.predict_on_batch(np.arange(COUNTERS + 1))[:, 0] * (np.arange(COUNTERS + 1) > 0)
        np.save(opinion_file.with_name("new.npy"), wins)
        opinion_file.with_name("new.npy").replace(opinion_file)

    publish()
    with sf.SharedQueue(f"nim-{os.getpid()}", capacity=64) as games:
        players = [
            subprocess.Popen([sys.executable, __file__, games.name, opinion_file]) for _ in range(2)
        ]
        data = sf.SharedQueueDataset(games, max_age=0.1)
        callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=publish), sf.FeedMonitor("logs")]
        model.fit(data, steps_per_epoch=50, epochs=15, callbacks=callbacks, verbose=0)
        games.finish()
        for player in players:
            player.wait()
        while games.size():
            games.get()
    losing = np.flatnonzero(np.load(opinion_file) < 0.5).tolist()
    print(f"Losing positions: {losing} (in theory, the multiples of 4)")
    print(f"Dropped {data.stats().dropped} stale batches. See: tensorboard --logdir logs")


if len(sys.argv) > 1:
    play(*sys.argv[1:])
else:
    with tempfile.TemporaryDirectory() as folder:
        train(Path(folder, "opinion.npy"))
