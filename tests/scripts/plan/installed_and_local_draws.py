"""Compares the draws of an installed module with those of its copy beside this script."""

import installed
import local

import keras_sharedfeed as sf


def runs(m, workers):
    transforms = [m.function, m.Attribute(), m.Static(), m.Slotted()]
    for transform in [*transforms, lambda i: m.function(i), lambda i: m.RNG.random()]:
        options = {"transform": transform, "seed": 0, "workers": workers}
        with sf.SharedQueueDataset(range(32), 2, **options) as d:
            yield [draw for _ in "ab" for batch in d for draw in batch.tolist()]


several = [*runs(installed, 3)]
alike = several == [*runs(installed, 0)] == [*runs(local, 0)]
print([len(set(run)) for run in several], alike)
