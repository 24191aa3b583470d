"""Trains as one of four ranks that hold two models between them, and reports as JSON."""

import os

from rank_setup import join_before_keras, set_up_keras

me = join_before_keras()

import numpy as np
from clusters import error_of, report
from keras.distribution import DeviceMesh, LayoutMap, ModelParallel, list_devices, set_distribution
from models import classification, classifier, outcome
from rank_cases import dataset, resumed, trained

import keras_sharedfeed as sf

set_up_keras()


def spread_over(*axes):
    layout = LayoutMap(DeviceMesh((2, 2), axes, list_devices()))
    layout[".*hidden/kernel"] = (None, "model")
    set_distribution(ModelParallel(layout_map=layout, batch_dim_name="batch"))


found, rows = {}, classification(67)
spread_over("model", "batch")
found["by_process"] = trained(classifier(), sf.shard(dataset(rows), index=me, count=4))
spread_over("batch", "model")
found["resumed"] = resumed(lambda: dataset(rows, 14, seed=None), "backup", 7, me == 3)
model = classifier()
found["unsharded"] = outcome(model, dataset(classification(65)), callbacks=[sf.FeedMonitor()])
kernel = model.get_layer("hidden").kernel.value
held = kernel.to_local() if hasattr(kernel, "to_local") else kernel.addressable_data(0)
found["held"] = list(held.shape)
noise = lambda sample: (sample[0] + np.float32(me), sample[1])
found["differ"] = error_of(lambda: model.fit(dataset(rows, transform=noise), verbose=0))
with sf.SharedQueue(f"{os.getcwd()}{me}") as queue:
    found["queue"] = error_of(lambda: model.fit(sf.SharedQueueDataset(queue)))
report(f"{me}.json", **found)
