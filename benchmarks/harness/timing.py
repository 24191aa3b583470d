"""Times `fit` in its steady state, with what the whole process tree uses meanwhile."""

import contextlib
import functools
import time
import warnings

import keras
import psutil

ROOT = psutil.Process()  # in the race, a heat's parent, with which it shares its pages


def trivial_model(shape, dtype="float32", **options):
    """It reads one number of each sample, so that the step costs next to nothing."""
    x = keras.Input(shape, dtype=dtype)
    corner = x[(slice(None), *[0] * (len(shape) - 1), slice(1))]
    model = keras.Model(x, keras.layers.Dense(1)(keras.ops.cast(corner, "float32")))
    model.compile(keras.optimizers.SGD(0.0), "mse", **options)
    return model


def lengthen(model, seconds):
    """Makes each training step sleep, as if for a device. Returns the step function as it was."""
    model.make_train_function()
    stock = model.train_function

    @functools.wraps(stock)
    def step(*arguments):
        outputs = stock(*arguments)
        time.sleep(seconds)
        return outputs

    model.train_function = step if seconds else stock
    return stock


def tree(measure):
    total = 0.0
    for process in [ROOT, *ROOT.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            total += measure(process)
    return total


def pss():
    """In MB."""
    return tree(lambda process: process.memory_full_info().pss) / 1e6


def cpu_seconds():
    return tree(lambda process: sum(process.cpu_times()[:4]))


class Stopwatch(keras.callbacks.Callback):
    """Lets the queues settle for `warm_up` seconds, then counts steps for `seconds`.

    It begins after `least_steps` at the soonest. With a `last_step` it ends there instead.
    """

    def __init__(self, work, warm_up=0.6, seconds=3.0, least_steps=20, last_step=None):
        super().__init__()
        self.work, self.warm_up, self.seconds = work, warm_up, seconds
        self.least_steps, self.last_step = least_steps, last_step
        self.steps, self.first, self.start, self.result = 0, None, None, None

    def on_train_begin(self, logs=None):
        self.stock = lengthen(self.model, self.work.step_seconds)

    def on_train_end(self, logs=None):
        self.model.train_function = self.stock

    def on_train_batch_end(self, batch, logs=None):
        self.steps += 1
        now = time.perf_counter()
        self.first = self.first or now
        if self.start is None:
            if self.steps >= self.least_steps and now - self.first >= self.warm_up:
                self.start = cpu_seconds(), self.steps, time.perf_counter()
            return
        cpu, steps, began = self.start
        steps = self.steps - steps
        is_due = now - began >= self.seconds and steps % 10 == 0  # whole short epochs
        if self.steps == self.last_step if self.last_step else is_due:
            samples = steps * self.work.batch_size
            self.result = {
                "samples_per_second": samples / (now - began),
                "cpu_ms_per_sample": 1000 * (cpu_seconds() - cpu) / samples,
                "pss_mb": pss(),
            }
            self.model.stop_training = True


def time_fit(data, work, *callbacks, model=None, **timing):
    stopwatch = Stopwatch(work, **timing)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(shuffle=True|GPU idle time|worker processes)")
        model = model or trivial_model(work.shape, work.dtype)
        model.fit(data, epochs=10**6, callbacks=[stopwatch, *callbacks], verbose=0)
    return stopwatch.result
