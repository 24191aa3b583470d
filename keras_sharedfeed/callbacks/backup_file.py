"""A backup as one file, so that weights and position are replaced together or not at all.

Format 1 is a zip archive: `backup.json`, and the bytes of each variable as `<kind>/<number>`.
"""

import contextlib
import io
import json
import uuid
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from keras_sharedfeed.batches.arrays import numpy_dtype
from keras_sharedfeed.batches.batch import Array
from keras_sharedfeed.errors import BadValue, FeedError, warn, writing
from keras_sharedfeed.system import files

VERSION = 1
_LATEST, _PREVIOUS, _PARTIAL = "backup.zip", "backup.previous.zip", ".backup-{}.partial"
# zipfile takes a flipped bit for a password, or for a compression that it lacks or cannot undo.
_DAMAGE = zipfile.BadZipFile, zlib.error, KeyError, ValueError, EOFError, RuntimeError


@dataclass
class Backup:
    epoch: int  # the one to go on with
    step: int  # steps of it that are done
    dataset: dict[str, Any] | None
    variables: dict[str, list[Array]]
    optimizers: list[list[int] | None] | None = None  # see `model_state.Targets`. 0.1.0 has none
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

    def to_bytes(self) -> bytes:
        file = io.BytesIO()
        self.write(file)
        return file.getvalue()


class BackupFolder:
    """Processes that cannot elect a writer may share one, and each write the same backup."""

    def __init__(self, path: str) -> None:
        self._path = Path(path).expanduser().absolute()
        self.path = str(self._path)

    def save(self, backup: Backup, *, keep_previous: bool) -> None:
        with self._writing():
            self._save(backup, keep_previous)

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        return writing("The backup", self._path, "pass another backup_dir")

    def _save(self, backup: Backup, keep_previous: bool) -> None:
        self._path.mkdir(parents=True, exist_ok=True)
        partial = self._path / _PARTIAL.format(uuid.uuid4().hex)
        try:
            with partial.open("wb") as file:
                backup.write(file)
            files.sync(partial)
            if keep_previous:
                self._keep_previous(backup)
            partial.replace(self._path / _LATEST)
        finally:
            partial.unlink(missing_ok=True)
        files.sync(self._path)

    def _keep_previous(self, backup: Backup) -> None:
        """By a second name, so that the file which is looked at is the file which is kept."""
        held = self._path / _PARTIAL.format(uuid.uuid4().hex)
        try:
            with contextlib.suppress(FileNotFoundError, *_DAMAGE):
                files.link_or_copy(self._path / _LATEST, held)
                with zipfile.ZipFile(held) as archive:
                    head = json.loads(archive.read("backup.json"))
                if (head["epoch"], head["step"]) != (backup.epoch, backup.step):
                    held.replace(self._path / _PREVIOUS)
        finally:
            held.unlink(missing_ok=True)

    def load(self) -> Backup | None:
        with self._writing():
            self._path.mkdir(parents=True, exist_ok=True)  # fail now, not after an epoch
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
        """Only what we wrote: the folder may hold other things."""
        for name in (_PREVIOUS, _LATEST):
            (self._path / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self._path.rmdir()
