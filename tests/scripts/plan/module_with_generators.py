"""A module whose transforms hold random generators in several ways. Tests import copies of it."""

import collections
import random

import numpy as np

RNG = np.random.default_rng(0)


def function(sample):
    return RNG.random()


class Attribute:
    rng = random.Random(0)

    def __call__(self, sample):
        return self.rng.random()


class Static:
    @staticmethod
    def draw():
        return function(None)

    def __call__(self, sample):
        return self.draw()


class Slotted:
    __slots__ = ("rngs",)

    def __init__(self):
        self.rngs = collections.deque([np.random.RandomState(0)])

    def __call__(self, sample):
        return self.rngs[0].rand()
