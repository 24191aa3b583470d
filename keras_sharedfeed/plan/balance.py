"""Lists a pass in which each class has its share, however many samples it has.

Each class stands in a ring, whose order depends on the seed alone. A pass takes the stretch of that
ring at which the pass before it stopped, going round as often as the class's share demands. So no
sample comes again before the rest of its class has come, within a pass or across passes.
"""

from typing import NamedTuple

import numpy as np

from keras_sharedfeed.batches.batch import Array
from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.plan.mixing import Turns, counting
from keras_sharedfeed.plan.order import RUN, Rows, key_of, scramble, shuffled_range


class Balance(NamedTuple):
    """What `dataset.balance` has found out.

    Attributes:
        classes: The number of each sample's class, by its index in the source.
        weights: The weight of each class. One with 0 is left out.
        names: What each class stands for. None is for samples that have no label.
        digest: It tells this balance from another in a saved state.
    """

    classes: Array
    weights: Array
    names: list[object]
    digest: str

    def check(self, indices: Array) -> None:
        """Raises if a class that is to have a share has none of these samples."""
        sizes = np.bincount(self.classes[indices], minlength=len(self.names))
        for number in np.flatnonzero((sizes == 0) & (self.weights > 0)):
            if self.names[number] is not None:
                raise empty_class(self.names[number])

    def listed(self, rows: Rows, seed: int | None, pass_: int) -> tuple[Array, int]:
        """Returns the indices of a pass, which is shuffled if it has a seed, and their window.

        Rows that lie in chunks keep to their shuffle windows, but each class at its own pace.
        """
        indices = rows.listed(None if seed is None else key_of(seed, "balance"))
        length, classes = len(indices), self.classes[indices]
        sizes = np.bincount(classes, minlength=len(self.names))
        used = np.flatnonzero(sizes * self.weights)
        firsts, sizes, weights = (np.cumsum(sizes) - sizes)[used], sizes[used], self.weights[used]
        turns = Turns(weights.tolist(), [(pass_ + 1) * length] * len(used))
        before = turns.given(pass_ * length)
        counts = turns.given((pass_ + 1) * length) - before
        # Each of these has an entry for each sample of the pass, class after class.
        turn, size = counting(counts), sizes.repeat(counts)
        in_ring = (before.repeat(counts) + turn) % size
        places = np.argsort(classes, kind="stable")[firsts.repeat(counts) + in_ring]
        due, window = turn + 0.5, rows.window()
        if seed is not None:
            key = key_of(seed, "balance", pass_)
            windows = shuffled_range(-(-length // window), key)
            rounds = np.cumsum(turn % size == 0)
            ranks = rounds * len(windows) + windows[places // window] + _uniform(length, key)
            places, due = places[np.argsort(ranks, kind="stable")], turn + _uniform(length, key + 1)
        places = places[np.argsort(due / weights.repeat(counts), kind="stable")]
        if rows.block_batches(RUN) == 1:
            return indices[places], length
        # A class of a few samples lies in few chunks, however often it goes round.
        paces = (sizes / np.maximum(counts, 1))[sizes > RUN]
        return indices[places], int(window * paces.min(initial=1))


def empty_class(name: object) -> BadValue:
    return BadValue(
        f"A class needs a sample to get its share, but class {name!r:.80} is empty here. Split "
        "with stratify=True, or call balance last, with `weights` for the other classes."
    )


def _uniform(count: int, key: int) -> Array:
    """Returns numbers from 0 to below 1."""
    return (scramble(np.arange(count), key_of(key)) >> np.uint64(11)) / 2.0**53
