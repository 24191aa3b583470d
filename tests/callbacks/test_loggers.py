"""The numbers in TensorBoard are true, and TensorBoard can read them."""

import json
import os
import re
import subprocess
import sys
import time
import urllib.parse
import urllib.request

import keras
import numpy as np
import pytest
from models import SlowStep, linear, slow_to_trace
from support import eventually, median, regression, scalars

import keras_sharedfeed as sf

X, Y = regression(60)
TAGS = {
    "queue/fill",
    "queue/batches",
    "queue/bytes",
    "data_age/seconds",
    "data_age/max_seconds",
    "data_age/steps",
    "data_age/dropped",
    "idle/compile_seconds",
    "idle/input_wait_seconds",
    "idle/input_wait_fraction",
    "throughput/samples_per_second",
    "producers/count",
    "producers/busy_fraction",
    "producers/restarts",
    "producers/skipped",
}


def paced(dataset, folder, producer, step):
    data = dataset((X, Y), 1, transform=lambda s: time.sleep(producer) or s, workers=1, capacity=5)
    callbacks = [SlowStep(step), sf.FeedMonitor(folder, update_freq=5)]
    history = linear().fit(data, callbacks=callbacks, verbose=0).history
    return {
        tag: median(p) for tag, p in scalars(folder / "feed/train").items() if tag in TAGS
    }, history


@pytest.mark.quiet
def test_a_slow_producer_shows_as_waiting_and_an_empty_queue(dataset, tmp_path):
    logged, history = paced(dataset, tmp_path, producer=0.04, step=0.01)
    assert logged["idle/input_wait_fraction"] == pytest.approx(0.75, abs=0.12)
    assert logged["idle/input_wait_seconds"] == pytest.approx(0.03, abs=0.01)
    assert history["input_wait"] == [pytest.approx(0.75, abs=0.15)]
    assert logged["queue/fill"] < 0.05
    assert logged["producers/busy_fraction"] > 0.9
    assert logged["throughput/samples_per_second"] == pytest.approx(25, rel=0.2)


@pytest.mark.quiet
def test_a_slow_step_shows_as_a_full_queue_of_old_batches(dataset, tmp_path):
    logged, history = paced(dataset, tmp_path, producer=0.01, step=0.04)
    assert logged["idle/input_wait_fraction"] < 0.05
    assert logged["queue/fill"] > 0.95
    assert history["queue_fill"][0] > 0.85
    assert logged["queue/batches"] == pytest.approx(5, abs=0.3)
    assert logged["data_age/steps"] == pytest.approx(5, abs=1.1)
    assert logged["data_age/seconds"] == pytest.approx(5 * 0.04, rel=0.25)
    assert logged["producers/busy_fraction"] == pytest.approx(0.25, abs=0.1)


@pytest.mark.quiet
def test_validation_and_tracing_are_not_training_time(dataset, tmp_path):
    model = slow_to_trace()
    nap = keras.callbacks.LambdaCallback(on_test_end=lambda logs: time.sleep(1))
    data = dataset((X, Y), 7)  # the short last batch is traced too
    callbacks = [SlowStep(0.02), nap, sf.FeedMonitor(tmp_path, "epoch")]
    model.fit(data, validation_data=data, epochs=2, callbacks=callbacks, verbose=0)
    rates = scalars(tmp_path / "feed/train")["throughput/samples_per_second"]
    assert [step for step, _ in rates] == [9, 18]
    assert min(rate for _, rate in rates) > 60 / 0.9
    assert [step for step, _ in scalars(tmp_path / "feed/validation")["queue/fill"]] == [9, 18]


def test_three_loggers_share_a_run_and_steps_rise_across_fits(dataset, tmp_path):
    model, data = linear(), dataset((X, Y), 6)
    loggers = [
        kind(tmp_path, 4) for kind in (sf.QueueFillLogger, sf.DataAgeLogger, sf.GPUIdleLogger)
    ]
    csv = keras.callbacks.CSVLogger(tmp_path / "log.csv")
    model.fit(data, epochs=2, callbacks=[*loggers, csv], verbose=0)
    assert len(list((tmp_path / "feed/train").iterdir())) == 1
    model.fit(data, callbacks=loggers, verbose=0)
    points = scalars(tmp_path / "feed/train")
    assert set(points) == {tag for tag in TAGS if tag.startswith(("queue", "data_age", "idle"))}
    for tag in points:
        assert [step for step, _ in points[tag]] == [4, 8, 12, 16, 20, 24, 28, 30]
    assert (
        (tmp_path / "log.csv").read_text().startswith("epoch,data_age,input_wait,loss,queue_fill")
    )


