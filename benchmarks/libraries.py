"""Hugging Face datasets and a sparse matrix, iterated through us and through torch's DataLoader.

Both sides shuffle, and give batches of 64. The DataLoader has two persistent workers. It indexes
with a whole batch's rows, which is quicker than collating, and gets the best of two or three ways
to make arrays of them.
"""

import argparse
import io
import statistics
import tempfile
import time
import warnings

import datasets
import numpy as np
import scipy.sparse
import torch
from harness.rounds import alternate, spread
from PIL import Image
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

import keras_sharedfeed as sf

BATCH, SECONDS = 64, 2
RNG = np.random.default_rng(0)
WORKERS = {"num_workers": 2, "persistent_workers": True}


def stored(columns, folder):
    """Memory-mapped, as `load_dataset` leaves it."""
    datasets.Dataset.from_dict(columns).save_to_disk(path := tempfile.mkdtemp(dir=folder))
    return datasets.load_from_disk(path)


def by_batches(source, **options):
    sampler = BatchSampler(RandomSampler(range(len(source))), BATCH, drop_last=False)
    return DataLoader(source, batch_size=None, sampler=sampler, **options, **WORKERS)


def loaders_of(rows):
    formatted = [by_batches(rows.with_format(kind), collate_fn=dict) for kind in ("torch", "numpy")]
    return [*formatted, by_batches(rows, collate_fn=as_arrays)]


def as_arrays(batch):
    return {name: np.array(column) for name, column in batch.items()}


def tokens(folder):
    ids = RNG.integers(30_000, size=(20_000, 128), dtype="int32")
    rows = stored({"ids": ids, "mask": np.ones_like(ids), "label": ids[:, 0] % 2}, folder)
    return rows, loaders_of(rows)


def table(folder):
    rows = stored({f"f{n}": RNG.normal(size=20_000).astype("float32") for n in range(20)}, folder)
    return rows, loaders_of(rows)


def images(folder):
    pixels = RNG.integers(256, size=(32, 32, 3), dtype="uint8")
    Image.fromarray(pixels).save(png := io.BytesIO(), "png")
    rows = stored({"image": [png.getvalue()] * 10_000, "label": range(10_000)}, folder)
    rows = rows.cast_column("image", datasets.Image())
    return rows, loaders_of(rows)


class SparseRows:
    def __init__(self, matrix, labels):
        self.matrix, self.labels = matrix, labels

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, rows):
        return self.matrix[rows], self.labels[rows]


def as_sparse_tensor(batch):
    rows, labels = batch
    parts = rows.indptr, rows.indices, rows.data
    return torch.sparse_csr_tensor(*parts, rows.shape), torch.from_numpy(labels)


def sparse(folder):
    matrix = scipy.sparse.random(100_000, 50_000, 0.002, "csr", "float32", RNG)
    rows = SparseRows(matrix, labels := RNG.integers(2, size=100_000))
    peers = [by_batches(rows, collate_fn=collate) for collate in (as_sparse_tensor, tuple)]
    return (matrix, labels), peers


WORKLOADS = {
    "Hugging Face: 2 lists of 128 tokens, and a label": tokens,
    "Hugging Face: 20 columns of floats": table,
    "Hugging Face: 32x32 PNG images, and a label": images,
    "SciPy CSR: 100 of 50,000 columns, and a label": sparse,
}


def samples_a_second(loader):
    """Over whole passes."""
    time.sleep(0.5)  # for the other entrants to fill their queues and fall idle
    began, samples = time.perf_counter(), 0
    while (seconds := time.perf_counter() - began) < SECONDS:
        for batch in loader:
            samples += len([*batch.values()][-1] if isinstance(batch, dict) else batch[-1])
    return samples / seconds


def race(name, source, peers, rounds):
    with sf.SharedQueueDataset(source, BATCH, shuffle=True) as ours:
        entrants = [lambda loader=loader: samples_a_second(loader) for loader in (ours, *peers)]
        alternate(entrants, 1)  # which starts the workers
        mine, *theirs = alternate(entrants, rounds)
    best = max(theirs, key=statistics.median)
    ratio = statistics.median(mine) / statistics.median(best)
    print(f"| {name} | {spread(mine)} | {spread(best)} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    datasets.disable_progress_bars()
    warnings.filterwarnings("ignore", "Sparse")
    print("| source | ours, samples/s | DataLoader | ratio |\n| --- | --: | --: | --: |")
    with tempfile.TemporaryDirectory() as folder:
        for name, make in WORKLOADS.items():
            race(name, *make(folder), args.rounds)
