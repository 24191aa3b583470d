"""`interleave`, and the stream that it returns."""

import itertools
import math
import numbers
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from keras_sharedfeed.errors import BadType, BadValue
from keras_sharedfeed.plan.order import key_of
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.sources.detect import as_source
from keras_sharedfeed.sources.mix.taps import as_they_come
from keras_sharedfeed.sources.source import Division, Location, Source, Stream, Traits, Visit


def interleave(sources: Sequence[Any], weights: Sequence[float] | None = None) -> Source:
    """Mix the items of several sources into one stream, until all are spent.

    ```python
    mixed = sf.interleave([(x, y), read_fresh_samples], weights=[3, 1])
    model.fit(sf.SharedQueueDataset(mixed, batch_size=64))
    ```

    Args:
        sources: A list of sources, of any kinds that `SharedQueueDataset` takes.
        weights: Their proportions, kept while they last, even if that means waiting for a slow
            one. With None, whichever sources have an item ready take turns.
    """
    if not isinstance(sources, list | tuple):
        raise BadType(f"sources must be a list of sources. Received: {type(sources).__name__}.")
    if not sources:
        raise BadValue("sources must hold at least one source, but the list is empty.")
    if weights is not None:
        weights = list(weights)
        positive = all(isinstance(w, numbers.Real) and 0 < float(w) < math.inf for w in weights)
        if len(weights) != len(sources) or not positive:
            raise BadValue(
                f"weights must be one number above 0 for each of the {len(sources)} sources. "
                f"Received: weights={weights!r}."
            )
    return Interleaved([as_source(source) for source in sources], weights)


class Interleaved(Stream):
    def __init__(self, sources: Sequence[Source], weights: Sequence[float] | None) -> None:
        self._sources, self._weights = sources, weights
        portable = all(source.traits.location is not Location.TRAINER for source in sources)
        # Timing decides an unweighted order, so it cannot be split by leaving out rows.
        each_shards = all(source.traits.shards_itself for source in sources)
        division = Division.BY_PRODUCER if each_shards else Division.BY_WORKER
        live = any(source.traits.is_live or source.traits.has_live_part for source in sources)
        location = Location.ANYWHERE if portable else Location.TRAINER
        self.traits = Traits(division, location, has_live_part=live)

    def check(self, settings: Settings) -> None:
        needs_no_buffer = all(source.traits.is_indexed for source in self._sources)
        shuffle = None if needs_no_buffer and settings.shuffle else settings.shuffle
        super().check(replace(settings, shuffle=shuffle))

    def length(self) -> int | None:
        lengths = [source.length() for source in self._sources]
        return None if None in lengths else sum(filter(None, lengths))

    def given(self) -> object:
        return [source.given() for source in self._sources]

    def identity(self) -> dict[str, object]:
        weights = self._weights and [round(float(w / sum(self._weights)), 9) for w in self._weights]
        parts = [{"length": source.length(), **source.identity()} for source in self._sources]
        return {"interleave": {"weights": weights, "sources": parts}}

    def items(self, visit: Visit) -> Iterator[Any]:
        visits = (visit._replace(key=key_of(visit.key, n)) for n in range(len(self._sources)))
        streams = [*map(_items, self._sources, visits)]
        if self._weights is None:
            return as_they_come(streams)
        return _in_proportion(dict(zip(streams, self._weights, strict=True)))


def _items(source: Source, visit: Visit) -> Iterator[Any]:
    index, count = visit.shard if source.traits.division is Division.NONE else (0, 1)
    yield from (item for n, item in enumerate(source.items(visit)) if n % count == index)


def _in_proportion(weights: dict[Iterator[Any], float]) -> Iterator[Any]:
    """Each item comes from the source that is furthest behind its share.

    No thread reads ahead: timing would decide which source got which of the global draws.
    """
    due = {items: 0.5 / weight for items, weight in weights.items()}
    while due:
        items = min(due, key=due.__getitem__)
        due[items] += 1 / weights[items]
        if taken := [*itertools.islice(items, 1)]:
            yield taken[0]
        else:
            del due[items]
