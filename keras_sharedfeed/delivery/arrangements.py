"""Datasets that go through their samples in another way: by class, or by length."""

import math
import numbers
from collections.abc import Mapping, Sequence

import numpy as np

from keras_sharedfeed.batches.batch import Array
from keras_sharedfeed.checks import optional_number
from keras_sharedfeed.delivery.fields import numbered
from keras_sharedfeed.delivery.parts import fields_of, samples_of
from keras_sharedfeed.delivery.pipeline import Pipeline
from keras_sharedfeed.errors import BadType, BadValue
from keras_sharedfeed.plan.balance import Balance, empty_class
from keras_sharedfeed.plan.buckets import Buckets
from keras_sharedfeed.plan.subsets import digest
from keras_sharedfeed.sources.source import Indexed


def balance(whole: Pipeline, by: object, weights: Mapping[object, float] | None) -> Pipeline:
    source, rows = samples_of(whole, "balance")
    _check_has_samples(whole, "balance")
    if not (weights is None or isinstance(weights, Mapping)):
        raise BadType(f"weights must be a dict by class. Received: weights={weights!r:.80}.")
    fields = fields_of(whole, "balance")
    classes, names = numbered(_as_classes(fields.labels("by", by)))
    sizes = np.bincount(classes)
    _check_are_classes(names, sizes, weights)
    # A reader of images numbers its classes, which the user may know by name.
    titles = source.classes() if by is True else ()
    shares = _shares(names, titles, weights)
    if None in names:  # Samples with no label keep the share that they have.
        missing = names.index(None)
        shares[missing] = shares.sum() * sizes[missing] / (len(classes) - sizes[missing])
    table = np.zeros(len(source), np.min_scalar_type(len(names)))
    table[fields.indices] = classes
    mark = digest(np.r_[classes, np.round(1e9 * shares / shares.sum())])
    names = [titles[name] if titles and isinstance(name, int) else name for name in names]
    return whole.derive(rows=rows, balance=Balance(table, shares, names, mark))


def bucket(whole: Pipeline, by: object, max_tokens: int | None) -> Pipeline:
    source, rows = samples_of(whole, "bucket")
    if (max_tokens := optional_number("max_tokens", max_tokens, 1)) is None:
        _check_has_samples(whole, "bucket")
    fields = fields_of(whole, "bucket")
    indices, values = fields.indices, fields.lengths("by", by)
    lengths = _as_lengths(values, source, indices, skips=whole.settings.on_error == "skip")
    table = np.zeros(len(source), lengths.dtype)
    table[indices] = lengths
    buckets = Buckets(table, max_tokens, digest(lengths.astype("<f8").view("<i8")))
    return whole.derive(rows=rows, buckets=buckets, batch_size=whole.settings.batch_size or 1)


def _check_has_samples(whole: Pipeline, method: str) -> None:
    if whole.settings.whole_batches:
        raise BadValue(
            f"{method} puts samples into batches, but with batch_size=None the source's items are "
            "whole batches. Pass a source of samples, and a batch_size."
        )


def _as_classes(labels: Array) -> Array:
    """A row of one number stands for that number, and a one-hot row for the place of its 1."""
    if labels.dtype == object and isinstance(labels[0], tuple | list | np.ndarray):
        is_table = len({np.shape(row) for row in labels}) == 1
        numbers = np.array(labels.tolist()) if is_table else labels
        labels = numbers if numbers.dtype.kind in "biuf" else labels
    if labels.ndim == 2 and labels.shape[1] == 1:
        return labels[:, 0]
    is_one_hot = labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all()
    return labels.argmax(axis=1) if is_one_hot else labels


def _check_are_classes(names: list[object], sizes: Array, weights: object) -> None:
    alone = [name for name, size in zip(names, sizes, strict=True) if size == 1]
    are_amounts = any(isinstance(name, float) and name % 1 for name in alone)
    if names == [None] or (weights is None and (are_amounts or 2 < len(alone) == len(names))):
        raise BadValue(
            f"balance needs classes, but the {sizes.sum()} samples have {len(names)} different "
            f"values, such as {names[0]!r:.80}. Pass each sample's class as `by`, and put "
            "continuous values into bins."
        )


def _shares(
    names: list[object], titles: Sequence[str], weights: Mapping[object, float] | None
) -> Array:
    """Returns the weight of each class, which `weights` may name by its label or its title."""
    present = {name: number for number, name in enumerate(names) if name is not None}
    by_title: dict[object, object] = {title: label for label, title in enumerate(titles)}
    shares = np.full(len(names), np.nan)
    equal: dict[object, float] = dict.fromkeys(titles or present, 1)
    for name, weight in (equal if weights is None else weights).items():
        if not (isinstance(weight, numbers.Real) and 0 <= float(weight) < math.inf):
            raise BadValue(f"A weight must be a number, 0 or more. Received: {name!r}: {weight!r}.")
        if (label := by_title.get(name, name)) in present:
            shares[present[label]] = weight
        elif weight and label in by_title.values():
            raise empty_class(name)
        elif weight:
            raise BadValue(
                f"weights names class {name!r:.80}, which is unknown or empty here: this dataset's "
                f"classes are {[*(titles or present)]!r:.300}. Check the name and its type."
            )
    if unweighted := [name for name, number in present.items() if np.isnan(shares[number])]:
        raise BadValue(
            f"weights must name every class, but lacks {unweighted[0]!r:.80}. Add it, with the "
            "weight 0 to leave it out."
        )
    if not np.nansum(shares):
        raise BadValue(f"A class must have a weight above 0. Received: weights={weights!r:.200}.")
    return np.where(np.isnan(shares), 0, shares)


def _as_lengths(values: Array, source: Indexed, indices: Array, *, skips: bool) -> Array:
    """With `skips`, a sample that could not be read counts as one of the longest."""
    if values.dtype == object:
        found = [value for value in values.tolist() if isinstance(value, numbers.Real)]
        fill = max(found, default=0) if skips else None
        listed = [fill if value is None else value for value in values.tolist()]
        wrong = [n for n, value in enumerate(listed) if not isinstance(value, numbers.Real)]
        lengths = values if wrong else np.array(listed)
    else:
        lengths, wrong = values, [] if values.ndim == 1 and values.dtype.kind in "iuf" else [0]
    for place in wrong or np.flatnonzero(~np.isfinite(lengths) | (lengths < 0)):
        raise BadValue(
            f"A length must be a number, 0 or more, but that of {source.name(indices[place])} is "
            f"{values[place : place + 1].tolist()[0]!r:.80}. Pass the lengths, a column's name or "
            "a function that gives a sample's length."
        )
    return (
        lengths if lengths.dtype.kind == "f" else lengths.astype(np.min_scalar_type(lengths.max()))
    )
