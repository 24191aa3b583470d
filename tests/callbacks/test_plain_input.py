"""The callbacks time input that is not ours, and change nothing about it."""

import itertools
import time

import keras
import numpy as np
import pytest
from marks import all_backends, unwarned
from models import BusyDevice, assert_same_weights, linear
from support import library, regression, run_script, scalars

import keras_sharedfeed as sf

pytestmark = unwarned
X, Y = regression(44)
ROWS = 4


def rows(index, pause=0.0):
    time.sleep(pause)
    return X[ROWS * index : ROWS * (index + 1)], Y[ROWS * index : ROWS * (index + 1)]


def arrays(load):
    return {"x": X[:42], "y": Y[:42], "batch_size": ROWS, "shuffle": True}


def generator(load):
    return {"x": (load(index % 11) for index in itertools.count()), "steps_per_epoch": 9}


def py_dataset(load):
    class Batches(keras.utils.PyDataset):
        def __len__(self):
            return 11

        def __getitem__(self, index):
            return load(index)

    return {"x": Batches(), "shuffle": True}


def tf_data(load):
    tf = library("tensorflow")

    def call(index):
        x, y = tf.numpy_function(load, [index], [tf.float32] * 2)
        return tf.ensure_shape(x, [ROWS, 4]), tf.ensure_shape(y, [ROWS, 1])

    (options := tf.data.Options()).autotune.enabled = False
    options.experimental_optimization.inject_prefetch = False
    return {"x": tf.data.Dataset.range(11).shuffle(11, seed=1).map(call).with_options(options)}


def data_loader(load):
    torch = library("torch")
    options = {"shuffle": True, "generator": torch.Generator().manual_seed(1)}
    options["collate_fn"] = lambda index: tuple(map(torch.tensor, load(index)))
    return {"x": torch.utils.data.DataLoader(range(11), None, **options)}


def grain(load):
    grain = library("grain")
    options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=1)
    return {"x": grain.MapDataset.range(11).shuffle(1).map(load).to_iter_dataset(options)}


LOADERS = [generator, py_dataset, tf_data, data_loader, grain]


def train(kind, *callbacks, load=rows, **options):
    """Returns the model, its history, what was loaded, and the next of the global draws."""
    keras.utils.set_random_seed(0)
    model, loaded = linear(**options), []
    arguments = {"shuffle": False} | kind(lambda index: loaded.append(int(index)) or load(index))
    history = model.fit(
        **arguments, validation_data=(X, Y), epochs=2, callbacks=[*callbacks], verbose=0
    ).history
    return model, history, loaded, np.random.random()


@all_backends
@pytest.mark.filterwarnings("ignore:Your input ran out of data")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in [arrays, *LOADERS]),
        *((kind, {"steps_per_execution": 3}) for kind in (arrays, generator)),
        (tf_data, {"run_eagerly": True}),
    ],
)
def test_any_input_is_logged_and_trains_as_it_does_unwatched(tmp_path, kind, options):
    stock, expected, stock_loaded, stock_draw = train(kind, **options)
    model, history, loaded, draw = train(kind, sf.FeedMonitor(tmp_path, "epoch"), **options)
    assert_same_weights(model, stock, 0)
    assert draw == stock_draw
    # How far Grain's thread reads ahead of Keras's first look is a matter of timing.
    assert kind is grain or loaded[:11] == stock_loaded[:11]
    assert all(0 <= share <= 1 for share in history.pop("input_wait"))
    assert all(0 <= share <= 1 for share in history.pop("val_input_wait"))
    assert history == expected
    points, steps = scalars(tmp_path / "feed/train"), int(model.optimizer.iterations)
    for tag in ("idle/input_wait_fraction", "throughput/samples_per_second", "diagnosis"):
        assert points[tag][-1][0] == steps
    assert not any(tag.startswith(("queue/", "data_age/", "producers/")) for tag in points)


@all_backends
@pytest.mark.quiet
@pytest.mark.filterwarnings("ignore:Your input ran out of data")
@pytest.mark.parametrize("kind", LOADERS)
def test_the_wait_and_its_line_are_found_in_any_input(tmp_path, kind, no_autotuner):
    monitor = sf.FeedMonitor(tmp_path, "epoch", verbose=0)
    train(kind, monitor, load=lambda index: rows(index, 0.06))
    found = monitor.diagnosis
    assert found.bottleneck.startswith("Input-bound in the") and found.input_wait > 0.7
    spot = found.hot_spots[0]
    assert (spot.what, spot.is_waiting) == ("time.sleep(pause)", True) and spot.share > 0.8
    assert spot.where == f"test_plain_input.py:{rows.__code__.co_firstlineno + 1}"


@pytest.mark.backends("tensorflow", "torch")
@pytest.mark.quiet
@pytest.mark.parametrize("count", [1, 3])
def test_the_wait_is_what_the_steps_leave_of_the_time(tmp_path, count, no_autotuner):
    """A sleep lasts at least as long as was asked, and on a busy machine much longer."""

    def note(*_):
        times.append(time.perf_counter())

    step, times = 0.01 if count == 1 else 0.0, []
    stopwatch = keras.callbacks.LambdaCallback(on_epoch_begin=note, on_test_begin=note)
    callbacks = stopwatch, BusyDevice(step), sf.GPUIdleLogger(tmp_path, "epoch")
    _, history, *_ = train(
        tf_data, *callbacks, load=lambda index: rows(index, 0.03), steps_per_execution=count
    )
    _, seconds = scalars(tmp_path / "feed/train")["idle/input_wait_seconds"][-1]
    period = (times[-1] - times[-2]) / 11
    assert 0.029 < seconds < period - step
    assert history["input_wait"][-1] == pytest.approx(seconds / period, abs=0.12)


