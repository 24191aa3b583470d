"""Which run a model's points go to, and at which steps, so that no curve doubles back.

A new model gets the first free one of `train`, `train_2` and so on. One that has trained before
goes back to its own. Between programs, a note in the run's event file says which that is.
"""

import json
import os
import re
import sys
import weakref
from dataclasses import asdict, dataclass, field
from types import FrameType

from keras_sharedfeed.callbacks import events

_VERSION = 1  # of a note

_histories: "weakref.WeakKeyDictionary[object, dict[str, History]]" = weakref.WeakKeyDictionary()


@dataclass
class Note:
    """Where a model stands in TensorBoard."""

    numbers: dict[str, int] = field(default_factory=dict)  # of its runs, by their names
    step: int = 0
    offset: int = 0  # steps that its optimizer has not counted: those before a new `compile`
    iterations: int = 0  # the optimizer's, at the end of the latest epoch
    is_finished: bool = True  # False: a `fit` is running, or has failed

    def to_json(self) -> str:
        return json.dumps({"version": _VERSION, **asdict(self)})

    @classmethod
    def in_run(cls, folder: str) -> "Note":
        """A run of release 0.1.0 has none, and may have failed for all that we know."""
        step, text = events.ending(folder)
        fields = json.loads(text) if text.startswith(f'{{"version": {_VERSION},') else {}
        fields.pop("version", None)
        return cls(**{"is_finished": False, **fields, "step": max(step, fields.get("step", 0))})


class History:
    """One model's runs in one folder."""

    def __init__(self, log_dir: str) -> None:
        self.note = Note()
        self._root = os.path.join(log_dir, "feed", *_tuner_trial())
        self._trained = 1  # the number of its latest training run

    @classmethod
    def of(cls, model: object, log_dir: str) -> "History":
        new = cls(log_dir)
        return _histories.setdefault(model, {}).setdefault(events.canonical(new._root), new)

    def begin(self, name: str, worker: int | None, iterations: int, *, resumes: bool) -> None:
        """Training begins. `resumes`: it says so, whatever its optimizer has counted."""
        if name not in self.note.numbers and not self.note.step and (iterations or resumes):
            self._find_own_run(name, worker, iterations)
        note = self.note
        if note.is_finished or not iterations:
            note.offset = max(note.offset, note.step - iterations)
        # After a failure this steps back to the backup, and TensorBoard drops what came later.
        note.step, note.iterations, note.is_finished = note.offset + iterations, iterations, False
        self._trained = 1
        self.folder(name, worker)
        self._trained = note.numbers[name]

    def folder(self, name: str, worker: int | None) -> str:
        """A validation run has the number of its training run, if that is free."""
        numbers, number = self.note.numbers, self._trained
        while name not in numbers and events.event_files(self._path(name, number, worker)):
            number += 1
        return self._path(name, numbers.setdefault(name, number), worker)

    def _find_own_run(self, name: str, worker: int | None, iterations: int) -> None:
        """The signs of it: its last whole epoch ended where this model stands, and it failed."""
        pattern = re.compile(rf"{re.escape(name)}(?:_([1-9]\d*))?/?")
        matches = filter(None, map(pattern.fullmatch, events.listing(self._root)))
        numbers = sorted((int(match[1] or 1) for match in matches), reverse=True)
        notes = [(number, Note.in_run(self._path(name, number, worker))) for number in numbers]
        notes = [(number, note) for number, note in notes if note.step]
        ended_here = [pair for pair in notes if iterations in (0, pair[1].iterations)]
        failed = [pair for pair in notes if not pair[1].is_finished]
        both = [pair for pair in ended_here if iterations and pair in failed]
        for number, note in (both or ended_here or failed)[:1]:
            note.numbers = {**self.note.numbers, **note.numbers, name: number}
            self.note = note

    def _path(self, name: str, number: int, worker: int | None) -> str:
        below = [] if worker is None else [f"worker_{worker}"]
        return os.path.join(self._root, name if number == 1 else f"{name}_{number}", *below)


def _tuner_trial() -> list[str]:
    """KerasTuner names a trial only to Keras's own TensorBoard callback, but it is our caller."""
    frame: FrameType | None = sys._getframe()
    while frame:
        trial = frame.f_locals.get("trial") if frame.f_code.co_name == "run_trial" else None
        if (trial_id := getattr(trial, "trial_id", None)) is not None:
            return [events.folder_name(f"trial_{trial_id}")]
        frame = frame.f_back
    return []
