"""Runs TensorFlow's profiler for a moment, in the background, for what `tf.data` is doing."""

import contextlib
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from keras_sharedfeed.batches.composite import Foreign
from keras_sharedfeed.bridge.compat import find, home_of, replaced
from keras_sharedfeed.callbacks.diagnosis.stages import SlowStage, TraceEvent, slowest_stage
from keras_sharedfeed.measure.stacks import Profile

_MOST_EVENTS = 200_000  # More would hold the GIL for long, and add nothing.


class Trace:
    """One trace. It gives way to any profiler of the user's, since only one can run at a time.

    Attributes:
        stage: The result, if there is one when `is_done`.
    """

    def __init__(self, dataset: Foreign, seconds: float, python: Profile) -> None:
        self.stage: SlowStage | None = None
        self._ending, self._ended = threading.Event(), threading.Event()
        arguments = dataset, seconds, python
        self._thread = threading.Thread(None, self._run, "sharedfeed trace", arguments)
        self._thread.start()

    @property
    def is_done(self) -> bool:
        return not self._thread.is_alive()

    def finish(self) -> None:
        self._ending.set()
        self._thread.join()

    def _run(self, dataset: Foreign, seconds: float, python: Profile) -> None:
        # If it fails in any way, the diagnosis says that the stage is unknown.
        with contextlib.suppress(Exception), tempfile.TemporaryDirectory() as folder:
            seconds = self._record(folder, seconds)
            (file,) = Path(folder).rglob("*.xplane.pb")
            threads, covered = _read(file.read_bytes())
            self.stage = slowest_stage(dataset, threads, seconds * covered, python)

    def _record(self, folder: str, seconds: float) -> float:
        import tensorflow as tf

        def after_ours() -> object:
            self._ending.set()
            self._ended.wait()
            return new_session()

        new_session, began = find("ProfilerSession"), time.perf_counter()
        # Each option makes TensorFlow log a warning, so the GPU's is given only if there is a GPU.
        options = {"device_tracer_level": 0} if tf.config.list_physical_devices("GPU") else {}
        with replaced(home_of("ProfilerSession"), "ProfilerSession", after_ours):
            try:
                (session := new_session()).start(folder, options)
                self._ending.wait(seconds)
                seconds = time.perf_counter() - began
                session.export_to_tb()
            finally:
                session = None
                self._ended.set()
        return seconds


def _read(content: bytes) -> tuple[Iterator[list[TraceEvent]], float]:
    """Returns the events of each thread, and the share of the trace that they cover."""
    plane = next(one for one in find("XSpace").FromString(content).planes if "CPU" in one.name)
    names = {number: about.name for number, about in plane.event_metadata.items()}
    key = next((number for number, about in plane.stat_metadata.items() if about.name == "id"), 0)
    covered = min(1.0, _MOST_EVENTS / max(1, sum(len(line.events) for line in plane.lines)))

    def events(line: Foreign) -> Iterator[TraceEvent]:
        for event in line.events[: round(covered * len(line.events))]:
            if not (name := names[event.metadata_id]).startswith("ThreadpoolListener"):
                stats = event.stats if name.startswith(("Executor", "Instantiated")) else ()
                run = next((one.int64_value for one in stats if one.metadata_id == key), None)
                start = event.offset_ps / 1e12
                yield TraceEvent(name, start, start + event.duration_ps / 1e12, run)

    return ([*events(line)] for line in plane.lines), covered
