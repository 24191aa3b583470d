"""Epochs of `fit` on input that Keras users have today, and on what takes its place."""

import functools
import time

import keras
import numpy as np
import tensorflow as tf
from harness.rounds import alternate, print_table, row
from harness.timing import cpu_seconds, trivial_model

import keras_sharedfeed as sf

VALUES, PAST, FEATURES, ROWS, BATCH = 100_000, 120, 14, 40_000, 256


def compare(what, shape, ours, stock, rounds):
    """Prints the wall time and the CPU time of an epoch, after one that has compiled the step."""

    def seconds(clock, model, data):
        began = clock()
        model.fit(data, verbose=0, shuffle=data is ours)
        return clock() - began

    pairs = [(trivial_model(shape), data) for data in (ours, stock)]
    for pair in pairs:
        seconds(time.perf_counter, *pair)
    for name, clock in [("wall", time.perf_counter), ("CPU", cpu_seconds)]:
        measures = [functools.partial(seconds, clock, *pair) for pair in pairs]
        row(f"{name} time of an epoch of {what}", *alternate(measures, rounds), "s", 2)
    ours.close()


def windows(rounds):
    series = np.random.default_rng(0).normal(size=(VALUES, FEATURES)).astype("float32")
    past, targets = series[:-1], series[PAST:, 0]
    views = np.lib.stride_tricks.sliding_window_view(past, PAST, axis=0).swapaxes(1, 2)
    ours = sf.SharedQueueDataset((views, targets), BATCH)
    stock = keras.utils.timeseries_dataset_from_array(
        past, targets, PAST, batch_size=BATCH, shuffle=True
    )
    what = "window views, and of `timeseries_dataset_from_array`"
    compare(what, (PAST, FEATURES), ours, stock.prefetch(tf.data.AUTOTUNE), rounds)


def tf_data(rounds):
    def spectrum(sound, label):
        return tf.abs(tf.signal.stft(sound, 128, 32)), label

    samples = np.zeros((ROWS, 1024), "float32"), np.ones(ROWS, "float32")
    pipeline = tf.data.Dataset.from_tensor_slices(samples).batch(BATCH)
    pipeline = pipeline.map(spectrum, num_parallel_calls=tf.data.AUTOTUNE)
    ours, stock = sf.SharedQueueDataset(pipeline), pipeline.prefetch(tf.data.AUTOTUNE)
    compare("a `tf.data` pipeline, wrapped and not", (29, 65), ours, stock, rounds)


if __name__ == "__main__":
    print_table(__doc__, [windows, tf_data], rounds=3)
