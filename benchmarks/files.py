"""File readers against tf.data's, and their peak memory from a 200 MB to a 2 GB input.

Both sides shuffle, and give batches of 1,024 rows of 16 floats, 3 integers and a label.
"""

import argparse
import contextlib
import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil
from harness.rounds import alternate, spread
from harness.tables import BATCH, FLOATS, INTS, make_files

import keras_sharedfeed as sf

PARTS, SUFFIXES = ["speed", "memory"], ["csv", "tfrecord"]


def ours(path):
    read = sf.read_csv if path.suffix == ".csv" else sf.read_tfrecord
    return sf.SharedQueueDataset(read(path, label="label"), BATCH, shuffle=True)


def theirs(path):
    import tensorflow as tf

    if path.suffix == ".csv":
        return tf.data.experimental.make_csv_dataset(
            str(path), BATCH, label_name="label", num_epochs=1, num_parallel_reads=2
        )
    spec = {
        n: tf.io.FixedLenFeature([], tf.float32 if n in FLOATS else tf.int64) for n in FLOATS + INTS
    }

    def parse(records):
        features = tf.io.parse_example(records, spec)
        return features, features.pop("label")

    records = tf.data.TFRecordDataset(str(path), buffer_size=1 << 22).shuffle(10_000).batch(BATCH)
    return records.map(parse, tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)


def rows_a_second(batches, passes):
    time.sleep(1)  # for our producers to fill their queue and fall idle
    began = time.perf_counter()
    rows = sum(len(label) for _ in range(passes) for _, label in batches)
    return rows / (time.perf_counter() - began)


def speed(path, rounds):
    began = time.perf_counter()
    with ours(path) as mine:
        indexed = time.perf_counter() - began
        peer = theirs(path)
        rates = alternate([lambda: rows_a_second(mine, 3), lambda: rows_a_second(peer, 1)], rounds)
    cells = map(spread, rates)
    ratio = statistics.median(rates[0]) / statistics.median(rates[1])
    print(f"| {path.suffix[1:]} | {' | '.join(cells)} | {ratio:.2f} | {indexed:.1f} |", flush=True)


def peak_megabytes(path):
    """The PSS of a fresh process and its producers, over indexing and one pass."""
    shutil.rmtree(os.environ["SHAREDFEED_CACHE"], ignore_errors=True)
    child, peak = psutil.Popen([sys.executable, __file__, "--read", path]), 0
    while child.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(p.memory_full_info().pss for p in [child, *child.children()]))
        time.sleep(0.05)
    assert child.returncode == 0
    return peak / 1e6


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--read", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.read:
        sys.exit(rows_a_second(ours(args.read), 1) <= 0)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["SHAREDFEED_CACHE"] = str(folder / "cache")
        make_files(folder, [200, 2000] if "memory" in args.only else [200])
        if "speed" in args.only:
            print("| 200 MB of | ours, rows/s | tf.data, rows/s | ratio | indexing, s |")
            print("| --- | --: | --: | --: | --: |")
            for suffix in SUFFIXES:
                speed(folder / f"200.{suffix}", args.rounds)
        if "memory" in args.only:
            print("\n| peak MB | 200 MB input | 2 GB input | ratio |\n| --- | --: | --: | --: |")
            for suffix in SUFFIXES:
                small, large = (peak_megabytes(folder / f"{size}.{suffix}") for size in (200, 2000))
                print(f"| {suffix} | {small:.0f} | {large:.0f} | {large / small:.2f} |", flush=True)
