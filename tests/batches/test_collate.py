"""`collate=`, and samplers that are objects."""

import itertools

import numpy as np
import pytest
from marks import everywhere, unwarned
from support import flat, ids, library

import keras_sharedfeed as sf

pytestmark = unwarned
TOKENS = [{"ids": [n] * (n % 3 + 1), "label": n} for n in range(10)]


def pad(samples):
    width = max(len(sample["ids"]) for sample in samples)
    for sample in samples:
        sample["ids"] += [-1] * (width - len(sample["ids"]))
    return [sample["ids"] for sample in samples], tuple(sample["label"] for sample in samples)


def listed(batches):
    return [[field.tolist() for field in batch] for batch in batches]


@everywhere
def test_a_collator_takes_the_place_of_stacking_and_cannot_change_the_source(dataset, options):
    ours = dataset(TOKENS, 4, collate=pad, shuffle=True, **options)
    as_pair = lambda sample: tuple(sample.values())  # noqa: E731
    padded = dataset(TOKENS, 4, transform=as_pair, pad_value=-1, shuffle=True, workers=0)
    assert [listed(ours), listed(ours)] == [listed(padded), listed(padded)]
    assert TOKENS[0]["ids"] == [0]


def test_a_collators_draws_follow_the_position(dataset):
    def noisy(samples, rng, epoch):
        return np.array(samples), np.array([[rng.random(), np.random.rand(), epoch]] * len(samples))

    data, resumed = (dataset(list(range(6)), 2, collate=noisy, workers=n) for n in (0, 2))
    first = listed(data)
    next(second := iter(data))
    resumed.set_state(data.get_state())
    rest = listed(second)
    assert listed(resumed) == rest
    draws = np.array([batch[1][0] for batch in first + rest])
    assert (len(np.unique(draws[:, :2])), draws[:, 2].tolist()) == (10, [0, 0, 0, 1, 1])


def test_a_collator_comes_between_the_transforms_on_streams_and_shards(dataset):
    steps = {"transform": lambda n: n + 1, "collate": np.cumsum, "batch_transform": np.negative}
    assert ids(dataset(lambda: iter(range(5)), 2, workers=0, **steps)) == [[-1, -3], [-3, -7], [-5]]
    whole = dataset(np.arange(5), 4, workers=0, **steps)
    assert ids(sf.shard(whole, index=1, count=2)) == [[-3, -7], []]


def test_torchs_own_collator_keeps_text_as_one_field(dataset):
    samples = [(np.ones(2), f"row {n}") for n in range(3)]
    data = dataset(samples, 3, collate=library("torch").utils.data.default_collate, workers=0)
    assert listed(data) == [[[[1, 1]] * 3, ["row 0", "row 1", "row 2"]]]


def test_a_batch_whose_collator_fails_is_named_or_skipped(dataset):
    data = dataset([1, 2, 0, 4], 2, collate=lambda samples: [4 // n for n in samples], workers=0)
    with pytest.raises(sf.ProducerError, match="collate failed on batch 1 in pass 1"):
        list(data)
    with pytest.warns(sf.FeedWarning, match="Skipped"):
        assert ids(skipping := data.replace(on_error="skip")) == [[4, 2]]
    assert skipping.stats().skipped == 2


def test_torchs_samplers_give_what_they_give_a_data_loader(dataset):
    torch = library("torch")

    def samplers():
        seeded = lambda: {"generator": torch.Generator().manual_seed(1)}  # noqa: E731
        data = torch.utils.data
        yield data.WeightedRandomSampler([0, 1, 9] * 3, 14, **seeded()), 4
        yield data.BatchSampler(data.SubsetRandomSampler([8, 2, 3, 5], **seeded()), 3, False), None
        yield data.DistributedSampler(range(9), num_replicas=2, rank=1), 2

    for (sampler, size), (twin, _) in zip(samplers(), samplers(), strict=True):
        data = dataset(np.arange(9), size, sampler=sampler, workers=0)
        how = {"batch_size": size, "sampler": twin} if size else {"batch_sampler": twin}
        for epoch in range(3):
            getattr(twin, "set_epoch", int)(epoch)
            expected = [batch.tolist() for batch in torch.utils.data.DataLoader(range(9), **how)]
            assert (len(data), ids(data)) == (len(expected), expected)
    with pytest.raises(ValueError, match="gives each worker its part already"):
        sf.shard(data, index=0, count=2)


@pytest.mark.parametrize("is_seeded", [False, True])
def test_a_torch_sampler_resumes_and_its_shards_agree(dataset, is_seeded):
    torch = library("torch")

    def make():
        generator = torch.Generator().manual_seed(1) if is_seeded else None
        sampler = torch.utils.data.RandomSampler(range(12), generator=generator)
        return dataset(np.arange(12), 4, sampler=sampler, workers=0)

    data, resumed = make(), make()
    first = flat(data)
    next(second := iter(data))
    resumed.set_state(data.get_state())
    assert flat(resumed) == flat(second) != first[4:]
    parts = [flat(sf.shard(make(), index=index, count=2)) for index in range(2)]
    assert sorted(parts[0] + parts[1]) == sorted(first) == list(range(12))


def test_a_sampler_that_cannot_make_a_pass_is_refused(dataset):
    class Endless:
        def __iter__(self):
            return itertools.repeat(0)

    with pytest.raises(ValueError, match="must end each pass"):
        len(dataset(TOKENS, 2, sampler=Endless()))
    with pytest.raises(ValueError, match=r"single indices.*Pass a batch_size"):
        len(dataset(TOKENS, sampler=library("torch").utils.data.SequentialSampler(TOKENS)))


def test_a_sampler_on_one_side_of_a_split_stays_on_that_side(dataset):
    side, _ = dataset(np.arange(10), 2, workers=0).split(0.4)
    assert flat(side.replace(sampler=lambda rng: [[3, 2], [1, 0]])) == flat(side)[::-1]


@pytest.mark.parametrize("nothing", [None, [], {}, {"ids": np.zeros((0, 3))}])
def test_a_collator_that_returns_nothing_loses_no_batch_silently(dataset, nothing):
    with pytest.raises(sf.FeedError, match="collate"):
        list(dataset(TOKENS, 4, collate=lambda samples: nothing, workers=0))


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize("size", [1, 2])
def test_only_the_axis_that_varies_is_rounded_up(dataset, is_stream, size):
    times = [32, 40, 50, 50, 7, 7]
    samples = [(np.ones((20, time)), np.ones(1), np.eye(3)[time % 3]) for time in times]
    source = (lambda: iter(samples)) if is_stream else samples
    batches = list(dataset(source, size, pad_value=0, pad_to_multiple=32, workers=0))
    assert {(x.shape[1], y.shape[1], hot.shape[1]) for x, y, hot in batches} == {(20, 1, 3)}
    assert [x.shape[2] for x, *_ in batches] == {1: [32, 64, 64, 64, 32, 32], 2: [64, 64, 32]}[size]
