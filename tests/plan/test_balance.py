"""`dataset.balance`."""

import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from marks import unwarned
from support import Counted, flat, ids, library

import keras_sharedfeed as sf

pytestmark = unwarned

IDS = np.arange(120)
LABELS = np.random.default_rng(0).permutation(np.repeat([0, 1, 2], [100, 14, 6]))


@pytest.fixture
def whole(dataset):
    return dataset((IDS, LABELS), 6, shuffle=True, workers=0)


def classes(data):
    return np.bincount(LABELS[flat(data)], minlength=3).tolist()


def test_every_batch_holds_the_classes_equally_and_in_no_fixed_places(whole):
    batches = LABELS[ids(balanced := whole.balance())]
    assert len(balanced) == len(batches) == len(whole)
    assert (np.sort(batches) == [0, 0, 1, 1, 2, 2]).all()
    assert {*batches[:, 0]} == {0, 1, 2}


@given(
    st.lists(st.tuples(st.integers(1, 40), st.integers(1, 9)), min_size=1, max_size=6),
    st.booleans(),
)
def test_no_sample_comes_again_before_its_class_is_through(pairs, shuffle):
    sizes, weights = np.array(pairs).T
    labels = np.random.default_rng(0).permutation(np.arange(len(sizes)).repeat(sizes))
    data = sf.SharedQueueDataset(np.arange(len(labels)), 5, shuffle=shuffle, workers=0)
    data = data.balance(labels, weights=dict(enumerate(weights)))
    total = np.zeros(len(labels), int)
    for done in range(1, 5):
        own = np.array(flat(data))
        total += np.bincount(own, minlength=len(labels))
        for label, size in enumerate(sizes):
            members = own[labels[own] == label]
            rounds = np.split(members, range(size, len(members), size))
            assert all(len({*one}) == len(one) for one in rounds)
            assert np.ptp(total[labels == label]) <= 1
        shares = done * len(labels) * weights / weights.sum()
        assert total.sum() == done * len(labels)
        assert np.abs(np.bincount(labels, total) - shares).max() < 2


def test_a_repeated_sample_gets_new_draws(whole):
    data = whole.replace(transform=lambda sample, rng: (*sample, rng.random())).balance()
    assert len({draw for batch in data for draw in batch[2]}) == 120


@pytest.mark.parametrize(
    ("labels", "by", "weights"),
    [
        (LABELS, True, {0: 1, 1: 3, 2: 0}),
        (LABELS[:, None].astype("float32"), True, {0: 1, 1: 3, 2: 0}),
        (np.eye(3)[LABELS], True, {0: 0.25, 1: 0.75, 2: 0}),
        ([*np.eye(3)[LABELS]], True, {0: 1, 1: 3, 2: 0}),
        ({"kind": np.array([*"abc"])[LABELS]}, "kind", {"a": 1, "b": 3, "c": 0, "d": 0}),
        (IDS, LABELS.tolist(), {0: 1, 1: 3, 2: 0}),
    ],
)
def test_weights_name_the_classes_in_any_form_of_label(dataset, labels, by, weights):
    data = dataset((IDS, labels), 8, workers=0).balance(by, weights=weights)
    assert classes(data) == [30, 90, 0]


def test_values_may_be_those_of_the_source_or_of_the_part(whole):
    train, held = whole.split(0.5, stratify=True)
    ways = True, LABELS, LABELS[train.indices]
    first, *others = (flat(train.balance(by)) for by in ways)
    assert others == [first, first]
    assert np.bincount(LABELS[first]).tolist() == [20] * 3
    assert not {*first} & {*held.indices}


def test_a_split_after_balancing_shares_no_sample(whole):
    train, held = whole.balance().split(0.5, stratify=LABELS)
    assert not {*flat(train)} & {*flat(held)}
    assert classes(train) == classes(held) == [20] * 3


def test_samples_with_no_label_keep_their_share(dataset):
    labels = np.where(IDS < 30, np.nan, IDS >= 110)
    own = labels[flat(dataset((IDS, labels), 8, workers=0).balance())]
    assert Counter(np.nan_to_num(own, nan=2)) == {0: 45, 1: 45, 2: 30}


def test_an_interleave_is_balanced_over_all_its_sources(dataset):
    mixed = sf.interleave([(IDS[:50], LABELS[:50]), [*zip(IDS[50:], LABELS[50:], strict=True)]])
    assert classes(dataset(mixed, 6, shuffle=True, workers=0).balance()) == [40] * 3


