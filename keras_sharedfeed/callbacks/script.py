"""Runs an unchanged script with a monitor in each `fit`, for `sharedfeed profile`."""

import dataclasses
import inspect
import json
import multiprocessing
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from keras_sharedfeed.batches.composite import Foreign
from keras_sharedfeed.bridge.compat import SAVERS, patch
from keras_sharedfeed.callbacks.diagnosis.report import Diagnosis
from keras_sharedfeed.system.imports import run_as_main, when_imported

_CHECKPOINTS = {"ModelCheckpoint", "BackupAndRestore", "OrbaxCheckpoint"}


def profile_script(command: Sequence[str], steps: int | None, json_file: Path | None) -> int:
    """Runs `command`, which is a script and its arguments, as Python would."""
    session = _Session(steps, json_file)
    # The script may choose its backend, so Keras must not be imported before it does so.
    when_imported("keras", session.install)
    sys.argv[:] = command
    try:
        run_as_main(command[0])
    finally:
        session.close()
    return 0 if session.diagnoses else 1


class _Session:
    """Gives each `fit` its monitor, and keeps their diagnoses."""

    def __init__(self, steps: int | None, json_file: Path | None) -> None:
        self.diagnoses: list[Diagnosis] = []
        self._left, self._json_file = steps, json_file
        self._log_dir, self._pid = tempfile.mkdtemp(), os.getpid()
        self._monitor: Foreign = None

    def install(self, keras: Foreign) -> None:
        patch("Model.fit", self._fit)
        for name in SAVERS if self._left else ():
            patch(name, self._save)

    def close(self) -> None:
        if self._pid != os.getpid():  # The script has forked.
            return
        shutil.rmtree(self._log_dir, ignore_errors=True)
        if not self.diagnoses:
            print("sharedfeed profile: the script trained no model with `fit`.", file=sys.stderr)

    def _fit(self, stock: Callable[..., object], *args: object, **kwargs: object) -> object:
        from keras_sharedfeed.callbacks.script_monitor import ScriptMonitor

        if self._monitor is not None:  # A callback is training a model of its own.
            return stock(*args, **kwargs)
        bound = inspect.signature(stock).bind(*args, **kwargs)
        given: Foreign = bound.arguments.get("callbacks")
        self._monitor = monitor = ScriptMonitor(self._log_dir, self._left, self._end)
        listed = sys.modules["keras"].tree.flatten(getattr(given, "callbacks", given) or [])
        kept = [one for one in listed if self._left is None or not _saves(one)]
        if hasattr(given, "callbacks"):  # It is a `CallbackList`, which `fit` takes as it is.
            monitor.set_model(args[0])
            given.callbacks = [monitor, *kept]
        else:
            bound.arguments["callbacks"] = [monitor, *kept]
        try:
            return stock(*bound.args, **bound.kwargs)
        finally:
            if hasattr(given, "callbacks"):
                given.callbacks = listed
            self._left = monitor.steps_left
            self._report()

    def _save(self, stock: Callable[..., object], *args: object, **kwargs: object) -> NoReturn:
        print("sharedfeed profile: with --steps, the script ends where it would save a model.")
        self._end()

    def _report(self) -> None:
        monitor, self._monitor = self._monitor, None
        if monitor is None or (found := monitor.conclude()) is None:
            return
        self.diagnoses.append(found)
        print(f"\nsharedfeed profile, fit {len(self.diagnoses)}: {found}", flush=True)
        if self._json_file:
            described = [*map(dataclasses.asdict, self.diagnoses)]
            self._json_file.write_text(json.dumps(described, indent=2) + "\n", encoding="utf-8")

    def _end(self) -> NoReturn:
        """Ends the process at once, since a `finally` or an exit handler might save the model."""
        self._report()
        self.close()
        for child in multiprocessing.active_children():
            child.terminate()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0 if self.diagnoses else 1)


def _saves(callback: object) -> bool:
    return any(kind.__name__ in _CHECKPOINTS for kind in type(callback).__mro__)
