"""fit, evaluate and predict."""

import itertools

import keras
import numpy as np
import pytest
from marks import all_backends
from models import assert_same_weights, echo, edit_keras, linear, recorder
from support import regression, require, run_script, scalars

import keras_sharedfeed as sf

X, Y = regression()


def joined(batches):
    return list(itertools.chain.from_iterable(batches))


@pytest.mark.quick
@pytest.mark.parametrize(
    "options", [{}, {"steps_per_execution": 3}, {"jit_compile": True}, {"run_eagerly": True}]
)
def test_fit_equals_training_on_the_same_batches_as_arrays(dataset, options):
    ours, plain = linear(**options), linear()
    ours.fit(dataset((X, Y), 8, seed=3, workers=1), epochs=2, verbose=0)
    same = dataset((X, Y), 8, seed=3, shuffle=True, workers=0)
    for _ in range(2):
        x, y = map(np.concatenate, zip(*same, strict=True))
        plain.fit(x, y, batch_size=8, shuffle=False, verbose=0)
    assert int(ours.optimizer.iterations) == 14
    assert_same_weights(ours, plain)


def test_train_step_sees_each_sample_once_an_epoch_whatever_the_workers(dataset):
    runs = []
    for workers in (0, 1, 3):
        model, new_epoch, epochs = recorder()
        data = dataset((X, Y), 8, workers=workers)
        model.fit(data, validation_data=data, epochs=2, callbacks=[new_epoch], verbose=0)
        model.predict(data, verbose=0)
        model.fit(data, initial_epoch=2, epochs=3, callbacks=[new_epoch], verbose=0)
        runs.append(epochs)
    assert runs[0] == runs[1] == runs[2]
    passes = dataset(np.arange(50), 8, shuffle=True, workers=0)
    assert runs[0] == [[batch.tolist() for batch in passes] for _ in range(3)]


@pytest.mark.parametrize("steps_per_execution", [1, 4])
def test_steps_per_epoch_runs_on_through_passes(dataset, steps_per_execution):
    model, new_epoch, epochs = recorder(steps_per_execution=steps_per_execution)
    model.fit(
        dataset((X, Y), 10, workers=1),
        steps_per_epoch=3,
        epochs=5,
        callbacks=[new_epoch],
        verbose=0,
    )
    assert [len(epoch) for epoch in epochs] == [3] * 5
    samples = joined(joined(epochs))
    assert [sorted(samples[at : at + 50]) for at in (0, 50, 100)] == [list(range(50))] * 3


def test_validation_starts_from_the_top_each_time(dataset):
    model = linear(optimizer=keras.optimizers.SGD(0.0))
    history = model.fit(
        X,
        Y,
        batch_size=5,
        validation_data=dataset((X, Y), 8),
        validation_steps=2,
        epochs=3,
        verbose=0,
    )
    expected = model.evaluate(X[:16], Y[:16], verbose=0)
    assert history.history["val_loss"] == pytest.approx([expected] * 3)


@pytest.mark.quick
def test_evaluate_matches_arrays_and_leaves_the_position(dataset):
    model, data = linear(), dataset((X, Y), 8)
    state = data.get_state()
    assert model.evaluate(data, verbose=0) == pytest.approx(model.evaluate(X, Y, verbose=0))
    assert data.get_state() == state
    with pytest.warns(UserWarning, match="99 steps were asked for, but a pass has 7"):
        model.evaluate(data, steps=99, verbose=0)


@pytest.mark.quick
@pytest.mark.parametrize("steps_per_execution", [1, 3])
@pytest.mark.parametrize(
    "options", [{}, {"shuffle": True, "drop_remainder": True}, {"sampler": lambda rng: [[4, 2]]}]
)
def test_predict_is_in_order_with_nothing_missing(dataset, options, steps_per_execution):
    model = echo(steps_per_execution=steps_per_execution)
    np.testing.assert_array_equal(model.predict(dataset(X, 3, **options), verbose=0), X)


@pytest.mark.parametrize("one_hot", [False, True])
def test_class_weight_acts_as_it_does_on_arrays(dataset, one_hot):
    y = np.eye(2, dtype="float32")[np.arange(50) % 2] if one_hot else np.arange(50) % 2
    ours, plain = linear(), linear()
    options = {"class_weight": {1: 5.0}, "shuffle": False, "verbose": 0}
    ours.fit(dataset((X, y), 8, workers=1), **options)
    plain.fit(X, y, batch_size=8, **options)
    assert_same_weights(ours, plain)


def test_a_train_on_batch_loop(dataset):
    ours, plain = linear(), linear()
    for x, y in dataset((X, Y), 8):
        ours.train_on_batch(x, y)
    plain.fit(X, Y, batch_size=8, shuffle=False, verbose=0)
    assert_same_weights(ours, plain)


def test_an_evaluate_inside_a_callback_and_an_early_stop_disturb_nothing(dataset):
    model, new_epoch, epochs = recorder()
    data = dataset((X, Y), 10)

    def meddle(batch, logs):
        model.evaluate(data, verbose=0)
        model.stop_training = len(epochs) == 2 and batch == 1

    callbacks = [new_epoch, keras.callbacks.LambdaCallback(on_train_batch_end=meddle)]
    model.fit(data, epochs=5, callbacks=callbacks, verbose=0)
    model.fit(data, callbacks=[new_epoch], verbose=0)
    assert [len(epoch) for epoch in epochs] == [5, 2, 5]
    assert sorted(joined(epochs[0])) == sorted(joined(epochs[2])) == list(range(50))
    assert epochs[2][:2] != epochs[1]


