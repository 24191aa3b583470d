"""Splits that keep the shares of classes, or keep groups together, or both.

Classes and groups come as numbers from 0. Like the permutations, these draws are part of the saved
state's format.
"""

import itertools
import operator

import numpy as np

from keras_sharedfeed.batches.batch import Array
from keras_sharedfeed.plan.order import shuffled_range


def first_side(count: int, key: int | None, classes: Array | None, groups: Array | None) -> Array:
    """A mask of `count` samples, or as near to that as groups allow. No `key`: the first ones."""
    if groups is None:
        assert classes is not None
        return _by_class(count, key, classes)
    groups = np.argsort(_order(groups.max() + 1, key))[groups]  # each one's turn
    if classes is None:
        ends = np.cumsum(np.bincount(groups))[:-1]
        side: Array = groups <= np.argmin(abs(ends - count))
        return side
    return _by_class_and_group(count / len(groups), classes, groups)


def _order(length: int, key: int | None) -> Array:
    return np.arange(length) if key is None else shuffled_range(length, key)


def _by_class(count: int, key: int | None, classes: Array) -> Array:
    """Each class gives its share, rounded down. Those that lost most by that give one more."""
    sizes = np.bincount(classes)
    quotas, remainders = np.divmod(sizes * count, len(classes))
    turns = _order(len(sizes), key)
    quotas[turns[np.argsort(-remainders[turns], kind="stable")[: count - quotas.sum()]]] += 1
    order = _order(len(classes), key)
    order = order[np.argsort(classes[order], kind="stable")]
    side = np.empty(len(classes), bool)
    side[order] = np.arange(len(classes)) < np.repeat(np.cumsum(sizes) - sizes + quotas, sizes)
    return side


def _by_class_and_group(fraction: float, classes: Array, groups: Array) -> Array:
    """Each group in turn goes where it leaves its classes nearest to their shares so far."""
    sizes = np.bincount(classes).tolist()
    pairs, counts = np.unique(groups * len(sizes) + classes, return_counts=True)
    members = zip(*(a.tolist() for a in (*np.divmod(pairs, len(sizes)), counts)), strict=True)
    surplus, gains = [0.0] * len(sizes), []
    for _, entries in itertools.groupby(members, operator.itemgetter(0)):
        own = [(label, n) for _, label, n in entries]
        gain = sum(n * (n * (2 * fraction - 1) - 2 * surplus[c]) / sizes[c] ** 2 for c, n in own)
        for label, n in own:
            surplus[label] += n * ((gain > 0) - fraction)
        gains.append(gain)
    taken = np.array(gains) > 0
    if taken.all() or not taken.any():  # each side must have a group
        taken[np.argmin(np.abs(gains))] ^= True
    side: Array = taken[groups]
    return side