def test_steps_rise_when_the_models_optimizer_is_never_used(dataset, tmp_path):
    class Custom(keras.Sequential):
        def train_step(self, data):
            return {}

    model = Custom([keras.layers.Identity()])
    model.compile()
    model.fit(dataset(X, 6), epochs=2, callbacks=[sf.QueueFillLogger(tmp_path, "epoch")], verbose=0)
    assert [step for step, _ in scalars(tmp_path / "feed/train")["queue/fill"]] == [10, 20]


def test_points_reach_the_disk_while_training_runs(dataset, tmp_path):
    def look(batch, logs):
        if batch == 28:
            eventually(lambda: len(scalars(tmp_path / "feed/train").get("queue/fill", [])) > 2, 10)

    looker = keras.callbacks.LambdaCallback(on_train_batch_end=look)
    linear().fit(
        dataset((X, Y), 2), callbacks=[SlowStep(0.02), sf.FeedMonitor(tmp_path), looker], verbose=0
    )


@pytest.mark.parametrize("name", ["../../out", "/abs", "..", "<b>x</b>", "a\0b", "é" * 300])
def test_a_name_is_never_a_path_or_markup(dataset, tmp_path, name):
    data = dataset((X, Y), 30, name=name, workers=0)
    linear().fit(data, callbacks=[sf.FeedMonitor(tmp_path / "a/logs")], verbose=0)
    (file,) = (path for path in tmp_path.rglob("*") if path.is_file())
    assert file.parent.parent == tmp_path / "a/logs/feed"
    assert re.fullmatch(r"\w[\w.-]*", file.parent.name)


@pytest.mark.parametrize("update_freq", [0, "batches", 1.5])
def test_a_bad_update_freq_is_refused(update_freq):
    with pytest.raises(sf.FeedError, match='"epoch" or "auto"'):
        sf.FeedMonitor(update_freq=update_freq)


def test_real_tensorboard_serves_every_tag(dataset, tmp_path, nvml):
    monitor = sf.FeedMonitor(tmp_path, "epoch")
    callbacks = [monitor, keras.callbacks.TensorBoard(str(tmp_path)), SlowStep(0.03)]
    linear().fit(dataset((X, Y), 6), epochs=2, callbacks=callbacks, verbose=0)
    command = ["-m", "tensorboard.main", "--host=127.0.0.1", "--port=0", "--load_fast=false"]
    board = subprocess.Popen(
        [sys.executable, *command, f"--logdir={tmp_path}"], stderr=subprocess.PIPE, text=True
    )
    try:
        url = next(filter(None, (re.search(r"http://127\S+/", line) for line in board.stderr)))[0]
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def get(route, **query):
            address = f"{url}data/plugin/{route}?{urllib.parse.urlencode(query)}"
            with opener.open(address, timeout=30) as response:
                return json.load(response)

        expected = TAGS | {"idle/gpu0_seconds", "idle/gpu0_fraction"}
        expected |= {"memory/trainer_bytes", "memory/producers_bytes"}
        expected |= {f"time/{part}" for part in monitor.diagnosis.seconds}
        run = os.path.join("feed", "train")
        eventually(lambda: set(get("scalars/tags").get(run, ())) == expected)
        for tag, about in get("scalars/tags")[run].items():
            assert len(about["description"]) > 20
            eventually(lambda tag=tag: get("scalars/scalars", run=run, tag=tag)[-1][1] == 20)
            assert np.isfinite(get("scalars/scalars", run=run, tag=tag)).all()
        charts = [c for group in get("custom_scalars/layout")["category"] for c in group["chart"]]
        assert len(charts) == 8
        for chart in charts:
            (pattern,) = chart["multiline"]["tag"]
            assert get("custom_scalars/scalars", run=run, tag=pattern)["tag_to_events"]
    finally:
        board.kill()
        board.communicate()


@pytest.mark.parametrize("wrap", [False, True])
@pytest.mark.parametrize("update_freq", [40, "epoch"])
def test_quick_steps_are_all_counted_without_the_optimizer(dataset, tmp_path, wrap, update_freq):
    class Untrained(keras.Sequential):
        def train_step(self, data):
            return self.test_step(data)

    (model := Untrained([keras.layers.Dense(1)])).compile("sgd", "mse")
    x, y = regression(100)
    data = {"x": dataset((x, y), 1, workers=0)} if wrap else {"x": x, "y": y, "batch_size": 1}
    model.fit(**data, epochs=2, callbacks=[sf.GPUIdleLogger(tmp_path, update_freq)], verbose=0)
    steps = [step for step, _ in scalars(tmp_path / "feed/train")["idle/input_wait_seconds"]]
    assert steps == ([100, 200] if update_freq == "epoch" else [40, 80, 120, 160, 200])