def test_text_dicts_and_changing_shapes_train_with_few_traces(dataset):
    import tensorflow as tf

    traces = []

    class Mixed(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(1)

        def call(self, x):
            letters = tf.cast(tf.strings.length(x["text"]), "float32")
            return self.dense(tf.stack([letters, tf.reduce_sum(x["tokens"], 1)], 1) / 50)

        def train_step(self, data):
            traces.append(1)
            return super().train_step(data)

    samples = [({"text": "a" * n, "tokens": [1.0] * n}, n / 50) for n in range(1, 42)]
    model = Mixed()
    model.compile(keras.optimizers.SGD(0.1), "mse")
    losses = model.fit(dataset(samples, 2, pad_value=0), epochs=3, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    assert len(traces) <= 5


@pytest.mark.linux
@all_backends
def test_the_step_reads_the_shared_memory_itself(dataset):
    addresses = []

    class Locator(keras.Sequential):
        def train_step(self, *given):
            x = given[-1][0]
            addresses.append(np.asarray(memoryview(x) if hasattr(x, "ref") else x).ctypes.data)
            with open("/proc/self/maps") as maps:
                spans = [m.split()[0].split("-") for m in maps if "memfd:keras_sharedfeed" in m]
            assert any(int(a, 16) <= addresses[-1] < int(b, 16) for a, b in spans)
            return ({}, given[0]) if keras.backend.backend() == "jax" else {}

    model = Locator([keras.layers.Identity()])
    model.compile(run_eagerly=True)
    model.fit(dataset((X, Y), 1, capacity=2), verbose=0)
    assert len(addresses) == 50
    assert len(set(addresses)) <= 5


@pytest.mark.quick
@pytest.mark.parametrize(
    "arguments",
    [{"y": Y}, {"sample_weight": Y}, {"batch_size": 4}, {"validation_split": 0.2}],
    ids=lambda arguments: next(iter(arguments)),
)
def test_an_argument_that_cannot_apply_is_refused(dataset, arguments):
    with pytest.raises(ValueError, match=f"{next(iter(arguments))}.* cannot apply"):
        linear().fit(dataset((X, Y), 8), verbose=0, **arguments)


def test_batch_sizes_and_class_weights_that_cannot_apply_are_refused(dataset):
    data = dataset((X, Y), 8, workers=0)
    with pytest.raises(ValueError, match="validation_batch_size=4 cannot apply"):
        linear().fit(data, validation_data=data, validation_batch_size=4, verbose=0)
    with pytest.raises(ValueError, match="batch_size=4 cannot apply"):
        linear().predict(data, batch_size=4)
    with pytest.raises(ValueError, match=r"class_weight needs batches of \(x, y\)"):
        linear().fit(dataset((X, Y, Y), 8, workers=0), class_weight={0: 2.0}, verbose=0)


def test_the_seed_defaults_to_that_of_keras(dataset):
    def order(**options):
        return next(iter(dataset(np.arange(50), 50, shuffle=True, workers=0, **options))).tolist()

    keras.utils.set_random_seed(7)
    assert order(seed=None) == order(seed=7) != order(seed=0)


def test_a_keras_that_no_longer_resets_its_iterator_gives_an_error_not_wrong_training(
    dataset, monkeypatch
):
    edit_keras(monkeypatch, "fit", "epoch_iterator.reset()", "pass")
    model = linear()
    with pytest.raises(sf.FeedError, match=r"only have looked at.*tested with Keras 3\.12"):
        model.fit(dataset((X, Y), 8, workers=0), verbose=0)


@pytest.mark.backends("jax", "torch")
@pytest.mark.parametrize("steps", [1, 3])
def test_fit_evaluate_and_predict_equal_stock_keras_on_jax_and_torch(dataset, tmp_path, steps):
    data, ours, plain = (
        dataset((X, Y), 8, shuffle=False),
        linear(steps_per_execution=steps),
        linear(),
    )
    callbacks = [sf.FeedMonitor(tmp_path), sf.BackupAndRestore(tmp_path / "backup", 2)]
    history = ours.fit(data, validation_data=data, epochs=2, callbacks=callbacks, verbose=0)
    plain.fit(X, Y, batch_size=8, epochs=2, shuffle=False, verbose=0)
    assert_same_weights(ours, plain)
    np.testing.assert_allclose(history.history["val_loss"][-1], plain.evaluate(X, Y), 1e-5)
    np.testing.assert_allclose(ours.predict(data), plain.predict(X), atol=1e-5)
    assert scalars(tmp_path / "feed/train")["queue/fill"][-1][0] == 14
    assert keras.Sequential([keras.layers.Dense(2)]).predict(data).shape == (50, 2)


def test_the_backend_may_be_chosen_after_the_dataset_is_made(tmp_path):
    require("jax")
    script = "bridge/backend_chosen_late.py"
    assert "jax (50, 1)" in run_script(tmp_path, script, env={"KERAS_BACKEND": "none yet"})
