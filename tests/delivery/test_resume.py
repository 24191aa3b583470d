"""States and backups."""

import functools
import itertools
import json
import os
import shutil
import signal
import subprocess
import warnings

import keras
import numpy as np
import psutil
import pytest
from models import assert_same_weights, linear
from support import ROOT, finish, flat, ids, regression, run_script, start_script
from user_code import Resumable

import keras_sharedfeed as sf
from keras_sharedfeed.callbacks.backup import BackupFolder

X, Y = regression()


def train(folder, *args, status=0):
    return run_script(folder, "delivery/train_with_a_fault.py", *args, status=status, forked=True)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return json.loads(train(tmp_path_factory.mktemp("whole"), "b", 2, 0, "", -1))


@pytest.mark.linux
def test_two_kills_one_of_them_during_a_save_change_nothing(tmp_path, undisturbed):
    train(tmp_path, "b", 1, 2, "kill", 4, status=-signal.SIGKILL)
    train(tmp_path, "b", 3, 2, "kill in save", 11, status=-signal.SIGKILL)
    resumed = json.loads(train(tmp_path, "b", 0, 2, "", -1))
    assert resumed["weights"] == undisturbed["weights"]
    assert resumed["steps"] == [3, 7, 7]
    assert resumed["mae"] == undisturbed["mae"][1:]
    assert not (tmp_path / "b").exists()


@pytest.mark.linux
def test_sigterm_to_every_process_saves_after_the_current_step(tmp_path, undisturbed):
    script = "delivery/train_with_a_fault.py"
    trainer = start_script(
        tmp_path, script, "b", 2, 0, "pause", 9, forked=True, stdin=subprocess.PIPE
    )
    assert trainer.stdout.readline() == "now\n"
    for process in [*psutil.Process(trainer.pid).children(), trainer]:
        process.terminate()
    assert "saved in b" in finish(trainer, 143)[1]
    resumed = json.loads(train(tmp_path, "b", 1, 0, "", -1))
    assert resumed["steps"] == [4, 7, 7]
    assert resumed["weights"] == undisturbed["weights"]


class Crash(keras.callbacks.Callback):
    def __init__(self, step):
        super().__init__()
        self.step = step

    def on_train_batch_end(self, batch, logs=None):
        if int(self.model.optimizer.iterations) >= self.step:
            raise ConnectionError


@pytest.fixture(autouse=True)
def sigterm_handler():
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)


def fit(folder, *callbacks, source=(X, Y), model=None, save_freq=1, double=False, **options):
    model = model or linear(optimizer="adam")
    callbacks = [sf.BackupAndRestore(folder, save_freq, double), *callbacks]
    data = sf.SharedQueueDataset(source, 20, seed=0, workers=0)
    model.fit(data, epochs=3, callbacks=callbacks, verbose=0, **options)
    return model


def crash(folder, step, **options):
    with pytest.raises(ConnectionError):
        fit(folder, Crash(step), **options)


@pytest.mark.filterwarnings("ignore:Resuming a stream")
@pytest.mark.parametrize(
    "options",
    [{}, {"steps_per_epoch": 2}, {"source": lambda: zip(X, Y, strict=True)}],
    ids=["passes", "steps_per_epoch", "stream"],
)
def test_a_crash_at_any_step_changes_nothing(tmp_path, options):
    new = functools.partial(linear, optimizer="adam", run_eagerly=True)  # quicker than tracing
    whole = fit(tmp_path, model=new(), **options)
    for step in range(1, 7):
        crash(tmp_path, step, model=new(), **options)
        assert_same_weights(fit(tmp_path, model=new(), **options), whole, tolerance=0)


@pytest.mark.backends("tensorflow", "jax")
@pytest.mark.filterwarnings("ignore:Resuming a stream")
@pytest.mark.parametrize("kind", ["generator", "interleave"])
def test_a_stream_that_was_saved_at_its_last_batch_goes_on(dataset, kind):
    rows = [*zip(X, Y, strict=True)]
    source = (
        sf.interleave([rows[:20], rows[20:]], [1, 1]) if kind == "interleave" else rows.__iter__
    )
    data, resumed = (dataset(source, 20, workers=0) for _ in "ab")
    list(itertools.islice(data, 3))
    resumed.set_state(data.get_state())
    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(resumed, shuffle=False, verbose=0)
    assert (int(model.optimizer.iterations), resumed.get_state()["pass"]) == (3, 2)


