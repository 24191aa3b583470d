"""Finishes a pass over indexed sources that was saved while `interleave` read them as a stream.

Releases 0.1 and 0.2 gave each shard items of its own, and took their turns one by one. To list the
batches of such a pass, the same stream is run over the samples' indices. A state names the parts of
that stream in `streamed`, which is 0 in any other pass.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from keras_sharedfeed.batches.batch import Array
from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.plan.order import Rows, Shard, key_of
from keras_sharedfeed.plan.plan import ListedPlan
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.sources.mixed import Mixed
from keras_sharedfeed.sources.source import Division, Indexed, Iteration, Source


def migrated(
    state: Mapping[str, Any], source: Source, identity: Mapping[str, object]
) -> Mapping[str, Any]:
    """Returns the state as this release would have saved it."""
    if not (isinstance(source, Mixed) and isinstance(state, Mapping)) or "streamed" in state:
        return state
    streamed = state.get("parts") if state.get("batch") else 0
    length = state.get("length") or identity["length"]
    return {**state, "streamed": streamed, "parts": identity["parts"], "length": length}


class StreamedPass(NamedTuple):
    """The pass that such a state is in, with the batches that its stream would have given."""

    pass_: int
    parts: int
    plan: ListedPlan

    @classmethod
    def of(cls, state: Mapping[str, Any], source: Source, settings: Settings) -> Self | None:
        if not (isinstance(source, Mixed) and (parts := state["streamed"])):
            return None
        stream, count = _mixed_indices(source, 0).stream, settings.shard.count
        producers = parts // count if stream.traits.division is Division.BY_PRODUCER else 1
        if producers * count != parts:
            raise BadValue(
                f"This state is in a pass that an earlier release divided into {parts} parts, but "
                f"this dataset has {count}. Use the same number of shards until that pass is over."
            )

        def batches_of(part: int) -> Iterator[Array]:
            key, shard = key_of(state["seed"], state["pass"]), Shard(part, parts)
            indices = np.fromiter(stream.items(Iteration(key, state["shuffled"], shard)), np.int64)
            size = Shard(part // producers, count).batch_size(settings.batch_size or 1)
            stop = size * settings.batches_in(len(indices), size, every_sample=False)
            return (indices[start : start + size] for start in range(0, stop, size))

        def in_turn(shard: int) -> Iterator[Array]:
            own = map(batches_of, range(shard * producers, (shard + 1) * producers))
            return (one for row in itertools.zip_longest(*own) for one in row if one is not None)

        nothing = np.zeros(0, np.int64)
        steps = itertools.zip_longest(*map(in_turn, range(count)), fillvalue=nothing)
        return cls(state["pass"], parts, ListedPlan.of([*map(np.concatenate, steps)]))


class _Indices(Indexed):
    """Has the order of a source, and gives each sample's index in the whole mixture."""

    def __init__(self, source: Indexed, first: int) -> None:
        self._source, self._first = source, first

    def __len__(self) -> int:
        return len(self._source)

    def sample(self, index: int) -> int:
        return self._first + index

    def rows(self) -> Rows:
        return self._source.rows()


def _mixed_indices(mixed: Mixed, first: int) -> Mixed:
    starts = itertools.accumulate(map(len, mixed.sources), initial=first)
    parts = [
        _mixed_indices(source, start) if isinstance(source, Mixed) else _Indices(source, start)
        for source, start in zip(mixed.sources, starts, strict=False)
    ]
    return Mixed(parts, mixed.weights or [1] * len(parts), mixed.repeat)