def test_labels_are_read_once_and_by_producers(dataset, tmp_path):
    class Labelled(Counted):
        def __getitem__(self, index):
            return super().__getitem__(index), int(LABELS[index])

    source = Labelled(tmp_path / "log", 120)
    train, _ = dataset(source, 6, workers=1, executor="processes").split(0.5, stratify=True)
    before = source.calls()
    train.balance()
    assert source.calls() == before == Counter([0, *range(120)])  # The first shows the fields.


def test_images_are_balanced_by_class_name_and_without_decoding(dataset, tmp_path):
    for name, count in {"cat": 5, "dog": 1}.items():
        (tmp_path / name).mkdir()
        for number in range(count):
            (tmp_path / name / f"{number}.jpg").write_text("Decoding this would fail.")
    photos = dataset(sf.cache(sf.read_images(tmp_path), lambda sample: sample), 2, workers=0)
    photos.balance(weights={"cat": 1, 1: 2})
    with pytest.raises(ValueError, match="class 'dog' is empty"):
        photos.subset(slice(5)).balance()


def test_a_file_of_many_chunks_is_read_a_few_windows_at_a_time(dataset, tmp_path, monkeypatch):
    pa, pq = library("pyarrow"), library("pyarrow.parquet")
    table = pa.table({"id": np.arange(60_000), "click": np.arange(60_000) % 10 == 0})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=200)
    rows, decoded = sf.read_parquet(tmp_path / "a.parquet", label="click"), []
    data = dataset(rows, 500, shuffle=True, workers=0).balance()
    decode = type(rows)._decode
    monkeypatch.setattr(type(rows), "_decode", lambda *args: decoded.append(1) or decode(*args))
    for _, clicks in data:
        assert clicks.sum() == 250
        assert len(rows._thread.loaded.chunks) <= 192 < len(rows._chunks)
    assert len(decoded) < 8 * len(rows._chunks)  # The rare class goes round five times.


def test_a_batch_of_many_classes_does_not_load_all_their_chunks_at_once(dataset, tmp_path):
    pa, pq = library("pyarrow"), library("pyarrow.parquet")
    table = pa.table({"id": np.arange(30_000), "kind": np.arange(30_000) // 100})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=100)
    rows = sf.read_parquet(tmp_path / "a.parquet", label="kind")
    features, kinds = dataset(rows, 300, shuffle=True, workers=0).balance().peek()
    assert sorted(kinds) == sorted(features["id"] // 100) == [*range(300)]
    assert len(rows._thread.loaded.chunks) < 100 < len(rows._chunks)


def test_a_state_fits_only_the_same_balance(whole):
    kinds = whole, whole.balance(), whole.balance(weights={0: 1, 1: 1, 2: 2})
    for one, other in itertools.permutations(kinds, 2):
        with pytest.raises(ValueError, match="its balance is"):
            one.set_state(other.get_state())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: d.balance(weights={0: 1, 1: 1, 2: 1, "3": 1}), "class '3', which is unknown"),
        (lambda d: d.balance(weights={0: 1, 1: 1}), "must name every class, but lacks 2"),
        (lambda d: d.balance(weights={0: 1, 1: 1, 2: -1}), "0 or more. Received: 2: -1"),
        (lambda d: d.balance(weights={0: 0, 1: 0, 2: 0}), "a weight above 0"),
        (lambda d: d.balance(weights=[1, 1, 1]), "a dict by class"),
        (lambda d: d.balance().subset(LABELS < 2), "class 2 is empty"),
        (lambda d: d.balance(IDS / 7), "needs classes.*120 different values"),
        (lambda d: d.subset(slice(9)).balance([0, 1]), "9 samples, or of the 120.*has 2"),
        (lambda d: d.balance().replace(shuffle=None, sampler=lambda rng: []), "no sampler"),
        (lambda _: sf.SharedQueueDataset(IDS.__iter__, 2).balance(), "balance needs.*a stream"),
        (lambda _: sf.SharedQueueDataset([IDS, IDS]).balance([0, 1]), "whole batches"),
    ],
)
def test_an_error_names_its_cause(whole, call, message):
    with pytest.raises(sf.FeedError, match=message):
        call(whole)
