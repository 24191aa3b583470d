"""Sources and transforms that producers import by name.

A producer imports the module that defines them. A test file would bring pytest, Hypothesis and
pandas with it, which take several times as long as the producer's own start.
"""

import numpy as np


class DictRows:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return {"x": self.rows[index]}


def in_place(sample, rng):
    sample["x"] += rng.random()
    return sample


def popping(sample, epoch):
    return sample.pop("x") * 1.0 + epoch


def failing(sample):
    sample["x"] *= 2
    return sample["x"] + 0 // int(np.max(sample["x"]) % 5 != 4)


class Remembering:
    def __init__(self):
        self.memo = {}

    def __call__(self, sample):
        sample["x"] /= 2
        return self.memo.setdefault(str(sample["x"]), np.square(sample["x"]))


def batch_in_place(batch, rng):
    values = batch["x"] if isinstance(batch, dict) else batch
    values -= rng.random()
    return values
