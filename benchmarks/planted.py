"""Whether the diagnosis finds a planted cause, and how true its shares and its estimates are."""

import argparse
import collections
import dataclasses
import functools
import inspect
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import timeit
import warnings
from collections.abc import Callable

import keras
import numpy as np
from harness import causes
from harness.causes import BATCH, WIDTH, Samples

import keras_sharedfeed as sf

STEP_SECONDS = 0.008
STEPS, EPOCHS = 200, 2
WARM_EPOCHS, ROUNDS = 4, 4  # After the former, the producers have started and a cache is full.


def model():
    """Its step keeps a simulated device busy, and leaves the cores free."""
    if keras.backend.backend() == "jax":
        from harness.simulated import slow_model

        return slow_model(STEP_SECONDS, WIDTH)

    class Model(keras.Sequential):
        def train_step(self, data):
            if keras.backend.backend() == "torch":
                time.sleep(STEP_SECONDS)
            else:
                import tensorflow as tf

                tf.numpy_function(lambda: time.sleep(STEP_SECONDS), [], [])
            return super().train_step(data)

    made = Model([keras.Input((WIDTH,)), keras.layers.Dense(1)])
    made.compile(keras.optimizers.SGD(0.0), "mse")
    return made


def generator(load):
    return {
        "x": (causes.batch(load, index) for index in itertools.count()),
        "steps_per_epoch": STEPS,
    }


def py_dataset(load, steps=None):
    class Batches(keras.utils.PyDataset):
        def __len__(self):
            return steps or STEPS

        def __getitem__(self, index):
            return causes.batch(load, index)

    return Batches()


def data_loader(load, workers=0):
    from torch.utils.data import DataLoader

    return DataLoader(Samples(load, STEPS * BATCH), BATCH, shuffle=True, num_workers=workers)


def grain_dataset(load):
    import grain

    return grain.MapDataset.range(STEPS * BATCH).map(load).batch(BATCH)


def wrapped(source, *arguments, **settings):
    return sf.SharedQueueDataset(source, *arguments, **settings)


def pipeline(slow, calls=None, *, cached=False):
    """A quick stage, a slow one, and a quick one that has an operation of the same name."""
    import tensorflow as tf

    def before(index):
        return tf.fill([WIDTH], tf.cast(index % 7, "float32"))

    def after(x):
        return tf.matmul(x[None], tf.eye(WIDTH))[0], x[0]

    data = tf.data.Dataset.range(STEPS * BATCH).map(before).map(slow, calls)
    data = (data.cache() if cached else data).map(after).batch(BATCH).prefetch(2)
    # Otherwise it would hold up the threads of the step, which a real device does not need.
    (options := tf.data.Options()).threading.max_intra_op_parallelism = 1
    return data.with_options(options)


def heavy(x):
    import tensorflow as tf

    square = tf.fill([900, 900], x[0])
    product = square @ square
    return x + product[0, :WIDTH] * 0


def noisy(x):
    import tensorflow as tf

    square = tf.fill([640, 640], x[0] + tf.random.uniform([]))
    product = square @ square
    return x + product[0, :WIDTH] * 0


def slow_callback(every=1):
    def log(batch, logs):
        if batch % every == 0:
            time.sleep(0.02)

    return keras.callbacks.LambdaCallback(on_train_batch_end=log)


def ragged():
    for index in itertools.count():
        yield np.ones((2 + index, WIDTH), "float32"), np.ones(2 + index, "float32")


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"planted.py:{first + next(n for n, line in enumerate(lines) if text in line)}"


def arrays():
    x, y = causes.batch(causes.sample, 0)
    return {"x": np.tile(x, (STEPS, 1)), "y": np.tile(y, STEPS), "batch_size": BATCH}


@dataclasses.dataclass
class Program:
    """`arguments` gives those of `fit`, and `advised` those that follow the diagnosis's advice."""

    backend: str
    finding: str
    arguments: Callable
    load: Callable | None = None
    advised: Callable | None = None
    line: str | None = None  # It is given where the slow line's true share cannot be timed.


def of_items(load):
    return lambda advice: {"x": wrapped(range(STEPS * BATCH), BATCH, transform=load)}


def workers_in(advice):
    return {name: int(count) for name, count in re.findall(r"(workers)=(\d+)", advice)}