@all_backends
@pytest.mark.quiet
def test_the_end_of_an_epochs_tf_data_iterator_is_input_wait(tmp_path):
    def batches():
        unended.append(True)
        try:
            yield from map(rows, itertools.cycle(range(11)))
        finally:
            time.sleep(1)
            unended.pop()

    tf, unended = library("tensorflow"), []
    spec = tf.TensorSpec((ROWS, *X.shape[1:])), tf.TensorSpec((ROWS, *Y.shape[1:]))
    data = tf.data.Dataset.from_generator(batches, output_signature=spec)
    data = data.apply(tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY)).take(8)
    monitor = sf.FeedMonitor(tmp_path, "epoch", verbose=0)
    linear().fit(data, epochs=2, shuffle=False, callbacks=[monitor], verbose=0)
    assert not unended  # No iterator outlives `fit`.
    _, seconds = scalars(tmp_path / "feed/train")["idle/input_wait_seconds"][-1]
    assert 8 * seconds > 0.5
    assert monitor.diagnosis.bottleneck == "Waiting at the start of each pass"
    assert "`dataset.repeat()`" in monitor.diagnosis.advice


@pytest.mark.backends("tensorflow", "jax")
@pytest.mark.quiet
def test_an_iterator_that_is_slow_to_close_is_named_and_closed_before_the_next_batch(tmp_path):
    class SlowToClose(library("torch").utils.data.DataLoader):
        def __iter__(self):
            events.append("opened")
            try:
                while True:
                    yield from super().__iter__()
            finally:
                time.sleep(0.5)
                events.append("closed")

    events, monitor = [], sf.FeedMonitor(tmp_path, "epoch", verbose=0)
    loader = SlowToClose([*zip(X, Y, strict=True)], ROWS)
    linear().fit(loader, epochs=2, shuffle=False, callbacks=[monitor], verbose=0)
    if keras.backend.backend() == "jax":  # Under TensorFlow, Keras itself opens the next one early.
        assert events[-4:] == ["opened", "closed"] * 2
    assert monitor.diagnosis.bottleneck == "Waiting at the start of each pass"
    assert "closing the iterator" in monitor.diagnosis.advice


@all_backends
def test_evaluate_is_logged_and_a_callback_may_use_the_model(tmp_path):
    def look(epoch, logs):
        model.evaluate(X, Y, verbose=0)
        model.predict(X, verbose=0)
        model.test_on_batch(X, Y)

    model, monitor = linear(), sf.FeedMonitor(tmp_path, "epoch")
    looker = keras.callbacks.LambdaCallback(on_epoch_end=look)
    history = model.fit(X, Y, 4, epochs=3, callbacks=[looker, monitor], verbose=0).history
    assert len(history["input_wait"]) == 3
    model.evaluate(X, Y, 4, callbacks=[monitor], verbose=0)
    ((step, rate),) = scalars(tmp_path / "feed/validation")["throughput/samples_per_second"]
    assert step == 33 and rate > 0


def test_steps_are_counted_once_though_a_callback_evaluates_with_the_monitor_in_mid_epoch(tmp_path):
    def look(batch, logs):
        if batch == 5:
            model.evaluate(X, Y, callbacks=[monitor], verbose=0)

    model, monitor = linear(), sf.FeedMonitor(tmp_path, "epoch", verbose=0)
    looker = keras.callbacks.LambdaCallback(on_train_batch_end=look)
    model.fit(X, Y, 4, epochs=2, callbacks=[monitor, looker], verbose=0)
    points = scalars(tmp_path / "feed/train")["idle/input_wait_seconds"]
    assert [step for step, _ in points] == [6, 11, 17, 22]


@all_backends
def test_an_error_of_the_input_reaches_the_user_as_it_does_unwatched(tmp_path):
    def load(index):
        return rows(index) if index < 5 else {}["the missing key"]

    with pytest.raises(Exception, match="the missing key") as stock:
        train(generator, load=load)
    with pytest.raises(stock.type, match="the missing key"):
        train(generator, sf.FeedMonitor(tmp_path), load=load)


@pytest.mark.linux
@pytest.mark.slow
def test_input_under_a_strategy_is_timed_or_said_not_to_be(tmp_path):
    printed = run_script(tmp_path, "callbacks/mirrored_plain_input.py", forked=True)
    unmeasured = "False Input wait was not measured"
    is_in_graph = keras.__version__.startswith("3.12.")  # Its own step function fetches there.
    stock = unmeasured if is_in_graph else "True Input-bound in the tf.data pipeline"
    assert printed.splitlines() == [f"False True {stock}", f"True True {unmeasured}"]


def test_a_logger_of_the_queue_says_that_plain_input_has_none(tmp_path):
    with pytest.warns(UserWarning, match="only a SharedQueueDataset has a queue"):
        history = linear().fit(X, Y, callbacks=[sf.QueueFillLogger(tmp_path)], verbose=0).history
    assert list(history) == ["loss"] and not scalars(tmp_path / "feed/train")
