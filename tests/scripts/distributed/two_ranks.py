"""Runs many cases as one of two ranks, and reports their results and errors as JSON."""

import functools
import time
import warnings

from rank_setup import join_before_keras, set_up_keras

me = join_before_keras()

import keras
import numpy as np
from clusters import error_of, report
from models import classification, outcome, weights_of
from rank_cases import (
    CASES,
    as_it_is,
    dataset,
    dropout_masks,
    fit_with_callbacks,
    one_row_left,
    reset_classifier,
    resumed,
    short_last_batch,
)

import keras_sharedfeed as sf

set_up_keras()
keras.distribution.set_distribution(way := keras.distribution.DataParallel())
x, y = classification(65)
found = {case.__name__: case(as_it_is) for case in CASES}
found["masks"] = dropout_masks(as_it_is)
found["sharded"] = [short_last_batch(sf.shard), one_row_left(lambda d: sf.shard(d, way))]


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 5

    def __getitem__(self, index):
        return x[16 * index : 16 * index + 16], y[16 * index : 16 * index + 16]


found["py_dataset"] = outcome(reset_classifier(), dataset(Batches(), None, shuffle=False))

model = reset_classifier()
keras.utils.set_random_seed(7 + me)
model.fit(data := dataset((x, y), seed=None), epochs=2, verbose=0)
found["keras_seed"] = weights_of(model)
found["dataset"] = [data.get_state()["pass"], data.stats().samples]
found["dataset"].append(sum(len(labels) for _, labels in data))
keras.utils.set_random_seed(0)

found["checkpoint"] = fit_with_callbacks(reset_classifier(), dataset((x, y)), "shared")
found["resumed"] = resumed(lambda: dataset((x, y), 14, seed=None), "backup", 7, me == 1)

first, second = (dataset(Batches(), None, shuffle=False) for _ in range(2))
(model := reset_classifier()).fit(first, steps_per_epoch=1, verbose=0)
second.set_state(first.get_state())
model.fit(second, steps_per_epoch=5, verbose=0)
found["state"] = weights_of(model)

slow = lambda sample: time.sleep(0.05 * me) or sample
starved = dataset((x[:64], y[:64]), 8, transform=slow)
reset_classifier().fit(starved, callbacks=[sf.FeedMonitor()], verbose=0)

cut = lambda samples: (np.stack([s[0][: 4 - me] for s in samples]), y[: len(samples)])
fit = functools.partial(model.fit, verbose=0)
found["errors"] = {
    "length": error_of(lambda: fit(dataset((x[me:], y[me:])))),
    "samples": error_of(lambda: fit(dataset((x[:64][me::2], y[:64][me::2])))),
    "seed": error_of(lambda: fit(dataset((x, y), seed=me))),
    "count": error_of(lambda: fit(sf.shard(dataset((x, y)), index=me, count=5))),
    "data": error_of(lambda: fit(dataset((x, y), transform=lambda s: 1 / (1 - me) and s))),
    "shapes": keras.backend.backend() == "jax"
    and error_of(lambda: fit(dataset((x, y), collate=cut))),
}

way.auto_shard_dataset = False
own = np.arange(65) % 32 // 16 == me
found["own"] = outcome(reset_classifier(), dataset((x[own], y[own]), 16, shuffle=False))
shorter = lambda: dataset((x[: 65 - 45 * me], y[: 65 - 45 * me]), 14)
found["own_resumed"] = [resumed(shorter, "backup", at, me == 1, reset_classifier) for at in (7, -1)]
way.auto_shard_dataset = True

from keras_sharedfeed.distributed.ranks import feed


def staging(call, ranks, stock=feed._backend):
    peers, device = stock(call, ranks)
    device.stages = lambda batch: True
    return peers, device


feed._backend = staging
with warnings.catch_warnings(action="error", category=sf.FeedWarning):
    found["staged"] = short_last_batch(as_it_is)
if keras.backend.backend() == "torch":
    import torch

    sampler = torch.utils.data.DistributedSampler(x[:64], shuffle=False)
    sampled = dataset((x, y), 16, sampler=sampler)
    found["sampler"] = outcome(reset_classifier(), sampled)["weights"]
    keras.distribution.set_distribution(None)
    found["no_distribution"] = one_row_left(sf.shard)
report(f"{me}.json", **found)
