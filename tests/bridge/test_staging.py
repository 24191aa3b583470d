"""Batches set out for the device a step early. The devices here are CPUs, or fakes."""

import functools
import gc

import keras
import pytest
from fake_cuda import FakeDriver, LateCopies, torch_gpu
from marks import all_backends, linux, unwarned
from models import (
    SlowStep,
    assert_same_outcome,
    assert_same_weights,
    classification,
    classifier,
    linear,
    outcome,
)
from support import eventually, filled_queue, regression

import keras_sharedfeed as sf
from keras_sharedfeed.bridge.devices.device import Device
from keras_sharedfeed.delivery.pipeline import pipeline_of
from keras_sharedfeed.system import cuda

X, Y = regression(12)
WIDE = 1 << 15  # two such samples are worth a thread, and pinning
on_torch = pytest.mark.backends("torch")


class Noting(Device):
    """Its log has the first sample of each batch that is sent, and "step" for each step."""

    gpus = (0,)

    def __init__(self):
        super().__init__()
        self.log, self.fails_at = [], None

    def send(self, batch):
        self.log.append(first := round(batch.leaves[0][0, 0] * 100))
        if first == self.fails_at:
            raise MemoryError("the device is full")
        return super().send(batch)

    def step_function(self, stock):
        return lambda *given: self.log.append("step") or stock(*given)


@pytest.fixture
def device(monkeypatch):
    device = Noting()
    monkeypatch.setattr("keras_sharedfeed.bridge.choose.current_device", lambda *_, **__: device)
    return device


@pytest.fixture
def fit(dataset):
    """Steps wait until the producers have built all that they may, so the next batch is ready."""

    def run(*callbacks, steps=None, **settings):
        settings = {"executor": "threads", "workers": 1, "capacity": 8, **settings}
        model, data = linear(), dataset((X, Y), 2, shuffle=False, **settings)

        def rest(*_, **__):
            for queue in pipeline_of(data).passes.queues:
                eventually(lambda one=queue: all(task.done for task in one.tasks))

        rests = keras.callbacks.LambdaCallback(on_epoch_begin=rest, on_train_batch_end=rest)
        model.fit(data, steps_per_epoch=steps, callbacks=[rests, *callbacks], verbose=0)
        return model, data

    return run


@functools.cache
def stock():
    model = linear()
    model.fit(X, Y, batch_size=2, shuffle=False, verbose=0)
    return model


@all_backends
def test_each_batch_is_sent_once_and_before_the_step_ahead_of_it(device, fit):
    model, _ = fit()
    assert [entry for entry in device.log if entry != "step"] == [0, 2, 4, 6, 8, 10]
    assert device.log[-7:] == [6, "step", 8, "step", 10, "step", "step"]
    assert_same_weights(model, stock())


def test_no_step_waits_for_the_batch_after_its_own(device, dataset):
    def after_the_step_before(batch):
        steps = round(batch[0][0, 0] * 100) // 2
        eventually(lambda: device.log.count("step") >= steps, seconds=20)
        return batch

    data = dataset(
        (X, Y), 2, shuffle=False, batch_transform=after_the_step_before, executor="threads"
    )
    linear().fit(data, verbose=0)
    assert device.log == [entry for first in range(0, 12, 2) for entry in (first, "step")]


