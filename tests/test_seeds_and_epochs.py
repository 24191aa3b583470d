"""Seeds, roles and epochs mean what they say."""

import functools
import json

import keras
import numpy as np
import pytest
from marks import everywhere, unwarned
from models import linear
from support import flat

import keras_sharedfeed as sf

pytestmark = unwarned


class Recorder(keras.Model):
    """It notes the first column of each batch, for training and for all else."""

    def __init__(self):
        super().__init__()
        vars(self)["seen"] = {"train": [], "test": []}
        self.compile(run_eagerly=True, jit_compile=False)
        self.built = True

    def call(self, x):
        return x

    def train_step(self, data):
        self.seen["train"] += np.asarray(data).reshape(len(data), -1)[:, 0].tolist()
        return {}

    def test_step(self, data):
        self.seen["test"] += np.asarray(data).reshape(len(data), -1)[:, 0].tolist()
        return {}


def test_a_parameter_with_a_default_gets_its_value_unless_it_is_bound(dataset):
    def transform(sample, epoch=7, rng=None):
        return epoch + 100 * (rng is None)

    def stream(rng=None, epoch=7):
        yield transform(0, epoch, rng)

    def passes(source, **options):
        data = dataset(source, 1, workers=0, **options)
        return flat(data) + flat(data)

    assert passes([0], transform=transform) == passes(stream) == [0, 1]
    bound = {"epoch": 5, "rng": None}
    assert passes([0], transform=functools.partial(transform, **bound)) == [105, 105]
    assert passes(functools.partial(stream, **bound)) == [105, 105]
