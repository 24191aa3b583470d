"""Asynchronous training: `sharedfeed launch --workers 2 --ps 1 examples/parameter_server.py`."""

import digits
import tensorflow as tf

import keras_sharedfeed as sf

train, test = (sf.SharedQueueDataset(part, batch_size=64) for part in digits.load())
sf.serve(train, test)  # only the chief goes on past this line

resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
strategy = tf.distribute.ParameterServerStrategy(resolver)
with strategy.scope():
    model = digits.build_model()
sf.distribute(model)

model.fit(sf.shard(train, strategy), epochs=25, callbacks=[sf.FeedMonitor("logs")], verbose=2)
print(f"Test accuracy: {model.evaluate(sf.shard(test, strategy), verbose=0)[1]:.1%}")
