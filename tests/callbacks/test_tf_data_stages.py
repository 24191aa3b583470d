"""The slow stage of a `tf.data` pipeline is named, and the advice fits it."""

import inspect
import time

import keras
import numpy as np
import pytest
import tensorflow as tf
from marks import unwarned
from models import linear

import keras_sharedfeed as sf

pytestmark = [pytest.mark.quiet, unwarned]


def before(index):
    return tf.fill([4], tf.cast(index % 7, "float32"))


def fixed(x):
    square = tf.fill([700, 700], x[0])
    product = square @ square
    return x + product[0, :4] * 0


def noisy(x):
    return fixed(x + tf.random.uniform([]))


def nap(x):
    time.sleep(0.01)
    return x


def in_python(x):
    return tf.ensure_shape(tf.numpy_function(nap, [x], x.dtype), [4])


def after(x):
    """It has an operation of the same name as the slow one."""
    return (x[None] @ tf.eye(4))[0], x[0]


def pipeline(slow, calls=None, *, shuffled=False):
    data = tf.data.Dataset.range(10_000)
    data = data.shuffle(8) if shuffled else data
    return data.map(before).map(slow, calls).map(after).batch(2)


def where(function, offset=0):
    return f"test_tf_data_stages.py:{inspect.getsourcelines(function)[1] + offset}"


@pytest.fixture
def diagnose(tmp_path):
    def run(data, *callbacks, seconds=1.2):
        def stop(batch, logs):
            began.append(time.perf_counter())
            model.stop_training = began[-1] - began[0] > seconds

        model, monitor, began = linear(), sf.FeedMonitor(tmp_path, verbose=0), []
        stopper = keras.callbacks.LambdaCallback(on_train_batch_begin=stop)
        model.fit(data, callbacks=[monitor, stopper, *callbacks], shuffle=False, verbose=0)
        assert monitor.diagnosis.bottleneck == "Input-bound in the tf.data pipeline"
        return monitor.diagnosis

    return run


def test_a_fixed_stage_is_named_with_its_line_and_told_of_the_cache(diagnose):
    found = diagnose(pipeline(fixed, shuffled=True))
    assert f"the `map` of the function at `{where(fixed)}`" in found.evidence
    spot = found.hot_spots[0]
    assert (spot.where, spot.what) == (where(fixed, 2), "product = square @ square")
    assert "MatMul" in spot.call and spot.share > 0.6
    assert "add `.cache()` after it, and move the `shuffle` behind that" in found.advice


def test_a_random_stage_is_never_cached_and_a_parallel_one_is_not_told_to_be(diagnose):
    found = diagnose(pipeline(noisy, tf.data.AUTOTUNE))
    assert f"`{where(noisy)}`" in found.evidence and found.hot_spots[0].where == where(fixed, 2)
    assert "cache" not in found.advice and "num_parallel_calls" not in found.advice


def test_a_stage_that_calls_python_gets_the_line_in_there(diagnose):
    found = diagnose(pipeline(in_python))
    assert (found.hot_spots[0].where, found.hot_spots[0].is_waiting) == (where(nap, 1), True)
    assert "sf.SharedQueueDataset(" in found.advice and "cache" not in found.advice


def test_a_wrapped_pipeline_gets_its_stage_too(diagnose, dataset):
    assert diagnose(dataset(pipeline(fixed))).hot_spots[0].where == where(fixed, 2)


@pytest.mark.parametrize("first", [0, 12])
def test_the_users_own_profiler_always_runs(diagnose, tmp_path, first):
    def start(batch, logs):
        if batch == first:
            tf.profiler.experimental.start(str(tmp_path / "own"))

    own = keras.callbacks.LambdaCallback(
        on_train_batch_begin=start, on_train_end=lambda logs: tf.profiler.experimental.stop()
    )
    slow = pipeline(in_python).map(lambda x, y: (x, y + np.float32(1)))
    assert diagnose(slow, own).hot_spots[0].where == where(nap, 1)
    assert len([*(tmp_path / "own").rglob("*.xplane.pb")]) == 1


def test_a_stage_of_image_layers_is_sent_to_augment(diagnose):
    rotation = keras.layers.RandomRotation(0.1)

    def rotated(x):
        return x + rotation(tf.fill([400, 400, 3], x[0]))[0, :4, 0] * 0

    advice = diagnose(pipeline(rotated, -1)).advice
    assert advice.startswith("`sf.augment(layers)` does the work of `RandomRotation`")


def with_inner_function(x):
    def load(row):
        if len(row):
            time.sleep(0.01)
        return row

    return tf.ensure_shape(tf.numpy_function(load, [x], x.dtype), [4])


def with_lambda(x):
    slept = tf.py_function(lambda row: time.sleep(0.01) or row, [x], x.dtype)
    return tf.ensure_shape(slept, [4])


@pytest.mark.parametrize(("slow", "offset"), [(with_inner_function, 3), (with_lambda, 1)])
def test_python_inside_a_mapped_function_is_shown_as_it_was_written(slow, offset):
    spot = sf.profile(pipeline(slow), 1).hot_spots[0]
    assert spot.where == where(slow, offset)
    assert spot.what == inspect.getsourcelines(slow)[0][offset].strip()
    assert "autograph" not in spot.call
