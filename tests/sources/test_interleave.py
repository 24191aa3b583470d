"""`interleave` of indexed sources: its order, its parts, and resuming it."""

import itertools
import random
import re
import warnings
from collections import Counter
from fractions import Fraction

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
    if len(steps) > 1:
        done = int(share * (len(steps) - 2)) + 1
        resumed.set_state(steps[done - 1][1])
        read.clear()
        rest = [batch.tolist() for batch in resumed]
        assert rest == [batch for batch, _ in steps[done:]]
        assert len(read) == sum(map(len, rest))


def sources_of(lengths):
    return [np.arange(1000 * n, 1000 * n + length) for n, length in enumerate(lengths)]


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(1, 9)), min_size=1, max_size=12))
def test_each_turn_goes_to_the_source_that_is_furthest_behind(pairs):
    lengths, weights = zip((1, 1), *pairs, strict=True)
    due = [
        (Fraction(2 * k + 1, weight), sample)
        for source, weight in zip(sources_of(lengths), weights, strict=True)
        for k, sample in enumerate(source)
    ]
    data = sf.SharedQueueDataset(sf.interleave(sources_of(lengths), weights), 7, workers=0)
    assert flat(data) == [sample for _, sample in sorted(due)]


def test_a_place_far_into_a_mixture_is_found_without_counting(dataset):
    huge = [range(n * 10**13, n * 10**13 + 10**12) for n in range(3)]
    data = dataset(sf.interleave(huge, [1, 2, 1]), 4, workers=0)
    data.set_state(data.get_state() | {"batch": 10**11})
    assert next(iter(data)).tolist() == [
        *(10**13 + 2 * 10**11, 10**11),
        *(2 * 10**13 + 10**11, 10**13 + 2 * 10**11 + 1),
    ]


def test_weights_that_give_a_pass_beyond_counting_are_refused(dataset):
    with pytest.raises(ValueError, match="Raise the lowest weight"):
        dataset(sf.interleave([RARE, RARE], [1, 1e-20], repeat=True), 2)


def test_large_batches_hold_the_same_samples_as_small_ones(dataset):
    first, second = (np.arange(300.0), np.arange(300)), (-np.arange(90.0), -np.arange(90))
    mixed = sf.interleave([first, second], [3, 1], repeat=True)
    small, large = ([*dataset(mixed, size, shuffle=True, workers=0)] for size in (5, 200))
    assert flat(small) == flat(large) == [n for _, labels in large for n in labels]


def test_the_sides_of_a_split_share_no_sample_and_keep_the_weights(dataset):
    mixed = sf.interleave(sources_of([80, 8]), [1, 1], repeat=True)
    train, held = dataset(mixed, 4, shuffle=True, workers=0).split(0.75)
    assert not {*flat(train)} & {*flat(held)}
    assert (len({*flat(train)}), len({*flat(held)})) == (66, 22)
    for side in (train, held, train.subset(np.arange(66)[::-2])):
        assert all(sum(n >= 1000 for n in batch) == 2 for batch in ids(side))


def test_a_split_refuses_a_source_that_has_moved_the_indices(dataset):
    first = [1, 2, 3]
    train, _ = dataset(sf.interleave([first, [4, 5, 6]]), 2, workers=0).split(0.5)
    flat(train)
    first.append(7)
    with pytest.raises(ValueError, match="changed from 6 to 7"):
        flat(train)


@given(
    st.lists(st.integers(1, 40), min_size=2, max_size=3),
    st.booleans(),
    st.booleans(),
    st.integers(1, 3),
    st.integers(1, 6),
)
def test_a_pass_that_was_saved_as_a_stream_is_finished(lengths, repeat, nested, count, done):
    """With `max_age` an interleave is read as earlier releases read it."""
    sources = sources_of(lengths)
    sources[0] = sf.interleave([sources[0], sources[0] + 500], [1, 2]) if nested else sources[0]
    mixed = sf.interleave(sources, [3, 1, 0.7][: len(sources)], repeat=repeat)

    def shard(index, **options):
        whole = sf.SharedQueueDataset(mixed, 4, shuffle=True, workers=0, **options)
        return sf.shard(whole, index=index, count=count)

    old = [shard(index, max_age=1e9) for index in range(count)]
    runs = [[(batch.tolist(), part.get_state()) for batch in part] for part in old]
    state = runs[0][min(done, len(runs[0])) - 1][1]
    left = [n for run in runs for batch, _ in run[state["batch"] :] for n in batch]
    rest = []
    for index in range(count):
        (first := shard(index)).set_state(state)
        rest += flat(itertools.islice(first, 1))
        if first.get_state()["pass"] == 0:
            (second := shard(index)).set_state(first.get_state())
            rest += flat(second)
    assert sorted(rest) == sorted(left)


def test_a_reader_that_is_given_twice_decodes_no_more_than_two_readers(
    dataset, tmp_path, monkeypatch
):
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.table({"n": np.arange(20_000)}), tmp_path / "a.parquet", row_group_size=200)
    rows, decoded = sf.read_parquet(tmp_path / "a.parquet"), []
    decode, chunks = type(rows)._decode, len(rows._chunks)
    monkeypatch.setattr(type(rows), "_decode", lambda *args: decoded.append(1) or decode(*args))
    data = dataset(sf.interleave([rows, rows]), 16, shuffle=True, workers=0)
    assert sorted(numbers(data)) == np.arange(20_000).repeat(2).tolist()
    assert 64 < chunks <= len(decoded) / 2 < 1.5 * chunks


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
