"""Race the loaders through `model.fit`. Run nothing else meanwhile.

    python benchmarks/race.py [--workloads images small] [--rounds 3] [--chart race.png]

Each heat is a process of its own. The first round tries all of a peer's settings, with glibc's
allocator as it comes and tuned; later rounds, in alternating order, repeat the best of each.
"""

import argparse
import contextlib
import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile

import numpy as np
from loaders import LOADERS, PEERS
from workloads import RACED

TUNED = {"MALLOC_MMAP_MAX_": "0", "MALLOC_ARENA_MAX": "1", "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}
OURS, OPS = "sharedfeed", "tf.data ops"


def heat(workload, name, settings, result_file):
    """Runs in the child. It leaves at once when done, since some peers hang when stopped early."""
    from timing import time_fit

    work = RACED[workload]()
    with LOADERS[name][0](work, **json.loads(settings)) as data:
        result = time_fit(data, work)
        for x, labels in itertools.islice(data, 2):
            expected = np.stack([work[int(label)][0] for label in labels])
            assert len(set(map(int, labels))) == work.batch_size
            np.testing.assert_allclose(np.asarray(x)[:, ::7], expected[:, ::7], atol=0.01)
        with open(result_file, "w") as file:
            json.dump(result, file)
        os._exit(0)


def run_heat(workload, name, settings, tuned):
    env = {**os.environ, **(TUNED if tuned else {}), "TF_CPP_MIN_LOG_LEVEL": "3"}
    with tempfile.NamedTemporaryFile("r") as result, tempfile.TemporaryFile("w+") as log:
        command = [
            sys.executable,
            __file__,
            "--heat",
            workload,
            name,
            json.dumps(settings),
            result.name,
        ]
        child = subprocess.Popen(command, env=env, stderr=log, start_new_session=True)
        try:
            status = child.wait(300)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
        if status:
            log.seek(0)
            sys.exit(f"{name} {settings} failed on {workload}:\n{log.read()[-3000:]}")
        return json.load(result)


def race(workload, names, rounds):
    """(loader, tuned) -> its best settings, and one result for each round."""
    names = [name for name in names if name != OPS or RACED[workload].tf_batches]
    entrants = [(n, tuned) for n in names for tuned in ([False, True] if n in PEERS else [False])]
    table = {}
    for name, tuned in entrants:
        tries = [(s, [run_heat(workload, name, s, tuned)]) for s in LOADERS[name][1]]
        table[name, tuned] = max(tries, key=lambda tried: speed(tried[1]))
    for _ in range(rounds - 1):
        entrants.reverse()
        for name, tuned in entrants:
            settings, results = table[name, tuned]
            results.append(run_heat(workload, name, settings, tuned))
    return table


def speed(results):
    return median(results, "samples_per_second")


def median(results, key):
    return statistics.median(result[key] for result in results)


def label(name, tuned):
    return f"{name}, tuned allocator" if tuned else name


def report(workload, table):
    print(f"\n### {RACED[workload].__doc__}\n")
    print("| loader | settings | samples/s | range | CPU ms/sample | PSS MB | ours over it |")
    print("| --- | --- | --: | --: | --: | --: | --: |")
    for entrant, (settings, results) in sorted(table.items(), key=lambda row: -speed(row[1][1])):
        rates = [result["samples_per_second"] for result in results]
        print(
            f"| {label(*entrant)} | {', '.join(f'{k}={v}' for k, v in settings.items())} "
            f"| {speed(results):,.0f} | {min(rates):,.0f} to {max(rates):,.0f} "
            f"| {median(results, 'cpu_ms_per_sample'):.3f} | {median(results, 'pss_mb'):,.0f} "
            f"| {speed(table[OURS, False][1]) / speed(results):.2f} |",
            flush=True,
        )


def chart(tables, path):
    from matplotlib.figure import Figure

    figure = Figure((8, 2.3 * len(tables)), layout="constrained")
    for axes, (workload, table) in zip(
        figure.subplots(len(tables), squeeze=False)[:, 0], tables.items(), strict=True
    ):
        best = {}
        for (name, _), (_, results) in table.items():
            best[name] = max(best.get(name, 0), speed(results))
        names = sorted(best, key=best.get)
        colours = [
            "#e8710a" if n == OURS else "#5f7d95" if n in PEERS else "#c4c9ce" for n in names
        ]
        bars = axes.barh(names, [best[name] for name in names], color=colours)
        axes.bar_label(bars, fmt="{:,.0f}", padding=3)
        axes.set_title(RACED[workload].__doc__, loc="left")
        axes.margins(x=0.1)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(
        "samples a second: each peer with its better allocator; references in grey", size=10
    )
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--workloads", nargs="+", choices=RACED, default=list(RACED))
    parser.add_argument("--against", nargs="*", choices=LOADERS, default=list(LOADERS)[1:])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", help="write a PNG here")
    parser.add_argument("--heat", nargs=4, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.heat:
        heat(*args.heat)
    tables = {}
    for workload in args.workloads:
        tables[workload] = race(workload, [OURS, *args.against], args.rounds)
        report(workload, tables[workload])
    if args.chart:
        chart(tables, args.chart)
