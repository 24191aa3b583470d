"""Each model has a run of its own in a folder, and stays in it. No curve doubles back."""

import sys
import time

import keras
import pytest
from marks import all_backends
from models import linear
from support import regression, run_script, scalars
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.summary.writer import event_file_writer

import keras_sharedfeed as sf
from keras_sharedfeed.callbacks.runs import EventWriter

X, Y = regression(8)


@pytest.fixture
def fit(dataset, tmp_path):
    """An epoch has four steps."""

    def run(model, *callbacks, update_freq="epoch", name=None, **options):
        data = dataset((X, Y), 2, workers=0, seed=0, name=name)
        monitor = sf.FeedMonitor(tmp_path / "logs", update_freq, verbose=0)
        options.setdefault("validation_data", data.replace(name=None))
        model.fit(data, callbacks=[monitor, *callbacks], verbose=0, **options)
        return model

    return run


def shown(tmp_path):
    """By run, the steps that TensorBoard would plot."""
    root = tmp_path / "logs/feed"
    runs = {file.parent for file in root.rglob("*tfevents*")}
    return {
        run.relative_to(root).as_posix(): [
            event.step for event in EventAccumulator(str(run)).Reload().Tensors("queue/fill")
        ]
        for run in runs
    }


def reloaded(model, tmp_path):
    """As another program would have it."""
    model.save(tmp_path / "model.keras")
    return keras.saving.load_model(tmp_path / "model.keras")


def test_new_models_get_new_runs_and_an_old_one_goes_back_to_its_own(fit, tmp_path):
    first = fit(linear(), validation_data=None)
    fit(linear(), epochs=2)
    fit(first)
    assert shown(tmp_path) == {
        "train": [4, 8],
        "validation": [8],
        "train_2": [4, 8],
        "validation_2": [4, 8],
    }


def test_a_model_that_is_compiled_again_goes_on_from_its_last_step(fit, tmp_path):
    model = fit(linear(), epochs=2)
    model.compile("adam", "mse")
    fit(reloaded(fit(model), tmp_path))
    assert shown(tmp_path) == {"train": [4, 8, 12, 16], "validation": [4, 8, 12, 16]}


def test_a_saved_model_continues_its_own_run_among_others(fit, tmp_path):
    fit(linear(), name="a", epochs=2)
    model = fit(linear(), name="b")
    fit(linear(), name="b", epochs=3)
    fit(reloaded(model, tmp_path), name="b", initial_epoch=1, epochs=2)
    runs = shown(tmp_path)
    assert (runs["b"], runs["validation_2"], len(runs)) == ([4, 8], [4, 8], 6)


def test_each_fine_tuning_of_one_saved_model_is_a_run(fit, tmp_path):
    (base := linear()).fit(X, Y, batch_size=1, verbose=0)
    for _ in range(2):
        fit(reloaded(base, tmp_path), validation_data=None)
    assert shown(tmp_path) == {"train": [12], "train_2": [12]}


def test_initial_epoch_continues_the_newest_run_although_the_optimizer_is_new(fit, tmp_path):
    fit(linear(), validation_data=None)
    fit(linear(), validation_data=None, initial_epoch=1, epochs=2)
    assert shown(tmp_path) == {"train": [4, 8]}


@pytest.mark.parametrize("kind", [sf.BackupAndRestore, keras.callbacks.BackupAndRestore])
def test_a_resumed_run_stays_in_its_own_and_loses_the_steps_that_are_repeated(fit, tmp_path, kind):
    class Crash(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            if int(self.model.optimizer.iterations) == 7:
                raise KeyboardInterrupt

    options = {"update_freq": 1, "epochs": 2}
    with pytest.raises(KeyboardInterrupt):
        fit(linear(), kind(str(tmp_path / "backup")), Crash(), **options)
    fit(linear())
    fit(linear(), kind(str(tmp_path / "backup")), **options)
    runs = shown(tmp_path)
    assert (runs["train"], runs["validation"], len(runs)) == (list(range(1, 9)), [4, 8], 4)


def test_a_runs_files_stay_in_order_when_their_counter_gains_a_digit(tmp_path, monkeypatch):
    monkeypatch.setattr(event_file_writer._global_uid, "_value", 8)
    time.sleep(1 - time.time() % 1)
    for step in (1, 2, 3, 4):
        (run := EventWriter(str(tmp_path / "logs/feed/train"))).scalars(step, {"queue/fill": 0.0})
        run.flush()
    assert shown(tmp_path) == {"train": [1, 2, 3, 4]}


@all_backends
def test_steps_are_updates_and_the_optimizer_is_not_read_between_them(fit, tmp_path, monkeypatch):
    readers, stock = [], keras.optimizers.SGD.iterations

    def iterations(optimizer):
        readers.append(sys._getframe(1).f_globals["__name__"].partition(".")[0])
        return stock.fget(optimizer)

    monkeypatch.setattr(keras.optimizers.SGD, "iterations", property(iterations))
    model = linear(optimizer=keras.optimizers.SGD(gradient_accumulation_steps=3))
    fit(model, update_freq=1, steps_per_epoch=20, epochs=2, validation_data=None)
    assert shown(tmp_path) == {"train": list(range(1, 14))}
    assert (int(model.optimizer.iterations), readers.count(sf.__name__)) == (13, 3)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_each_trial_of_keras_tuner_has_its_runs(dataset, tmp_path):
    import keras_tuner

    tuner = keras_tuner.GridSearch(
        lambda hp: linear(optimizer=hp.Choice("optimizer", ["sgd", "adam"])),
        objective="loss",
        executions_per_trial=2,
        directory=tmp_path / "tuner",
    )
    monitor = sf.FeedMonitor(tmp_path / "logs", "epoch")
    tuner.search(dataset((X, Y), 2, workers=0), epochs=2, callbacks=[monitor], verbose=0)
    names = [f"trial_{one}/{run}" for one in tuner.oracle.trials for run in ("train", "train_2")]
    assert len(names) == 4 and shown(tmp_path) == {name: [4, 8] for name in names}


@pytest.mark.backends("jax", "torch")
def test_writing_a_run_does_not_import_tensorflow(tmp_path):
    assert run_script(tmp_path, "callbacks/watched_fit.py").strip() == "False"
    assert "idle/compile_seconds" in scalars(tmp_path / "logs/feed/train")
