"""`interleave(repeat=True)`, and resuming an interleave."""

import itertools
import random
import re
import warnings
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


@pytest.fixture
def ragged(tmp_path):
    """The numbers below 20, of which 3 and 11 are in damaged rows."""
    rows = (f"{n},0,0" if n in (3, 11) else f"{n},0" for n in range(20))
    (tmp_path / "ragged.csv").write_text("\n".join(["n,other", *rows]))
    return sf.read_csv(tmp_path / "ragged.csv", columns=["n"])


def stream():
    return ({"n": n} for n in range(100, 120))


def numbers(batches):
    return [n for batch in batches for n in batch["n"].tolist()]


GOOD, OTHERS = [n for n in range(20) if n not in (3, 11)], [*range(100, 120)]
MIXES = {
    "alone": (lambda rows: sf.interleave([rows]), GOOD),
    "stream": (lambda rows: sf.interleave([rows, stream]), GOOD + OTHERS),
    "weighted": (lambda rows: sf.interleave([stream, rows], [1, 3]), GOOD + OTHERS),
    "nested": (lambda rows: sf.interleave([sf.interleave([rows]), stream]), GOOD + OTHERS),
    "repeat": (lambda rows: sf.interleave([rows, rows], [2, 1], repeat=True), GOOD * 3),
}


@pytest.mark.usefixtures("without_pandas")
@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize(
    ("options", "shards"),
    [
        ({"workers": 1}, 1),
        ({"workers": 0}, 2),
        ({"executor": "threads", "shuffle_buffer": 5, "shuffle": True}, 3),
    ],
)
def test_damaged_rows_are_skipped_and_counted(dataset, ragged, mix, options, shards):
    make, expected = MIXES[mix]
    whole = dataset(make(ragged), 6, on_error="skip", **options)
    parts = [sf.shard(whole, index=n, count=shards) for n in range(shards)]
    with pytest.warns(sf.FeedWarning, match="Skipped"):
        assert sorted(numbers(itertools.chain(*parts))) == sorted(expected)
    assert sum(part.stats().skipped for part in parts) == 2 * expected.count(0)


@pytest.mark.parametrize("mix", ["weighted", "repeat"])
def test_a_run_that_skips_rows_resumes_from_every_step(dataset, ragged, mix):
    warnings.filterwarnings("ignore", "Skipped|.*read again")

    def make():
        return dataset(MIXES[mix][0](ragged), 7, on_error="skip", workers=0)

    data = make()
    steps = [(batch, data.get_state()) for batch in data]
    for done, (_, state) in enumerate(steps[:-1], 1):
        (resumed := make()).set_state(state)
        assert numbers(resumed) == numbers(batch for batch, _ in steps[done:])


@pytest.mark.parametrize("mix", ["alone", "nested"])
def test_a_damaged_row_is_named_by_its_file_and_line(dataset, ragged, mix, tmp_path):
    mixed, place = MIXES[mix][0](ragged), r"(?i)ragged\.csv.*line 5|line 5.*ragged\.csv"
    with pytest.raises(sf.ProducerError, match=place) as raised:
        list(dataset(mixed, 6, workers=0))
    assert 'on_error="skip"' in str(raised.value)
    with pytest.warns(sf.FeedWarning, match="Skipped") as warned:
        list(dataset(mixed, 6, workers=0, on_error="skip"))
    assert re.search(place, str(warned[0].message))
    with pytest.raises(ValueError, match=place):
        sf.write_shards(mixed, tmp_path / "out", 1)
