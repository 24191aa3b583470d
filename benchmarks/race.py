"""Race the loaders through `model.fit`. Run nothing else meanwhile.

    python benchmarks/race.py [--workloads images small] [--rounds 3] [--chart race.png]

Each heat is a process of its own. The first round tries all of a peer's settings, with glibc's
allocator as it comes and tuned; later rounds, in alternating order, repeat the best of each.
"""

import argparse
import functools
import itertools
import math
import mmap

import numpy as np
from harness.heats import Track
from harness.limits import on_all_cores
from harness.loaders import LOADERS, OURS, PEERS
from harness.rounds import best_of, label, median, speed, spread
from harness.workloads import RACED

OPS, COPY, WORK = "tf.data ops", "bare copy", "bare decoding"


def race(tracks, workload, names, rounds, limits=True):
    """(loader, tuned) -> its best settings, and one result for each round."""
    names = [name for name in names if name != OPS or RACED[workload].tf_batches]
    tries = {
        (name, tuned): [
            (settings, functools.partial(tracks[tuned].run, workload, name, settings))
            for settings in LOADERS[name][1]
        ]
        for name in names
        for tuned in ([False, True] if name in PEERS else [False])
    }
    if workload == "images":
        tries[COPY, False] = [({}, functools.partial(on_all_cores, copying, workload))]
    if workload in ("jpeg", "photos") and limits:
        tries[WORK, False] = [({}, functools.partial(on_all_cores, loading, workload))]
    return best_of(tries, rounds)


def copying(workload):
    """For `on_all_cores`: each sample is copied once, into batches that are reused."""
    work, rng = RACED[workload](), np.random.default_rng()
    memory = mmap.mmap(-1, work.table[: 2 * work.batch_size].nbytes + mmap.PAGESIZE)
    # At the source's place in a page. A few bytes after that, AMD's cores copy at a third the rate.
    offset, shape = work.table.ctypes.data % mmap.PAGESIZE, (2, work.batch_size, *work.shape)
    batches = itertools.cycle(np.ndarray(shape, "float32", memory, offset))

    def batch():
        indices = rng.integers(work.stored, size=work.batch_size).tolist()
        for row, index in zip(next(batches), indices, strict=True):
            row[...] = work.table[index]
        return work.batch_size

    return batch


def loading(workload):
    """Likewise: the workload's own code, whose samples are dropped."""
    work = RACED[workload]()
    return lambda: sum(1 for index in range(work.batch_size) if work[index])


def report(workload, table):
    print(f"\n### {RACED[workload].__doc__}\n")
    print("| loader | settings | samples/s | CPU ms/sample | PSS MB | ours over it |")
    print("| --- | --- | --: | --: | --: | --: |")
    for entrant, (settings, results) in sorted(table.items(), key=lambda row: -speed(row[1][1])):
        rates = [result["samples_per_second"] for result in results]
        print(
            f"| {label(*entrant)} | {', '.join(f'{k}={v}' for k, v in settings.items())} "
            f"| {spread(rates)} "
            f"| {median(results, 'cpu_ms_per_sample'):.3f} | {median(results, 'pss_mb'):,.0f} "
            f"| {speed(table[OURS, False][1]) / speed(results):.2f} |",
            flush=True,
        )


def fastest(table, *allocators):
    """Each loader's speed with the better of these, each of which is tuned or not."""
    best = {}
    for (name, tuned), (_, results) in table.items():
        if tuned in allocators:
            best[name] = max(best.get(name, 0), speed(results))
    return best


def summary(tables):
    """Each peer with its better allocator. The ratios are over the best of `PEERS`."""
    names = [OURS, *PEERS, OPS]
    print(f"\n| samples a second | {' | '.join(names)} | ours over the best peer | untuned |")
    print("| --- |" + " --: |" * (len(names) + 2))
    for workload, table in tables.items():
        best, untuned = fastest(table, False, True), fastest(table, False)
        rates = [f"{best[name]:,.0f}" if name in best else "" for name in names]
        peers = (max(some.get(name, 0) for name in PEERS) or math.nan for some in (best, untuned))
        ratios = [f"{best[OURS] / peer:.2f}" for peer in peers]
        print(f"| {' | '.join([RACED[workload].__doc__, *rates, *ratios])} |")


def chart(tables, path):
    from matplotlib.figure import Figure

    rows = math.ceil(len(tables) / 2)
    figure = Figure((11, 2.2 * rows), layout="constrained")
    for number, (workload, table) in enumerate(tables.items(), 1):
        best = fastest(table, False, True)
        names = sorted(best.keys() & {OURS, *PEERS, OPS}, key=best.get)
        colours = ["#e8710a" if name == OURS else "#5f7d95" for name in names]
        axes = figure.add_subplot(rows, 2, number, xticks=[])
        bars = axes.barh(names, [best[name] for name in names], color=colours)
        axes.bar_label(bars, fmt="{:,.0f}", padding=3)
        axes.set_title(RACED[workload].__doc__, loc="left", size=11)
        axes.margins(x=0.15)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("samples a second through model.fit, each peer with its better allocator")
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--workloads", nargs="+", choices=RACED, default=list(RACED))
    parser.add_argument("--against", nargs="*", choices=LOADERS, default=list(LOADERS)[1:])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", help="write a PNG here")
    args = parser.parse_args()
    tracks, tables = {tuned: Track(tuned) for tuned in (False, True)}, {}
    for workload in args.workloads:
        tables[workload] = race(tracks, workload, [OURS, *args.against], args.rounds)
        report(workload, tables[workload])
    summary(tables)
    if args.chart:
        chart(tables, args.chart)
