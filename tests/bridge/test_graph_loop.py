"""`steps_per_execution` on TensorFlow: one call for many steps, and the results of single ones."""

import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from models import (
    assert_same_outcome,
    assert_same_weights,
    classification,
    classifier,
    linear,
    outcome,
)
from support import regression

import keras_sharedfeed as sf

X, Y = regression(50)


def in_groups(model, steps=4):
    model.steps_per_execution = steps
    return model


@pytest.fixture
def calls(monkeypatch):
    """Of graphs, from Python."""
    made, kind = [], type(tf.function(lambda: 0).get_concrete_function())
    stock = kind._call_flat

    def call(self, *args, **kwargs):
        made.extend([self] * tf.executing_eagerly())
        return stock(self, *args, **kwargs)

    monkeypatch.setattr(kind, "_call_flat", call)
    return made


@pytest.mark.parametrize("jit_compile", [False, True])
def test_an_execution_is_one_call_and_trains_as_stock_keras_does(dataset, calls, jit_compile):
    model, stock = (linear(steps_per_execution=8, jit_compile=jit_compile) for _ in range(2))
    data = dataset((X, Y), 3, workers=0)
    model.fit(data, shuffle=False, verbose=0)
    calls.clear()
    ours = model.fit(data, shuffle=False, verbose=0).history
    assert (len(calls), len(set(calls))) == (3, 1)  # for 8, 8 and 1 steps
    theirs = stock.fit(X, Y, batch_size=3, epochs=2, shuffle=False, verbose=0).history
    assert ours["loss"] == pytest.approx(theirs["loss"][1:])
    assert_same_weights(model, stock)


def test_validation_class_weights_and_prediction_are_as_with_single_steps(dataset):
    def run(model):
        data = dataset(classification(), 8, seed=0, workers=0)
        return outcome(model, data, class_weight={0: 2.0, 1: 0.5})

    assert_same_outcome(run(in_groups(classifier())), run(classifier()))


def test_batches_of_any_length_and_size_may_follow_each_other(dataset):
    lengths = [1, 2, 3, 300_000, 2, 2, 5, 1, 300_000, 4]
    batches = [(np.full((1, n, 1), i, "float32"), np.ones(1)) for i, n in enumerate(lengths)]

    def trained(steps):
        dense = keras.layers.Dense(1, kernel_initializer="ones")
        model = keras.Sequential([keras.layers.GlobalAveragePooling1D(), dense])
        model.compile("sgd", "mse", steps_per_execution=steps)
        model.fit(dataset(lambda: iter(batches), workers=0), verbose=0)
        return model

    assert_same_weights(trained(4), trained(1))


@pytest.mark.parametrize("from_tf_data", [False, True])
def test_text_dicts_and_scalars_reach_the_step(dataset, from_tf_data):
    seen = []

    class Reader(keras.Model):
        def call(self, x):
            return x

        def train_step(self, data):
            note = lambda *values: seen.append([np.asarray(v).tolist() for v in values])  # noqa: E731
            tf.numpy_function(note, [data["words"], data["tag"], data["flag"]], [])
            return {"lengths": tf.strings.length(data["words"]), "constant": 1.0}

    def batches():
        for n in range(1, 6):
            yield {"words": np.array(["a" * n] * n), "tag": np.int32(n), "flag": np.array([n > 2])}

    specs = {"words": ((None,), tf.string), "tag": ((), tf.int32), "flag": ((1,), tf.bool)}
    signature = {name: tf.TensorSpec(*spec) for name, spec in specs.items()}
    pipeline = tf.data.Dataset.from_generator(batches, output_signature=signature)
    (model := Reader()).compile(steps_per_execution=3)
    history = model.fit(dataset(pipeline if from_tf_data else batches), verbose=0).history
    assert seen == [[[b"a" * n] * n, n, [n > 2]] for n in range(1, 6)]
    assert list(history["lengths"][0]) == [5] * 5


def test_the_batches_before_a_failure_are_trained_on(dataset):
    def fail_on_12(sample):
        assert round(sample[0][0] * 100) != 12
        return sample

    model = linear(steps_per_execution=4)
    data = dataset((X, Y), 2, transform=fail_on_12, shuffle=False, workers=0)
    with pytest.raises(sf.ProducerError):
        model.fit(data, verbose=0)
    assert int(model.optimizer.iterations) == data.get_state()["batch"] == 6


def test_a_step_function_that_is_made_anew_in_mid_epoch_gets_tensors(dataset):
    class Remake(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            if batch == 4:
                self.model.make_train_function(force=True)

    model, stock = linear(steps_per_execution=4), linear()
    model.fit(dataset((X, Y), 5, workers=0), shuffle=False, callbacks=[Remake()], verbose=0)
    stock.fit(X, Y, batch_size=5, shuffle=False, verbose=0)
    assert_same_weights(model, stock)


def test_the_loop_does_not_keep_its_model_alive(dataset):
    model = linear(steps_per_execution=4)
    model.fit(dataset((X, Y), 5, workers=0), verbose=0)
    model = weakref.ref(model)
    gc.collect()
    assert model() is None
