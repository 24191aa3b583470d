"""Packing against Grain's, resuming far into packed text, and buckets over many lengths."""

import functools
import os
import statistics
import tempfile
import time

import numpy as np
from harness.rounds import alternate, print_table, row

import keras_sharedfeed as sf

CORES = len(os.sched_getaffinity(0))
LENGTH, BATCH, SECONDS = 1024, 32, 3.0
DOCUMENTS, STEP, LENGTHS = 100_000, 2_000_000, 10_000_000


class Corpus:
    """Made-up documents, whose lengths have a long tail."""

    def __init__(self, count, median, seed=0):
        rng = np.random.default_rng(seed)
        self.lengths = rng.lognormal(np.log(median), 1, count).clip(1, 1 << 16).astype("int32")
        self.tokens = rng.integers(1, 50_000, 1 << 17, "int32")

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        return self.tokens[index % (1 << 16) :][: self.lengths[index]]


def tokens_a_second(make):
    """Returns millions of them. Padding does not count, and nor does the start."""
    batches = make()
    next(batches)
    began, tokens = time.perf_counter(), 0
    while (spent := time.perf_counter() - began) < SECONDS:
        tokens += np.count_nonzero(next(batches))
    batches.close()
    return tokens / spent / 1e6


def ours(packed):
    with sf.SharedQueueDataset(packed, BATCH, shuffle=True) as data:
        while True:
            yield from data


def grains(source, kind, processes):
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    documents = grain.MapDataset.source(source).shuffle(0).repeat()
    documents = documents.map(lambda tokens: {"x": tokens}).to_iter_dataset(grain.ReadOptions(0, 0))
    if kind == "first fit":
        short = documents.map(lambda sample: {"x": sample["x"][:LENGTH]})
        rows = grain.experimental.FirstFitPackIterDataset(
            short, length_struct={"x": LENGTH}, num_packing_bins=BATCH
        )
    else:
        rows = grain.experimental.ConcatThenSplitIterDataset(documents, length_struct={"x": LENGTH})
    batches = rows.map(lambda packed: packed["x"]).batch(BATCH)
    if processes:
        batches = batches.mp_prefetch(grain.MultiprocessingOptions(processes, 8))
    yield from batches


def packing(rounds):
    """Grain reads from memory, and its fastest way counts. We read from a cache on a disk."""
    corpus = Corpus(DOCUMENTS, 300)
    ways = [
        functools.partial(tokens_a_second, functools.partial(grains, corpus, kind, processes))
        for kind in ("concat then split", "first fit")
        for processes in {0, CORES * (SECONDS > 1)}
    ]
    with tempfile.TemporaryDirectory() as folder:
        packed = sf.pack(sf.cache(corpus, path=folder), LENGTH, separator=1)
        own, *peers = alternate([lambda: tokens_a_second(lambda: ours(packed)), *ways], rounds)
    best = max(peers, key=statistics.median)
    row("packed tokens a second, from a cache and with Grain", own, best, "million", 1)


def first_batch(data, step=0):
    with data:
        data.set_state(data.get_state() | {"batch": step, "shuffled": True})
        began = time.perf_counter()
        next(iter(data))
        return time.perf_counter() - began


def resuming(rounds):
    """The two corpora have ten billion tokens, and a step takes four rows."""
    corpora = [Corpus(share * STEP // 2, 1600, seed=share) for share in (3, 1)]
    sources = {
        "interleaved rows": sf.interleave([sf.pack(one, LENGTH) for one in corpora], [3, 1]),
        "a packed interleave": sf.pack(sf.interleave(corpora, [3, 1]), LENGTH),
    }
    for name, source in sources.items():
        make = functools.partial(sf.SharedQueueDataset, source, 4, shuffle=True, seed=0)
        measures = [lambda s=step, make=make: first_batch(make(), s) for step in (STEP, 0)]
        what = f"the first batch of {name}, resumed at step {STEP:,} and at 0"
        row(what, *alternate(measures, rounds), "s", 2)


def buckets(rounds):
    """A pass is listed before its first batch."""

    def seconds(count, max_tokens):
        data = sf.SharedQueueDataset(np.arange(count), BATCH, shuffle=True, seed=0, workers=0)
        data = data.bucket(Corpus(count, 100).lengths, max_tokens=max_tokens)
        began = time.perf_counter()
        next(iter(data))
        return time.perf_counter() - began

    for name, most in [("buckets", None), ("buckets with `max_tokens`", 1 << 16)]:
        measures = [functools.partial(seconds, n, most) for n in (LENGTHS, LENGTHS // 10)]
        what = f"listing a pass of {name}, over {LENGTHS:,} lengths and a tenth of them"
        row(what, *alternate(measures, rounds), "s", 2)


if __name__ == "__main__":
    print_table(__doc__, [packing, resuming, buckets], rounds=3)
