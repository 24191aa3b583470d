"""`subset`, and splits by class and by group."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from marks import everywhere, unwarned
from support import flat, ids, library

import keras_sharedfeed as sf

pytestmark = unwarned
IDS = np.arange(60)
LABELS = np.repeat(["cat", "dog", "eel"], [40, 15, 5])


def members(dataset):
    """The ids, which are the samples, their first field, or a column of that."""
    firsts = (batch[0] if isinstance(batch, tuple) else batch for batch in dataset)
    return flat(first["id"] if isinstance(first, dict) else first for first in firsts)


@everywhere
def test_a_subset_has_those_samples_in_that_order(dataset, options):
    whole = dataset(IDS * 10, 2, **options)
    with whole.subset([7, 3, 59, 0, 4]) as part:
        assert (len(part), ids(part)) == (3, [[70, 30], [590, 0], [40]])


def test_subsets_nest_and_take_masks_and_slices(dataset):
    whole = dataset(IDS, 4, workers=0)
    assert flat(whole.subset(IDS % 20 == 1)) == [1, 21, 41]
    assert flat(whole.subset(slice(50, None)).subset(range(9, 0, -4))) == [59, 55, 51]
    side, _ = whole.split(0.1)
    assert flat(side.subset([2, 0])) == flat(side)[2::-2]
    first, second = map(flat, whole.subset([9, 1, 5, 3]).split(0.5))
    assert sorted(first + second) == [1, 3, 5, 9]


def test_a_subset_is_shuffled_sharded_and_resumed_like_any_dataset(dataset):
    whole, picked = dataset(IDS, 4, shuffle=True, workers=0), IDS[::3]
    part, resumed = whole.subset(picked), whole.subset(picked)
    first = ids(part)
    assert sorted(np.ravel(first)) == picked.tolist() != np.ravel(first).tolist()
    shards = [ids(sf.shard(whole.subset(picked), index=n, count=2)) for n in range(2)]
    assert [a + b for a, b in zip(*shards, strict=True)] == first
    next(second := iter(part))
    resumed.set_state(state := part.get_state())
    assert ids(resumed) == ids(second)
    with pytest.raises(ValueError, match="its split is"):
        whole.subset(picked + 1).set_state(state)


def test_a_sample_that_is_repeated_gets_new_draws(dataset):
    whole = dataset(IDS, 2, transform=lambda _, rng: rng.random(), workers=0)
    assert len(set(np.concatenate(list(whole.subset([5] * 40))))) == 40


def test_a_shuffled_subset_of_files_reads_each_chunk_about_once(dataset, tmp_path, monkeypatch):
    path, decoded = tmp_path / "rows.parquet", []
    pd.DataFrame({"id": range(2000)}).to_parquet(path, row_group_size=20)
    source = sf.read_parquet(path)
    chunks, decode = len(source.rows()._counts), type(source)._decode
    monkeypatch.setattr(type(source), "_decode", lambda *a: decoded.append(1) or decode(*a))
    picked = np.random.default_rng(0).permutation(2000)[:1500]
    part = dataset(source, 50, shuffle=True, workers=0).subset(picked)
    assert sorted(members(part)) == sorted(picked)
    assert 50 < chunks <= len(decoded) < 2 * chunks


@pytest.mark.parametrize(
    ("indices", "message"),
    [
        ([0, 60], r"range\(60\).*Received: 60"),
        ([-1], "Received: -1"),
        ([], "pick none"),
        ([0.5], "whole numbers"),
        ([[0], [1, 2]], "whole numbers"),
        ({1, 2}, "whole numbers"),
        (3, "whole numbers"),
        ([True, False], "each of the 60 samples, but has 2"),
    ],
)
def test_bad_indices_are_refused(dataset, indices, message):
    with pytest.raises(sf.FeedError, match=message):
        dataset(IDS, 4).subset(indices)


def labelled(kind, folder):
    """A source, and how to name its label."""
    frame = pd.DataFrame({"id": IDS, "kind": LABELS})
    frame.to_csv(folder / "rows.csv", index=False)
    rows = frame.rename(columns={"kind": "label"}).to_dict("records")
    return {
        "values": lambda: (IDS, LABELS.tolist()),
        "a series": lambda: (IDS, frame["kind"].astype("category")),
        "a pair": lambda: ((IDS, LABELS), True),
        "one-hot": lambda: ((IDS, pd.get_dummies(LABELS).to_numpy()), True),
        "samples": lambda: (list(zip(IDS, LABELS, strict=True)), True),
        "dicts": lambda: (rows, True),
        "a frame": lambda: (frame, "kind"),
        "a named series": lambda: ((frame[["id"]], frame["kind"]), "kind"),
        "a file": lambda: (sf.read_csv(folder / "rows.csv"), "kind"),
        "a file's label": lambda: (sf.read_csv(folder / "rows.csv", label="kind"), "kind"),
        "Hugging Face": lambda: (library("datasets").Dataset.from_list(rows), True),
    }[kind]()


@pytest.mark.parametrize(
    "kind",
    [
        *("values", "a series", "a pair", "one-hot", "samples", "dicts", "a frame"),
        *("a named series", "a file", "a file's label", "Hugging Face"),
    ],
)
def test_a_stratified_split_is_the_same_however_the_classes_are_given(dataset, tmp_path, kind):
    source, stratify = labelled(kind, tmp_path)
    train, held = map(members, dataset(source, 8, workers=0).split(0.8, stratify=stratify))
    assert sorted(train + held) == IDS.tolist()
    assert Counter(LABELS[held]) == {"cat": 8, "dog": 3, "eel": 1}
    assert held == flat(dataset(IDS, 8, workers=0).split(0.8, stratify=LABELS)[1])


def test_a_split_follows_the_seed_or_takes_the_first_of_each_class(dataset):
    def held(**options):
        return flat(dataset(IDS, 8, workers=0, **options).split(0.8, stratify=LABELS)[1])

    assert held(seed=1) == held(seed=1) != held(seed=2)
    assert held(shuffle=False) == [*range(32, 40), 52, 53, 54, 59]


def test_a_side_is_split_by_the_labels_of_its_own_samples(dataset):
    rest = dataset((IDS, LABELS), 8, workers=0).subset(IDS[:29:-1])
    assert Counter(LABELS[flat(rest.split(0.8, stratify=True)[1])]) == {
        "cat": 2,
        "dog": 3,
        "eel": 1,
    }


@given(st.lists(st.integers(2, 30), min_size=2, max_size=8), st.floats(0.2, 0.8))
def test_each_class_is_within_one_sample_of_its_share(sizes, fraction):
    classes = np.random.default_rng(0).permutation(np.repeat(range(len(sizes)), sizes))
    first, _ = sf.SharedQueueDataset(classes, 999, workers=0).split(fraction, stratify=classes)
    counts, count = Counter(flat(first)), round(fraction * len(classes))
    assert counts.total() == count
    assert all(abs(counts[n] - size * count / len(classes)) < 1 for n, size in enumerate(sizes))


@pytest.mark.parametrize("stratify", [None, "label"])
@pytest.mark.parametrize("seed", range(3))
def test_a_group_stays_on_one_side(dataset, stratify, seed):
    rng = np.random.default_rng(seed)
    patients = rng.integers(200, size=2000)
    labels = (patients % 10 == 0) | (rng.random(2000) < 0.02)
    frame = pd.DataFrame({"id": range(2000), "patient": patients.astype(str), "label": labels})
    whole = dataset(frame, 500, seed=seed, workers=0)
    train, held = map(members, whole.split(0.75, stratify=stratify, groups="patient"))
    assert sorted(train + held) == list(range(2000))
    assert not set(patients[train]) & set(patients[held])
    assert len(train) == pytest.approx(1500, abs=60 if stratify else 10)
    if stratify:
        assert labels[train].sum() / labels.sum() == pytest.approx(0.75, abs=0.04)


def test_each_side_gets_a_group_however_few_there_are(dataset):
    whole = dataset(IDS, 8, shuffle=False, workers=0)
    assert flat(whole.split(0.95, groups=IDS // 30)[1]) == IDS[30:].tolist()
    assert len(flat(whole.split(0.95, groups=IDS // 30, stratify=IDS % 2)[1])) == 30
    with pytest.warns(sf.FeedWarning, match="class 'dog' lies in one group"):
        whole.split(0.5, groups=IDS // 20, stratify=LABELS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stratify": LABELS[1:]}, "stratify must have a value for each.*60 samples, but has 59"),
        ({"groups": [1, 2]}, "groups must have a value for each"),
        ({"stratify": ["fox", *LABELS[1:]]}, "class 'fox' has only one"),
        ({"stratify": IDS / 7}, "into bins"),
        ({"stratify": "knid"}, r"needs one column 'knid'.*'kind'"),
        ({"stratify": True}, "needs one label"),
        ({"stratify": 3}, "a column's name"),
        ({"groups": np.zeros(60)}, "two groups or more"),
    ],
)
def test_bad_classes_and_groups_are_refused(dataset, options, message):
    with pytest.raises(sf.FeedError, match=message):
        dataset({"id": IDS, "kind": LABELS}, 4).split(0.8, **options)
