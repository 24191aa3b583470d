"""Runs many cases as one of two workers, and reports their results and errors as JSON."""

import json
import os
import time

import keras
import numpy as np
import tensorflow as tf
from clusters import error_of, report
from mirrored import Worker
from models import classification, classifier, outcome
from rank_cases import clipped_gradients, dropout_masks, fit_with_callbacks, padded_sequences

import keras_sharedfeed as sf

x, y = classification()

# The cluster is given by a resolver, in place of TF_CONFIG.
config = json.loads(os.environ.pop("TF_CONFIG"))
given = tf.distribute.cluster_resolver.SimpleClusterResolver(
    tf.train.ClusterSpec(config["cluster"]), task_type="worker", task_id=config["task"]["index"]
)
worker = Worker(given)
me, strategy, model_of, part = worker.index, worker.strategy, worker.model_of, worker.part


def model_in_scope(build):
    with strategy.scope():
        return sf.distribute(build())


def uneven(shard):
    yield from zip(*(field[:30] if shard.index else field[30:] for field in (x, y)), strict=True)


def broken(sample):
    return sample if me == 0 else 1 / 0


model, streamed = model_of(), model_of()
normalised = model_of(keras.layers.BatchNormalization)
normalised.fit(part((x, y), workers=0), verbose=0)
streamed.fit(part(uneven, workers=1), epochs=2, verbose=0)
slow = lambda sample: time.sleep(0.05 * me) or sample
starved, failing = part((x, y), transform=slow, workers=1), part((x, y), transform=broken)
model_of().fit(starved, epochs=2, callbacks=[sf.FeedMonitor()], verbose=0)
name = os.getcwd()
shared = sf.SharedQueue.connect(name, timeout=200) if me else sf.SharedQueue(name)
if me == 0:
    for start in range(0, 63, 3):
        shared.put((np.zeros((3, 1), "float32"), np.arange(start, start + 3.0)))
    shared.finish()
with strategy.scope():
    zero = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    zero.compile("sgd", "mae")
queued = part(shared, 8)
stray = keras.metrics.SparseCategoricalAccuracy()
with strategy.scope():
    outside = sf.distribute(classifier())
    outside.compile(loss="sparse_categorical_crossentropy", metrics=[stray])
rows = tf.data.Dataset.from_tensor_slices((x, y))
noisy = lambda *fields: tuple(v + tf.random.normal(tf.shape(v), 0, 1e-7) for v in fields)
floats = rows.map(lambda x, y: (x, tf.cast(y, "float32")))
fit = lambda source: model_of().fit(part(source, workers=1), verbose=0)
stopped = model_of()


def mixed():
    yield from ((x[n], y[n]) for n in np.random.default_rng().permutation(101))


class Shuffled(keras.utils.PyDataset):
    order = np.random.default_rng().permutation(100).reshape(4, 25)
    __len__ = lambda self: 4
    __getitem__ = lambda self, index: (x[self.order[index]], y[self.order[index]])


# tf.data's own read-ahead may or may not begin the next shuffle, which uses up a seed.
exact = tf.data.Options()
exact.experimental_optimization.inject_prefetch = False
tutorial = sf.shard(rows.shuffle(101, seed=1).repeat().batch(20).with_options(exact), strategy)
checkpoint = fit_with_callbacks(reused := model_of(), tutorial, "shared")
fit_with_callbacks(reused, tutorial, f"disk{me}")
refused = lambda data: error_of(lambda: stopped.fit(data, verbose=0))
report(
    f"{me}.json",
    checkpoint=checkpoint,
    orders={
        "unseeded": refused(sf.shard(rows.shuffle(101).batch(50), strategy)),
        "seeded by worker": refused(part(rows.shuffle(101, seed=me + 1), 50)),
        "augmented": refused(part(floats.shuffle(101).map(noisy), 50)),
        "augmented, seeded by worker": refused(part(floats.shuffle(9, me + 1).map(noisy), 50)),
        "generator": refused(part(mixed, 50, workers=1)),
        "PyDataset": refused(part(Shuffled(), None, workers=0)),
    },
    steps_in_another_order=stopped.optimizer.iterations.numpy(),
    augmented=fit(floats.shuffle(101, seed=1).map(noisy)).model.optimizer.iterations.numpy(),
    padded=padded_sequences(lambda data: sf.shard(data, strategy), model_in_scope),
    clipped=clipped_gradients(lambda data: sf.shard(data, strategy), model_in_scope),
    masks=dropout_masks(lambda data: sf.shard(data, strategy), model_in_scope),
    whole=outcome(model, part((x, y)), class_weight={0: 2.0}),
    arrays=[model.evaluate(x, y, verbose=0), model.predict(x, verbose=0)],
    one_sample=outcome(model_of(), part((x[:1], y[:1]), workers=0)),
    normalised=[bool(np.isfinite(w).all()) for w in normalised.get_weights()],
    stream=[
        streamed.optimizer.iterations.numpy(),
        streamed.evaluate(part(uneven, workers=1), verbose=0),
        streamed.evaluate(x, y, verbose=0),
    ],
    queue=[sf.distribute(zero).fit(queued, verbose=0).history["loss"], queued.stats().samples],
    errors={
        "shard": error_of(lambda: model.fit(sf.SharedQueueDataset((x, y), 8))),
        "arrays": error_of(lambda: model.fit(x, y)),
        "distribute": error_of(lambda: model_of(distribute=False).fit(part((x, y)))),
        "scope": error_of(lambda: classifier().fit(part((x, y)))),
        "length": error_of(lambda: model.fit(part((x[me:], y[me:])))),
        "seed": error_of(lambda: model.fit(part((x, y), seed=me))),
        "size": error_of(lambda: model.fit(part((x, y), 8 + me))),
        "metric": error_of(lambda: outside.evaluate(part((x, y), workers=0), verbose=0)),
        "data": error_of(lambda: model.fit(failing, verbose=0)),
    },
)
