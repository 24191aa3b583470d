"""GPU idle time, against a fake NVML and, where there is one, a real GPU."""

import math
import time
from types import SimpleNamespace

import keras
import numpy as np
import pynvml
import pytest
import tensorflow as tf
from fake_nvml import Gpu
from marks import unwarned
from models import SlowStep, linear
from support import median, regression, run_script, scalars

import keras_sharedfeed as sf
from keras_sharedfeed.bridge.devices.on_tensorflow import TensorFlowDevice

X, Y = regression(20)
READINGS = "DeviceGetSamples", "DeviceGetUtilizationRates"


def logged(folder, *callbacks, wrap=True):
    data = (
        {"x": sf.SharedQueueDataset((X, Y), 2, workers=0)}
        if wrap
        else {"x": X, "y": Y, "batch_size": 2}
    )
    callbacks = [sf.GPUIdleLogger(folder, "epoch"), SlowStep(0.03), *callbacks]
    linear().fit(**data, epochs=2, callbacks=callbacks, verbose=0)
    return scalars(folder / "feed/train")


def fractions(points):
    return {tag[8]: median(p) for tag, p in points.items() if "gpu" in tag and "fraction" in tag}


@pytest.mark.quiet
@pytest.mark.parametrize("samples", ["timestamped", "missing", "failing", "on another clock"])
def test_idle_time_is_the_rest_of_the_utilisation(nvml, tmp_path, monkeypatch, samples):
    errors = {"missing": pynvml.NVML_ERROR_NOT_SUPPORTED, "failing": pynvml.NVML_ERROR_UNKNOWN}
    nvml.errors["DeviceGetSamples"] = errors.get(samples)
    nvml.clock_error = -3600 * (samples == "on another clock")
    monkeypatch.setattr("keras_sharedfeed.system.nvml._STALE_SECONDS", 0.2)
    points = logged(tmp_path, SlowStep(0.05))
    assert fractions(points) == {"0": pytest.approx(0.7)}
    assert points["idle/gpu0_seconds"][1] == (20, pytest.approx(0.7 * 10 * 0.05, rel=0.4))
    assert nvml.sessions == 0


def test_gpu_figures_need_no_dataset_of_ours(nvml, tmp_path):
    assert fractions(logged(tmp_path, wrap=False)) == {"0": pytest.approx(0.7)}


@pytest.mark.parametrize(("used", "expected"), [([0], "2"), ([1], "0"), ([0, 1], "02")])
def test_the_backends_gpus_are_logged_under_the_numbers_of_nvidia_smi(
    nvml, tmp_path, used, expected
):
    nvml.gpus = [Gpu(10 * number, f"bus {number}") for number in range(3)]
    nvml.driver.bus_ids, nvml.used = ["bus 2", "bus 0"], used  # as CUDA_VISIBLE_DEVICES=2,0 has it
    assert fractions(logged(tmp_path)) == {n: pytest.approx(1 - int(n) / 10) for n in expected}


def test_tensorflows_numbers_become_cudas(monkeypatch):
    gpus = [tf.config.PhysicalDevice(f"/physical_device:GPU:{n}", "GPU") for n in (1, 3)]
    halves = {gpus[0]: [tf.config.LogicalDeviceConfiguration(100)] * 2}
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: gpus)
    monkeypatch.setattr(tf.config, "get_logical_device_configuration", halves.get)
    for devices, expected in [("GPU:1", [1]), ("GPU:2 GPU:0 GPU:1", [1, 3]), ("CPU:0", [])]:
        strategy = SimpleNamespace(extended=SimpleNamespace(worker_devices=devices.split()))
        assert TensorFlowDevice(strategy).gpus == expected


def test_a_gpu_that_the_backend_does_not_use_is_named_and_not_logged(nvml, tmp_path):
    nvml.used = []
    with pytest.warns(UserWarning, match=r"has a GPU, but the tensorflow backend.*\[and-cuda\]"):
        assert not fractions(logged(tmp_path))


@pytest.mark.quiet
def test_compiling_and_validation_are_not_idle_time(nvml, dataset, tmp_path):
    def rest(*_):
        rests.append(span := [time.time(), math.inf])
        time.sleep(0.6)
        span[1] = time.time()

    class SlowToTrace(keras.Sequential):
        def train_step(self, data):
            rest()
            return super().train_step(data)

    rests = []
    nvml.gpus[0].busy = lambda start, end: 100 * (not any(a < start < end < b for a, b in rests))
    (model := SlowToTrace([keras.layers.Dense(1)])).compile("sgd", "mse")
    data = dataset((X, Y), 3, workers=0)  # with a short last batch
    validate = keras.callbacks.LambdaCallback(on_test_end=rest)
    callbacks = [sf.GPUIdleLogger(tmp_path, "epoch"), SlowStep(0.05), validate]
    model.fit(data, validation_data=data, epochs=2, callbacks=callbacks, verbose=0)
    points = scalars(tmp_path / "feed/train")
    assert points["idle/gpu0_fraction"] == [(7, 0), (14, 0)]
    assert points["idle/compile_seconds"][0][1] > 1.2


