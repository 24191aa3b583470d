"""Runs that must end alike in one process and on several ranks. `wrap` makes their datasets."""

import keras
import numpy as np
from models import classification, classifier, outcome, weights_of

import keras_sharedfeed as sf


def dataset(source, size=32, **options):
    return sf.SharedQueueDataset(source, size, **{"workers": 0, "seed": 3, **options})


def short_last_batch(wrap):
    return outcome(classifier(), wrap(dataset(classification(251), workers=1)))


def one_row_left(wrap):
    return outcome(classifier(), wrap(dataset(classification(257))), class_weight={0: 2.0})


def several_steps_an_execution(wrap):
    model = classifier()
    model.steps_per_execution = 3
    return outcome(model, wrap(dataset(classification(257))))


def epochs_that_run_on(wrap):
    return outcome(classifier(), wrap(dataset(classification(65))), steps_per_epoch=2)


def skipped_samples(wrap):
    def transform(sample):
        if sample[0][0] > 0.5:
            raise ValueError
        return sample

    data = dataset(classification(64), transform=transform, on_error="skip")
    model = classifier()
    return {"loss": model.fit(wrap(data), verbose=0).history["loss"], "weights": weights_of(model)}


def a_stream(wrap):
    return outcome(classifier(), wrap(dataset(lambda: zip(*classification(65), strict=True))))


def a_summed_loss(wrap):
    model, loss = classifier(), keras.losses.SparseCategoricalCrossentropy(reduction="sum")
    model.compile(keras.optimizers.SGD(0.01), loss, metrics=["accuracy"])
    found = outcome(model, wrap(dataset(classification(41))))
    return {**found, "history": np.divide(found["history"], 32), "evaluate": found["evaluate"][1]}


def padded_sequences(wrap):
    rng = np.random.default_rng(0)
    tokens = [rng.integers(1, 9, length) for length in [2, 3, 2, 7, 5, 2, 1, 3, 4]]
    layers = [keras.layers.Embedding(9, 9), keras.layers.Softmax()]
    model = keras.Sequential([keras.Input((None,), dtype="int32"), *layers])
    layers[0].embeddings.assign(rng.normal(size=(9, 9)))
    model.compile(keras.optimizers.SGD(1.0), "sparse_categorical_crossentropy")
    data = dataset([(row, row[::-1]) for row in tokens], 4, pad_value=0, shuffle=False)
    return {"loss": model.fit(wrap(data), verbose=0).history["loss"], "weights": weights_of(model)}


CASES = [
    *(short_last_batch, one_row_left, several_steps_an_execution, epochs_that_run_on),
    *(skipped_samples, a_stream, a_summed_loss, padded_sequences),
]


def as_it_is(data):
    return data
