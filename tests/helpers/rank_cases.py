"""Runs that must end alike in one process and on several ranks. `wrap` makes their datasets."""

import contextlib
import functools
import itertools
import os
import random
import signal

import keras
import numpy as np
from models import classification, classifier, outcome, weights_of
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

import keras_sharedfeed as sf


def dataset(source, size=32, **options):
    return sf.SharedQueueDataset(source, size, **{"workers": 0, "seed": 3, **options})


def reset_classifier():
    """As good as a new one, but its steps are compiled already."""
    model, first = _built_under(keras.distribution.distribution())
    for variable, value in first:
        variable.assign(value)
    return model


@functools.cache
def _built_under(distribution):
    model = classifier()
    model.optimizer.build(model.trainable_variables)
    return model, [(v, v.numpy()) for v in (*model.weights, *model.optimizer.variables)]


def trained(model, data, **options):
    loss = model.fit(data, verbose=0, **options).history["loss"]
    return {"loss": loss, "weights": weights_of(model)}


def short_last_batch(wrap):
    return outcome(reset_classifier(), wrap(dataset(classification(251), workers=1)))


def one_row_left(wrap):
    return outcome(reset_classifier(), wrap(dataset(classification(257))), class_weight={0: 2.0})


def several_steps_an_execution(wrap):
    model = classifier()
    model.steps_per_execution = 3
    data = wrap(dataset(classification(257)))
    return {**trained(model, data, epochs=2), "predict": model.predict(data, verbose=0)}


def epochs_that_run_on(wrap):
    return outcome(reset_classifier(), wrap(dataset(classification(65))), steps_per_epoch=2)


def skipped_samples(wrap):
    def transform(sample):
        if sample[0][0] > 0.5:
            raise ValueError
        return sample

    data = dataset(classification(64), transform=transform, on_error="skip")
    return trained(reset_classifier(), wrap(data))


def a_stream(wrap):
    return outcome(reset_classifier(), wrap(dataset(lambda: zip(*classification(65), strict=True))))


def a_summed_loss(wrap):
    model, loss = classifier(), keras.losses.SparseCategoricalCrossentropy(reduction="sum")
    model.compile(keras.optimizers.SGD(0.01), loss, metrics=["accuracy"])
    found = trained(model, wrap(dataset(classification(41))), epochs=2)
    return {**found, "loss": np.divide(found["loss"], 32)}


def padded_sequences(wrap, place=lambda build: build()):
    rng = np.random.default_rng(0)
    tokens = [rng.integers(1, 9, length) for length in [2, 3, 2, 7, 5, 2, 1, 3, 4]]

    def build():
        layers = [keras.layers.Embedding(9, 9), keras.layers.Softmax()]
        model = keras.Sequential([keras.Input((None,), dtype="int32"), *layers])
        layers[0].embeddings.assign(rng.normal(size=(9, 9)))
        model.compile(keras.optimizers.SGD(1.0), "sparse_categorical_crossentropy")
        return model

    model = place(build)
    data = dataset([(row, row[::-1]) for row in tokens], 4, pad_value=0, shuffle=False)
    return trained(model, wrap(data))


def clipped_gradients(wrap, place=lambda build: build()):
    def build(option):
        model = classifier()
        model.compile(keras.optimizers.SGD(1.0, **{option: 0.1}), "sparse_categorical_crossentropy")
        return model

    models = {
        name: place(functools.partial(build, name)) for name in ("global_clipnorm", "clipvalue")
    }
    data = wrap(dataset(classification(41)))
    return {name: trained(model, data)["weights"] for name, model in models.items()}


def dropout_masks(wrap, place=lambda build: build()):
    """The number of different masks among 16 rows, with a seeded layer and an unseeded one."""

    class Always(keras.layers.Dropout):
        def call(self, inputs):
            return super().call(inputs, training=True)

    def build():
        ones = keras.Input((64,))
        layers = [Always(0.5, seed=seed) for seed in (1, None)]
        return keras.Model(ones, [layer(keras.layers.PReLU()(ones)) for layer in layers])

    keras.utils.set_random_seed(0)
    masks = place(build).predict(wrap(dataset(np.ones((16, 64), "float32"), 8)), verbose=0)
    return [len(np.unique(mask, axis=0)) for mask in masks]


