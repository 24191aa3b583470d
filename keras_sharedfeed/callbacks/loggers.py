"""The callbacks that log queue fill, data age and idle time to TensorBoard.

They write at the start of a step, when the one before has been timed whole. Not overriding
`on_train_batch_end` also leaves Keras free to run other callbacks asynchronously.
"""

import contextlib
import functools
import os
import sys
import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, MutableMapping, Sequence
from typing import Any, ClassVar, Concatenate, ParamSpec, TypeVar

import keras

from keras_sharedfeed.bridge import hook
from keras_sharedfeed.bridge.devices.detect import current_device, device_of_own_loop
from keras_sharedfeed.bridge.devices.device import Device
from keras_sharedfeed.bridge.steps import Steps, steps_of, time_epoch_callbacks
from keras_sharedfeed.callbacks import figures
from keras_sharedfeed.callbacks.diagnosis.loaders import Loader, loader_of
from keras_sharedfeed.callbacks.diagnosis.report import Diagnosis
from keras_sharedfeed.callbacks.figures import RunWriter
from keras_sharedfeed.callbacks.loop import Loop, our_batches, timed_items
from keras_sharedfeed.callbacks.recording import Recording, Trainer, UpdateFreq
from keras_sharedfeed.callbacks.review import Review
from keras_sharedfeed.callbacks.runs import EventWriter, History, folder_name
from keras_sharedfeed.checks import whole_number
from keras_sharedfeed.delivery.pipeline import Pipeline, pipeline_of
from keras_sharedfeed.errors import BadType, FeedWarning, warn
from keras_sharedfeed.measure.fetches import FetchTimer
from keras_sharedfeed.measure.gpu_idle import GpuWatch
from keras_sharedfeed.measure.timer import StepTimer
from keras_sharedfeed.sources.iterables import length_of

Logs = dict[str, Any] | None
Folder = str | os.PathLike[str]
T = TypeVar("T")
L = TypeVar("L", bound="_Logger")
P = ParamSpec("P")


def _harmless(hook: Callable[Concatenate[L, P], None]) -> Callable[Concatenate[L, P], None]:
    """Makes a hook do nothing once the logger has failed, and keeps a failure from the run."""

    @functools.wraps(hook)
    def guarded(self: L, /, *args: P.args, **kwargs: P.kwargs) -> None:
        if not self._has_failed:
            try:  # It runs at each step, where a context manager would cost too much.
                hook(self, *args, **kwargs)
            except Exception as error:
                self._fail(error)

    return guarded


