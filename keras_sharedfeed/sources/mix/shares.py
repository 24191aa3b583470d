"""Mixes sources in fixed proportions. No thread reads ahead, so timing decides nothing."""

import itertools
from collections.abc import Iterator, Sequence

from keras_sharedfeed.plan.order import Shard, key_of
from keras_sharedfeed.sources.source import Division, Source, Visit


def own_items(source: Source, visit: Visit) -> Iterator[object]:
    """This shard's, whether or not the source can divide itself."""
    index, count = visit.shard if source.traits.division is Division.NONE else (0, 1)
    yield from itertools.islice(source.items(visit), index, None, count)


def quotas(lengths: Sequence[int], weights: Sequence[float]) -> list[int]:
    """How many items each source gives until all have been through once."""
    pairs = list(zip(lengths, weights, strict=True))
    longest = max(length / weight for length, weight in pairs)
    return [length and max(length, round(longest * weight)) for length, weight in pairs]


def counted(
    sources: Sequence[Source], visits: Sequence[Visit], weights: Sequence[float], totals: list[int]
) -> Iterator[object]:
    """`totals` items of indexed sources, among all shards. Those before `start` are not read."""
    shard, start = visits[0].shard, visits[0].start
    turns = _turns([len(range(shard.index, total, shard.count)) for total in totals], weights)
    passed = [0] * len(sources)
    for number in itertools.islice(turns, start):
        passed[number] += 1
    streams = [*map(_endless, sources, visits, passed)]
    for number in turns:
        yield next(streams[number])


def until_spent(
    sources: Sequence[Source], visits: Sequence[Visit], weights: Sequence[float], repeat: bool
) -> Iterator[object]:
    """Any sources, whose ends show only when they come."""
    streams, rounds = [*map(own_items, sources, visits)], [0] * len(sources)
    left = [-1] * len(sources)
    for number in _turns(left, weights):
        if not (taken := [*itertools.islice(streams[number], 1)]):
            rounds[number] += 1
            if all(rounds):
                return
            if repeat:
                streams[number] = own_items(sources[number], _round(visits[number], rounds[number]))
                taken = [*itertools.islice(streams[number], 1)]
        if taken:
            yield taken[0]
        else:
            left[number] = 0


def _turns(left: list[int], weights: Sequence[float]) -> Iterator[int]:
    """Each goes to the source that is furthest behind its share, until none has any `left`."""
    due = {number: 0.5 / weight for number, weight in enumerate(weights) if left[number]}
    while due:
        number = min(due, key=due.__getitem__)
        due[number] += 1 / weights[number]
        left[number] -= 1
        yield number
        if not left[number]:
            del due[number]


def _endless(source: Source, visit: Visit, passed: int) -> Iterator[object]:
    """The rounds are laid end to end, and a shard takes one item in `count`."""
    length, (index, count) = source.length() or 1, visit.shard
    place = index + passed * count
    while True:
        round_, first = divmod(place, length)
        own = _round(visit, round_)._replace(
            shard=Shard(first % count, count), start=first // count
        )
        yield from source.items(own)
        place += len(range(first, length, count)) * count


def _round(visit: Visit, number: int) -> Visit:
    return visit._replace(key=key_of(visit.key, "round", number)) if number else visit
