"""The callbacks that log queue fill, data age and idle time to TensorBoard.

They write at the start of a step, when the one before has been timed whole. Not overriding
`on_train_batch_end` also leaves Keras free to run other callbacks asynchronously.
"""

import contextlib
import functools
import os
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import keras

from keras_sharedfeed.bridge.devices.detect import current_device, device_of_own_loop
from keras_sharedfeed.bridge.devices.device import Device
from keras_sharedfeed.bridge.feed import feed_of
from keras_sharedfeed.callbacks import figures
from keras_sharedfeed.callbacks.diagnosis import diagnose
from keras_sharedfeed.callbacks.figures import Interval
from keras_sharedfeed.callbacks.recording import Loop, Recording, RunWriter, Trainer, UpdateFreq
from keras_sharedfeed.callbacks.runs import EventWriter, History, folder_name
from keras_sharedfeed.checks import whole_number
from keras_sharedfeed.dataset import SharedQueueDataset
from keras_sharedfeed.delivery.pipeline import Pipeline, pipeline_of
from keras_sharedfeed.errors import BadType, warn
from keras_sharedfeed.measure.gpu_idle import GpuWatch
from keras_sharedfeed.measure.timer import StepTimer

Logs = dict[str, Any] | None
Folder = str | os.PathLike[str]

_WRAP = "Wrap the input: `sf.SharedQueueDataset(your_input, ...)`."