class _Logger(keras.callbacks.Callback):  # type: ignore[misc]
    """What the four callbacks share. They differ in the tags and the `logs` that they write."""

    _groups: ClassVar[tuple[str, ...]]  # These are the prefixes of its tags.
    _log_keys: ClassVar[tuple[str, ...]]
    _tell: Callable[[Diagnosis, bool], None] | None = None  # See `Review`.
    samples = 0

    def __init__(self, log_dir: Folder = "logs", update_freq: UpdateFreq = "auto") -> None:
        super().__init__()
        hook.install()
        if not isinstance(log_dir, str | os.PathLike):
            raise BadType(f"log_dir must be the path of a folder. Received: log_dir={log_dir!r}.")
        if update_freq not in ("auto", "epoch"):
            update_freq = whole_number("update_freq", update_freq, 1, ', "epoch" or "auto"')
        self.log_dir, self.update_freq = os.path.expanduser(log_dir), update_freq
        self._recording: Recording | None = None
        self._test_writers: list[RunWriter] = []
        self._runs: dict[str, EventWriter] = {}
        # The loops of `watch` are by our dataset, or for other input by where it is watched.
        self._loops: MutableMapping[object, Loop] | None = None
        self._plain_loops: dict[Hashable, tuple[Loop, FetchTimer]] = {}
        self._told_of_gpus = self._in_epoch = self._has_validated = self._has_failed = False
        self._batch: int | None = None  # This epoch's steps before this batch have been counted.

    def __setstate__(self, state: dict[str, object]) -> None:
        hook.install()  # It must be there before `fit` is called.
        self.__dict__.update(state)

    def watch(self, dataset: Iterable[T]) -> Iterator[T]:
        """Gives one pass of any iterable's items as they are, with the plots of an epoch of `fit`.

        ```python
        monitor = sf.FeedMonitor("logs")
        for epoch in range(10):
            for x, y in monitor.watch(dataset):
                train_step(x, y)
        ```

        All four loggers have this method.

        Args:
            dataset: A `SharedQueueDataset` gets a run under its `name`. Other inputs get one for
                each line that watches them, and each length.
        """
        if pipeline := pipeline_of(dataset):
            pipeline.check_usable()
        elif not (isinstance(dataset, Iterable) or hasattr(dataset, "__getitem__")):
            raise BadType(f"watch takes an iterable. Received: {type(dataset).__name__}.")
        caller = sys._getframe(1)
        return self._watch(dataset, pipeline, (caller.f_code.co_filename, caller.f_lineno))

    def on_train_begin(self, logs: Logs = None) -> None:
        self._has_failed = False
        with self._guard():
            self._let_go()
            steps = steps_of(self.model, training=True)
        if "idle/" not in self._groups and not self._has_failed and not (steps and steps.pipeline):
            warn(
                f"{type(self).__name__} has nothing to log, since only a SharedQueueDataset has a "
                "queue. Wrap the input in one, or use sf.FeedMonitor."
            )

    @_harmless
    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        if steps := steps_of(self.model, training=True):
            steps.watch()
        # No sooner, since a backup is restored when training begins.
        self._recording = self._recording or self._record_fit(steps, resumes=epoch > 0)
        self._in_epoch, self._has_validated, self._batch = True, False, None
        self._recording.begin_epoch()
        self._await_samples(steps, self._recording.writers)

    @_harmless
    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        if self._recording and self._batch is not None:
            self._recording.advance(batch - self._batch)
        self._batch, self._in_epoch = batch, True  # A callback may have evaluated in mid-epoch.

    @_harmless
    def on_test_begin(self, logs: Logs = None) -> None:
        self._end_steps()
        if (steps := steps_of(self.model, training=False)) is None:
            return
        steps.watch()
        if [writer.timer for writer in self._test_writers] != steps.timers:
            name = _run_name(steps.pipeline, "validation")
            name += "_validation" * bool(self._recording and name == self._train_name)
            trainers = self._trainers(History.of(self.model, self.log_dir), name, steps.timers)
            self._test_writers = [RunWriter(*trainer, self._groups) for trainer in trainers]
        for writer in self._test_writers:
            writer.resume()
        if self._review:
            self._review.begin_validation(_describer(steps), self._test_writers)
        self._await_samples(steps, self._test_writers)

    @_harmless
    def on_test_batch_begin(self, batch: int, logs: Logs = None) -> None:
        if self._review:
            self._review.before_step(self._step())

    @_harmless
    def on_test_end(self, logs: Logs = None) -> None:
        if steps := steps_of(self.model, training=False):
            steps.settle()
        for writer in self._test_writers:
            writer.pause()
            writer.write(self._step(), {})
        self._has_validated = True
        if self._review:
            self._review.end_validation()
            self._review.between_epochs()
        if not self._recording:
            self._let_go()

    @_harmless
    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._end_steps()
        if self._recording is None:
            return
        if logs is not None:
            logs.update(figures.epoch_means(self._log_keys, self._recording.writers))
            if self._has_validated and "input_wait" in self._log_keys:
                means = figures.epoch_means(["input_wait"], self._test_writers)
                logs.update({f"val_{key}": mean for key, mean in means.items()})
        self._recording.end_epoch()

    def on_train_end(self, logs: Logs = None) -> None:
        with self._guard():
            if self._recording and not self._has_failed:
                if self._review:
                    self._review.finish(self._recording.step)
                self._recording.finish()
        with self._guard():
            self._let_go()

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        """Turns a fault of the logger's into one warning, since plots are not worth a run."""
        if isinstance(error, FeedWarning):  # The user has made warnings errors.
            raise error
        has_failed, self._has_failed = self._has_failed, True
        if not has_failed:
            name, kind = type(self).__name__, type(error).__name__
            warn(f"Training goes on without {name}, which has failed: {kind}: {error}")

    @property
    def _review(self) -> Review | None:
        return self._recording.review if self._recording else None

    def _watch(self, given: Iterable[T], pipeline: Pipeline | None, site: Hashable) -> Iterator[T]:
        """This is a generator, so that a dataset of ours lives for as long as it is being read."""
        loop = None
        with self._guard():
            if pipeline:
                # It is made late, since it cannot be pickled.
                self._loops = loops = self._loops or weakref.WeakKeyDictionary()
                loop = loops[given] = loops.get(given) or self._new_loop(pipeline.timer(), pipeline)
                items: Any = our_batches(pipeline, loop.timer)
            else:
                if (key := (site, length_of(given))) not in self._plain_loops:
                    timer = FetchTimer()
                    self._plain_loops[key] = self._new_loop(timer, None), timer
                loop, timer = self._plain_loops[key]
                items = timed_items(given, timer)
        if loop is None:
            yield from given
            return
        recording, describe = loop.recording, functools.partial(loader_of, None, pipeline)
        with self._guard():
            if pipeline is None:
                loader = loader_of(given, None)
                describe = functools.partial(Loader._make, loader)
            recording.review = recording.review or self._new_review(recording, describe)
        show = functools.partial(self._show, recording.writers, lambda: recording.step)
        yield from loop.one_pass(items, self._guard, show)

    def _new_loop(self, timer: StepTimer, pipeline: Pipeline | None) -> Loop:
        history, name = History(self.log_dir), _run_name(pipeline, "train")
        history.begin(name, timer.worker, 0, resumes=bool(pipeline and pipeline.progress.resuming))
        device = device_of_own_loop()
        return Loop(device, self._record(history, name, [timer], device))

    def _record_fit(self, steps: Steps | None, *, resumes: bool) -> Recording:
        """`steps` is None in a loop that calls the hooks itself. Then only the GPUs are watched."""
        model, timers = self.model, steps.timers if steps else [StepTimer()]
        self._train_name = name = _run_name(steps.pipeline if steps else None, "train")
        history = History.of(model, self.log_dir)
        history.begin(name, timers[0].worker, self._iterations(), resumes=resumes)
        strategy = getattr(model, "distribute_strategy", None)
        device = steps.device if steps else current_device(strategy)
        accumulation = getattr(model.optimizer, "gradient_accumulation_steps", None)
        recording = self._record(history, name, timers, device, accumulation or 1)
        if steps and (review := self._new_review(recording, _describer(steps), steps.call.began)):
            time_epoch_callbacks()
            review.waits, review.epoch_callbacks = (
                lambda: steps.waits,
                lambda: steps.epoch_callbacks,
            )
            recording.review = review
        return recording

    def _record(
        self,
        history: History,
        name: str,
        timers: Sequence[StepTimer],
        device: Device | None,
        accumulation: int = 1,
    ) -> Recording:
        gpus = None
        if device and "idle/" in self._groups:
            gpus = GpuWatch(device.gpus, keras.backend.backend(), self._tell_of_gpus)
        trainers = self._trainers(history, name, timers)
        return Recording(trainers, history.note, self._groups, self.update_freq, gpus, accumulation)

    def _new_review(
        self, recording: Recording, describe: Callable[[], Loader], began: float | None = None
    ) -> Review | None:
        """Input wait needs the sampler too: without it, a wait for the GIL passes for the step."""
        if "idle/" not in self._groups:
            return None
        return Review(recording.writers, describe, began or time.perf_counter(), self._tell)

    def _trainers(self, history: History, name: str, timers: Sequence[StepTimer]) -> list[Trainer]:
        """A run that has failed is not tried again in the same `fit`."""
        trainers = []
        for timer in timers:
            folder = history.folder(name, timer.worker)
            if (run := self._runs.get(folder)) is None or not (run.failed and self._recording):
                run = self._runs[folder] = EventWriter.at(folder)
            trainers.append(Trainer(timer, run))
        return trainers

    def _await_samples(self, steps: Steps | None, writers: Sequence[RunWriter]) -> None:
        if steps and self.samples:
            steps.viewers = [*steps.viewers, functools.partial(self._show, writers, self._step)]

    @_harmless
    def _show(self, writers: Sequence[RunWriter], step: Callable[[], int], batch: object) -> None:
        if self.samples:
            from keras_sharedfeed.callbacks.samples import write_samples

            write_samples(writers[0].run, step(), batch, self.samples)

    def _tell_of_gpus(self, message: str) -> None:
        if not self._told_of_gpus:
            self._told_of_gpus = True
            warn(message)

    def _end_steps(self) -> int:
        """Ends the epoch's last execution, and returns the number of its steps."""
        if not (self._in_epoch and self._recording):
            return 0
        self._in_epoch, count = False, 0
        if steps := steps_of(self.model, training=True):
            steps.settle()
        if self._batch is not None:
            # If the steps cannot be timed, the optimizer knows the rest.
            count = steps.step - self._batch if steps and steps.step else 1
            self._batch += count
        self._recording.end_steps(count, self._iterations())
        if self._review:
            self._review.between_epochs()
        return count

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
        runs, recording, writers = self._runs, self._recording, self._test_writers
        self._runs, self._recording, self._test_writers, self._in_epoch = {}, None, [], False
        for writer in writers:
            writer.detach()
        if recording:
            recording.close()
        for run in runs.values():
            run.flush()


