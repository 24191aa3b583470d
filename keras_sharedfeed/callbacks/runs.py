"""Writes TensorBoard runs, and decides which run and which steps a model's points get.

A new model gets the first free one of `train`, `train_2` and so on. One that has trained before
goes back to its own, so that no curve doubles back. Between programs, a note in the run's event
file says which run that is. The writer is TensorBoard's own, which works under any backend.
"""

import contextlib
import functools
import hashlib
import json
import os
import re
import sys
import threading
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from types import FrameType, ModuleType, SimpleNamespace
from typing import Any, TypeAlias

from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.compat import tf
from tensorboard.compat.proto import event_pb2, summary_pb2, tensor_pb2, types_pb2
from tensorboard.plugins.custom_scalar import layout_pb2
from tensorboard.plugins.custom_scalar import metadata as layout_metadata
from tensorboard.plugins.image import metadata as image_metadata
from tensorboard.plugins.scalar import metadata as scalar_metadata
from tensorboard.plugins.text import metadata as text_metadata
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from keras_sharedfeed.bridge.compat import home_of, replaced
from keras_sharedfeed.callbacks import tags
from keras_sharedfeed.errors import warn

Proto: TypeAlias = Any  # TensorBoard's protocol buffers come without type stubs.

_FLUSH_SECONDS = 1
_NAME_LENGTH = 60  # This counts characters, which may take four bytes each.

_writers: "weakref.WeakValueDictionary[str, EventWriter]" = weakref.WeakValueDictionary()
_opening = threading.Lock()  # Without it, two threads could leave TensorBoard with a stand-in.

_VERSION = 1  # This is the version of a note's format.

_histories: "weakref.WeakKeyDictionary[object, dict[str, History]]" = weakref.WeakKeyDictionary()


def folder_name(name: str) -> str:
    """Makes a dataset's name one harmless part of a path. Different names stay different."""
    safe = re.sub(r"[^\w\- .]|^[. ]|[. ]$", "_", name)[:_NAME_LENGTH]
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:8]
    return safe if safe == name else f"{safe}-{digest}"


def canonical(folder: str) -> str:
    return folder if "://" in folder else os.path.realpath(folder)


def _gfile(folder: str) -> SimpleNamespace:
    """Returns `tf.io.gfile`, or for a local folder its like, since importing TensorFlow is slow."""
    makedirs = functools.partial(os.makedirs, exist_ok=True)
    local = SimpleNamespace(GFile=open, listdir=os.listdir, makedirs=makedirs)
    return tf.io.gfile if "://" in folder else local


def listing(folder: str) -> list[str]:
    # It is missing, or a `EventWriter` will report the error.
    with contextlib.suppress(Exception):
        return list(_gfile(folder).listdir(folder))
    return []


def event_files(folder: str) -> list[str]:
    return sorted(name for name in listing(folder) if "tfevents" in name)


def last_step_and_note(folder: str) -> tuple[int, str]:
    """Reads a run's event files for the step of its last point, and its last note."""
    step, note = 0, ""
    if run := _writers.get(canonical(folder)):  # A `fit` of this program has just failed.
        run.flush()
    for name in event_files(folder):
        with contextlib.suppress(Exception):  # A run that was killed may end in half a record.
            for record in RawEventFileLoader(os.path.join(folder, name)).Load():
                event = event_pb2.Event.FromString(record)
                step = event.step if event.summary.value and event.step else step
                note = event.session_log.msg or note
    return step, note


class EventWriter:
    """Writes the points of one TensorBoard run.

    TensorBoard follows only the newest file of a run, so all callbacks share a writer through `at`.
    """

    @classmethod
    def at(cls, folder: str) -> "EventWriter":
        key = canonical(folder)
        run = _writers.get(key)
        if run is None or run.failed or not ("://" in key or os.path.isdir(key)):
            run = _writers[key] = cls(key)
        return run

    def __init__(self, folder: str) -> None:
        self.failed = False  # After a failure it writes no more.
        self._folder = folder
        self._described: set[str] = set()
        with self._guarded():
            self._writer = _last_file(folder)
            weakref.finalize(self, _close, self._writer)
        tag = layout_metadata.CONFIG_SUMMARY_TAG
        metadata = layout_metadata.create_summary_metadata()
        self._write(0, [_value(tag, _layout().SerializeToString(), metadata)])

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        points = [_value(tag, v, self._metadata(tag, scalar_metadata)) for tag, v in values.items()]
        self._write(step, points)

    def text(self, step: int, tag: str, text: str) -> None:
        self._write(step, [_value(tag, text.encode(), self._metadata(tag, text_metadata))])

    def images(self, step: int, tag: str, pictures: Sequence[bytes]) -> None:
        """Each picture is a PNG file. The two texts before them, a size, may be empty."""
        tensor = tensor_pb2.TensorProto(dtype=types_pb2.DT_STRING, string_val=[b"", b"", *pictures])
        tensor.tensor_shape.dim.add(size=2 + len(pictures))
        metadata = self._metadata(tag, image_metadata)
        self._write(step, [summary_pb2.Summary.Value(tag=tag, tensor=tensor, metadata=metadata)])

    def note(self, step: int, text: str, *, restarts: bool = False) -> None:
        """Writes text that TensorBoard does not show. With `restarts`, it drops later points."""
        kind = event_pb2.SessionLog
        log = kind(status=kind.START if restarts else kind.CHECKPOINT, msg=text)
        self._add(step=step + restarts, session_log=log)

    def flush(self) -> None:
        if not self.failed:
            with self._guarded():
                self._writer.flush()

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """Turns any error into a warning, since plots are not worth a training run.

        TensorFlow's file errors are not `OSError`s, so it catches every kind.
        """
        try:
            yield
        except Exception as error:
            self.failed = True
            warn(
                f"Training goes on, but its figures cannot be written to {self._folder}: {error}. "
                "Make room there, or pass another log_dir. The next `fit` will try again."
            )

    def _metadata(self, tag: str, plugin: ModuleType) -> Proto | None:
        if tag in self._described:
            return None
        self._described.add(tag)
        return plugin.create_summary_metadata(None, tags.describe(tag))

    def _write(self, step: int, values: list[Proto]) -> None:
        if values:
            self._add(step=step, summary=summary_pb2.Summary(value=values))

    def _add(self, **fields: object) -> None:
        if not self.failed:
            with self._guarded():
                self._writer.add_event(event_pb2.Event(wall_time=time.time(), **fields))


