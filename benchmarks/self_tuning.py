"""The automatic settings against a grid, the diagnosis's estimates, and a model on the CPU."""

import argparse
import functools
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time

import keras
from harness.loaders import CORES
from harness.rounds import alternate, spread
from harness.timing import time_fit
from harness.workloads import RACED, Bursty, Jumping, Python, Waiting

import keras_sharedfeed as sf

JUMP_SECONDS, SETTLE_SECONDS = 5, 3


def rate(kind, settings, **options):
    work = kind()
    if kind is Jumping and not settings:  # a fixed setting has nothing to adapt
        work.jump_at = time.monotonic() + JUMP_SECONDS
        options["warm_up"] += JUMP_SECONDS
    with sf.SharedQueueDataset(work, work.batch_size, **settings) as data:
        return time_fit(data, work, **options)["samples_per_second"]


def shown(settings):
    return ", ".join(f"{key}={value}" for key, value in settings.items())


def grid(rounds):
    print('| workload | best of the grid | its samples/s | "auto" | ratio |')
    print("| --- | --- | --: | --: | --: |")
    for kind in [*RACED.values(), Waiting, Jumping]:
        counts = [4, 8, 16] if kind in (Waiting, Jumping) else [1, CORES, 2 * CORES]
        places = [2, 8, 32] if kind.shape == (100,) else [2, 4, 8]
        choices = [{"workers": n, "capacity": n * k} for n, k in itertools.product(counts, places)]
        best = max(choices, key=lambda settings: rate(kind, settings, warm_up=1.5))
        runs = [
            functools.partial(rate, kind, settings, warm_up=SETTLE_SECONDS, seconds=2)
            for settings in (best, {})
        ]
        fixed, auto = alternate(runs, rounds)
        ratio = statistics.median(auto) / statistics.median(fixed)
        cells = [kind.__doc__, shown(best), spread(fixed), spread(auto), f"{ratio:.2f}"]
        print(f"| {' | '.join(cells)} |", flush=True)


def advice_for(kind, settings):
    """The settings that FeedMonitor advises after an epoch, and its estimate of their gain."""
    work = kind()
    with (
        tempfile.TemporaryDirectory() as logs,
        sf.SharedQueueDataset(work, work.batch_size, **settings) as data,
    ):
        time_fit(data, work, monitor := sf.FeedMonitor(logs, verbose=0), seconds=4)
    line = monitor.diagnosis.advice
    advised = {key: json.loads(value) for key, value in re.findall(r'(\w+)=(\d+|"auto")', line)}
    return advised, monitor.diagnosis.advice_gain


def advice(rounds):
    print("| workload | from | advice | estimate | gain | gain over estimate |")
    print("| --- | --- | --- | --: | --: | --: |")
    for kind, before in [
        (Waiting, {"workers": 1}),
        (Waiting, {"workers": 0}),
        (Waiting, {"capacity": 2}),
        (Python, {"workers": 1}),
        (Python, {"workers": 0}),
        (Bursty, {"workers": 2, "capacity": 3}),
    ]:
        advised, estimate = advice_for(kind, before)
        runs = [
            functools.partial(rate, kind, settings, warm_up=SETTLE_SECONDS, seconds=3)
            for settings in (before, before | advised)
        ]
        slow, fast = map(statistics.median, alternate(runs, rounds))
        gain = fast / slow
        cells = [kind.__doc__, shown(before), shown(advised), f"{estimate:.1f}", f"{gain:.2f}"]
        print(f"| {' | '.join(cells)} | {gain / estimate:.2f} |", flush=True)


def cpu_model_rate(settings):
    """A model whose step needs about as much CPU time as its batch does."""
    layers = [keras.layers.Dense(width, "relu") for width in (2048, 2048, 1)]
    model = keras.Sequential([keras.Input(Python.shape), *layers])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    kind = type("OnCpu", (Python,), {"step_seconds": 0})
    return rate(kind, settings, model=model, warm_up=SETTLE_SECONDS, seconds=3)


def threads(rounds):
    def run(settings, intra, inter):
        env = {"TF_NUM_INTRAOP_THREADS": str(intra), "TF_NUM_INTEROP_THREADS": str(inter)}
        command = [sys.executable, __file__, "--cpu-model", json.dumps(settings)]
        return float(subprocess.check_output(command, env=os.environ | env))

    cases = [({}, 0, 0), ({}, 1, 1), ({}, 0, 1)]
    cases += [({"workers": workers}, 0, 0) for workers in (0, 1, 4 * CORES)]
    cases += [({"workers": 1}, 1, 1)]
    rates = alternate([functools.partial(run, *case) for case in cases], rounds)
    print("| workers | intra-op threads | inter-op threads | samples/s |")
    print("| --- | --- | --- | --: |")
    for (settings, *counts), values in zip(cases, rates, strict=True):
        cells = [settings.get("workers", '"auto"'), *(n or "default" for n in counts)]
        print(f"| {' | '.join(map(str, cells))} | {spread(values)} |")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (grid, advice, threads)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cpu-model", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.cpu_model is not None:
        sys.exit(print(cpu_model_rate(args.cpu_model)))
    for name in args.only:
        parts[name](args.rounds)
        print()