class _Logger(keras.callbacks.Callback):  # type: ignore[misc]
    """What the four callbacks share. They differ in the tags and the `logs` that they write."""

    _groups: ClassVar[tuple[str, ...]]  # These are the prefixes of its tags.
    _log_keys: ClassVar[tuple[str, ...]]

    def __init__(self, log_dir: Folder = "logs", update_freq: UpdateFreq = "auto") -> None:
        super().__init__()
        if not isinstance(log_dir, str | os.PathLike):
            raise BadType(f"log_dir must be the path of a folder. Received: log_dir={log_dir!r}.")
        if update_freq not in ("auto", "epoch"):
            update_freq = whole_number("update_freq", update_freq, 1, ', "epoch" or "auto"')
        self.log_dir, self.update_freq = os.path.expanduser(log_dir), update_freq
        self._recording: Recording | None = None
        self._timer: StepTimer | None = None
        self._test_writers: list[RunWriter] = []
        self._runs: dict[str, EventWriter] = {}
        self._loops: weakref.WeakKeyDictionary[SharedQueueDataset, Loop] | None = None
        self._told_of_gpus = self._in_epoch = False
        self._batch: int | None = None  # This is the last batch that began in this epoch.

    def watch(self, dataset: SharedQueueDataset) -> Iterator[Any]:
        """One pass of the dataset's batches, with the plots of an epoch of `fit`.

        ```python
        monitor = sf.FeedMonitor("logs")
        for epoch in range(10):
            for x, y in monitor.watch(dataset):
                train_step(x, y)
        ```

        All four loggers have this method.

        Args:
            dataset: It gets a run of its own, under its `name`.
        """
        if (pipeline := pipeline_of(dataset)) is None:
            received = f"Received: {type(dataset).__name__}"
            raise BadType(f"watch takes a SharedQueueDataset. {received}. {_WRAP}")
        pipeline.check_usable()
        return self._watch(dataset, pipeline)

    def on_train_begin(self, logs: Logs = None) -> None:
        self._let_go()
        if feed_of(self.model, training=True) is None:
            warn(
                f"{type(self).__name__} can log the queue, data age and input wait only for a "
                f"SharedQueueDataset. {_WRAP}"
            )

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        # No sooner, since a backup is restored when training begins.
        self._recording = self._recording or self._record_fit(resumes=epoch > 0)
        self._in_epoch, self._batch = True, None
        self._recording.begin_epoch()

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        if self._recording and self._batch is not None:
            self._recording.end_execution(batch - self._batch, self._was_timed())
        self._batch = batch

    def on_test_begin(self, logs: Logs = None) -> None:
        self._end_steps()
        self._test_writers = []
        if feed := feed_of(self.model, training=False):
            name = _run_name(feed.pipeline, "validation")
            name += "_validation" * bool(self._recording and name == self._train_name)
            trainers = self._trainers(History.of(self.model, self.log_dir), name, feed.timers)
            self._test_writers = [RunWriter(trainer, self._groups) for trainer in trainers]
        for writer in self._test_writers:
            writer.resume()

    def on_test_end(self, logs: Logs = None) -> None:
        if feed := feed_of(self.model, training=False):
            feed.settle()
        for writer in self._test_writers:
            writer.write(self._step())
            writer.detach()
            if not self._recording:
                writer.run.flush()
        self._test_writers = []

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._end_steps()
        epochs = self._recording.end_epoch() if self._recording else []
        all_totals = [interval.totals for interval in epochs if interval.totals.batches]
        if logs is not None and all_totals:
            logs.update({key: figures.epoch_mean(key, all_totals) for key in self._log_keys})
        if all_totals and self._recording and (feed := feed_of(self.model, training=True)):
            self._review(self._recording, feed.pipeline, epochs, feed.peers.waits)

    def on_train_end(self, logs: Logs = None) -> None:
        if self._recording:
            self._recording.finish()
        self._let_go()

    def _review(
        self,
        recording: Recording,
        pipeline: Pipeline,
        epochs: list[Interval],
        waits: Sequence[float] = (),
    ) -> None:
        """This is given each trainer's epoch, and the seconds that workers in lockstep waited."""

    def _watch(self, dataset: SharedQueueDataset, pipeline: Pipeline) -> Iterator[Any]:
        """A generator, so that the dataset lives for as long as it is being read."""
        # It is made late, since it cannot be pickled.
        self._loops = self._loops or weakref.WeakKeyDictionary()
        if (loop := self._loops.get(dataset)) is None:
            timer, device, history = pipeline.timer(), device_of_own_loop(), History(self.log_dir)
            name = _run_name(pipeline, "train")
            history.begin(name, timer.worker, 0, resumes=pipeline.progress.resuming)
            recording = self._record(history, name, [timer], device)
            loop = self._loops[dataset] = Loop(pipeline, timer, device, recording)
        yield from loop.one_pass(functools.partial(self._review, loop.recording, pipeline))

    def _record_fit(self, *, resumes: bool) -> Recording:
        model = self.model
        feed = feed_of(model, training=True)
        timers = feed.timers if feed else [None]
        self._timer, self._executions = timers[0], 0
        self._train_name = name = _run_name(feed.pipeline if feed else None, "train")
        history = History.of(model, self.log_dir)
        worker = self._timer.worker if self._timer else None
        history.begin(name, worker, self._iterations(), resumes=resumes)
        strategy = getattr(model, "distribute_strategy", None)
        device = feed.device if feed else current_device(strategy)
        accumulation = getattr(model.optimizer, "gradient_accumulation_steps", None)
        return self._record(history, name, timers, device, accumulation or 1)

    def _record(
        self,
        history: History,
        name: str,
        timers: Sequence[StepTimer | None],
        device: Device | None,
        accumulation: int = 1,
    ) -> Recording:
        gpus = None
        if device and "idle/" in self._groups:
            gpus = GpuWatch(device.gpus, keras.backend.backend(), self._tell_of_gpus)
        trainers = self._trainers(history, name, timers)
        return Recording(trainers, history.note, self._groups, self.update_freq, gpus, accumulation)

    def _trainers(
        self, history: History, name: str, timers: Sequence[StepTimer | None]
    ) -> list[Trainer]:
        """A run that has failed is not tried again in the same `fit`."""
        trainers = []
        for timer in timers:
            folder = history.folder(name, timer.worker if timer else None)
            if (run := self._runs.get(folder)) is None or not (run.failed and self._recording):
                run = self._runs[folder] = EventWriter.at(folder)
            trainers.append(Trainer(timer, run))
        return trainers

    def _tell_of_gpus(self, message: str) -> None:
        if not self._told_of_gpus:
            self._told_of_gpus = True
            warn(message)

    def _was_timed(self) -> bool:
        """Whether the latest execution counts. Of other input, all but the first do."""
        self._executions += 1
        return self._timer.was_timed if self._timer else self._executions > 1

    def _end_steps(self) -> None:
        if not (self._in_epoch and self._recording):
            return
        self._in_epoch, steps = False, 0
        if feed := feed_of(self.model, training=True):
            feed.settle()
        if self._batch is not None:
            # For other input, the optimizer knows the rest.
            steps = feed.epochs.step - self._batch if feed else 1
        self._recording.end_steps(steps, self._was_timed(), self._iterations())

    def _step(self) -> int:
        """TensorBoard's, at which the model stands."""
        if self._recording:
            return self._recording.step
        note = History.of(self.model, self.log_dir).note
        return max(note.step, note.offset + self._iterations())

    def _iterations(self) -> int:
        optimizer = getattr(self.model, "optimizer", None)
        return int(keras.ops.convert_to_numpy(optimizer.iterations)) if optimizer else 0

    def _let_go(self) -> None:
        for run in self._runs.values():
            run.flush()
        recording, self._recording = self._recording, None
        self._runs, self._timer, self._in_epoch = {}, None, False
        if recording:
            recording.close()