@pytest.mark.filterwarnings("error:Resuming a stream")
def test_a_backup_holds_the_state_of_a_stream(tmp_path):
    class Rows(Resumable):
        def item(self, number):
            return X[number], Y[number]

    def options():
        return {"model": linear(optimizer="adam", run_eagerly=True), "source": Rows(len(X))}

    whole = fit(tmp_path, **options())
    crash(tmp_path, 7, **options())
    assert_same_weights(fit(tmp_path, **options()), whole, tolerance=0)


@pytest.mark.backends("tensorflow", "jax")
@pytest.mark.filterwarnings("ignore:Resuming a stream")
def test_tf_data_with_a_seeded_shuffle_resumes_exactly_in_any_pass(tmp_path):
    import tensorflow as tf

    def options():
        source = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(50, seed=1)
        return {"model": linear(optimizer="adam", run_eagerly=True), "source": source}

    whole = fit(tmp_path, **options())
    for step in (1, 2, 7):
        crash(tmp_path, step, **options())
        assert_same_weights(fit(tmp_path, **options()), whole, tolerance=0)


@pytest.mark.filterwarnings("ignore:Resuming a stream")
@pytest.mark.parametrize("again", [np.arange(40)[::-1], np.arange(6), np.r_[1, 0, 2:40]])
@pytest.mark.parametrize("dtype", [int, float])
def test_a_stream_that_differs_when_it_is_read_again_is_refused(dataset, again, dtype):
    data = dataset(np.arange(40, dtype=dtype).__iter__, 4, workers=0)
    list(itertools.islice(data, 3))
    state = json.loads(json.dumps(data.get_state()))
    resumed = dataset(again.astype(dtype).__iter__, 4, workers=0)
    resumed.set_state(state)
    assert resumed.get_state() == state
    for _ in range(2):
        with pytest.raises(sf.FeedError, match=r"first 3 batches are not those.*max_age=1e9"):
            list(resumed)
    fresh = resumed.replace(max_age=1e9)
    fresh.set_state(state)
    assert flat(fresh) == again.tolist()


def test_a_fit_after_a_resumed_one_starts_at_its_own_first_epoch(tmp_path):
    crash(tmp_path, 5)
    assert fit(tmp_path).fit(X, Y, epochs=2, verbose=0).epoch == [0, 1]


def test_sigterm_still_ends_a_program_whose_fit_has_raised(tmp_path):
    received = []
    signal.signal(signal.SIGTERM, lambda *_: received.append(1))
    crash(tmp_path, 1)
    signal.raise_signal(signal.SIGTERM)
    assert received == [1]


def test_a_backup_of_another_model_or_source_is_refused_and_kept(tmp_path):
    crash(tmp_path, 2)
    with pytest.raises(sf.FeedError, match="another model"):
        fit(tmp_path, model=linear(optimizer="sgd"))
    with pytest.raises(sf.FeedError, match="its length is 50"):
        fit(tmp_path, source=(X[1:], Y[1:]))
    assert (tmp_path / "backup.zip").exists()


def test_a_damaged_backup_is_an_error_unless_there_is_one_before_it(tmp_path):
    crash(tmp_path / "single", 2)
    crash(tmp_path / "double", 2, double=True)
    for folder in tmp_path.iterdir():
        os.truncate(folder / "backup.zip", 100)
    with pytest.raises(sf.FeedError, match="is damaged"):
        fit(tmp_path / "single")
    with pytest.warns(UserWarning, match="the one before it"):
        assert_same_weights(fit(tmp_path / "double"), fit(tmp_path / "new"), tolerance=0)


def test_two_writers_in_one_folder_keep_the_backup_before_the_latest(dataset, tmp_path):
    """As under Horovod, where the processes cannot elect one."""
    options = {"double_checkpoint": True, "delete_checkpoint": False}
    backups = [sf.BackupAndRestore(tmp_path, **options) for _ in range(2)]
    linear().fit(dataset((X, Y), 25, workers=0), epochs=3, callbacks=backups, verbose=0)
    os.truncate(tmp_path / "backup.zip", 100)
    with pytest.warns(UserWarning, match="the one before it"):
        again = linear().fit(dataset((X, Y), 25, workers=0), epochs=3, callbacks=backups[:1])
    assert again.epoch == [2]


