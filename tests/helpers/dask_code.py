"""User code for the tests of Dask. It imports little, since each producer there imports it."""

import random
import time

import numpy as np


class Squares:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return np.array([index, index**2 + np.random.rand()])


class Noisy:
    """Draws in every way, and rests between draws, so that a neighbour could get in between."""

    def __init__(self, seconds=0.0):
        self.own, self.seconds = np.random.default_rng(), seconds

    def __call__(self, sample, rng, epoch):
        first = random.random(), np.random.rand()
        time.sleep(self.seconds)
        return np.array([sample, epoch, rng.random(), self.own.random(), *first, random.random()])


class Batches:
    """A PyDataset's data, without Keras."""

    def __init__(self, order):
        self.order = order

    def __len__(self):
        return len(self.order) // 4

    def __getitem__(self, index):
        return self.order[4 * index : 4 * index + 4]


def read_number(path):
    with open(path) as file:
        return int(file.read())
