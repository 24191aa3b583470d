"""Synchronous training: `sharedfeed launch --workers 2 examples/multi_worker.py`."""

import digits
import tensorflow as tf

import keras_sharedfeed as sf

strategy = tf.distribute.MultiWorkerMirroredStrategy()
with strategy.scope():
    model = digits.build_model()
sf.distribute(model)

train, test = (
    sf.shard(sf.SharedQueueDataset(part, batch_size=64), strategy) for part in digits.load()
)
model.fit(train, epochs=15, callbacks=[sf.FeedMonitor("logs")], verbose=2)
print(f"Test accuracy: {model.evaluate(test, verbose=0)[1]:.1%}")
