"""The callbacks that log queue fill, data age and idle time to TensorBoard.

They write at the start of a step, when the one before has been timed whole. Not overriding
`on_train_batch_end` also leaves Keras free to run other callbacks asynchronously.
"""

import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import keras

from keras_sharedfeed.bridge.devices.detect import current_device
from keras_sharedfeed.bridge.feed import Feed, feed_of
from keras_sharedfeed.callbacks import figures
from keras_sharedfeed.callbacks.diagnosis import diagnose
from keras_sharedfeed.callbacks.events import Run, folder_name
from keras_sharedfeed.callbacks.figures import Interval
from keras_sharedfeed.checks import whole_number
from keras_sharedfeed.errors import BadType, warn
from keras_sharedfeed.measure.counters import GpuTimes
from keras_sharedfeed.measure.gpu_idle import GpuWatch

Logs = dict[str, Any] | None
Folder = str | os.PathLike[str]
UpdateFreq = int | Literal["auto", "epoch"]

# With "auto", points start close together and spread out as the run gets longer.
_AUTO_SECONDS = (0.1, 2.0)
_AUTO_SHARE_OF_RUN = 0.05


@dataclass
class _Line:
    """One trainer's run."""

    run: Run
    points: Interval
    epochs: Interval
    worker: int | None


class _Logger(keras.callbacks.Callback):  # type: ignore[misc]
    _groups: ClassVar[tuple[str, ...]]  # of tags
    _log_keys: ClassVar[tuple[str, ...]]

    def __init__(self, log_dir: Folder = "logs", update_freq: UpdateFreq = "auto") -> None:
        super().__init__()
        if not isinstance(log_dir, str | os.PathLike):
            raise BadType(f"log_dir must be the path of a folder. Received: log_dir={log_dir!r}.")
        if update_freq not in ("auto", "epoch"):
            update_freq = whole_number("update_freq", update_freq, 1, ', "epoch" or "auto"')
        self.log_dir, self.update_freq = os.path.expanduser(log_dir), update_freq
        self._lines: list[_Line] = []
        self._test_lines: list[_Line] = []
        self._runs: dict[str, Run] = {}
        self._gpus: GpuWatch | None = None
        self._told_of_gpus = self._in_epoch = self._counts_steps = False
        self._written_step = 0
        self._batch: int | None = None  # the last that began in this epoch

    def on_train_begin(self, logs: Logs = None) -> None:
        self._let_go()
        feed = feed_of(self.model, training=True)
        if feed is None:
            warn(
                f"{type(self).__name__} can log the queue, data age and input wait only for a "
                "SharedQueueDataset. Wrap the input: `sf.SharedQueueDataset(your_input, ...)`."
            )
        self._lines = self._watch(feed, "train", self._gpu_totals)
        device = (
            feed.device
            if feed
            else current_device(getattr(self.model, "distribute_strategy", None))
        )
        if device and "idle/" in self._groups:
            self._gpus = GpuWatch(device.gpus, keras.backend.backend(), self._tell_of_gpus)
        self._timer = feed.timers[0] if feed else None
        self._calls = self._unwritten = 0

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._in_epoch, self._batch = True, None
        if self._gpus:
            self._gpus.mark(False)
        for line in self._lines:
            line.points.resume()
            line.epochs.resume()

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._calls += 1
        if self._calls == 1:  # a backup has been restored by now
            self._began = self._written_at = time.perf_counter()
            self._written_step = self._written_step if self._counts_steps else self._iterations()
        if self._batch is not None:
            self._mark(self._calls > 2)
            self._unwritten += batch - self._batch
        self._batch = batch
        if self._is_due():
            self._write()

    def on_test_begin(self, logs: Logs = None) -> None:
        self._end_steps()
        feed = feed_of(self.model, training=False)
        self._test_lines = self._watch(feed, "validation", dict) if feed else []
        for line in self._test_lines:
            line.points.resume()

    def on_test_end(self, logs: Logs = None) -> None:
        if feed := feed_of(self.model, training=False):
            feed.settle()
        for line in self._test_lines:
            self._log(line, max(self._written_step, self._iterations()))
            line.points.detach()
            line.epochs.detach()
            if not self._lines:
                line.run.flush()
        self._test_lines = []

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._end_steps()
        intervals = [line.epochs.cut() for line in self._lines]
        all_totals = [interval.totals for interval in intervals if interval.totals.batches]
        if logs is not None and all_totals:
            logs.update({key: figures.epoch_mean(key, all_totals) for key in self._log_keys})
        if all_totals and (feed := feed_of(self.model, training=True)):
            self._review(feed, intervals)

    def _review(self, feed: Feed, epochs: list[Interval]) -> None:
        """Called with each trainer's epoch."""

    def on_train_end(self, logs: Logs = None) -> None:
        if self._unwritten:
            self._write()
        self._let_go()

    def _watch(self, feed: Feed | None, role: str, gpus: Callable[[], GpuTimes]) -> list[_Line]:
        given = feed.pipeline.settings.name if feed else None
        name = folder_name(given) if given else role
        if role == "train":
            self._train_name = name
        elif self._lines and name == self._train_name:
            name = f"{name}_{role}"
        lines = []
        for timer in feed.timers if feed else [None]:
            worker = timer.worker if timer else None
            below = [] if worker is None else [f"worker_{worker}"]
            folder = os.path.join(self.log_dir, "feed", name, *below)
            if (run := self._runs.get(folder)) is None or not (run.failed and self._lines):
                run = self._runs[folder] = Run.at(folder)
            own_gpus = timer.gpus if timer and timer.gpus and role == "train" else gpus
            lines.append(_Line(run, Interval(timer, own_gpus), Interval(timer), worker))
        return lines

    def _mark(self, is_warm: bool) -> None:
        if self._gpus:
            self._gpus.mark(self._timer.was_timed if self._timer else is_warm)

    def _gpu_totals(self) -> GpuTimes:
        return self._gpus.totals() if self._gpus else {}

    def _tell_of_gpus(self, message: str) -> None:
        if not self._told_of_gpus:
            self._told_of_gpus = True
            warn(message)

    def _is_due(self) -> bool:
        if self.update_freq == "auto":
            now, (least, most) = time.perf_counter(), _AUTO_SECONDS
            gap = min(most, max(least, (now - self._began) * _AUTO_SHARE_OF_RUN))
            return self._unwritten > 0 and now - self._written_at >= gap
        return self.update_freq != "epoch" and self._unwritten >= self.update_freq

    def _end_steps(self) -> None:
        if not self._in_epoch:
            return
        self._in_epoch = False
        feed = feed_of(self.model, training=True)
        if feed:
            feed.settle()
        if self._batch is not None:
            steps = feed.epochs.step - self._batch if feed else self.model.steps_per_execution
            self._unwritten += steps
        self._mark(self._calls > 1)
        for line in self._lines:
            line.points.pause()
            line.epochs.pause()
        if self._unwritten and (isinstance(self.update_freq, str) or self._is_due()):
            self._write()

    def _iterations(self) -> int:
        optimizer = getattr(self.model, "optimizer", None)
        return int(keras.ops.convert_to_numpy(optimizer.iterations)) if optimizer else 0

    def _write(self) -> None:
        # TensorBoard discards the points after a step that does not rise.
        step = self._iterations()
        if step <= self._written_step:
            if getattr(self.model.optimizer, "gradient_accumulation_steps", None):
                return
            # A custom train_step with optimizers of its own.
            step, self._counts_steps = self._written_step + self._unwritten, True
        for line in self._lines:
            self._log(line, step)
        self._written_step, self._written_at, self._unwritten = step, time.perf_counter(), 0

    def _log(self, line: _Line, step: int) -> None:
        points = figures.points(line.points.cut())
        line.run.scalars(step, {tag: points[tag] for tag in points if tag.startswith(self._groups)})

    def _let_go(self) -> None:
        for run in self._runs.values():
            run.flush()
        if self._gpus:
            self._gpus.close()
        self._lines, self._runs, self._gpus, self._in_epoch = [], {}, None, False