def _run_name(pipeline: Pipeline | None, default: str) -> str:
    given = pipeline.settings.name if pipeline else None
    return folder_name(given) if given else default


def _describer(steps: Steps) -> Callable[[], Loader]:
    return functools.partial(loader_of, steps.call.arguments.get("x"), steps.pipeline)


class QueueFillLogger(_Logger):
    """Logs how full the queue is when a step asks for a batch: `queue/*`.

    It adds `queue_fill` to Keras's `logs`. Only a `SharedQueueDataset` has a queue.

    Args:
        log_dir: Runs are written under `log_dir/feed/`.
        update_freq: As for `FeedMonitor`.
    """

    _groups = ("queue/",)
    _log_keys = ("queue_fill",)


class DataAgeLogger(_Logger):
    """Logs how long batches lie in the queue: `data_age/*`.

    It adds `data_age` to Keras's `logs`. Only a `SharedQueueDataset` has a queue.

    Args:
        log_dir: Runs are written under `log_dir/feed/`.
        update_freq: As for `FeedMonitor`.
    """

    _groups = ("data_age/",)
    _log_keys = ("data_age",)


class GPUIdleLogger(_Logger):
    """Logs input wait and GPU idle time, for any input: `idle/*`.

    It adds `input_wait` and `val_input_wait` to Keras's `logs`.

    Args:
        log_dir: Runs are written under `log_dir/feed/`.
        update_freq: As for `FeedMonitor`.
    """

    _groups = ("idle/",)
    _log_keys = ("input_wait",)


