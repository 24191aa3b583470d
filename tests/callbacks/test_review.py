"""The diagnosis is live, covers the whole run, and cannot end it."""

import itertools
import threading
import time

import keras
import numpy as np
import pytest
from marks import linux
from models import assert_same_weights, linear, slow_to_trace
from support import eventually, regression, scalars

import keras_sharedfeed as sf

X, Y = regression(40)


class Batches(keras.utils.PyDataset):
    def __init__(self, count, pause):
        super().__init__()
        self.count, self.pause = count, pause

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        time.sleep(self.pause)
        return X[:4], Y[:4]


@pytest.mark.quiet
def test_slow_validation_is_named_beside_quick_training(tmp_path, no_autotuner):
    monitor = sf.FeedMonitor(tmp_path, verbose=0)
    options = {"validation_data": Batches(10, 0.05), "callbacks": [monitor], "verbose": 0}
    history = linear().fit(X, Y, 4, epochs=2, **options).history
    found = monitor.diagnosis
    assert found.bottleneck == "Validation waits for data" and found.estimated_gain > 3
    assert found.hot_spots[0].what == "time.sleep(self.pause)"
    assert "sf.SharedQueueDataset(dataset)" in found.advice
    assert history["val_input_wait"][-1] > 0.8


@pytest.mark.quiet
def test_the_runs_time_is_divided_whole(tmp_path, no_autotuner):
    def save(epoch, logs):
        time.sleep(0.8)

    def stopwatch(times):
        hooks = "on_epoch_begin", "on_epoch_end", "on_train_batch_begin", "on_train_batch_end"
        return keras.callbacks.LambdaCallback(
            **dict.fromkeys(hooks, lambda *_, **__: times.append(time.perf_counter()))
        )

    monitor, model, starts, ends = sf.FeedMonitor(tmp_path, verbose=0), slow_to_trace(), [], []
    saver = keras.callbacks.LambdaCallback(on_epoch_end=save)
    callbacks = [stopwatch(starts), saver, monitor, stopwatch(ends)]
    began = time.perf_counter()
    model.fit(Batches(10, 0.03), epochs=2, callbacks=callbacks, verbose=0)
    took, found = time.perf_counter() - began, monitor.diagnosis
    assert sum(found.seconds.values()) == pytest.approx(took, abs=0.2)
    assert 1.6 < found.seconds["callbacks"] < sum(ends) - sum(starts) + 0.1
    assert found.seconds["input_wait"] == pytest.approx(0.55, abs=0.2)
    assert found.seconds["compiling"] > 1
    assert found.bottleneck == "Callbacks hold up the steps"
    assert found.hot_spots[0].what == "time.sleep(0.8)"
    points = scalars(tmp_path / "feed/train")
    assert sum(points[f"time/{part}"][-1][1] for part in found.seconds) == pytest.approx(1)


def test_a_long_epoch_is_diagnosed_while_it_runs(tmp_path, monkeypatch, capsys):
    def batches():
        for _ in itertools.takewhile(lambda _: not monitor.diagnosis, range(2000)):
            time.sleep(0.03)
            yield X[:4], Y[:4]
        early.append(monitor.diagnosis)

    monkeypatch.setattr("keras_sharedfeed.callbacks.review._FIRST_SECONDS", 2.5)
    monitor, early = sf.FeedMonitor(tmp_path), []
    list(monitor.watch(batches()))
    assert early[0].hot_spots[0].what == "time.sleep(0.03)"
    assert capsys.readouterr().out.count("FeedMonitor: Input-bound in the generator") == 1


@linux
def test_the_memory_of_the_producers_is_plotted(dataset, tmp_path):
    kept = []

    def load(index):
        kept[:] = kept or [np.ones(100_000_000, "uint8")]
        return index

    def plotted():
        list(monitor.watch(data))
        points = scalars(tmp_path / "feed/train")
        return points if points.get("memory/producers_bytes", [(0, 0)])[-1][1] > 1e8 else None

    monitor = sf.FeedMonitor(tmp_path, "epoch", verbose=0)
    data = dataset(range(4), 1, transform=load, workers=1, executor="processes")
    assert eventually(plotted)["memory/trainer_bytes"][-1][1] > 1e7


def test_a_line_is_text_on_the_page_and_on_the_terminal(tmp_path, capsys):
    from tensorboard.plugin_util import markdown_to_safe_html

    file = tmp_path / "<b>*x*|.py"
    line = "time.sleep(0.2)  # <img src=x> | `a` **b** {share} \x1b[2J \\"
    file.write_text(f"def items():\n  for _ in range(12):\n    {line}\n    yield 0\n")
    exec(compile(file.read_text(), str(file), "exec"), scope := {"time": time})
    list(sf.FeedMonitor(tmp_path).watch(scope["items"]()))
    page = markdown_to_safe_html(scalars(tmp_path / "feed/train")["diagnosis"][-1][1])
    assert "<code>&lt;b&gt;*x*|.py:3</code>" in page
    assert "# &lt;img src=x&gt; | `a` **b** {share}  [2J \\</code>" in page
    printed = capsys.readouterr().out
    assert "{share}" in printed and "\x1b" not in printed


@pytest.mark.parametrize(
    "broken",
    [
        "callbacks.loggers.Review",
        "callbacks.review.diagnose",
        "callbacks.review.Review.before_step",
        "callbacks.review.Review.close",
        "callbacks.samples.write_samples",
        "callbacks.runs.EventWriter.scalars",
    ],
)
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_fault_of_the_monitor_is_one_warning(dataset, tmp_path, monkeypatch, broken, is_wrapped):
    def train(*callbacks):
        data = dataset((X, Y), 4, workers=0) if is_wrapped else Batches(10, 0)
        (model := linear(run_eagerly=True)).fit(data, epochs=2, callbacks=[*callbacks], verbose=0)
        return model

    monkeypatch.setattr(f"keras_sharedfeed.{broken}", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="Training goes on without FeedMonitor") as caught:
        assert_same_weights(train(sf.FeedMonitor(tmp_path, samples=1)), train(), 0)
    assert sum("FeedMonitor" in str(one.message) for one in caught) == 1


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize(
    "broken",
    ["measure.stacks.StackReader.read", "system.threads.states", "system.machine.family_memory"],
)
def test_a_fault_of_a_background_thread_leaves_the_rest(tmp_path, monkeypatch, broken):
    monkeypatch.setattr(f"keras_sharedfeed.{broken}", lambda *_: 1 / 0)
    monitor = sf.FeedMonitor(tmp_path, verbose=0)
    assert len([*monitor.watch(time.sleep(0.02) for _ in range(12))]) == 12
    assert monitor.diagnosis.bottleneck == "Input-bound in the generator"
    eventually(lambda: all("sharedfeed memory" not in one.name for one in threading.enumerate()))
