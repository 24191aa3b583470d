"""Trains on four JAX devices of one process, with data and then with model parallelism."""

from clusters import report
from keras import distribution
from models import classification, classifier, outcome
from rank_cases import dataset

mesh = distribution.DeviceMesh((2, 2), ["batch", "model"], distribution.list_devices())
layout = distribution.LayoutMap(mesh)
layout[".*hidden/kernel"] = (None, "model")
ways = distribution.DataParallel(), distribution.ModelParallel(layout_map=layout)
for number, way in enumerate(ways):
    with way.scope():
        report(f"{number}.json", **outcome(classifier(), dataset(classification(65))))
