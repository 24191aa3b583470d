"""Writes the tables that the file readers are measured on."""

import itertools
from pathlib import Path

import numpy as np
import pandas as pd

import keras_sharedfeed as sf

ROWS, BATCH = 100_000, 1024
FLOATS, INTS = [f"f{n}" for n in range(16)], ["i0", "i1", "i2", "label"]


def make_files(folder, megabytes):
    """One file of each format, of the same rows over and over."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(ROWS, 16)).round(5), columns=FLOATS)
    frame[INTS] = rng.integers(0, 1000, (ROWS, 4))
    header, body = frame.to_csv(index=False).encode().split(b"\n", 1)
    records = Path(sf.write_shards(frame, folder / "unit", 1, overwrite=True)[0]).read_bytes()
    for size, (suffix, head, unit) in itertools.product(
        megabytes, [("csv", header + b"\n", body), ("tfrecord", b"", records)]
    ):
        with open(folder / f"{size}.{suffix}", "wb") as file:
            file.writelines([head, *[unit] * round(size * 1e6 / len(unit))])