class FeedMonitor(_Logger):
    """Logs how long steps wait for any input, finds the slow line, and says what to change.

    ```python
    monitor = sf.FeedMonitor("logs")
    model.fit(x, y, epochs=10, callbacks=[monitor])
    print(monitor.diagnosis)
    ```

    `monitor.diagnosis` is the latest `Diagnosis`, or None before the first. The monitor adds the
    epoch's `input_wait` and `val_input_wait` to Keras's `logs`, and for a `SharedQueueDataset` its
    `queue_fill` and `data_age`. So list it before a `CSVLogger` that should see them.

    Args:
        log_dir: Runs are written under `log_dir/feed/`.
        update_freq: A number of steps, "epoch", or "auto": every 0.1 s at first, widening to about
            2 s, and at each epoch's end.
        verbose: 1 prints the diagnosis when there is something to change; 0 prints nothing.
        samples: So many samples of each epoch's first batch are shown in TensorBoard, as the model
            gets them. That copies your data into the logs.
    """

    _groups = (
        *("queue/", "data_age/", "idle/", "producers/", "throughput/", "cache/"),
        *("time/", "memory/"),
    )
    _log_keys: ClassVar[tuple[str, ...]] = ("queue_fill", "data_age", "input_wait")

    def __init__(
        self,
        log_dir: Folder = "logs",
        update_freq: UpdateFreq = "auto",
        verbose: int = 1,
        samples: int = 0,
    ) -> None:
        super().__init__(log_dir, update_freq)
        self.verbose, self.samples = verbose, whole_number("samples", samples, 0)
        self.diagnosis: Diagnosis | None = None
        self._told: set[str] = set()

    def on_train_begin(self, logs: Logs = None) -> None:
        super().on_train_begin(logs)
        self.diagnosis, self._told = None, set()

    def _tell(self, found: Diagnosis, is_settled: bool) -> None:
        self.diagnosis, is_news = found, found.bottleneck not in self._told
        if self.verbose and is_settled and is_news and (found.advice or found.hot_spots):
            self._told.add(found.bottleneck)
            # A progress bar may not have ended its line yet.
            start = "\n" if (self.params or {}).get("verbose") == 1 else ""
            # The output may go to the same full disk, or lack a character of the user's line.
            with contextlib.suppress(OSError, UnicodeError):
                print(f"{start}FeedMonitor: {found}", flush=True)
