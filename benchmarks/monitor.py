"""What `FeedMonitor` adds to a step of 5 ms, on each backend.

A machine's speed drifts by far more than the monitor costs. So two `fit` calls, one with the
monitor and one without, run in two processes and take turns of a few steps each.
"""

import argparse
import contextlib
import functools
import multiprocessing
import os
import statistics
import tempfile
import time

import numpy as np
from harness.rounds import spread

STEP_SECONDS = 0.005
STEPS_A_TURN = 20
WARM_UP_SECONDS = 3.0
# This is a point every 2 s, as "auto" writes from a run's 40th second on. "auto" itself goes by the
# clock, which also runs during the other process's turns.
UPDATE_FREQ = 400
INPUTS = {"tensorflow": ["ours", "tf.data"], "jax": ["ours", "arrays"], "torch": ["ours", "arrays"]}


def open_input(kind):
    import keras_sharedfeed as sf

    arrays = np.ones((320_000, 100), "float32"), np.ones(320_000, "float32")
    if kind == "ours":
        return sf.SharedQueueDataset(arrays, 32)
    if kind == "arrays":
        return contextlib.nullcontext(arrays)
    import tensorflow as tf

    return contextlib.nullcontext(tf.data.Dataset.from_tensor_slices(arrays).batch(32))


def train(kind, is_watched, pipe):
    """Takes a turn for each number that arrives, and answers with the mean time of its steps.

    The number is how long each step sleeps, as if for a device. None ends the training.
    """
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
            pipe.send((time.perf_counter() - began) / STEPS_A_TURN)
            nap, began = pipe.recv(), time.perf_counter()
            model.stop_training = nap is None
        steps += 1
        time.sleep(nap or 0.0)
        return outputs

    model.train_function = step
    with tempfile.TemporaryDirectory() as logs, open_input(kind) as data:
        callbacks = [sf.FeedMonitor(logs, UPDATE_FREQ, verbose=0)] if is_watched else []
        given = data if kind == "arrays" else [data]
        model.fit(*given, epochs=10**6, shuffle=False, callbacks=callbacks, verbose=0)


def one_round(backend, kind, is_watched, seconds):
    """Returns the mean milliseconds of a step in each process. The second is never watched."""
    os.environ["KERAS_BACKEND"], context = backend, multiprocessing.get_context("spawn")
    pipes, processes = [], []
    for watched in (is_watched, False):
        ours, theirs = context.Pipe()
        processes.append(context.Process(target=train, args=(kind, watched, theirs)))
        processes[-1].start()
        theirs.close()
        pipes.append(ours)
    for pipe in pipes:
        pipe.recv()

    def turn(pipe, nap):
        pipe.send(nap)
        return pipe.recv()

    nap = 0.0
    for duration in (WARM_UP_SECONDS, seconds):
        times, ends = [], time.perf_counter() + duration
        while time.perf_counter() < ends:
            times.append([turn(pipe, nap) for pipe in pipes])
            # The step's 5 ms include Keras's own part.
            nap = max(0.0, nap + (STEP_SECONDS - times[-1][1]) / 10)
    for pipe, process in zip(pipes, processes, strict=True):
        pipe.send(None)
        process.join()
    return 1000 * np.mean(times, axis=0)


def print_row(backend, kind, is_watched, rounds, seconds):
    first, second = np.transpose(
        [one_round(backend, kind, is_watched, seconds) for _ in range(rounds)]
    )
    name = kind if is_watched else f"{kind}, and no monitor in either"
    cells = [f"{statistics.median(times):.2f} ms" for times in (first, second)]
    print(f"| {backend} | {name} | {' | '.join(cells)} | {spread(first / second, 3)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", choices=INPUTS, default=list(INPUTS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=10.0, help="of each round")
    args = parser.parse_args()
    print("| backend | input | with | without | ratio |\n| --- | --- | --: | --: | --: |")
    for backend in args.backends:
        for kind in INPUTS[backend]:
            print_row(backend, kind, True, args.rounds, args.seconds)
    print_row(backend, kind, False, args.rounds, args.seconds)
