"""Runs ranks.py from the given folder of examples. Then rank 1 exits, and rank 0 trains on."""

import os
import runpy
import sys

from rank_setup import stay_on_loopback

stay_on_loopback()
sys.path.insert(0, sys.argv.pop())
example = runpy.run_path(sys.path[0] + "/ranks.py")
if os.environ["RANK"] == "1":
    os._exit(0)
example["model"].fit(example["train"], verbose=0)
