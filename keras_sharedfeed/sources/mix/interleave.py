"""`interleave`, and the stream that it returns."""

import copy
import math
import numbers
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from keras_sharedfeed.batches.composite import Foreign
from keras_sharedfeed.checks import check_choice
from keras_sharedfeed.errors import BadType, BadValue
from keras_sharedfeed.plan.order import key_of
from keras_sharedfeed.plan.randomness import Randomness
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.sources.detect import as_source
from keras_sharedfeed.sources.mix import shares
from keras_sharedfeed.sources.mix.read_ahead import as_they_come
from keras_sharedfeed.sources.source import (
    Division,
    Location,
    Source,
    Stream,
    Traits,
    Visit,
    check_same_classes,
)


def interleave(
    sources: Sequence[Foreign], weights: Sequence[float] | None = None, repeat: bool = False
) -> Source:
    """Mix the items of several sources into one stream, until all are spent.

    ```python
    mixed = sf.interleave([(x, y), read_fresh_samples], weights=[3, 1])
    model.fit(sf.SharedQueueDataset(mixed, batch_size=64))
    ```

    Args:
        sources: A list of sources, of any kinds that `SharedQueueDataset` takes.
        weights: Their proportions, kept while they last, even if that means waiting for a slow
            one. With None, whichever sources have an item ready take turns.
        repeat: A source that runs out starts again, until each has been through once. The weights
            then hold throughout, and are equal if there are none.
    """
    if not isinstance(sources, list | tuple):
        raise BadType(f"sources must be a list of sources. Received: {type(sources).__name__}.")
    if not sources:
        raise BadValue("sources must hold at least one source, but the list is empty.")
    check_choice("repeat", repeat, (True, False))
    if weights is not None:
        weights = list(weights) if isinstance(weights, Iterable) else [weights]
        positive = all(isinstance(w, numbers.Real) and 0 < float(w) < math.inf for w in weights)
        if len(weights) != len(sources) or not positive:
            raise BadValue(
                f"weights must be one number above 0 for each of the {len(sources)} sources. "
                f"Received: weights={weights!r}."
            )
    return Interleaved([as_source(source) for source in sources], weights, bool(repeat))


class Interleaved(Stream):
    def __init__(
        self, sources: Sequence[Source], weights: Sequence[float] | None, repeat: bool
    ) -> None:
        self.sources, self._weights, self._repeat = sources, weights, repeat
        self._shares = weights or [1] * len(sources)
        self._is_counted = all(s.traits.is_indexed and not s.traits.has_hooks for s in sources)
        portable = all(source.traits.location is not Location.TRAINER for source in sources)
        # Timing decides an unweighted order, so it cannot be split by leaving out rows.
        each_shards = all(source.traits.shards_itself for source in sources)
        division = Division.BY_PRODUCER if each_shards else Division.BY_WORKER
        live = any(source.traits.is_live or source.traits.has_live_part for source in sources)
        location = Location.ANYWHERE if portable else Location.TRAINER
        self.traits = Traits(division, location, has_live_part=live)
        most = self.classes()
        for source in sources:
            check_same_classes(most, source.classes(), "another interleaved source")

    def classes(self) -> Sequence[str]:
        return max((source.classes() for source in self.sources), key=len)

    def check(self, settings: Settings) -> None:
        needs_no_buffer = all(source.traits.is_indexed for source in self.sources)
        shuffle = None if needs_no_buffer and settings.shuffle else settings.shuffle
        super().check(replace(settings, shuffle=shuffle))

    def length(self) -> int | None:
        if self._repeat:
            return sum(self._totals()) if self._is_counted else None
        lengths = [source.length() for source in self.sources]
        return None if None in lengths else sum(filter(None, lengths))

    def placed(self, settings: Settings) -> Stream:
        # A buffer, or a generator in a source, is in a state that only reading again restores.
        has_state = settings.shuffle_buffer or Randomness.held_by(self.user_code())
        if not self._is_counted or has_state or settings.max_age is not None:
            return self
        placed = copy.copy(self)
        placed.traits = self.traits._replace(can_seek=True)
        return placed

    def given(self) -> object:
        return [source.given() for source in self.sources]

    def identity(self) -> dict[str, object]:
        weights = self._weights and [round(float(w / sum(self._weights)), 9) for w in self._weights]
        parts = [{"length": source.length(), **source.identity()} for source in self.sources]
        repeat = {"repeat": True} if self._repeat else {}
        return {"interleave": {"weights": weights, "sources": parts, **repeat}}

    def items(self, visit: Visit) -> Iterator[object]:
        sources = self.sources
        visits = [visit._replace(key=key_of(visit.key, n)) for n in range(len(sources))]
        if self._is_counted:
            return shares.counted(sources, visits, self._shares, self._totals())
        if self._weights is None and not self._repeat:
            return as_they_come([*map(shares.own_items, sources, visits)])
        return shares.until_spent(sources, visits, self._shares, self._repeat)

    def _totals(self) -> list[int]:
        lengths = [source.length() or 0 for source in self.sources]
        return shares.quotas(lengths, self._shares) if self._repeat else lengths