def from_loader(loader):
    return wrapped(loader.dataset, sampler=loader.batch_sampler, collate=loader.collate_fn)


PROGRAMS = {
    "generator, Python": Program(
        "tensorflow",
        "Input-bound in the generator",
        lambda: generator(causes.python),
        causes.python,
        of_items(causes.python),
    ),
    "generator, C with the GIL": Program(
        "jax",
        "Input-bound in the generator",
        lambda: generator(causes.c_with_gil),
        causes.c_with_gil,
        of_items(causes.c_with_gil),
    ),
    "PyDataset, C without the GIL": Program(
        "torch",
        "Input-bound in the PyDataset",
        lambda: {"x": py_dataset(causes.c_without_gil)},
        causes.c_without_gil,
        lambda advice: {"x": wrapped(py_dataset(causes.c_without_gil))},
    ),
    "PyDataset, a sleep": Program(
        "tensorflow",
        "Input-bound in the PyDataset",
        lambda: {"x": py_dataset(causes.sleep)},
        causes.sleep,
        lambda advice: {"x": wrapped(py_dataset(causes.sleep))},
    ),
    "DataLoader, Python": Program(
        "torch",
        "Input-bound in the DataLoader",
        lambda: {"x": data_loader(causes.python)},
        causes.python,
        lambda advice: {"x": from_loader(data_loader(causes.python))},
    ),
    "DataLoader with a worker, a sleep": Program(
        "torch",
        "Input-bound in the DataLoader",
        lambda: {"x": data_loader(causes.sleep, 1)},
        causes.sleep,
        lambda advice: {"x": data_loader(causes.sleep, **workers_in(advice))},
    ),
    "Grain, Python": Program(
        "jax",
        "Input-bound in the Grain dataset",
        lambda: {"x": grain_dataset(causes.python)},
        causes.python,
        lambda advice: {"x": wrapped(grain_dataset(causes.python), shuffle=False)},
    ),
    "one producer, a sleep": Program(
        "tensorflow",
        "Producers wait on I/O",
        lambda: {"x": wrapped(Samples(causes.sleep, STEPS * BATCH), BATCH, workers=1)},
        causes.sleep,
        lambda advice: {
            "x": wrapped(Samples(causes.sleep, STEPS * BATCH), BATCH, **workers_in(advice))
        },
    ),
    "producers on full cores, Python": Program(
        "jax",
        "Producers are short of CPU",
        lambda: {"x": wrapped(Samples(causes.python, STEPS * BATCH), BATCH)},
        causes.python,
        lambda advice: {"x": wrapped(sf.cache(Samples(causes.python, STEPS * BATCH)), BATCH)},
    ),
    "tf.data, a random stage in sequence": Program(
        "tensorflow",
        "Input-bound in the tf.data pipeline",
        lambda: {"x": pipeline(noisy)},
        advised=lambda advice: {"x": pipeline(noisy, -1)},
        line=line_of(noisy, "@"),
    ),
    "tf.data, a fixed stage in parallel": Program(
        "jax",
        "Input-bound in the tf.data pipeline",
        lambda: {"x": pipeline(heavy, -1)},
        advised=lambda advice: {"x": pipeline(heavy, -1, cached=True)},
        line=line_of(heavy, "@"),
    ),
    "validation, a sleep": Program(
        "tensorflow",
        "Validation waits for data",
        lambda: arrays() | {"validation_data": py_dataset(causes.sleep, STEPS // 2)},
        causes.sleep,
        lambda advice: (
            arrays() | {"validation_data": wrapped(py_dataset(causes.sleep, STEPS // 2))}
        ),
    ),
    "a callback": Program(
        "torch",
        "Callbacks hold up the steps",
        lambda: arrays() | {"callbacks": [slow_callback()]},
        advised=lambda advice: arrays(),
        line=line_of(slow_callback, "sleep"),
    ),
    "recompiling": Program(
        "jax", "Recompiling for new shapes", lambda: {"x": ragged(), "steps_per_epoch": STEPS // 20}
    ),
    "healthy arrays": Program("tensorflow", "Healthy", arrays),
    "healthy generator": Program("jax", "Healthy", lambda: generator(causes.sample)),
    "healthy tf.data": Program("torch", "Healthy", lambda: {"x": pipeline(lambda x: x + 1)}),
}


def train(trained, arguments, *monitors, epochs=None):
    """Returns the seconds of each epoch's training steps, and of all of it."""
    times = collections.defaultdict(list)

    def note(name):
        return lambda *_, **__: times[name].append(time.perf_counter())

    clock = keras.callbacks.LambdaCallback(on_epoch_begin=note("began"), on_epoch_end=note("ended"))
    clock.on_test_begin = note("trained")
    options = {"callbacks": [clock, *arguments.get("callbacks", ()), *monitors], "verbose": 0}
    trained.fit(**arguments | options, epochs=epochs or EPOCHS, shuffle=False)
    return np.array([times["trained"] or times["ended"], times["ended"]]) - times["began"]


def gain(before, after):
    """Epochs of the two alternate, since the machine's speed drifts."""
    slow, fast = (functools.partial(train, model(), one, epochs=1) for one in (before, after))
    slow(), fast(epochs=WARM_EPOCHS)
    return np.median([slow()[1] / fast()[1] for _ in range(ROUNDS)])


def steps_alone():
    """Returns the seconds of an epoch's steps, on a batch that lies ready."""
    if keras.backend.backend() == "jax":  # Its device goes on while a batch is handed over.
        return train(model(), arrays())[0, -1]
    batch, made = tuple(map(keras.ops.convert_to_tensor, causes.batch(causes.sample, 0))), model()
    made.train_on_batch(*batch)
    return timeit.timeit(lambda: float(made.train_function([batch])["loss"]), number=STEPS)


def measure(name):
    program = PROGRAMS[name]
    with tempfile.TemporaryDirectory() as logs:
        monitor = sf.FeedMonitor(logs, verbose=0)
        steps = train(model(), arguments := program.arguments(), monitor)[0, -1]
    if isinstance(arguments["x"], sf.SharedQueueDataset):
        arguments["x"].close()
    found = monitor.diagnosis
    print(found, file=sys.stderr)
    row = {"is_found": found.bottleneck == program.finding, "finding": found.bottleneck}
    if not program.finding.startswith(("Recompiling", "Callbacks")):
        row["wait"] = found.input_wait, max(0.0, 1 - steps_alone() / steps)
    if program.finding == "Healthy" and row["wait"][1] > 0.1:
        # Now and then, the end of an epoch does wait for the autotuner of `tf.data`.
        row["is_found"] = "autotuner" in found.advice
    spots = found.hot_spots
    if "worker processes" in found.evidence:
        spots = sf.profile(program.arguments()["x"].dataset, 3).hot_spots
    if program.load or program.line:
        line, share = causes.truth(program.load) if program.load else (program.line, None)
        row["is_found"] &= bool(spots) and spots[0].where == line
        row["share"] = spots[0].share if spots else 0.0, share
    if program.advised and found.advice_gain:
        row["gain"] = found.advice_gain, gain(program.arguments(), program.advised(found.advice))
    return row


def report(name, row):
    def pair(key, form):
        return ["" if value is None else format(value, form) for value in row.get(key, [None] * 2)]

    finding = row["finding"] + " **(wrong)**" * (not row["is_found"])
    cells = [*pair("share", ".0%"), *pair("wait", ".0%"), *pair("gain", ".2f")]
    print(f"| {' | '.join([name, PROGRAMS[name].backend, finding, *cells])} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", metavar="WORDS", help="the programs with these in their name"
    )
    parser.add_argument("--verbose", action="store_true", help="also print each diagnosis")
    parser.add_argument("--program", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.program:
        # Keras's own fetch may take over a millisecond, which is not healthy beside a short step.
        STEP_SECONDS *= 3 if PROGRAMS[args.program].finding == "Healthy" else 1
        warnings.filterwarnings("ignore", ".*worker processes")
        sys.exit(print(json.dumps(measure(args.program))))
    pairs = " | true | ".join(["line's share", "input wait", "estimated gain"])
    print(f"| program | backend | first finding | {pairs} | true |")
    print(f"| --- | --- | --- |{' --: |' * 6}")
    for name, program in PROGRAMS.items():
        if any(words in name for words in args.only or [""]):
            env = os.environ | {"KERAS_BACKEND": program.backend, "TF_CPP_MIN_LOG_LEVEL": "2"}
            command = [sys.executable, __file__, "--program", name]
            errors = None if args.verbose else subprocess.DEVNULL
            report(name, json.loads(subprocess.check_output(command, env=env, stderr=errors)))