class QueueFillLogger(_Logger):
    """Logs how full the queue is when a step asks for a batch: `queue/*`.

    ```python
    model.fit(dataset, callbacks=[sf.QueueFillLogger("logs")])
    ```

    Args:
        log_dir: Runs are written under `log_dir/feed/`.
        update_freq: A number of steps, "epoch", or "auto" to write by the clock.
    """

    _groups = ("queue/",)
    _log_keys = ("queue_fill",)


class DataAgeLogger(_Logger):
    """Logs how long batches lie in the queue: `data_age/*`. Arguments as for `QueueFillLogger`."""

    _groups = ("data_age/",)
    _log_keys = ("data_age",)


class GPUIdleLogger(_Logger):
    """Logs input wait and GPU idle time: `idle/*`. Arguments as for `QueueFillLogger`."""

    _groups = ("idle/",)
    _log_keys = ("input_wait",)


class FeedMonitor(_Logger):
    """The three loggers in one, with throughput, the producers' side and a diagnosis.

    ```python
    model.fit(dataset, epochs=10, callbacks=[sf.FeedMonitor("logs")])
    ```

    Args:
        log_dir: Runs are written under `log_dir/feed/`.
        update_freq: A number of steps, "epoch", or "auto" to write by the clock.
        verbose: 1 prints a line when there is something to change; 0 prints nothing.
    """

    _groups = ("queue/", "data_age/", "idle/", "producers/", "throughput/")
    _log_keys = ("queue_fill", "data_age", "input_wait")

    def __init__(
        self, log_dir: Folder = "logs", update_freq: UpdateFreq = "auto", verbose: int = 1
    ) -> None:
        super().__init__(log_dir, update_freq)
        self.verbose = verbose
        self._told: set[str] = set()

    def on_train_begin(self, logs: Logs = None) -> None:
        super().on_train_begin(logs)
        self._told.clear()

    def _review(self, feed: Feed, epochs: list[Interval]) -> None:
        waits = [epoch.totals.wait_fraction for epoch in epochs]
        if feed.peers.waits:
            waits = [min(1.0, wait / epochs[0].totals.all_seconds) for wait in feed.peers.waits]
        traits, settings = feed.pipeline.traits, feed.pipeline.settings
        for line, epoch in zip(self._lines, epochs, strict=True):
            found = diagnose(epoch, traits, settings, line.worker, waits)
            line.run.text(max(self._written_step, self._iterations()), "diagnosis", found.text())
            if self.verbose and found.advice and found.bottleneck not in self._told:
                self._told.add(found.bottleneck)
                # A progress bar may not have ended its line yet.
                start = "\n" if self.params.get("verbose") == 1 else ""
                with contextlib.suppress(OSError):  # the output may go to the same full disk
                    print(f"{start}FeedMonitor: {found.line()}", flush=True)
