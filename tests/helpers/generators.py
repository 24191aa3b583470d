"""The kinds of random generator that user code may hold, and a check that a dataset resumes."""

import json
import random

import numpy as np
from support import flat, require


def held(kind):
    """A function that gives a permutation from such a generator."""
    if kind.startswith("torch"):
        require("torch")
        import torch

        own = torch.Generator() if "own" in kind else None
        return lambda n: torch.randperm(n, generator=own).numpy()
    own = {
        "np.random": np.random,
        "random": random,
        "unseeded Generator": np.random.default_rng(),
        "unseeded RandomState": np.random.RandomState(),
        "unseeded Random": random.Random(),
        "seeded Generator": np.random.default_rng(5),
    }[kind]

    def permutation(n):
        own.shuffle(order := list(range(n)))
        return np.array(order)

    return permutation


KINDS = ["np.random", "random", "torch", "torch, own", "seeded Generator"]
KINDS += [f"unseeded {kind}" for kind in ("Generator", "RandomState", "Random")]


def assert_resumes(make, at=(1, 3)):
    """From a state of that pass and batch, through JSON, in a dataset made anew."""
    data, resumed, rest = make(), make(), []
    for pass_ in range(3):
        for number, batch in enumerate(data, 1):
            rest += flat([batch])
            if (pass_, number) == at:
                state, rest = json.loads(json.dumps(data.get_state())), []
    resumed.set_state(state)
    assert [i for _ in range(state["pass"], 3) for i in flat(resumed)] == rest