def _last_file(folder: str) -> EventFileWriter:
    """Opens an event file whose name sorts last, since TensorBoard reads them in that order.

    Names made within one second sort arbitrarily, so it may have to wait for the next.
    """

    def open_file() -> EventFileWriter:
        stand_in = SimpleNamespace(io=SimpleNamespace(gfile=_gfile(folder)))
        with _opening, replaced(home_of("tf"), "tf", stand_in):
            return EventFileWriter(folder, 1000, _FLUSH_SECONDS)

    before, writer = event_files(folder), open_file()
    if before and before[-1:] == event_files(folder)[-1:]:
        writer.close()
        time.sleep(1 - time.time() % 1)
        writer = open_file()
    return writer


def _close(writer: EventFileWriter) -> None:
    with contextlib.suppress(Exception):  # `flush` has warned of the error.
        writer.close()


def _value(tag: str, content: float | bytes, metadata: Proto | None) -> Proto:
    if isinstance(content, bytes):
        tensor = tensor_pb2.TensorProto(dtype=types_pb2.DT_STRING, string_val=[content])
    else:
        tensor = tensor_pb2.TensorProto(dtype=types_pb2.DT_FLOAT, float_val=[content])
    return summary_pb2.Summary.Value(tag=tag, tensor=tensor, metadata=metadata)


def _layout() -> Proto:
    layout = layout_pb2.Layout()
    for category_title, charts in tags.LAYOUT.items():
        category = layout.category.add(title=category_title)
        for title, patterns in charts.items():
            category.chart.add(title=title).multiline.tag.extend(patterns)
    return layout


@dataclass
class Note:
    """A model's runs and its latest step, as stored in the event files."""

    numbers: dict[str, int] = field(default_factory=dict)  # Each run's name has its number.
    step: int = 0
    offset: int = 0  # The optimizer has not counted these steps, from before a new `compile`.
    iterations: int = 0  # This is the optimizer's count at the end of the latest epoch.
    is_finished: bool = True  # It is False while a `fit` runs, and after one has failed.

    def to_json(self) -> str:
        return json.dumps({"version": _VERSION, **asdict(self)})

    @classmethod
    def in_run(cls, folder: str) -> "Note":
        """Reads a run's last note. A run of release 0.1.0 has none, and counts as failed."""
        step, text = last_step_and_note(folder)
        fields = json.loads(text) if text.startswith(f'{{"version": {_VERSION},') else {}
        fields.pop("version", None)
        return cls(**{"is_finished": False, **fields, "step": max(step, fields.get("step", 0))})


class History:
    """Keeps track of one model's runs in one log folder."""

    def __init__(self, log_dir: str) -> None:
        self.note = Note()
        self._root = os.path.join(log_dir, "feed", *_tuner_trial())
        self._trained = 1  # This is the number of the model's latest training run.

    @classmethod
    def of(cls, model: object, log_dir: str) -> "History":
        new = cls(log_dir)
        return _histories.setdefault(model, {}).setdefault(canonical(new._root), new)

    def begin(self, name: str, worker: int | None, iterations: int, *, resumes: bool) -> None:
        """Chooses the run and the step at which training begins.

        `resumes` says that this `fit` continues another, whatever its optimizer has counted.
        """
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
        """Returns a run's folder. A validation run takes its training run's number if it can."""
        numbers, number = self.note.numbers, self._trained
        while name not in numbers and event_files(self._path(name, number, worker)):
            number += 1
        return self._path(name, numbers.setdefault(name, number), worker)

    def _find_own_run(self, name: str, worker: int | None, iterations: int) -> None:
        """Looks for the run that this model wrote in an earlier program.

        There are two signs: the run's last whole epoch ended where this model stands, and the run
        failed. One with both is preferred.
        """
        pattern = re.compile(rf"{re.escape(name)}(?:_([1-9]\d*))?/?")
        matches = filter(None, map(pattern.fullmatch, listing(self._root)))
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
    """Returns the folder of the KerasTuner trial that is calling us, if there is one.

    KerasTuner names a trial only to Keras's own TensorBoard callback, so we look at the stack.
    """
    frame: FrameType | None = sys._getframe()
    while frame:
        trial = frame.f_locals.get("trial") if frame.f_code.co_name == "run_trial" else None
        if (trial_id := getattr(trial, "trial_id", None)) is not None:
            return [folder_name(f"trial_{trial_id}")]
        frame = frame.f_back
    return []
