"""Disks that fill up. A limit on the size of files stands in for one, and so does /dev/full."""

import errno
import gzip
import os
import shutil

import keras
import numpy as np
import psutil
import pytest
from models import assert_same_weights, linear
from support import regression, room_for, scalars

import keras_sharedfeed as sf

X, Y = regression()


@pytest.mark.linux
@pytest.mark.parametrize("writer", ["cache", "backup", "shards"])
def test_a_full_disk_is_an_error_with_the_path(dataset, tmp_path, monkeypatch, writer):
    folder, numbers = tmp_path / "full", np.random.default_rng(0).random((5000, 2))
    with gzip.open(tmp_path / "rows.csv.gz", "wt") as file:
        np.savetxt(file, numbers, delimiter=",", header="a,b", comments="")
    monkeypatch.setenv("SHAREDFEED_CACHE", str(folder))
    model, data = linear(5000), dataset((numbers.T, Y[:2]), 2, workers=0)
    write = {
        "cache": lambda: sf.read_csv(tmp_path / "rows.csv.gz"),
        "backup": lambda: model.fit(data, callbacks=[sf.BackupAndRestore(folder)], verbose=0),
        "shards": lambda: sf.write_shards(numbers, folder, 1),
    }[writer]
    with pytest.raises(sf.FeedError, match=f"written to {folder}.*Make room") as caught:  # noqa: SIM117
        with room_for(15_000):
            write()
    assert caught.value.errno == errno.EFBIG
    assert not [path for path in folder.rglob("*") if path.is_file() and path.stat().st_size]
    write()


def fill(folder):
    """Each event file that is open there gets the error of a full disk from now on."""
    for file in psutil.Process().open_files():
        if file.path.startswith(str(folder)):
            with open("/dev/full", "w") as full:
                os.dup2(full.fileno(), file.fd)


@pytest.mark.linux
@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("epoch", [0, 2])
def test_training_outlasts_a_full_log_disk_and_the_next_run_logs_again(dataset, tmp_path, epoch):
    model, plain, monitor = linear(), linear(), sf.FeedMonitor(tmp_path, update_freq=1)
    fault = keras.callbacks.LambdaCallback(lambda now, _: now == epoch and fill(tmp_path))
    data, options = dataset((X, Y), 5, workers=0), {"shuffle": False, "verbose": 0}
    with pytest.warns(UserWarning) as warned:
        history = model.fit(data, epochs=3, callbacks=[monitor, fault], **options).history
    (message,) = [str(one.message) for one in warned if "Training goes on" in str(one.message)]
    assert str(tmp_path) in message and "No space left" in message
    assert len(history["queue_fill"]) == 3
    model.fit(data, callbacks=[monitor], **options)
    plain.fit(X, Y, 5, epochs=4, **options)
    assert_same_weights(model, plain)
    assert scalars(tmp_path / "feed/train")["queue/fill"][-1][0] == 40


@pytest.mark.parametrize("fault", ["a file", "replaced by a file"])
def test_training_outlasts_a_log_folder_that_cannot_be_made(dataset, tmp_path, fault):
    logs, data = tmp_path / "logs", dataset((X, Y), 5, workers=0)

    def block(*_):
        shutil.rmtree(logs / "feed/validation", ignore_errors=True)
        (logs if fault == "a file" else logs / "feed/validation").touch()

    if fault == "a file":
        block()
    callbacks = [sf.FeedMonitor(logs), keras.callbacks.LambdaCallback(block)]
    with pytest.warns(UserWarning, match="Training goes on.*another log_dir") as warned:
        history = linear().fit(data, validation_data=data, epochs=3, callbacks=callbacks, verbose=0)
    assert len(history.history["val_loss"]) == 3
    assert sum("validation" in str(one.message) for one in warned) == 1
