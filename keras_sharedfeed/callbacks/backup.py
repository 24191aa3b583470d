"""`BackupAndRestore` lets a killed run go on from the very step at which it was saved.

A backup is one file, so that weights and position are replaced together or not at all. Format 1 is
a zip archive that holds `backup.json`, and the bytes of each variable as `<kind>/<number>`.
"""

import contextlib
import io
import json
import os
import signal
import sys
import threading
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import IO, Any, Literal

import keras
import numpy as np

from keras_sharedfeed.batches.arrays import numpy_dtype
from keras_sharedfeed.batches.batch import Array
from keras_sharedfeed.bridge import model_state
from keras_sharedfeed.bridge.attach import attach
from keras_sharedfeed.bridge.callback_state import SavesCallbacks
from keras_sharedfeed.bridge.feed import Feed, feed_of
from keras_sharedfeed.checks import whole_number
from keras_sharedfeed.errors import BadValue, FeedError, warn, writing
from keras_sharedfeed.system import files

VERSION = 1
_LATEST, _PREVIOUS, _PARTIAL = "backup.zip", "backup.previous.zip", ".backup-{}.partial"
# zipfile takes a flipped bit for a password, or for a compression that it lacks or cannot undo.
_DAMAGE = zipfile.BadZipFile, zlib.error, KeyError, ValueError, EOFError, RuntimeError

Logs = dict[str, Any] | None


@dataclass
class Backup:
    """Everything that is saved at one step, and its form as a zip archive."""

    epoch: int  # Training goes on with this epoch.
    step: int  # So many steps of that epoch are done.
    dataset: dict[str, Any] | None
    variables: dict[str, list[Array]]
    optimizers: list[list[int] | None] | None = None  # See `model_state.Targets`. 0.1.0 has none.
    callbacks: dict[str, dict[str, float | None]] | None = None  # See `CallbackState`.

    def write(self, file: IO[bytes]) -> None:
        specs = {k: [[a.dtype.name, a.shape] for a in v] for k, v in self.variables.items()}
        head = {"version": VERSION, "epoch": self.epoch, "step": self.step, "dataset": self.dataset}
        contents = {"variables": specs, "optimizers": self.optimizers, "callbacks": self.callbacks}
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr("backup.json", json.dumps({**head, **contents}))
            for kind, arrays in self.variables.items():
                for number, array in enumerate(arrays):
                    archive.writestr(f"{kind}/{number}", array.tobytes())

    @classmethod
    def read(cls, file: IO[bytes] | Path) -> "Backup":
        with zipfile.ZipFile(file) as archive:
            head = json.loads(archive.read("backup.json"))
            if head["version"] != VERSION:
                raise BadValue(
                    f"This release reads backups of version {VERSION}, but {file} is of version "
                    f"{head['version']}. Upgrade keras_sharedfeed."
                )
            variables: dict[str, list[Array]] = {kind: [] for kind in head["variables"]}
            for kind, specs in head["variables"].items():
                for number, (dtype, shape) in enumerate(specs):
                    flat = np.frombuffer(archive.read(f"{kind}/{number}"), numpy_dtype(dtype))
                    variables[kind].append(flat.reshape(shape).copy())
        optional = head.get("optimizers"), head.get("callbacks")
        return cls(head["epoch"], head["step"], head["dataset"], variables, *optional)


