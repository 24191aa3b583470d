"""Runs one task of a parameter-server cluster. The chief trains many cases and reports as JSON.

At the end it trains on while the test kills a worker and starts it again.
"""

import json
import os
import resource
import time

import keras
import numpy as np
import tensorflow as tf
from clusters import error_of, report
from models import classification, classifier
from partitioned import WORDS, embedder

import keras_sharedfeed as sf

me = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
x, y = classification()


def numbered(pause):
    # Each sample is its own number, and then the worker that built it.
    def build(index):
        time.sleep(pause)
        return np.array([index, me], "float32"), np.float32(0)

    return sf.SharedQueueDataset(range(101), 4, transform=build, workers=1)


class Counting(keras.Sequential):
    def __init__(self):
        super().__init__([keras.Input((2,)), keras.layers.Dense(1)])
        self.seen = tf.Variable(tf.zeros((101, 2)), trainable=False)
        self.compile(keras.optimizers.SGD(0.0), "mse")

    def train_step(self, data):
        ones = tf.ones(tf.shape(data[0])[:1])
        self.seen.assign_add(tf.scatter_nd(tf.cast(data[0], tf.int32), ones, (101, 2)))
        return super().train_step(data)


def connect():
    # Only the embedder has variables of these lengths.
    cut = lambda shape, dtype: [3 if shape[0] in (7, 77) else 1, *[1] * (shape.rank - 1)]
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    return tf.distribute.ParameterServerStrategy(resolver, variable_partitioner=cut)


def build(make):
    with strategy.scope():
        return sf.distribute(make())


def count_epochs(model, data, epochs, *callbacks, **options):
    totals = [model.seen.numpy()]
    look = lambda *_: totals.append(model.seen.numpy())
    note = keras.callbacks.LambdaCallback(on_epoch_end=look)
    model.fit(data, epochs=epochs, callbacks=[note, *callbacks], verbose=0, **options)
    return np.diff(totals, axis=0)


logical = [tf.config.LogicalDeviceConfiguration()] * (me + 1)
tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], logical)
if me:
    tf.config.threading.set_inter_op_parallelism_threads(1)


def samples(start=0, step=1):
    return ((np.array([i, me], "float32"), 0.0) for i in range(start, 101, step))


datasets = {
    "even": numbered(0.002),
    "uneven": numbered(0.1 if me else 0.02),
    "labelled": sf.SharedQueueDataset((x, y), 8, workers=1),
    "stream": sf.SharedQueueDataset(lambda shard: samples(*shard), 4, workers=1),
    "starved": sf.SharedQueueDataset(
        lambda shard: (time.sleep(0.04 * me) or sample for sample in samples(*shard)),
        4,
        workers=1,
        capacity=1,  # Batches that were built during one slow step would hide the wait.
        name="starved",
    ),
    "skipped": sf.SharedQueueDataset(samples, 4),
    "broken": sf.SharedQueueDataset((x, y), 4, transform=lambda sample: {}["key"], workers=1),
    "words": sf.SharedQueueDataset(WORDS, 26, workers=0),
    "huge": sf.SharedQueueDataset(
        range(10**9), 1, transform=lambda i: (x[i % 101], y[i % 101]), shuffle=True, workers=0
    ),
}
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
sf.serve(*datasets.values())
strategy = connect()
parts = {name: sf.shard(data, strategy) for name, data in datasets.items()}
counter, frozen, model = build(Counting), build(classifier), build(classifier)
labelled = parts["labelled"]
even, iterations = count_epochs(counter, parts["even"], 3), int(counter.optimizer.iterations)
count_epochs(counter, parts["starved"], 2, sf.FeedMonitor())
frozen.optimizer.learning_rate = 0.0
callbacks = [
    keras.callbacks.ModelCheckpoint("best.keras"),
    keras.callbacks.LearningRateScheduler(lambda epoch: 0.02),
    keras.callbacks.EarlyStopping("val_loss", min_delta=100, patience=2),
    sf.BackupAndRestore("backup", 10),
]
learning = model.fit(labelled, validation_data=labelled, epochs=9, callbacks=callbacks)
before = peak()
model.fit(parts["huge"], steps_per_epoch=3, epochs=2, verbose=0)
growth = peak() - before
cut = build(embedder)
cut.fit(parts["words"], epochs=3, verbose=0)
cut.save("cut.keras")
report(
    "chief.json",
    growth=growth,
    devices=[device.name for device in tf.config.list_logical_devices("CPU")],
    shards=[len(getattr(v.value, "variables", [v])) for v in cut.optimizer.variables],
    even=even,
    iterations=iterations,
    uneven=count_epochs(counter, parts["uneven"], 2, sf.FeedMonitor()),
    steps=count_epochs(counter, parts["even"], 4, steps_per_epoch=13),
    stream=count_epochs(counter, parts["stream"], 2),
    skipped=count_epochs(counter, parts["skipped"], 2),
    frozen=frozen.fit(labelled, validation_data=labelled, epochs=2, verbose=0).history,
    evaluate=[frozen.evaluate(labelled, verbose=0), frozen.evaluate(x, y, verbose=0)],
    predict=[frozen.predict(labelled, verbose=0), frozen.predict(x, verbose=0)],
    learning=learning.history,
    chief_producers=sum(part.stats().producers for part in parts.values()),
    errors={
        "serve": error_of(lambda: sf.shard(sf.SharedQueueDataset((x, y), 4), strategy)),
        "shard": error_of(lambda: model.fit(datasets["labelled"])),
        "data": error_of(lambda: model.fit(parts["broken"], verbose=0)),
    },
)
part, marks = parts["even"], []


def watch(epoch, logs):
    marks.append(counter.seen.numpy()[:, 1].sum())
    if os.path.exists("alone"):
        counter.stop_training = marks[-1] > marks[-2]
    elif len(marks) > 1 and marks[-1] == marks[-2]:
        open("alone", "w").close()
    open("running", "w").close()


counts = count_epochs(counter, part, 2000, keras.callbacks.LambdaCallback(on_epoch_end=watch))
report("killed.json", counts=counts, repeated=part.stats().repeated)
