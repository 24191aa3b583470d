"""Inputs that could be far slower than ones like them, each against its neighbour."""

import functools
import tempfile
import time

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from harness.rounds import alternate, print_table, row
from harness.timing import cpu_seconds, trivial_model

import keras_sharedfeed as sf

ROWS, SIDE, BATCHES = 500_000, 256, 200


def microseconds(data):
    """Returns those of a sample, in a pass."""
    began, before = time.perf_counter(), data.stats().samples
    sum(1 for _ in data)
    return 1e6 * (time.perf_counter() - began) / (data.stats().samples - before)


class Cheap(keras.utils.PyDataset):
    def __init__(self, count):
        super().__init__()
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return np.full((32, 100), index, "float32"), np.ones(32, "float32")


class WithKeras(Cheap):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return keras.utils.normalize(x), y


def py_dataset(rounds):
    def seconds(kind, wrap):
        model, before = trivial_model((100,)), cpu_seconds()
        train, held = wrap(kind(BATCHES)), wrap(kind(BATCHES // 4))
        model.fit(train, validation_data=held, epochs=3, verbose=0)
        return cpu_seconds() - before

    for kind, what in [(Cheap, "a cheap PyDataset"), (WithKeras, "one that calls Keras")]:
        wraps = sf.SharedQueueDataset, lambda given: given
        measures = [functools.partial(seconds, kind, wrap) for wrap in wraps]
        times = alternate(measures, rounds)
        row(f"CPU time of `fit` and validation on {what}, wrapped and not", *times, "s", 2)


def ragged(rounds):
    rng = np.random.default_rng(0)

    def dataset(lengths, **options):
        offsets = np.concatenate([[0], lengths.cumsum()])
        tokens = pa.ListArray.from_arrays(offsets, rng.integers(1, 30_000, offsets[-1], "int32"))
        path = f"{folder}/{len(options)}.parquet"
        pq.write_table(pa.table({"tokens": tokens, "label": lengths % 2}), path, 8192)
        source = sf.read_parquet(path, label="label")
        return sf.SharedQueueDataset(source, 256, shuffle=True, workers=0, **options)

    with tempfile.TemporaryDirectory() as folder:
        both = dataset(rng.integers(1, 32, ROWS), pad_value=0), dataset(np.full(ROWS, 16))
        measures = [functools.partial(microseconds, data) for data in both]
        times = alternate(measures, rounds)
        row("a row of ragged lists in Parquet, padded, and of fixed ones", *times, "us", 2)


def patch(volume, rng):
    z, y, x = rng.integers(SIDE - 15, size=3)
    return volume[z : z + 16, y : y + 16, x : x + 16]


def patches(rounds):
    volumes = [np.full((SIDE,) * 3, number, "float32") for number in range(4)]
    options = {
        "transform": patch,
        "sampler": lambda rng: [[0, 1, 2, 3] * 8] * BATCHES,
        "workers": 0,
    }
    both = [sf.SharedQueueDataset(one, **options) for one in (sf.cache(volumes), volumes)]
    measures = [functools.partial(microseconds, data) for data in both]
    alternate(measures, 1)
    times = alternate(measures, rounds)
    row("a 16x16x16 patch of a 64 MB volume, cached and in a list", *times, "us", 2)


def interleaves(rounds):
    def compare(what, *pair, size=64):
        both = [
            sf.SharedQueueDataset(sf.interleave(s), size, shuffle=True, workers=0) for s in pair
        ]
        measures = [functools.partial(microseconds, data) for data in both]
        row(f"a sample of an interleave of {what}", *alternate(measures, rounds), "us", 2)

    arrays = [np.zeros((ROWS // 1000 + 1, 8), "float32") for _ in range(1000)]
    compare("1,000 arrays, and of 100", arrays, arrays[:100])
    compare("100 arrays, and of 10", arrays[:100], arrays[:10])
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(pa.table({"x": np.arange(ROWS)}), path := f"{folder}/x.parquet", 4096)
        one, other = sf.read_parquet(path), sf.read_parquet(path)
        compare("one reader twice, and of two readers", [one, one], [one, other], size=256)


if __name__ == "__main__":
    print_table(__doc__, [py_dataset, ragged, patches, interleaves], rounds=5)
