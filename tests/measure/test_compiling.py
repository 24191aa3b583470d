"""Time spent compiling is told from training time, and named when there is much of it."""

import keras
import numpy as np
import pytest
from support import scalars

import keras_sharedfeed as sf
from keras_sharedfeed.measure.timer import CompileDetector


@pytest.mark.backends("tensorflow", "jax")
def test_a_model_that_compiles_for_each_length_is_told_of_pad_to_multiple(
    dataset, tmp_path, capsys
):
    samples = [(np.ones((1 + n, 2), "float32"), np.float32(1)) for n in range(24)]
    layers = [keras.layers.Dense(1), keras.layers.GlobalAveragePooling1D()]
    model = keras.Sequential([keras.Input((None, 2)), *layers])
    model.compile("sgd", "mse", jit_compile=True)
    data = dataset(samples, 2, pad_value=0, shuffle=False, workers=0)
    for _ in range(2):
        model.fit(data, callbacks=[sf.FeedMonitor(tmp_path, "epoch")], verbose=0)
    points = scalars(tmp_path / "feed/train")
    (_, first), (_, second) = points["diagnosis"]
    assert first.startswith(b"Recompiling for new shapes: 11 steps") and b"Recomp" not in second
    assert capsys.readouterr().out.count("`pad_to_multiple=8` ") == 1
    assert [seconds > 0.12 for _, seconds in points["idle/compile_seconds"]] == [True, False]


def compiled(steps, **options):
    """`steps` are (length, seconds)."""
    detector = CompileDetector(**options)
    return [round(detector.judge([(n, 100 * n)], took), 3) for n, took in steps]


def test_a_short_last_batch_counts_only_beyond_a_usual_step():
    assert compiled([(32, 2), (32, 0.1), (32, 0.5), (7, 3.15), (7, 0.1)]) == [2, 0, 0, 3, 0]


def test_every_shape_compiles_under_xla_even_before_a_usual_step_is_known():
    assert compiled([(n, 1) for n in (5, 9, 2, 7)], for_each_shape=True) == [1, 1, 1, 1]


def test_longer_sequences_are_not_taken_for_compiling():
    steps = [(n, 0.001 * n + 1e-5 * n * n) for n in (20, 30, 25, 400, 28, 900, 40)]
    assert not any(compiled(steps)[2:])