@pytest.mark.parametrize(
    ("function", "code"),
    [
        ("Init", pynvml.NVML_ERROR_LIBRARY_NOT_FOUND),
        ("Init", pynvml.NVML_ERROR_DRIVER_NOT_LOADED),
        ("Init", pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH),
        ("DeviceGetHandleByPciBusId", pynvml.NVML_ERROR_NO_PERMISSION),
        ("DeviceGetUtilizationRates", pynvml.NVML_ERROR_NOT_SUPPORTED),
        ("DeviceGetUtilizationRates", pynvml.NVML_ERROR_GPU_IS_LOST),
        ("DeviceGetUtilizationRates", pynvml.NVML_ERROR_UNKNOWN),
        ("Init", OSError("libnvidia-ml.so.1: file too short")),
        ("DeviceGetIndex", AttributeError("undefined symbol")),
        ("DeviceGetUtilizationRates", UnicodeDecodeError("utf-8", b"\xf8", 0, 1, "invalid")),
    ],
)
def test_a_failure_gives_one_notice_and_only_input_wait(nvml, tmp_path, function, code):
    nvml.errors = {
        "DeviceGetSamples": pynvml.NVML_ERROR_NOT_SUPPORTED,
        function: code,
        "Shutdown": code,
    }
    with pytest.warns(UserWarning, match="is not logged") as notices:
        points = logged(tmp_path)
    assert sum("is not logged" in str(notice.message) for notice in notices) == 1
    assert set(points) == {
        "idle/input_wait_seconds",
        "idle/input_wait_fraction",
        "idle/compile_seconds",
    }


def test_a_gpu_that_is_lost_keeps_its_earlier_points_and_gets_no_more(nvml, tmp_path):
    def lose(epoch, logs):
        nvml.errors = dict.fromkeys(READINGS, pynvml.NVML_ERROR_GPU_IS_LOST)

    with pytest.warns(UserWarning, match="GPU is lost"):
        points = logged(tmp_path, keras.callbacks.LambdaCallback(on_epoch_end=lose))
    assert points["idle/gpu0_fraction"][0] == (10, pytest.approx(0.7))
    assert sum(seconds for _, seconds in points["idle/gpu0_seconds"][1:]) < 0.1


@unwarned
def test_the_watch_outlasts_a_passing_error(nvml, tmp_path):
    def hiccup(batch, logs):
        nvml.errors = dict.fromkeys(READINGS, pynvml.NVML_ERROR_UNKNOWN) if batch == 3 else {}

    points = logged(tmp_path, keras.callbacks.LambdaCallback(on_train_batch_end=hiccup))
    assert points["idle/gpu0_fraction"] == [(step, pytest.approx(0.7)) for step in (10, 20)]


@pytest.mark.quiet
@pytest.mark.parametrize("culprit", ["Callbacks hold", "The transfer holds"])
def test_what_holds_up_an_idle_gpu_is_named(nvml, dataset, tmp_path, monkeypatch, capsys, culprit):
    def slow_copy(self, batch, stock=TensorFlowDevice._copy):
        time.sleep(0.04)
        return stock(self, batch)

    callbacks = [sf.FeedMonitor(tmp_path)]
    if culprit == "Callbacks hold":
        callbacks.append(SlowStep(0.04))
    else:
        monkeypatch.setattr(TensorFlowDevice, "_copy", slow_copy)
    linear().fit(dataset((X, Y), 1, executor="threads"), callbacks=callbacks, verbose=0)
    assert culprit in capsys.readouterr().out
    assert callbacks[0].diagnosis.advice_gain > 3


@pytest.mark.quiet
@pytest.mark.linux
@pytest.mark.parametrize("given", ["wrapped", "plain"])
def test_a_step_that_returns_before_it_ends_is_not_blamed_on_callbacks(tmp_path, given):
    printed = run_script(tmp_path, "callbacks/asynchronous_steps.py", given, forked=True)
    assert printed.startswith("The GPU is idle though") and "Python launches work" in printed


@pytest.mark.skipif(not tf.config.list_physical_devices("GPU"), reason="needs a real GPU")
def test_a_real_gpu_is_idler_when_it_is_starved(dataset, tmp_path):
    def idle(pause):
        layers = [keras.layers.Dense(4096) for _ in range(12)]
        model = keras.Sequential([keras.Input((256,)), *layers, keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        x = np.zeros((4096, 256), "float32")
        data = dataset(
            (x, x[:, 0]), 4096, batch_transform=lambda b: time.sleep(pause) or b, workers=1
        )
        folder = tmp_path / str(pause)
        steps = 12 if pause else 300
        model.fit(data, steps_per_epoch=steps, callbacks=[sf.GPUIdleLogger(folder)], verbose=0)
        return min(fractions(scalars(folder / "feed/train")).values())

    assert idle(1.0) > idle(0) + 0.3


@unwarned
@pytest.mark.parametrize("has_driver", [False, True])
def test_a_machine_with_no_gpu_gets_no_warning(nvml, tmp_path, has_driver):
    nvml.gpus, nvml.used = [], []
    nvml.errors["Init"] = not has_driver and pynvml.NVML_ERROR_LIBRARY_NOT_FOUND
    assert "idle/input_wait_fraction" in logged(tmp_path)
