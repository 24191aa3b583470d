"""Provoke each condition of docs/diagnosis.md, draw what was logged, and print its diagnosis."""

import argparse
import itertools
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
from harness.readings import series
from harness.servers import queue_server
from harness.timing import lengthen, trivial_model
from harness.workloads import Bursty, Python, Small, Waiting

import keras_sharedfeed as sf

STEPS = 200
PANELS = ["queue/fill", "idle/input_wait_fraction", "producers/busy_fraction", "data_age/seconds"]


def fit(logs, data, model=None, step=0.01, steps=STEPS):
    monitor = sf.FeedMonitor(logs, update_freq=steps // 50, verbose=0)
    model = model or trivial_model(Small.shape)
    lengthen(model, step)
    with data:
        model.fit(data, epochs=2, steps_per_epoch=steps, callbacks=[monitor], verbose=0)


def plain(source, **settings):
    return lambda logs: fit(logs, sf.SharedQueueDataset(source, 32, **settings))


def endless():
    work = Small()
    return (work[index] for index in itertools.count())


def remote(logs):
    batch = np.zeros((32, 40_000), "float32"), np.zeros(32)
    with queue_server() as address, sf.SharedQueue("plots", 128, address=address) as queue:
        for _ in range(128):
            queue.put(batch)
        fit(logs, sf.SharedQueueDataset(queue), trivial_model((40_000,)), steps=50)


def cluster(logs):
    launch = [sys.executable, "-m", "keras_sharedfeed.cli", "launch", "--workers=2"]
    subprocess.run([*launch, __file__, "--as-worker", logs], check=True, capture_output=True)


def as_worker(logs):
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    work = Waiting() if strategy.cluster_resolver.task_id else Small()
    work.batches = STEPS
    with strategy.scope():
        model = sf.distribute(trivial_model(work.shape))
    fit(logs, sf.shard(sf.SharedQueueDataset(work, 64, workers=1), strategy), model)


CONDITIONS = {
    "healthy": plain(Small()),
    "cpu": plain(Python(), workers=1),
    "io": plain(Waiting(), workers=2),
    "bursts": plain(Bursty(), workers=2, capacity=3),
    "deep": plain(Small(), capacity=100),
    "stale": plain(endless, capacity=40, max_age=0.25),
    "remote": remote,
    "worker": cluster,
}


def draw(logs, path):
    from matplotlib.figure import Figure

    figure = Figure((10, 1.9), layout="constrained")
    panels = dict(zip(PANELS, figure.subplots(1, len(PANELS), sharex=True), strict=True))
    for file in sorted(Path(logs).rglob("events.*")):
        points = series(file)
        for tag, axes in panels.items():
            axes.plot(*zip(*points.get(tag, []), strict=True), label=file.parent.name)
        print(f"{path.stem}: {points['diagnosis'][-1][1].decode()}", flush=True)
    for tag, axes in panels.items():
        top = 1.05 if tag != PANELS[-1] else max(0.3, 1.05 * axes.get_ylim()[1])
        axes.set(ylim=(-0.05 * top, top), xlabel="step")
        axes.set_title(tag, size=10)
        axes.spines[["top", "right"]].set_visible(False)
    if len(panels[PANELS[0]].lines) > 1:
        panels[PANELS[0]].legend(frameon=False)
    figure.savefig(path, dpi=85)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CONDITIONS, default=list(CONDITIONS))
    parser.add_argument("--folder", type=Path, default=Path(__file__).parents[1] / "docs/images")
    parser.add_argument("--as-worker", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_worker:
        sys.exit(as_worker(args.as_worker))
    for name in args.only:
        with tempfile.TemporaryDirectory() as logs:
            CONDITIONS[name](logs)
            draw(logs, args.folder / f"{name}.png")