def test_other_files_in_the_backup_folder_are_left_alone(tmp_path):
    (tmp_path / "notes.txt").touch()
    fit(tmp_path)
    assert os.listdir(tmp_path) == ["notes.txt"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"length": 9}, "its length is 9"),
        ({"seed": 1}, "its seed is 1"),
        ({"batch_size": 5}, "its batch_size is 5"),
        ({"version": 2}, "Upgrade"),
        ({"batch": -1}, "damaged"),
        ({"batch": 5}, "has only 5"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(dataset, change, message):
    data = dataset(np.arange(10), 2)
    with pytest.raises(sf.FeedError, match=message):
        data.set_state({**data.get_state(), **change})


def test_a_pass_is_not_finished_in_another_order(dataset):
    data, resumed = (dataset((X, Y), 20, workers=0) for _ in "ab")
    linear().fit(data, steps_per_epoch=1, verbose=0)
    resumed.set_state(data.get_state())
    with pytest.raises(sf.FeedError, match="Give the dataset shuffle=True"):
        list(resumed)


def test_a_state_of_version_1_gives_the_batches_that_it_always_gave(dataset):
    stored = json.loads((ROOT / "tests/stored/states_v1.json").read_text())
    for state, expected in stored:
        data = dataset(range(state["length"]), 4, shuffle=True, seed=5, workers=0)
        data.set_state(state)
        assert ids([next(iter(data))]) == [expected]


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_a_released_backup_resumes(tmp_path, release):
    shutil.copy(ROOT / f"tests/stored/backup_{release}.zip", tmp_path / "backup.zip")
    steps = []
    counter = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: steps.append(1))
    assert_same_weights(fit(tmp_path, counter), fit(tmp_path / "new"))
    assert len(steps) == 9 - 4


@pytest.mark.parametrize("kind", ["side", "side of a side", "order", "weights", "sources", "mix"])
def test_a_state_of_other_samples_of_the_same_number_is_refused(dataset, kind):
    def whole(**options):
        return dataset(np.arange(40), 2, workers=0, **options)

    def mixed(weights, cut=20):
        return dataset(sf.interleave(np.split(np.arange(40), [cut]), weights), 2, workers=0)

    saver, other = {
        "side": lambda: whole().split(0.5),
        "side of a side": lambda: [side.split(0.5)[0] for side in whole().split(0.5)],
        "order": lambda: (whole().split(0.5)[0], whole(shuffle=False).split(0.5)[0]),
        "weights": lambda: (mixed([3, 1]), mixed([1, 3])),
        "sources": lambda: (mixed([3, 1]), mixed([3, 1], cut=10)),
        "mix": lambda: (mixed([3, 1]), whole()),
    }[kind]()
    next(iter(saver))
    state = json.loads(json.dumps(saver.get_state()))
    saver.set_state(state)
    with pytest.raises(sf.FeedError, match=r"its (split|interleave) is"):
        other.set_state(state)


def test_any_flipped_bit_in_a_backups_directory_gives_it_or_the_one_before(tmp_path):
    crash(tmp_path, 4, double=True)
    whole, folder = (tmp_path / "backup.zip").read_bytes(), BackupFolder(tmp_path)
    start, found = whole.index(b"PK\x01\x02"), set()
    for bit in range(8 * start, 8 * (start + 60)):
        damaged = bytearray(whole)
        damaged[bit // 8] ^= 1 << bit % 8
        (tmp_path / "backup.zip").write_bytes(damaged)
        with warnings.catch_warnings(action="ignore"):
            found.add(folder.load().step)
    assert found == {0, 1}


@pytest.mark.parametrize("place", [0, 4], ids=["backup first", "backup last"])
def test_kerass_callbacks_remember_their_best_across_a_resume(tmp_path, place):
    scores = [5.0, 1.0, 3.0, 4.0, 2.0, 6.0, 0.0]

    def run(folder, *crashes):
        score = lambda epoch, logs: logs.update(score_loss=scores[epoch])  # noqa: E731
        watched = {"monitor": "score_loss", "mode": "min"}
        best = folder / "{epoch}.weights.h5"
        callbacks = [
            keras.callbacks.LambdaCallback(on_epoch_end=score),
            keras.callbacks.ModelCheckpoint(
                best, save_best_only=True, save_weights_only=True, **watched
            ),
            keras.callbacks.ReduceLROnPlateau(patience=2, **watched),
            keras.callbacks.EarlyStopping(patience=4, restore_best_weights=True, **watched),
        ]
        callbacks.insert(place, sf.BackupAndRestore(folder / "backup"))
        model, data = linear(run_eagerly=True), sf.SharedQueueDataset((X, Y), 20, seed=0, workers=0)
        history = model.fit(data, epochs=7, callbacks=[*callbacks, *crashes], verbose=0)
        return model, history.epoch[-1], sorted(path.name for path in folder.glob("*.h5"))

    whole, *expected = run(tmp_path / "whole")
    with pytest.raises(ConnectionError):
        run(tmp_path / "resumed", Crash(10))
    resumed, *found = run(tmp_path / "resumed")
    assert found == expected == [5, ["1.weights.h5", "2.weights.h5"]]
    assert float(resumed.optimizer.learning_rate) == float(whole.optimizer.learning_rate)
    assert_same_weights(resumed, whole)
