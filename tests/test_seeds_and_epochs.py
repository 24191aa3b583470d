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


@everywhere
@pytest.mark.parametrize("drawn_from", ["rng", "numpy.random", "a held generator"])
def test_validation_does_not_draw_the_training_data(dataset, drawn_from, options):
    held = np.random.default_rng(0)

    def stream(rng):
        yield from {"rng": rng, "numpy.random": np.random}.get(drawn_from, held).random(4)

    options = {"workers": 1} if options == {"workers": 2} else options
    train, validation = (dataset(stream, 2, seed=0, **options) for _ in range(2))
    (model := Recorder()).fit(train, validation_data=validation, epochs=2, verbose=0)
    assert len(set(model.seen["train"])) == len(model.seen["test"]) == 8
    assert not set(model.seen["train"]) & set(model.seen["test"])


@everywhere
def test_evaluate_repeats_its_draws_and_predict_makes_new_ones(dataset, options):
    data = dataset(range(4), 2, transform=lambda _, rng: rng.random(1), seed=0, **options)
    model = Recorder()
    predicted = [model.predict(data, verbose=0).ravel().tolist() for _ in range(2)]
    for _ in range(2):
        model.evaluate(data, verbose=0)
    assert model.seen["test"][:4] == model.seen["test"][4:]
    assert len({*predicted[0], *predicted[1], *model.seen["test"]}) == 12