def _run_name(pipeline: Pipeline | None, default: str) -> str:
    given = pipeline.settings.name if pipeline else None
    return folder_name(given) if given else default


class QueueFillLogger(_Logger):
    """Logs how full the queue is when a step asks for a batch: `queue/*`.

    It adds `queue_fill` to Keras's `logs`.

    Args:
        log_dir: Runs are written under `log_dir/feed/`.
        update_freq: As for `FeedMonitor`.
    """

    _groups = ("queue/",)
    _log_keys = ("queue_fill",)


class DataAgeLogger(_Logger):
    """Logs how long batches lie in the queue: `data_age/*`.

    It adds `data_age` to Keras's `logs`.

    Args:
        log_dir: Runs are written under `log_dir/feed/`.
        update_freq: As for `FeedMonitor`.
    """

    _groups = ("data_age/",)
    _log_keys = ("data_age",)


class GPUIdleLogger(_Logger):
    """Logs input wait and GPU idle time: `idle/*`.

    It adds `input_wait` to Keras's `logs`.

    Args:
        log_dir: Runs are written under `log_dir/feed/`.
        update_freq: As for `FeedMonitor`.
    """

    _groups = ("idle/",)
    _log_keys = ("input_wait",)


class FeedMonitor(_Logger):
    """Logs queue fill, data age, idle time, throughput and the producers, and diagnoses each epoch.

    ```python
    model.fit(dataset, epochs=10, callbacks=[sf.FeedMonitor("logs")])
    ```

    It adds the epoch's mean `queue_fill`, `data_age` and `input_wait` to Keras's `logs`, so list it
    before a `CSVLogger` that should see them.

    Args:
        log_dir: Runs are written under `log_dir/feed/`.
        update_freq: A number of steps, "epoch", or "auto": every 0.1 s at first, widening to 2 s,
            and at each epoch's end.
        verbose: 1 prints a line when there is something to change; 0 prints nothing.
    """

    _groups = ("queue/", "data_age/", "idle/", "producers/", "throughput/", "cache/")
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

    def _review(
        self,
        recording: Recording,
        pipeline: Pipeline,
        epochs: list[Interval],
        waits: Sequence[float] = (),
    ) -> None:
        shares = [min(1.0, wait / epochs[0].totals.all_seconds) for wait in waits]
        shares = shares or [epoch.totals.wait_fraction for epoch in epochs]
        about = pipeline.traits, pipeline.settings, pipeline.executor
        for writer, epoch in zip(recording.writers, epochs, strict=True):
            found = diagnose(epoch, *about, writer.worker, shares, pipeline.example)
            writer.run.text(recording.step, "diagnosis", found.text())
            if self.verbose and found.advice and found.bottleneck not in self._told:
                self._told.add(found.bottleneck)
                # A progress bar may not have ended its line yet.
                start = "\n" if (self.params or {}).get("verbose") == 1 else ""
                with contextlib.suppress(OSError):  # The output may go to the same full disk.
                    print(f"{start}FeedMonitor: {found.line()}", flush=True)
