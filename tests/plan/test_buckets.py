"""`dataset.bucket`."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from marks import unwarned
from support import flat, ids, library

import keras_sharedfeed as sf

pytestmark = unwarned

IDS = np.arange(1000)
LENGTHS = np.random.default_rng(0).lognormal(3, 0.8, 1000).astype(int) + 1
TEXTS = [np.ones(length, "int32") for length in LENGTHS]


@pytest.fixture
def whole(dataset):
    return dataset((IDS, {"tokens": TEXTS}), 16, shuffle=True, pad_value=0, workers=0)


def padding(data):
    batches = [fields["tokens"] for _, fields in data]
    return 1 - sum(map(np.sum, batches)) / sum(map(np.size, batches))


def test_little_is_padded_and_each_pass_has_other_batches(whole):
    data = whole.bucket("tokens")
    first, second = ids(data), ids(data)
    assert len(data) == len(first) == len(whole)
    assert sorted(np.concatenate(first)) == IDS.tolist()
    assert len({*map(frozenset, first)} & {*map(frozenset, second)}) < len(first) / 10
    assert abs(np.corrcoef([LENGTHS[batch].max() for batch in first], range(63))[0, 1]) < 0.4
    assert padding(data) < 0.15 < 0.5 < padding(whole)


@given(
    st.lists(st.integers(0, 64), min_size=1, max_size=300),
    st.integers(64, 500),
    st.sampled_from([1, 8]),
)
def test_a_padded_batch_stays_within_max_tokens(lengths, most, multiple):
    source = np.arange(len(lengths)), [[1] * length for length in lengths]
    options = {"shuffle": True, "pad_value": 0, "pad_to_multiple": multiple, "workers": 0}
    data = sf.SharedQueueDataset(source, 2, **options).bucket(lengths, max_tokens=most)
    count, batches = len(data), list(data)
    assert count == len(batches)
    assert sorted(flat(batches)) == [*range(len(lengths))]
    assert max(tokens.size for _, tokens in batches) <= most


def test_max_tokens_fills_the_batches_of_short_samples_too(whole):
    assert len(whole.bucket("tokens", max_tokens=1024)) < 1.25 * LENGTHS.sum() / 1024


def test_the_lengths_may_come_in_any_form(dataset, tmp_path):
    pa, pq = library("pyarrow"), library("pyarrow.parquet")
    columns = {"id": IDS, "tokens": TEXTS, "seconds": LENGTHS.astype(float)}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    sources = [
        columns,
        [{name: column[n] for name, column in columns.items()} for n in IDS],
        library("datasets").Dataset.from_dict(columns),
        sf.read_parquet(tmp_path / "a.parquet"),
        sf.cache({**columns, "tokens": IDS}, lambda row: row | {"tokens": TEXTS[row["id"]]}),
    ]
    ways = LENGTHS, "tokens", "seconds", lambda row: len(row["tokens"])
    orders = {
        tuple(n for batch in part.bucket(by) for n in batch["id"].tolist())
        for source in sources
        for part in [dataset(source, 8, pad_value=0, workers=0).subset(slice(100, 160))]
        for by in ways
    }
    assert len(orders) == 1
    assert LENGTHS[orders.pop()[0]] > LENGTHS[100:160].max() / 1.1


def test_drop_remainder_does_not_always_drop_the_same_lengths(whole):
    data = whole.replace(drop_remainder=True).bucket(LENGTHS)
    assert {*map(len, ids(data))} == {16}
    assert {*flat(data), *flat(data), *flat(data)} == {*IDS}


def test_it_composes_with_a_split_a_balance_and_shards_in_any_order(whole):
    labels = IDS % 10 == 0
    ways = [
        whole.split(0.8, stratify=labels)[0].balance(labels).bucket(LENGTHS, max_tokens=999),
        whole.bucket("tokens", max_tokens=999).balance(labels).split(0.8, stratify=labels)[0],
    ]
    for data in ways:
        parts = [sf.shard(data, index=index, count=3) for index in range(3)]
        own = flat(data)
        assert {*own} <= {*whole.split(0.8, stratify=labels)[0].indices}
        assert (len(own), labels[own].sum()) == (800, 400)
        assert padding(data) < 0.15
        assert Counter(n for part in parts for n in flat(part)) == Counter(own)


def test_an_unreadable_sample_is_named_or_skipped(dataset):
    def length(number):
        return 10 // (number - 3) ** 2

    with pytest.raises(sf.ProducerError, match="sample 3, which bucket has to read: ZeroDiv"):
        dataset(range(8), 2, workers=1).bucket(length)
    data = dataset(range(8), 2, transform=length, on_error="skip", workers=0).bucket(length)
    with pytest.warns(sf.FeedWarning, match="Skipped.*sample 3"):
        assert sorted(flat(data)) == [0, 0, 1, 1, 2, 2, 10, 10][1:]


@pytest.mark.backends("tensorflow", "jax", "torch")
def test_fit_takes_every_batch_and_predict_keeps_the_order(whole):
    import keras

    tokens = keras.Input((None,))
    count = keras.ops.sum(tokens, axis=1, keepdims=True)
    model = keras.Model(tokens, keras.layers.Dense(1, kernel_initializer="ones")(count))
    model.compile(keras.optimizers.SGD(0.0), "mse", run_eagerly=True)
    data = whole.subset(slice(40)).balance(IDS % 4 == 0).bucket("tokens", max_tokens=300)
    data = data.replace(transform=lambda sample: (sample[1]["tokens"], 0.0))
    model.fit(data, epochs=2, verbose=0)
    assert data.stats().samples == 80
    assert model.predict(data, verbose=0).ravel().tolist() == LENGTHS[:40].tolist()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: d.bucket("tokens", max_tokens=99), f"sample {LENGTHS.argmax()} has the length"),
        (
            lambda d: d.bucket(IDS % 9, max_tokens=8).replace(pad_to_multiple=16),
            "max_tokens=8.*a multiple of 16",
        ),
        (lambda d: d.bucket(IDS - 1), "that of sample 0 is -1"),
        (lambda d: d.bucket(TEXTS), "A length must be a number"),
        (lambda d: d.bucket(lambda sample: None), "that of sample 0 is None"),
        (lambda d: d.bucket("text"), "needs one column 'text'"),
        (lambda d: d.bucket(True), "a value for each sample, a function"),
        (lambda d: d.bucket(LENGTHS, max_tokens=0), "max_tokens must be"),
        (lambda d: d.bucket(LENGTHS, max_tokens=999).replace(batch_size=2), "place of batch_size"),
        (lambda d: d.replace(drop_remainder=True).bucket(LENGTHS, max_tokens=999), "no remainder"),
        (lambda _: sf.SharedQueueDataset(IDS.__iter__, 2).bucket(len), "bucket needs.*a stream"),
    ],
)
def test_an_error_names_its_cause(whole, call, message):
    with pytest.raises(sf.FeedError, match=message):
        call(whole)