class BackupFolder:
    """Saves and loads the backups in one folder.

    Processes that cannot elect a writer may share a folder, and each write the same backup.
    """

    def __init__(self, path: str) -> None:
        self._path = Path(path).expanduser().absolute()
        self.path = str(self._path)

    def save(self, backup: Backup, *, keep_previous: bool) -> None:
        with self._writing(), self._partial_file() as partial:
            with partial.open("wb") as file:
                backup.write(file)
            files.sync(partial)
            if keep_previous:
                self._keep_previous(backup)
            partial.replace(self._path / _LATEST)
            files.sync(self._path)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        with writing("The backup", self._path, "pass another backup_dir"):
            self._path.mkdir(parents=True, exist_ok=True)
            yield

    @contextlib.contextmanager
    def _partial_file(self) -> Iterator[Path]:
        """Gives a new path in the folder, and removes whatever is left there afterwards."""
        path = self._path / _PARTIAL.format(uuid.uuid4().hex)
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)

    def _keep_previous(self, backup: Backup) -> None:
        """Links the latest backup first, so that the file that is checked is the one kept."""
        with self._partial_file() as held, contextlib.suppress(FileNotFoundError, *_DAMAGE):
            files.link_or_copy(self._path / _LATEST, held)
            with zipfile.ZipFile(held) as archive:
                head = json.loads(archive.read("backup.json"))
            if (head["epoch"], head["step"]) != (backup.epoch, backup.step):
                held.replace(self._path / _PREVIOUS)

    def load(self) -> Backup | None:
        with self._writing():  # A folder that cannot be made fails now, and not after an epoch.
            for partial in self._path.glob(_PARTIAL.format("*")):
                partial.unlink(missing_ok=True)
        damage = None
        for path in (self._path / _LATEST, self._path / _PREVIOUS):
            try:
                backup = Backup.read(path)
            except FileNotFoundError:
                continue
            except FeedError:
                raise
            except (OSError, *_DAMAGE) as error:
                damage = damage or f"The backup {path} is damaged ({error})."
                continue
            if damage:
                warn(f"{damage} Going on from the one before it.")
            return backup
        if damage:
            raise BadValue(f"{damage} Put a copy in its place, or delete it to start afresh.")
        if (self._path / "latest.weights.h5").exists():
            raise BadValue(
                f"{self._path} holds a backup of Keras's own callback, which this one cannot read. "
                "Finish that run with keras.callbacks.BackupAndRestore, or pass another backup_dir."
            )
        return None

    def delete(self) -> None:
        """Deletes only what we wrote, since the folder may hold other things."""
        for name in (_PREVIOUS, _LATEST):
            (self._path / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self._path.rmdir()


class BackupAndRestore(keras.callbacks.Callback, SavesCallbacks):  # type: ignore[misc]
    """Keras's callback of this name, but it also saves the position in the data.

    ```python
    model.fit(dataset, epochs=10, callbacks=[sf.BackupAndRestore("backup", save_freq=500)])
    ```

    Run the same script again to resume. On SIGTERM it saves after the current step, and exits
    with status 143.

    Args:
        backup_dir: A folder for this run alone, on a local or mounted file system.
        save_freq: "epoch", or a number of steps. The end of each epoch is saved either way.
        double_checkpoint: Also keep the backup before, for a disk that damages the latest.
        delete_checkpoint: Delete the backup when `fit` has finished.
    """

    def __init__(
        self,
        backup_dir: str | os.PathLike[str],
        save_freq: int | Literal["epoch"] = "epoch",
        double_checkpoint: bool = False,
        delete_checkpoint: bool = True,
    ) -> None:
        super().__init__()
        path = os.fspath(backup_dir) if isinstance(backup_dir, str | os.PathLike) else ""
        if not path or "://" in path:
            raise BadValue(
                "backup_dir must be a folder on a local or mounted file system, where a file can "
                f"be replaced atomically. Received: backup_dir={backup_dir!r}."
            )
        if save_freq != "epoch":
            save_freq = whole_number("save_freq", save_freq, 1, ', or "epoch"')
        self.backup_dir, self.save_freq = path, save_freq
        self.double_checkpoint, self.delete_checkpoint = double_checkpoint, delete_checkpoint
        self._folder = BackupFolder(path)
        self._epoch = self._unsaved = self._begun = 0
        self._terminated, self._is_writer = False, True
        self._restored: Backup | None = None  # Its metrics and callbacks are still to be set.
        self._is_save_due = False  # An epoch has ended, and its save waits for other callbacks.
        self._outer_handler: Any = None
        attach()

    def on_train_begin(self, logs: Logs = None) -> None:
        feed = self._feed()
        if feed is None:
            warn(
                "BackupAndRestore can save the data position only for a SharedQueueDataset. With "
                "this input, an interrupted epoch starts again from its first batch."
            )
        self._unsaved, self._terminated, self._restored, self._is_save_due = 0, False, None, False
        backup = self._folder.load()
        self._is_writer = feed is None or feed.peers.elect([self._folder.path])[0]
        if backup := _newest(backup, feed) if feed else backup:
            self._restore(backup, feed)
        if threading.current_thread() is threading.main_thread() and self._outer_handler is None:
            self._outer_handler = signal.signal(signal.SIGTERM, self._on_sigterm) or signal.SIG_DFL

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        if self._is_save_due:
            self._save(epoch_done=True)
        self._epoch = epoch
        model_state.start_at(self.model, None)
        backup, self._restored = self._restored, None
        if backup:  # It is not done sooner, since Keras has just reset these.
            self._others.restore(backup.callbacks or {}, backup.variables)
            if "metrics" in backup.variables:
                model_state.restore_metrics(self.model, self._feed(), backup.variables["metrics"])

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._begun = batch

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._unsaved += batch + 1 - self._begun
        feed = self._feed()
        if feed.peers.should_stop() if feed else self._terminated:
            self._save(epoch_done=bool(feed and feed.at_last_step()))
            self._exit()
        # The last step waits for the epoch's end, so that a resumed epoch always has a step.
        due = self.save_freq != "epoch" and self._unsaved >= self.save_freq
        if due and not (feed and feed.at_last_step()):
            self._save(epoch_done=False)

    def on_test_batch_end(self, batch: int, logs: Logs = None) -> None:
        feed = self._feed()
        if self._terminated and (feed is None or feed.peers.count == 1):
            self._save(epoch_done=True)
            self._exit()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._is_save_due = self._others.changes_later
        if not self._is_save_due:
            self._save(epoch_done=True)

    def on_train_end(self, logs: Logs = None) -> None:
        if self._is_save_due:
            self._save(epoch_done=True)
        model_state.start_at(self.model, None)
        feed = self._feed()
        # The exchange is also a barrier: no worker deletes a backup that another still writes.
        if any(feed.peers.exchange(b"stop" * self._terminated)) if feed else self._terminated:
            self._exit()
        self._release_signal()
        if self.delete_checkpoint:
            self._folder.delete()

    def _feed(self) -> Feed | None:
        return feed_of(self._model, training=True)

    def _save(self, *, epoch_done: bool) -> None:
        feed = self._feed()
        variables, targets = model_state.take(self.model, feed)
        state = feed.get_state(epoch_done=epoch_done) if feed else None
        step = feed.epochs.step if feed and not epoch_done else 0
        if not step:
            del variables["metrics"]
        figures, best = self._others.take()
        backup = Backup(self._epoch + epoch_done, step, state, variables | best, targets, figures)
        if self._is_writer:
            self._folder.save(backup, keep_previous=self.double_checkpoint)
        self._unsaved, self._is_save_due = 0, False

    def _restore(self, backup: Backup, feed: Feed | None) -> None:
        if feed and backup.dataset:
            feed.set_state(backup.dataset)
            feed.epochs.resumed_step = backup.step
        own = {k: v for k, v in backup.variables.items() if k not in (backup.callbacks or ())}
        if misfit := model_state.restore(self.model, feed, own, backup.optimizers):
            raise BadValue(
                f"The backup in {self.backup_dir} is of another model: {misfit}. Build and compile "
                "the model as before, or give this run a backup_dir of its own."
            )
        self._restored = backup
        model_state.start_at(self.model, backup.epoch)

    def _on_sigterm(self, number: int, frame: FrameType | None) -> None:
        if not model_state.is_fitting(self._model, frame):
            self._release_signal()
            signal.raise_signal(number)
            return
        self._terminated = True
        if feed := self._feed():
            feed.peers.stop_requested = True

    def _release_signal(self) -> Any:
        handler, self._outer_handler = self._outer_handler, None
        if handler is not None:
            signal.signal(signal.SIGTERM, handler)
        return handler

    def _exit(self) -> None:
        if feed := self._feed():
            feed.peers.exchange(b"")  # No worker leaves before all have saved.
        print(f"\nStopped by SIGTERM, and saved in {self.backup_dir}.", file=sys.stderr)
        if callable(handler := self._release_signal()):
            handler(signal.SIGTERM, None)
        raise SystemExit(128 + signal.SIGTERM)


def _newest(backup: Backup | None, feed: Feed) -> Backup | None:
    """Returns the same backup on every worker, even if they share no disk or one is new."""
    mine = [backup.epoch, backup.step] if backup else [-1, -1]
    reached = feed.peers.exchange_json(mine)
    if min(reached) == max(reached):
        return backup
    sender = reached.index(max(reached))
    file = io.BytesIO()
    if backup and feed.peers.index == sender:
        backup.write(file)
    data = feed.peers.exchange(file.getvalue())[sender]
    return Backup.read(io.BytesIO(data))
