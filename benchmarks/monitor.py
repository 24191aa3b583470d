"""What `FeedMonitor` adds to a step of 5 ms, on each backend.

A machine's speed drifts by far more than the monitor costs, and two processes differ by as much.
So three `fit` calls run in threads of one process, and take turns of a few steps each. The first
has the monitor, the second is the reference, and the third is a control for the method.
"""

import argparse
import contextlib
import functools
import itertools
import multiprocessing
import os
import queue
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from harness.rounds import spread

STEP_SECONDS = 0.005
STEPS_A_TURN = 20
WARM_UP_SECONDS = 6.0  # The stack sampler runs for a fit's first few hundred steps.
# This is a point every 2 s, as "auto" writes from a run's 40th second on. "auto" itself goes by the
# clock, which also runs during the turns of the other fits.
UPDATE_FREQ = 400
# A "loop" is written by hand, and the monitor watches it.
INPUTS = {
    "tensorflow": ["ours", "tf.data", "loop"],
    "jax": ["ours", "arrays", "loop"],
    "torch": ["ours", "arrays", "loop"],
}


def open_input(kind):
    import keras_sharedfeed as sf

    arrays = np.ones((320_000, 100), "float32"), np.ones(320_000, "float32")
    if kind == "ours":
        return sf.SharedQueueDataset(arrays, 32)
    if kind == "arrays":
        return contextlib.nullcontext(arrays)
    if kind == "loop":
        return contextlib.nullcontext(itertools.repeat([array[:32] for array in arrays]))
    import tensorflow as tf

    return contextlib.nullcontext(tf.data.Dataset.from_tensor_slices(arrays).batch(32))


class Fit(threading.Thread):
    """A call of `fit` that takes steps only when it is given a turn."""

    def __init__(self, kind, is_watched):
        super().__init__(target=self._train, args=(kind, is_watched), daemon=True)
        self._naps, self._times = queue.SimpleQueue(), queue.SimpleQueue()
        self.start()
        self._times.get(timeout=120)

    def turn(self, nap):
        """Returns the mean time of the turn's steps. Each sleeps for `nap`, as if for a device."""
        self._naps.put(nap)
        return self._times.get(timeout=120)

    def stop(self):
        self._naps.put(None)
        self.join()

    def _train(self, kind, is_watched):
        from harness.timing import trivial_model

        import keras_sharedfeed as sf

        model = trivial_model((100,))
        model.make_train_function()
        stock, steps, nap, began = model.train_function, 0, 0.0, 0.0

        @functools.wraps(stock)
        def step(*arguments):
            nonlocal steps, nap, began
            outputs = stock(*arguments)
            if steps % STEPS_A_TURN == 0:
                self._times.put((time.perf_counter() - began) / STEPS_A_TURN)
                nap, began = self._naps.get(), time.perf_counter()
                model.stop_training = nap is None
            steps += 1
            time.sleep(nap or 0.0)
            return outputs

        model.train_function = step
        with tempfile.TemporaryDirectory() as logs, open_input(kind) as data:
            monitor = sf.FeedMonitor(logs, UPDATE_FREQ, verbose=0)
            if kind == "loop":
                for batch in monitor.watch(data) if is_watched else data:
                    model.train_on_batch(*batch)
                    if model.stop_training:
                        break
            else:
                given, callbacks = data if kind == "arrays" else [data], [monitor] * is_watched
                model.fit(*given, epochs=10**6, shuffle=False, callbacks=callbacks, verbose=0)


def one_round(kind, seconds):
    """Returns the mean seconds of a step of each fit."""
    fits, nap = [Fit(kind, is_watched) for is_watched in (True, False, False)], STEP_SECONDS
    for duration in (WARM_UP_SECONDS, seconds):
        times, ends = [], time.perf_counter() + duration
        while time.perf_counter() < ends:
            times.append([fit.turn(nap) for fit in fits])
            # The step's 5 ms include Keras's own part.
            nap = max(0.0, nap + (STEP_SECONDS - times[-1][1]) / 3)
    for fit in fits:
        fit.stop()
    return np.mean(times, axis=0)


def print_row(backend, kind, rounds, seconds):
    os.environ["KERAS_BACKEND"], context = backend, multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        results = [pool.submit(one_round, kind, seconds).result() for _ in range(rounds)]
    watched, reference, control = np.transpose(results)
    added = [spread(100 * (times / reference - 1), 1) for times in (watched, control)]
    step = f"{1000 * np.median(reference):.2f} ms"
    print(f"| {backend} | {kind} | {step} | {' | '.join(added)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", choices=INPUTS, default=list(INPUTS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=10.0, help="of each round")
    args = parser.parse_args()
    print("| backend | input | a step | the monitor adds, in % | the control adds, in % |")
    print("| --- | --- | --: | --: | --: |")
    for backend in args.backends:
        for kind in INPUTS[backend]:
            print_row(backend, kind, args.rounds, args.seconds)
