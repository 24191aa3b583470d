"""Seeds, roles and epochs mean what they say."""

import contextlib
import functools
import json
import re

import keras
import numpy as np
import pytest
from marks import everywhere, unwarned
from models import linear
from support import flat

import keras_sharedfeed as sf

pytestmark = [pytest.mark.quick, unwarned]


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


def noisy(dataset, **options):
    transform = lambda n, rng: 1000 * n + rng.integers(1000)  # noqa: E731
    options = {"workers": 0, "seed": None, **options}
    return dataset(range(40), 4, transform=transform, shuffle=True, **options)


def test_datasets_with_no_seed_differ_unless_numpy_is_seeded_alike(dataset):
    def run(seed):
        np.random.seed(seed)
        return flat(noisy(dataset))

    assert run(0) == run(0) != run(1)
    assert run(None) != run(None)


def test_splits_and_shards_agree_with_no_seed(dataset):
    sides = [flat(dataset(range(40), 4, seed=None, workers=0).split(0.5)[side]) for side in (0, 1)]
    shards = [flat(sf.shard(noisy(dataset), index=index, count=2)) for index in (0, 1)]
    assert sorted(sides[0] + sides[1]) == list(range(40))
    assert sorted(value // 1000 for value in shards[0] + shards[1]) == list(range(40))


@everywhere
@pytest.mark.parametrize("is_stream", [False, True])
def test_a_state_brings_its_seed_to_a_dataset_that_has_none(dataset, options, is_stream):
    def make():
        if is_stream:
            single = {"workers": 1} if options == {"workers": 2} else options
            return dataset(lambda rng: iter(rng.permutation(40)), 4, seed=None, **single)
        return noisy(dataset, **options)

    batches, other = iter(saver := make()), make()
    next(batches), next(iter(other))
    other.set_state(json.loads(json.dumps(saver.get_state())))
    with pytest.warns(sf.FeedWarning) if is_stream else contextlib.nullcontext():
        assert flat(other) == flat(batches)


def test_shards_take_the_seed_of_a_state_and_a_chosen_seed_refuses_another(dataset):
    next(batches := iter(saver := noisy(dataset)))
    shards = [sf.shard(noisy(dataset), index=index, count=2) for index in (0, 1)]
    for shard in shards:
        shard.set_state(saver.get_state())
    with pytest.raises(ValueError, match="its seed is"):
        noisy(dataset, seed=2**40).set_state(saver.get_state())
    assert sorted(flat(shards[0]) + flat(shards[1])) == sorted(flat(batches))


def by_epoch(dataset, **options):
    return dataset(range(6), 2, transform=lambda n, epoch: 10.0 * epoch + n, seed=0, **options)


@everywhere
@pytest.mark.parametrize("steps", [None, 2])
def test_a_fit_from_an_initial_epoch_gets_what_one_long_fit_gets(dataset, steps, options):
    whole, late, common = Recorder(), Recorder(), {"epochs": 4, "steps_per_epoch": steps}
    whole.fit(by_epoch(dataset, workers=0), **common, verbose=0)
    late.fit(by_epoch(dataset, **options), initial_epoch=2, **common, verbose=0)
    assert late.seen["train"] == whole.seen["train"][len(whole.seen["train"]) // 2 :]


def test_a_new_model_begins_at_pass_0_and_the_same_one_goes_on(dataset):
    data, first, second = by_epoch(dataset, workers=0), Recorder(), Recorder()
    next(iter(data))
    for model in (first, first, second):
        model.fit(data, verbose=0)
    assert sorted(first.seen["train"]) == [*range(6), *range(10, 16)]
    assert second.seen["train"] == first.seen["train"][:6]


def test_a_state_comes_before_the_initial_epoch(dataset):
    data = by_epoch(dataset, workers=0)
    data.set_state({**data.get_state(), "pass": 5})
    (model := Recorder()).fit(data, initial_epoch=1, epochs=2, verbose=0)
    assert sorted(model.seen["train"]) == list(range(50, 56))


def test_a_run_that_keras_restores_goes_on_at_its_epoch(dataset, tmp_path):
    def fit(epochs):
        pair = lambda n, epoch: seen.append(epoch) or (np.ones(4, "f"), np.ones(1, "f"))  # noqa: E731
        backup, seen = keras.callbacks.BackupAndRestore(tmp_path, delete_checkpoint=False), []
        data = dataset(range(1), 1, transform=pair, workers=0)
        linear().fit(data, epochs=epochs, callbacks=[backup], verbose=0)
        return seen

    assert fit(2) == [0, 1]
    assert fit(4)[-2:] == [2, 3]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_py_dataset_gets_on_epoch_end_before_the_first_epoch_as_in_stock_fit(dataset, workers):
    class Counting(keras.utils.PyDataset):
        num_batches, ends = 2, 0

        def __getitem__(self, index):
            return np.full((1, 1), self.ends, "f")

        def on_epoch_end(self):
            self.ends += 1

    stock, wrapped = Recorder(), Recorder()
    stock.fit(Counting(), epochs=2, verbose=0)
    wrapped.fit(dataset(Counting(), workers=workers), epochs=2, verbose=0)
    assert wrapped.seen["train"] == stock.seen["train"] == [1, 1, 2, 2]


@everywhere
def test_a_sampler_that_fails_for_the_second_pass_still_gives_the_first(dataset, options):
    data = dataset(range(4), sampler=lambda rng, epoch: [[0], [1 // (1 - epoch)]], **options)
    assert flat(data) == [0, 1]
    with pytest.raises(ZeroDivisionError):
        flat(data)


def test_the_remedy_for_validation_split_holds_out_the_rows_that_keras_would(dataset):
    x = np.arange(25, dtype="f")[:, None]
    (stock := Recorder()).fit(x, validation_split=0.1, shuffle=False, verbose=0)
    data = dataset(x, 4, workers=0)
    with pytest.raises(ValueError, match="validation_split") as refusal:
        Recorder().fit(data, validation_split=0.1, verbose=0)
    remedy = re.findall(r"dataset\.subset\(.*?\)\)", str(refusal.value))
    parts = [flat(eval(code, {"dataset": data})) for code in remedy]
    assert parts == [stock.seen["train"], stock.seen["test"]]
