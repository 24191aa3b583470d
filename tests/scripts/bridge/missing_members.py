"""Prints the names in `compat.MEMBERS` that real objects lack.

The argument is "mirrored", or the jobs of a parameter-server cluster as JSON.
"""

import json
import sys

import keras
import tensorflow as tf

from keras_sharedfeed.bridge import compat


def strategies():
    if sys.argv[1] == "mirrored":
        yield "MultiWorkerMirroredStrategy", tf.distribute.MultiWorkerMirroredStrategy()
        return
    cluster = tf.train.ClusterSpec(json.loads(sys.argv[1]))
    servers = [tf.distribute.Server(cluster, job, 0) for job in cluster.jobs]  # noqa: F841
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(cluster)
    yield "ParameterServerStrategy", tf.distribute.ParameterServerStrategy(resolver)


def missing(owners):
    for kind, owner in owners.items():
        names = compat.MEMBERS.get(kind, [])
        print(json.dumps([kind, [name for name in names if not hasattr(owner, name)]]))


for name, strategy in strategies():
    missing({name: strategy, f"{name}.extended": strategy.extended})
(model := keras.Sequential()).compile(loss="mse", metrics=["mae"])
missing(
    {
        "Model": model,
        "Layer": model,
        "CompileMetrics": model._compile_metrics,
        "BatchNormalization": keras.layers.BatchNormalization(),
        "Metric": keras.metrics.Mean(),
        "Optimizer": keras.optimizers.SGD(),
        "Variable": tf.Variable(0),
        "context()": compat.find("context")(),
        "_py_funcs": compat.find("_py_funcs"),
        "_TRANSPILER": compat.find("_TRANSPILER"),
        "_TRANSPILER._cache": compat.find("_TRANSPILER")._cache,
        "Dataset": (mapped := tf.data.Dataset.range(1).map(abs)),
        "Dataset._functions()": mapped._functions()[0],
        "Graph": mapped._functions()[0].function.graph,
        "Dataset.shuffle()": mapped.shuffle(1),
        "v1.Dataset": tf.compat.v1.data.Dataset.range(1),
    }
)
