"""Race the installed package against another checkout of it. Run nothing else meanwhile.

git worktree add ../released c71998a && python benchmarks/versions.py ../released
"""

import argparse
import functools
import os
import statistics

from harness.heats import Track
from harness.loaders import OURS
from harness.rounds import alternate, spread
from harness.workloads import RACED

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout")
    parser.add_argument("--workloads", nargs="+", choices=RACED, default=list(RACED))
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    if not os.path.isdir(os.path.join(args.checkout, "keras_sharedfeed")):
        parser.error(f"{args.checkout} has no folder keras_sharedfeed")
    tracks = Track(False), Track(False, PYTHONPATH=os.path.abspath(args.checkout))
    print("| workload | installed, samples/s | the other | ratio |\n| --- | --: | --: | --: |")
    for workload in args.workloads:
        heats = [functools.partial(track.run, workload, OURS, {}) for track in tracks]
        results = alternate(heats, args.rounds)
        ours, other = ([heat["samples_per_second"] for heat in side] for side in results)
        ratio = statistics.median(ours) / statistics.median(other)
        print(f"| {workload} | {spread(ours)} | {spread(other)} | {ratio:.2f} |", flush=True)
