"""Trains on a parameter-server cluster in this process, and resumes with Keras's own backup."""

import keras
import tensorflow as tf

import keras_sharedfeed as sf
from keras_sharedfeed.system.sockets import free_ports

addresses = [f"127.0.0.1:{port}" for port in free_ports(4)]
spec = tf.train.ClusterSpec({"worker": addresses[:2], "ps": addresses[2:]})
config = tf.compat.v1.ConfigProto(inter_op_parallelism_threads=3)
tasks = [(job, index) for job in spec.jobs for index in range(2)]
servers = [tf.distribute.Server(spec, *task, config=config) for task in tasks]
resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(spec, rpc_layer="grpc")
cut = tf.distribute.experimental.partitioners.MinSizePartitioner(64, max_shards=2)
strategy = tf.distribute.ParameterServerStrategy(resolver, variable_partitioner=cut)
rows = tf.random.uniform((10, 8))
data = tf.data.Dataset.from_tensor_slices((rows, rows)).shuffle(10).repeat().batch(16)
sf.serve(data)
with strategy.scope():
    model = keras.Sequential([keras.layers.Dense(8)])
    model.compile("sgd", "mse", steps_per_execution=2)
sf.distribute(model)
callbacks = [
    keras.callbacks.TensorBoard("logs"),
    keras.callbacks.ModelCheckpoint("model.keras"),
    keras.callbacks.BackupAndRestore("backup"),
]
part = sf.shard(data, strategy)
stop = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: 1 / (1 - epoch))
try:
    model.fit(part, epochs=3, steps_per_epoch=4, callbacks=[*callbacks, stop], verbose=0)
except ZeroDivisionError:
    resumed = model.fit(part, epochs=3, steps_per_epoch=4, callbacks=callbacks, verbose=0)
print(resumed.epoch, int(model.optimizer.iterations), len(model.weights[0].value.variables))
