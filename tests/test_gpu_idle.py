"""GPU idle time, against a fake NVML and, where there is one, a real GPU."""

import os
import time

import keras
import numpy as np
import pynvml
import pytest
import tensorflow as tf
from fake_nvml import Gpu
from models import SlowStep, linear
from support import median, regression, scalars

import keras_sharedfeed as sf

X, Y = regression(20)


def logged(folder, *callbacks, wrap=True):
    data = (
        {"x": sf.SharedQueueDataset((X, Y), 2, workers=0)}
        if wrap
        else {"x": X, "y": Y, "batch_size": 2}
    )
    callbacks = [sf.GPUIdleLogger(folder, "epoch"), *callbacks]
    linear().fit(**data, epochs=2, callbacks=callbacks, verbose=0)
    return scalars(folder / "feed/train")


def fractions(points):
    return {tag[8]: median(p) for tag, p in points.items() if "gpu" in tag and "fraction" in tag}


@pytest.mark.quiet
def test_idle_time_is_the_rest_of_the_utilisation(nvml, tmp_path):
    points = logged(tmp_path, SlowStep(0.05))
    assert fractions(points) == {"0": pytest.approx(0.7)}
    assert points["idle/gpu0_seconds"][1] == (20, pytest.approx(0.7 * 10 * 0.05, rel=0.4))
    assert nvml.sessions == 0


def test_gpu_figures_need_no_dataset_of_ours(nvml, tmp_path):
    with pytest.warns(UserWarning, match="Wrap the input"):
        assert fractions(logged(tmp_path, wrap=False)) == {"0": pytest.approx(0.7)}


@pytest.mark.parametrize(
    ("visible", "ours", "expected"),
    [
        (None, None, "012"),
        (None, 1, "1"),
        ("2,0", None, "02"),
        ("GPU-b", None, "1"),
        ("1,7,2", None, "1"),
        ("", None, ""),
        ("-1", None, ""),
        ("MIG-abc", None, ""),
    ],
)
def test_only_this_processs_gpus_are_logged(nvml, tmp_path, monkeypatch, visible, ours, expected):
    nvml.gpus = [
        Gpu(10 * n, f"GPU-{c}123", pids=[os.getpid()] * (n == ours)) for n, c in enumerate("abc")
    ]
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert fractions(logged(tmp_path)) == {n: pytest.approx(1 - int(n) / 10) for n in expected}


def test_an_ambiguous_number_is_not_guessed(nvml, tmp_path, monkeypatch):
    nvml.gpus = [Gpu(name="T4"), Gpu(name="H100")]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with pytest.warns(UserWarning, match="CUDA_DEVICE_ORDER=PCI_BUS_ID"):
        assert not fractions(logged(tmp_path))


@pytest.mark.parametrize(
    ("function", "code"),
    [
        ("Init", pynvml.NVML_ERROR_LIBRARY_NOT_FOUND),
        ("Init", pynvml.NVML_ERROR_DRIVER_NOT_LOADED),
        ("Init", pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH),
        ("DeviceGetHandleByIndex", pynvml.NVML_ERROR_NO_PERMISSION),
        ("DeviceGetUtilizationRates", pynvml.NVML_ERROR_NOT_SUPPORTED),
        ("DeviceGetUtilizationRates", pynvml.NVML_ERROR_GPU_IS_LOST),
        ("Init", OSError("libnvidia-ml.so.1: file too short")),
        ("DeviceGetCount", AttributeError("undefined symbol")),
        ("DeviceGetUtilizationRates", UnicodeDecodeError("utf-8", b"\xf8", 0, 1, "invalid")),
    ],
)
def test_a_failure_gives_one_notice_and_only_input_wait(nvml, tmp_path, function, code):
    nvml.errors = {function: code, "Shutdown": code}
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
        nvml.errors["DeviceGetUtilizationRates"] = pynvml.NVML_ERROR_GPU_IS_LOST

    with pytest.warns(UserWarning, match="GPU is lost"):
        points = logged(tmp_path, keras.callbacks.LambdaCallback(on_epoch_end=lose))
    assert [step for step, _ in points["idle/gpu0_fraction"]] == [10]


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