def test_position_and_figures_follow_the_trained_steps(device, fit):
    class Stop(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.stop_training = batch == 2

    _, data = fit(Stop())
    assert 6 in device.log
    assert (data.get_state()["batch"], data.stats().batches) == (3, 3)


def test_nothing_is_sent_for_the_next_epoch(device, fit):
    fit(steps=4)
    assert 6 in device.log and 8 not in device.log


def test_an_error_waits_for_its_own_step(device, fit):
    def fail_on_6(sample):
        assert round(sample[0][0] * 100) != 6
        return sample

    with pytest.raises(sf.ProducerError, match="sample 6"):
        fit(transform=fail_on_6)
    assert device.log.count("step") == 3


@linux
def test_a_live_queue_gives_up_no_batch_early(device, dataset):
    queue = filled_queue([(X[n : n + 2], Y[n : n + 2]) for n in range(0, 12, 2)])
    linear().fit(dataset(queue), steps_per_epoch=5, verbose=0)
    assert len(list(dataset(queue))) == 1
    assert device.log == [entry for first in range(0, 10, 2) for entry in (first, "step")]


def test_training_goes_on_if_a_batch_cannot_be_sent(device, fit):
    device.fails_at = 4
    with pytest.warns(UserWarning, match="the device is full") as notices:
        model, _ = fit()
    assert sum("could not be sent" in str(notice.message) for notice in notices) == 1
    assert 6 not in device.log
    assert_same_weights(model, stock())


def test_staging_can_be_turned_off(device, fit, monkeypatch):
    monkeypatch.setenv("SHAREDFEED_STAGING", "off")
    fit()
    assert device.log == ["step"] * 6
    monkeypatch.setenv("SHAREDFEED_STAGING", "no")
    with pytest.raises(ValueError, match="SHAREDFEED_STAGING must be one of"):
        fit()


@unwarned
@pytest.mark.backends("tensorflow", "jax")
def test_the_backends_own_transfers_give_the_same_results(dataset, monkeypatch):
    source, weights = classification(), {"class_weight": {0: 2.0, 1: 0.5}}
    expected = outcome(classifier(), dataset(source, 16, seed=0, workers=0), **weights)
    from keras_sharedfeed.bridge.devices.detect import current_device

    monkeypatch.setattr(type(current_device()), "stages", lambda *_: True)
    monkeypatch.setattr("keras_sharedfeed.bridge.staging._LARGE", 0)
    data = dataset(source, 16, seed=0, executor="threads")
    assert_same_outcome(outcome(classifier(), data, **weights), expected)


@linux
@all_backends
def test_on_a_cpu_the_step_reads_the_slot_itself(dataset):
    from keras_sharedfeed.bridge.devices.detect import current_device
    from keras_sharedfeed.plan.reading import Reading

    batch = next(pipeline_of(dataset((X, Y), 2, workers=1)).iterate(Reading()))
    x, _ = current_device().convert(batch)
    assert not current_device().stages(batch)
    keras.ops.convert_to_numpy(x + 0)
    batch.leaves[0][0, 0] = 77
    assert keras.ops.convert_to_numpy(x + 0)[0, 0] == 77


@pytest.fixture
def gpu(monkeypatch):
    stream, driver = LateCopies(), FakeDriver(monkeypatch)
    driver.bus_ids = ["bus 0", "bus 1"]
    torch_gpu(monkeypatch, stream)
    return stream, driver


@pytest.fixture
def fit_wide(dataset):
    def run(*callbacks):
        x, y = regression(40, WIDE)
        model, expected = (linear(WIDE, keras.optimizers.SGD(1e-6)) for _ in range(2))
        data = dataset((x, y), 2, shuffle=False, workers=2, capacity=3)
        model.fit(data, callbacks=list(callbacks), verbose=0)
        expected.fit(x, y, batch_size=2, shuffle=False, verbose=0)
        return model, expected, data

    return run


@linux
@on_torch
@unwarned
def test_a_slot_outlasts_a_late_copy_and_is_pinned_once(gpu, fit_wide):
    (stream, driver), (model, expected, data) = gpu, fit_wide()
    assert_same_weights(model, expected)
    assert (stream.spoilt, stream.log) == (0, ["compute"] * 40)
    assert 0 < len(driver.pinned) == driver.registrations <= 8
    data.close()
    assert (driver.pinned, driver.faults) == ({}, [])


@linux
@on_torch
def test_copies_to_gpu_1_make_no_context_on_gpu_0(gpu, fit_wide):
    fit_wide()
    assert gpu[0].opened == {1}


@linux
@on_torch
def test_the_late_copies_do_notice_a_slot_that_is_released_early(gpu, fit_wide, monkeypatch):
    stream, _ = gpu
    stream.seconds, finish = 0.2, stream.synchronize
    monkeypatch.setattr(stream, "synchronize", lambda: None)
    monkeypatch.setattr("keras_sharedfeed.batches.slots.Slots.trim", lambda *_, **__: None)
    _, _, data = fit_wide()
    finish()
    data.close()
    assert stream.spoilt


@linux
@on_torch
def test_closing_the_dataset_frees_nothing_that_a_copy_still_reads(gpu, fit_wide):
    class Stop(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            stream.seconds = 1.5 if batch == 4 else 0.03
            self.model.stop_training = batch == 5

    stream, driver = gpu
    _, _, data = fit_wide(Stop(), SlowStep(0.1))
    assert len(stream.running) == 2 * 7
    data.close()
    stream.synchronize()
    eventually(lambda: gc.collect() >= 0 and not driver.pinned)
    assert (stream.spoilt, driver.faults) == (0, [])


@linux
@on_torch
def test_pinning_stays_under_its_cap(gpu, fit_wide, monkeypatch):
    monkeypatch.setattr(cuda, "cap", lambda: 600_000)
    assert_same_weights(*fit_wide()[:2])
    assert gpu[1].registrations == 2


@linux
@on_torch
def test_training_goes_on_if_pinning_fails(gpu, fit_wide):
    gpu[1].status = 2
    with pytest.warns(UserWarning, match="cannot be pinned .*CUDA error 2") as notices:
        assert_same_weights(*fit_wide()[:2])
    assert sum("pinned" in str(notice.message) for notice in notices) == 1
