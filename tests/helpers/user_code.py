"""Sources and transforms that producers import by name.

A producer imports the module that defines them. A test file would bring pytest, Hypothesis and
pandas with it, which take several times as long as the producer's own start.
"""

import collections
import dataclasses
import threading

import numpy as np

Pair = collections.namedtuple("Pair", "x label")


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


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    x: np.ndarray


class Rows:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


class Lines:
    def __init__(self, file):
        self.file, self.offsets = file, [0]
        while file.readline():
            self.offsets.append(file.tell())

    def __len__(self):
        return len(self.offsets) - 1

    def __getitem__(self, index):
        self.file.seek(self.offsets[index])
        return self.file.readline()


class Resize:
    def __init__(self):
        self.size, self.options, self.table = 1, {"steps": [1]}, np.zeros(1_000_000)

    def __call__(self, sample):
        return self.size + self.options["steps"][-1] + self.table[sample] - 1


class Stateful(Rows):
    def __init__(self, kind):
        super().__init__(list(range(40)))
        self.kind, self.items, self.pending = kind, iter(range(400)), list(range(400))
        self.vocabulary, self.memo, self.file, self.cached_chunk = {}, {}, None, -1
        self.scratch = np.zeros(100)

    def __getitem__(self, index):
        if self.kind == "items":
            return next(self.items)
        if self.kind == "lazy generator":
            self.file = self.file or (number for number in range(400))
            return next(self.file)
        if self.kind == "pending":
            return self.pending.pop()
        if self.kind == "vocabulary":
            return self.vocabulary.setdefault(str(index), len(self.vocabulary))
        self.file = self.file or threading.Lock()
        self.scratch[:], self.cached_chunk = index, index // 4
        return self.memo.setdefault(index, np.array(index))


def first_field(value):
    while isinstance(value, tuple | dict):
        value = value[0] if isinstance(value, tuple) else next(iter(value.values()))
    return np.asarray(value)


def with_draw(sample, rng):
    """The sample's id, or those of a whole batch, plus a random number below 1."""
    return np.squeeze(first_field(sample)) + rng.random() / 2


class Restarting:
    """An iterable that is neither indexed nor a generator function."""

    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


class Resumable:
    """A stream with a state. It counts its own epochs, and begins wherever it was last loaded."""

    def __init__(self, length):
        self.length, self.epoch, self.start, self.place, self.reads = length, 0, 0, 0, 0

    def __iter__(self):
        order = np.random.default_rng(self.epoch).permutation(self.length)
        for place in range(self.start, self.length):
            self.place, self.reads = place + 1, self.reads + 1
            yield self.item(order[place])
        self.epoch += 1

    def item(self, number):
        return number

    def state_dict(self):
        return {"epoch": self.epoch, "at": (np.int64(self.place), b"bytes")}

    def load_state_dict(self, state):
        self.epoch, (self.start, _) = state["epoch"], state["at"]
