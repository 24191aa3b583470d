"""Augment on a Dask cluster: `python examples/dask_producers.py [tcp://scheduler:8786]`.

Without an address it starts a small cluster on this machine. That shows the code only.
"""

import sys

from dask.distributed import Client, LocalCluster

import keras_sharedfeed as sf


def add_noise(sample, rng):
    """Runs on the workers. It stands for work that is dear: decoding, simulating, rendering."""
    image, label = sample
    return image + rng.normal(0, 0.1, image.shape).astype("float32"), label


def train(client):
    import digits  # here, or each worker of a LocalCluster would import Keras with this script

    model, (train, test) = digits.build_model(), digits.load()
    with sf.SharedQueueDataset(train, 64, transform=add_noise, executor=client) as data:
        model.fit(data, epochs=10, callbacks=[sf.FeedMonitor("logs")], verbose=2)
    print(f"Test accuracy: {model.evaluate(*test, verbose=0)[1]:.1%}")


if __name__ == "__main__":
    if sys.argv[1:]:
        with Client(sys.argv[1]) as client:
            train(client)
    else:
        local = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
        with LocalCluster(n_workers=2, **local) as cluster, Client(cluster) as client:
            train(client)
