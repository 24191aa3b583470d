"""Producer programs fill a queue on the ps, and two workers train from it.

    sharedfeed launch --workers 2 --ps 1 examples/queue_on_ps.py

The chief starts the producers here to keep it to one command. They could run on any machine.
"""

import subprocess
import sys

import digits
import numpy as np
import tensorflow as tf

import keras_sharedfeed as sf

(images, labels), test = digits.load()


def produce(address):
    rng, batches = np.random.default_rng(), sf.SharedQueue.connect("digits", address)
    while True:
        rows = rng.choice(len(labels), 64)
        noise = rng.normal(0, 0.05, (64, 64)).astype("float32")
        try:
            batches.put((images[rows] + noise, labels[rows]))
        except sf.QueueFinished:
            return


def train():
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    address = resolver.cluster_spec().task_address("ps", 0)
    batches = sf.SharedQueue("digits", capacity=32, address=address)
    data = sf.SharedQueueDataset(batches)
    sf.serve(data)

    batches.size()  # the ps is up by now: this makes the queue there
    producers = [subprocess.Popen([sys.executable, __file__, address]) for _ in range(2)]
    strategy = tf.distribute.ParameterServerStrategy(resolver)
    with strategy.scope():
        model = digits.build_model()
    sf.distribute(model)
    monitor = sf.FeedMonitor("logs")
    model.fit(
        sf.shard(data, strategy), steps_per_epoch=100, epochs=5, callbacks=[monitor], verbose=2
    )
    batches.finish()
    for producer in producers:
        producer.wait()
    print(f"Test accuracy: {model.evaluate(*test, verbose=0)[1]:.1%}")


if len(sys.argv) > 1:
    produce(sys.argv[1])
else:
    train()
