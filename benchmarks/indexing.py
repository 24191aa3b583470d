"""How soon files give their first batch, and how reading scales. Run nothing else meanwhile.

git worktree add ../released c71998a && python benchmarks/indexing.py ../released

Each measurement is a fresh process with an empty index cache, and has default settings.
"""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from harness.rounds import alternate, spread
from harness.servers import http_server
from harness.tables import BATCH, make_files

import keras_sharedfeed as sf

PARTS = ["release", "first", "http", "wide"]
SCRIPT = """
import json, sys, time, keras_sharedfeed as sf
path, batch, shuffle, passes = json.loads(sys.argv[1])
read = getattr(sf, "read_" + path.rpartition(".")[2])
sf.SharedQueueDataset(range(1), 1, workers=0).close()  # the imports are no part of it
times = [time.perf_counter()]
source = read(path)
times += [time.perf_counter()]
with sf.SharedQueueDataset(source, batch, shuffle=shuffle) as data:
    for number in range(passes):
        for step, _ in enumerate(data):
            times += [time.perf_counter()] * (number == step == 0)
        times += [time.perf_counter()]
start, indexed, first, *ends = times
found = {"index": indexed - start, "first": first - start, "total": ends[0] - start}
print(json.dumps(found | {"pass": (ends[-1] - ends[0]) / max(1, passes - 1)}))
"""


def measure(path, *, checkout=None, batch=BATCH, shuffle=True, passes=2):
    """Seconds to index, to the first batch, to the end of the first pass, and for a later pass."""
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"SHAREDFEED_CACHE": cache}
        env |= {"PYTHONPATH": os.path.abspath(checkout)} if checkout else {}
        command = [sys.executable, "-c", SCRIPT, json.dumps([str(path), batch, shuffle, passes])]
        done = subprocess.run(command, env=env, cwd=cache, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def row(title, one, other):
    ratio = statistics.median(one) / statistics.median(other)
    print(f"| {title} | {spread(one, 2)} | {spread(other, 2)} | {ratio:.2f} |", flush=True)


def heading(*titles):
    print(f"\n| {' | '.join(titles)} | ratio |\n| --- | --: | --: | --: |")


def of(results, key):
    return [result[key] for result in results]


def write_parquet(path, megabytes, group_rows):
    """16 floats and 4 integers a row, with pyarrow's defaults."""
    rng, rows = np.random.default_rng(0), 1 << 20
    floats = {f"f{n}": rng.normal(size=rows) for n in range(16)}
    table = pa.table(floats | {f"i{n}": rng.integers(1000, size=rows) for n in range(4)})
    with pq.ParquetWriter(path, table.schema) as writer:
        while not path.exists() or path.stat().st_size < megabytes * 1e6:
            writer.write_table(table, group_rows)
    return path


def against_release(folder, args):
    make_files(folder, [200, 1000])
    paths = {"CSV": folder / "200.csv", "TFRecord": folder / "1000.tfrecord"}
    for rows in 8192, 1 << 20:
        paths[f"Parquet, groups of {rows:,}"] = write_parquet(folder / f"{rows}.parquet", 200, rows)
    heading("seconds", "the other", "installed")
    for title, path in paths.items():
        sides = [
            functools.partial(measure, path, checkout=c, passes=3) for c in (args.checkout, None)
        ]
        other, ours = alternate(sides, args.rounds)
        for key, what in {
            "index": "indexing",
            "total": "to the first pass's end",
            "pass": "a pass",
        }.items():
            row(f"{title}: {what}", of(other, key), of(ours, key))


def first_batch(folder, args):
    heading("2 GB of Parquet, seconds", "first batch", "a pass")
    for rows in 8192, 1 << 17, 1 << 20:
        path = write_parquet(folder / "large.parquet", 2000, rows)
        for shuffle in True, False:
            results = [measure(path, shuffle=shuffle) for _ in range(args.rounds)]
            row(f"groups of {rows:,}, {shuffle=}", of(results, "first"), of(results, "pass"))
        path.unlink()


def over_http(folder, args):
    heading("500 MB of Parquet, seconds", "local", "HTTP, 30 ms a request")
    with http_server(folder, delay=0.03) as server:
        for rows in 8192, 1 << 20:
            path = write_parquet(folder / f"http{rows}.parquet", 500, rows)
            sides = [functools.partial(measure, p) for p in (path, f"{server.url}/{path.name}")]
            local, remote = alternate(sides, args.rounds)
            for key, what in {"total": "to the first pass's end", "pass": "a later pass"}.items():
                row(f"groups of {rows:,}: {what}", of(local, key), of(remote, key))


def wide(folder, args):
    heading("2,000 rows, seconds to the first pass's end", "5,000 columns", "500 columns")
    writers = {
        "csv": lambda frame, path: frame.to_csv(path, index=False),
        "parquet": lambda frame, path: frame.to_parquet(path),
        "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
        "tfrecord": lambda frame, path: os.rename(sf.write_shards(frame, f"{path}_", 1)[0], path),
    }
    for suffix, write in writers.items():
        paths = [folder / f"wide{width}.{suffix}" for width in (5000, 500)]
        for path, width in zip(paths, (5000, 500), strict=True):
            values = np.random.default_rng(0).normal(size=(2000, width)).round(5)
            write(pd.DataFrame(values).add_prefix("c"), path)
        sides = [functools.partial(measure, path, batch=64, passes=1) for path in paths]
        row(suffix, *(of(results, "total") for results in alternate(sides, args.rounds)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", nargs="?", help="another release, for the part of that name")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    args = parser.parse_args()
    if "release" in args.only and not Path(args.checkout or "/", "keras_sharedfeed").is_dir():
        parser.error("Pass the folder of another checkout, or leave that part out with --only.")
    for part, run in zip(PARTS, [against_release, first_batch, over_http, wide], strict=True):
        if part in args.only:
            with tempfile.TemporaryDirectory() as name:
                run(Path(name), args)