def moving_means(wrap, place=lambda build: build()):
    model = place(lambda: classifier(keras.layers.BatchNormalization(momentum=0.5, name="norm")))
    model.fit(wrap(dataset(classification(32))), verbose=0)
    return {"means": model.get_layer("norm").moving_mean.numpy()}


CASES = [
    *(short_last_batch, one_row_left, several_steps_an_execution, epochs_that_run_on),
    *(skipped_samples, a_stream, a_summed_loss, padded_sequences),
    *(clipped_gradients, moving_means),
]


def as_it_is(data):
    return data


class Crash(Exception):
    pass


def fit_with_callbacks(model, data, folder):
    """Those of TensorFlow's tutorial, in a run that fails once and is resumed.

    The result is the trained weights, and those of the last checkpoint.
    """

    def crash(epoch, logs):
        if epoch == 1 and not crashed:
            crashed.append(epoch)
            raise Crash

    crashed, home = [], os.getcwd()
    os.makedirs(folder, exist_ok=True)
    os.chdir(folder)  # so the paths are the same everywhere
    for _ in range(2):
        callbacks = [
            keras.callbacks.BackupAndRestore("backup"),
            keras.callbacks.ModelCheckpoint("saved/{epoch}.weights.h5", save_weights_only=True),
            keras.callbacks.ModelCheckpoint("saved/best.keras", "loss", save_best_only=True),
            keras.callbacks.CSVLogger("log.csv", append=True),
            keras.callbacks.TensorBoard("board"),
            keras.callbacks.LambdaCallback(on_epoch_begin=crash),
        ]
        with contextlib.suppress(Crash):
            model.fit(data, epochs=3, steps_per_epoch=2, callbacks=callbacks, verbose=0)
    model._initial_epoch = None  # which Keras's backup has left set
    last = weights_of(model)
    model.load_weights("saved/3.weights.h5")
    os.chdir(home)
    return last, weights_of(model)


def assert_written_once(folder):
    saved = {"1.weights.h5", "2.weights.h5", "3.weights.h5", "best.keras"}
    assert {path.name for path in folder.iterdir()} == {"saved", "log.csv", "board"}
    assert {path.name for path in (folder / "saved").iterdir()} == saved
    rows = (folder / "log.csv").read_text().splitlines()
    assert [row.partition(",")[0] for row in rows] == ["epoch", "0", "1", "2"]
    loaders = (EventFileLoader(str(path)) for path in (folder / "board/train").iterdir())
    events = [event for loader in loaders for event in loader.Load()]
    steps = [e.step for e in events for value in e.summary.value if value.tag == "epoch_loss"]
    assert sorted(steps) == [0, 1, 2]


def resumed(data_of, folder, stop_at, signalled, model_of=classifier):
    """Two epochs, of which one rank gets SIGTERM. The second run has another Keras seed."""

    def stop(batch, logs):
        if signalled and next(steps) == stop_at:
            signal.raise_signal(signal.SIGTERM)

    steps, statuses = itertools.count(), []
    for seed in (7, 8):
        keras.utils.set_random_seed(seed)
        backup = sf.BackupAndRestore(folder, save_freq=2, double_checkpoint=True)
        callbacks = [keras.callbacks.LambdaCallback(on_train_batch_begin=stop), backup]
        model = model_of()
        random.seed()  # from which Keras seeds its global generator
        try:
            history = model.fit(data_of(), epochs=2, callbacks=callbacks, verbose=0).history
        except SystemExit as stopped:
            statuses.append(stopped.code)
        else:
            break
    keras.utils.set_random_seed(0)
    return {"statuses": statuses, "weights": weights_of(model), "loss": history["loss"][-1]}
