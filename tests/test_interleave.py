"""`interleave(repeat=True)`, and resuming an interleave."""

import itertools
import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from marks import unwarned
from support import flat, ids

import keras_sharedfeed as sf

pytestmark = unwarned
COMMON, RARE = np.arange(30), np.arange(100, 104)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_source_that_runs_out_starts_again_so_that_the_weights_hold(dataset, workers):
    mixed = sf.interleave([COMMON, RARE], [3, 2], repeat=True)
    data = dataset(mixed, 5, shuffle=True, workers=workers)
    batches = np.array(ids(data))
    assert len(data) == len(batches) == 10
    assert (batches >= 100).sum(axis=1).tolist() == [2] * 10
    assert sorted(batches[batches < 100]) == COMMON.tolist()
    rounds = batches[batches >= 100].reshape(5, 4)
    assert (np.sort(rounds) == RARE).all()
    assert len(np.unique(rounds, axis=0)) > 1


def test_streams_start_again_too_and_an_empty_one_ends_nothing(dataset):
    mixed = sf.interleave([lambda: iter(range(5)), lambda: iter(()), [10, 11]], repeat=True)
    assert flat(dataset(mixed, 4, workers=0)) == [0, 10, 1, 11, 2, 10, 3, 11, 4, 10]


@pytest.mark.parametrize("count", [2, 3, 7])
def test_the_shards_of_a_repeating_interleave_together_are_the_whole(dataset, count):
    mixed = sf.interleave([COMMON, RARE], [1, 1], repeat=True)
    whole = dataset(mixed, 7, shuffle=True, seed=0, workers=0)
    parts = [flat(sf.shard(whole, index=index, count=count)) for index in range(count)]
    assert Counter(itertools.chain(*parts)) == Counter(flat(whole))


@given(
    st.lists(st.integers(1, 150), min_size=1, max_size=3),
    st.sampled_from([None, [3, 1, 0.7]]),
    st.booleans(),
    st.sampled_from([(0, 1), (1, 2), (2, 3)]),
    st.floats(0, 1),
)
def test_a_resumed_interleave_reads_only_what_is_left(lengths, weights, repeat, shard, share):
    read = []

    class Noisy:
        def __init__(self, number, length):
            self.samples = range(1000 * number, 1000 * number + length)

        def __len__(self):
            return len(self.samples)

        def __getitem__(self, index):
            read.append(index)
            return self.samples[index] + random.random()

    def make():
        sources = [*itertools.starmap(Noisy, enumerate(lengths))]
        mixed = sf.interleave(sources, weights and weights[: len(sources)], repeat=repeat)
        draw = lambda sample, rng: sample + rng.random()  # noqa: E731
        whole = sf.SharedQueueDataset(mixed, 7, transform=draw, shuffle=True, workers=0)
        return sf.shard(whole, index=shard[0], count=shard[1])

    data, resumed = make(), make()
    steps = [(batch.tolist(), data.get_state()) for batch in data]
    if steps:
        done = int(share * (len(steps) - 1)) + 1
        resumed.set_state(steps[done - 1][1])
        read.clear()
        rest = [batch.tolist() for batch in resumed]
        assert rest == [batch for batch, _ in steps[done:]]
        assert len(read) == sum(map(len, rest))


def test_a_source_with_a_generator_of_its_own_is_read_again_to_resume(dataset):
    class Drawing(list):
        def __getitem__(self, index):
            return self.rng.random()

    def make():
        (source := Drawing(range(8))).rng = random.Random(0)
        return dataset(sf.interleave([source], [1]), 2, workers=0)

    data, resumed = make(), make()
    next(batches := iter(data))
    resumed.set_state(data.get_state())
    with pytest.warns(sf.FeedWarning, match="read again"):
        np.testing.assert_array_equal(list(resumed), list(batches))


def test_a_state_is_refused_if_repeat_differs(dataset):
    once, again = (dataset(sf.interleave([RARE, RARE], repeat=r), 2) for r in (False, True))
    with pytest.raises(ValueError, match="its interleave is"):
        again.set_state(once.get_state())
