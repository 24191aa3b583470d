"""Parts of a dataset's samples: a subset, or the two sides of a split."""

import numbers

import numpy as np

from keras_sharedfeed.batches.batch import Array
from keras_sharedfeed.delivery.fields import Fields, Found, numbered
from keras_sharedfeed.delivery.pipeline import Pipeline
from keras_sharedfeed.errors import BadValue, warn
from keras_sharedfeed.plan.order import Rows, key_of
from keras_sharedfeed.plan.subsets import Subset, digest, first_side, places_in
from keras_sharedfeed.sources.source import Indexed


def indices_of(whole: Pipeline) -> Array:
    if not isinstance(source := whole.source, Indexed):
        raise BadValue("Only an indexed source has indices, but this one is read as a stream.")
    return (whole.settings.rows or source.rows()).indices()


def subset(whole: Pipeline, indices: object) -> Pipeline:
    _, rows = samples_of(whole, "subset")
    return _part(whole, rows, places_in(indices, len(rows)))


def split(whole: Pipeline, fraction: float, stratify: object, groups: object) -> list[Pipeline]:
    (_, rows), settings = samples_of(whole, "split"), whole.settings
    valid = isinstance(fraction, numbers.Real) and 0 < fraction < 1
    count = round(fraction * len(rows)) if valid else 0
    if not 0 < count < len(rows):
        raise BadValue(
            f"fraction must lie between 0 and 1 and leave each side some of the {len(rows)} "
            f"samples. Received: fraction={fraction!r}."
        )
    key = None if settings.shuffle is False else key_of(settings.seed or 0, "split")
    is_stratified = stratify is not None and stratify is not False
    if not is_stratified and groups is None:
        among = f"of {settings.split or len(rows)}{', in order' * (key is None)}"
        names = f"the first {count} {among}", f"the last {len(rows) - count} {among}"
        sides = zip(rows.split(count, key), names, strict=True)
        return [whole.derive(rows=side, split=name) for side, name in sides]
    fields = fields_of(whole, "split")
    members = None if groups is None else _groups(fields, groups)
    classes = _classes(fields, stratify, members) if is_stratified else None
    first = first_side(count, key, classes, members)
    parts = [_part(whole, rows, np.flatnonzero(side)) for side in (first, ~first)]
    for part in parts:
        part.labels = fields.found
    return parts


def fields_of(whole: Pipeline, method: str) -> Fields:
    source, rows = samples_of(whole, method)
    found = whole.labels if isinstance(whole.labels, Found) else None
    return Fields(source, rows.indices(), whole.settings, method, found)


def samples_of(whole: Pipeline, method: str) -> tuple[Indexed, Rows]:
    source, settings = whole.source, whole.settings
    if not isinstance(source, Indexed):
        raise BadValue(
            f"{method} needs an indexed source, but this one is read as a stream, whose samples "
            "are not known beforehand. Pass what it reads from, with no shuffle_buffer or max_age, "
            "or store its items with sf.write_shards."
        )
    if source.traits.has_hooks:
        raise BadValue(
            f"{method} needs an indexed source with no epoch hooks, which may change its samples. "
            "Pass the samples that it reads, or drop its hooks: fit shuffles."
        )
    if settings.sampler is not None:
        raise BadValue(
            f"{method} needs a dataset with no sampler, whose indices would mean other samples. "
            "Give each part its own afterwards: `part.replace(sampler=...)`."
        )
    return source, settings.rows or source.rows()


def _part(whole: Pipeline, rows: Rows, places: Array) -> Pipeline:
    name = f"{len(places)} ({digest(places)}) of {whole.settings.split or len(rows)}"
    return whole.derive(rows=Subset(rows, places), split=name)


def _groups(fields: Fields, given: object) -> Array:
    groups, names = numbered(fields.labels("groups", given))
    if len(names) < 2:
        raise BadValue(
            f"A split needs two groups or more, but every sample is in group {names[0]!r:.80}. "
            "Pass smaller groups."
        )
    return groups


def _classes(fields: Fields, given: object, groups: Array | None) -> Array:
    classes, names = numbered(fields.labels("stratify", given))
    sizes = np.bincount(classes)
    if small := [names[n] for n in np.flatnonzero(sizes < 2) if names[n] is not None]:
        raise BadValue(
            f"stratify needs two samples or more of each class, but class {small[0]!r:.80} has "
            f"only one, like {len(small)} of the {len(names)} classes in all. Merge rare classes, "
            "or put continuous values into bins."
        )
    if groups is not None:
        spread = np.bincount(np.unique(groups * len(names) + classes) % len(names))
        if (spread < 2).any():
            name = names[spread.argmin()]
            warn(f"All of class {name!r:.80} lies in one group, so one side has none of it.")
    return classes
