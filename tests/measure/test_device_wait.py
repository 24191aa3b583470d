"""Under JAX the host runs ahead of the device. The figures must describe a simulated device."""

import shutil
import time

import keras
import numpy as np
import pytest
from support import ROOT, regression, scalars

import keras_sharedfeed as sf

pytestmark = [pytest.mark.backends("jax"), pytest.mark.quiet]
X, Y = regression(2000)
STEP, STEPS = 0.05, 20


@pytest.fixture(scope="module")
def simulated():
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "benchmarks")
        from harness import simulated
    return simulated


@pytest.fixture(scope="module")
def model(simulated):
    return simulated.slow_model(STEP)


@pytest.fixture
def paced(dataset):
    def make(seconds, rows=None, **settings):
        pause = lambda batch: time.sleep(seconds) or batch  # noqa: E731
        return dataset((X[:rows], Y[:rows]), 2, batch_transform=pause, **settings)

    return make


@pytest.fixture
def train(simulated, model, tmp_path):
    """The second epoch's true idle share, and its figures."""

    def run(data, *callbacks, update_freq="epoch"):
        callbacks = [truth := simulated.Truth(), sf.FeedMonitor(tmp_path, update_freq), *callbacks]
        model.fit(data, steps_per_epoch=STEPS, epochs=2, callbacks=callbacks, verbose=0)
        points = scalars(tmp_path / "feed/train")
        return truth.idle[-1], {tag: values[-1][1] for tag, values in points.items()}

    return run


def test_a_producer_that_keeps_up_is_healthy_although_the_host_waits(paced, train):
    data = paced(0.04, workers=1)
    idle, logged = train(data)
    assert logged["idle/input_wait_fraction"] == pytest.approx(idle, abs=0.05)
    assert logged["diagnosis"].startswith(b"Healthy")
    assert data.stats().input_wait_fraction < 0.1


@pytest.mark.parametrize(("seconds", "workers"), [(0.055, 1), (0.08, 1), (0.08, 0)])
def test_input_wait_is_the_devices_idle_share(paced, train, seconds, workers):
    idle, logged = train(paced(seconds, workers=workers))
    assert logged["idle/input_wait_fraction"] == pytest.approx(idle, abs=0.05)


def test_a_callback_that_waits_for_each_step_changes_nothing(paced, train):
    class Reader(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            assert logs["loss"] >= 0

    # The device now also idles while the host begins each step, which is no wait for input.
    anyway, _ = train(paced(0.0, workers=1), Reader())
    idle, logged = train(paced(0.08, workers=1), Reader())
    for_input = (idle - anyway) / (1 - anyway)
    assert for_input - 0.02 < logged["idle/input_wait_fraction"] < idle + 0.02


def test_auto_starts_no_more_producers_than_the_device_needs(paced, train, monkeypatch):
    monkeypatch.setattr("keras_sharedfeed.system.machine.cores", lambda: 2)  # it begins with these
    _, logged = train(paced(0.055))
    assert logged["producers/count"] in (2, 3)


@pytest.mark.parametrize("seconds", [0.04, 0.08])
def test_a_watched_loop_gets_the_devices_wait_too(simulated, model, paced, tmp_path, seconds):
    import jax

    step, truth = jax.jit(model), simulated.Truth()
    data, monitor = paced(seconds, 2 * STEPS, workers=1), sf.FeedMonitor(tmp_path, "epoch")
    for _ in range(2):
        truth.on_epoch_begin()
        for x, _ in monitor.watch(data):
            step(x)
        truth.on_epoch_end()
    _, logged = scalars(tmp_path / "feed/train")["idle/input_wait_fraction"][-1]
    assert logged == pytest.approx(truth.idle[-1], abs=0.05)


def test_logging_each_step_leaves_the_device_no_gaps(paced, train):
    class Busy(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            time.sleep(STEP / 2)  # which costs nothing while the host is ahead

    idle, _ = train(paced(0.0, workers=1), Busy(), update_freq=1)
    assert idle < 0.1


def test_a_slot_is_not_reused_while_a_dispatched_step_has_yet_to_read_it(simulated, dataset):
    simulated.variable("step_seconds").value = STEP
    layers = [simulated.Sleep(), keras.layers.Dense(512), keras.layers.Dense(1)]
    (model := keras.Sequential([keras.Input((4,)), *layers])).compile("sgd", "mse")
    first = model.get_weights()
    model.fit(dataset((X[:64], Y[:64]), 4, workers=2, capacity=2), shuffle=False, verbose=0)
    ours = model.get_weights()
    model.set_weights(first)
    model.fit(X[:64], Y[:64], batch_size=4, shuffle=False, verbose=0)
    for actual, expected in zip(ours, model.get_weights(), strict=True):
        np.testing.assert_array_equal(actual, expected)
