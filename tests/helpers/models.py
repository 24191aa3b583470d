"""Small Keras models for the tests."""

import functools
import inspect
import textwrap
import time

import keras
import numpy as np


def linear(width=4, optimizer="sgd", **options):
    initial = keras.initializers.Constant(0.1)
    model = keras.Sequential(
        [keras.Input((width,)), keras.layers.Dense(1, kernel_initializer=initial)]
    )
    model.compile(optimizer, "mse", **options)
    return model


def echo(**options):
    """Predicts its input."""
    model = keras.Sequential([keras.layers.Identity()])
    model.compile(loss="mse", **options)
    return model


def recorder(**options):
    """Notes, inside train_step, the ids of `support.regression` samples: a list for each epoch."""
    import tensorflow as tf

    epochs = []

    def note(column):
        epochs[-1].append(np.rint(column * 100).astype(int).tolist())

    class Recorder(keras.Sequential):
        def train_step(self, data):
            tf.numpy_function(note, [data[0][:, 0]], [])
            return super().train_step(data)

    model = Recorder([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse", **options)
    new_epoch = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: epochs.append([]))
    return model, new_epoch, epochs


def slow_to_trace():
    class SlowToTrace(keras.Sequential):
        def train_step(self, data):
            time.sleep(1)
            return super().train_step(data)

    model = SlowToTrace([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


class SlowStep(keras.callbacks.Callback):
    """Makes each step last `seconds` in all, without using the CPU."""

    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds

    def on_train_batch_begin(self, batch, logs=None):
        self.until = time.monotonic() + self.seconds

    def on_train_batch_end(self, batch, logs=None):
        time.sleep(max(0, self.until - time.monotonic()))


class BusyDevice(keras.callbacks.Callback):
    """Adds `seconds` to the step function, as a device would. `SlowStep` counts as a callback."""

    def __init__(self, seconds):
        super().__init__()
        self.seconds, self.took = seconds, []

    def on_train_begin(self, logs=None):
        self.stock = stock = self.model.train_function

        @functools.wraps(stock)
        def step(*arguments):
            began, outputs = time.perf_counter(), stock(*arguments)
            time.sleep(self.seconds)
            self.took.append(time.perf_counter() - began)
            return outputs

        self.model.train_function = step

    def on_train_end(self, logs=None):
        self.model.train_function = self.stock


def assert_same_weights(model, other, tolerance=1e-6):
    for ours, theirs in zip(model.get_weights(), other.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=tolerance)


def classification(n=101):
    x = np.random.default_rng(0).normal(size=(n, 4)).astype("float32")
    return x, (x[:, 0] > 0).astype("int64") + (x[:, 1] > 0)


def classifier(*extra):
    """With a regulariser, and the same first weights wherever it is built."""
    layers = [
        keras.layers.Dense(8, "tanh", kernel_regularizer="l2", name="hidden"),
        keras.layers.Dense(3, "softmax"),
    ]
    model = keras.Sequential([keras.Input((4,)), layers[0], *extra, layers[1]])
    for layer in layers:
        layer.kernel.assign(np.random.default_rng(1).normal(0, 0.5, layer.kernel.shape))
    optimizer = keras.optimizers.SGD(0.1, momentum=0.9)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def weights_of(model):
    def whole(weight):
        if getattr(weight.value, "is_fully_addressable", True):
            return weight.numpy()
        from jax.experimental import multihost_utils

        return multihost_utils.process_allgather(weight.value, tiled=True)

    return np.concatenate([whole(weight).ravel() for weight in model.weights])


def outcome(model, data, **options):
    """All that a run reports, to compare with another's."""
    history = model.fit(data, validation_data=data, epochs=2, verbose=0, **options).history
    return {
        "weights": weights_of(model),
        "history": [history[key] for key in ("loss", "accuracy", "val_loss", "val_accuracy")],
        "evaluate": model.evaluate(data, verbose=0),
        "predict": model.predict(data, verbose=0),
    }


def assert_same_outcome(actual, expected):
    for key, value in expected.items():
        np.testing.assert_allclose(actual[key], value, atol=1e-5, err_msg=key)


def edit_keras(monkeypatch, method, *replacements):
    """Changes the source of one of `keras.Model`'s methods, as a later release might."""
    function = inspect.unwrap(getattr(keras.Model, method))
    source = textwrap.dedent(inspect.getsource(function))
    for old, new in zip(replacements[::2], replacements[1::2], strict=True):
        assert old in source
        source = source.replace(old, new, 1)
    defined = {}
    exec(source, function.__globals__, defined)
    monkeypatch.setattr(keras.Model, method, defined[method])
