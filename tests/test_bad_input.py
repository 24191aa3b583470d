"""Each mistake gets an error that names the cause and the remedy."""

import threading

import numpy as np
import pytest
from marks import linux

import keras_sharedfeed as sf

pytestmark = pytest.mark.quick

X = np.zeros((10, 3))
LOCK = threading.Lock()
PROCESSES = {"executor": "processes"}


def numbers():
    yield 1


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ([], {}, "is empty"),
        ((X[:0], []), {}, "is empty"),
        ((X, X[:9]), {}, r"\[0\] has 10, \[1\] has 9"),
        ((X, 3), {}, r"field \[1\] is 3"),
        (np.ma.masked_array(X), {}, "filled"),
        ("data.csv", {}, "read_csv"),
        ({1, 2}, {}, "lambda: iter"),
        (numbers(), {}, "only once.*`numbers` without calling it"),
        (lambda path: [], {}, "functools.partial"),
        pytest.param(
            [LOCK], PROCESSES, 'source must be picklable.*executor="threads"', marks=linux
        ),
        pytest.param(
            X,
            {"transform": lambda x, lock=LOCK: x, **PROCESSES},
            "transform must be picklable",
            marks=linux,
        ),
        (X, {"executor": "thread"}, "'processes' or 'threads'"),
        (X, {"batch_size": 0}, "batch_size=0"),
        (X, {"batch_size": 2.5}, "whole number"),
        (X, {"batch_size": True}, "whole number"),
        ((X, X[:, 0]), {"batch_size": None}, "Pass a batch_size"),
        (X, {"batch_size": 11, "drop_remainder": True}, "leaves no batch"),
        (X, {"max_bytes": 40}, "48 bytes and max_bytes is 40 bytes"),
        (X, {"workers": -1}, "workers=-1"),
        (X, {"capacity": 0}, "capacity=0"),
        (X, {"timeout": float("nan")}, "timeout=nan"),
        (X, {"on_error": "ignore"}, "'raise' or 'skip'"),
        (X, {"transform": lambda x, y: x}, "`x, y = sample`"),
        (X, {"pad_to_multiple": 8}, "needs a pad_value"),
        (X, {"max_age": 1}, "for streams"),
        (X, {"shuffle_buffer": 5}, "for streams"),
        (X, {"sampler": [[0]]}, "lambda rng"),
        (X, {"collate": "pad"}, "collate must be a function"),
        (X, {"collate": np.stack, "pad_value": 0}, "Drop pad_value"),
        (X, {"collate": np.stack, "batch_size": None}, "Pass a batch_size"),
        (X, {"name": 5}, "name must be text"),
        (numbers, {"shuffle": True}, "shuffle_buffer"),
        (numbers, {"sampler": lambda rng: [[0]]}, "indexed source"),
    ],
)
def test_refused_at_construction(source, options, message):
    with pytest.raises(sf.FeedError, match=message) as caught:
        sf.SharedQueueDataset(source, **{"batch_size": 2, **options})
    assert isinstance(caught.value, ValueError | TypeError)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        ([1, 2.5], {}, "float64 in sample 1 and int64 in sample 0"),
        (["a", b"b"], {}, "bytes in sample 1 and str in sample 0"),
        ([X[0], X[0].astype("f4")], {}, "agree in dtype.*Cast"),
        ([X[0], X[0, :1]], {}, r"\(1,\) in sample 1.*pad_value"),
        ([(1, 2), (1, 2, 3)], {}, r"sample 1 is \(\*, \*, \*\)"),
        ([{"a": 1}, {"b": 1}], {}, "one structure"),
        ([1, 2, 3.5], {}, "from batch to batch.*float64"),
        ([1, 2, (3, 4)], {}, "one structure"),
        ([object(), 1], {}, "numbers, text"),
        ([[1, "a"]], {}, "numbers, text"),
        ([1, 2], {"transform": lambda sample: None}, "Return the sample"),
        ([[1], [1, 2]], {"pad_value": 0.5}, "pad_value is 0.5"),
        ([np.ones(n, "uint8") for n in (1, 2)], {"pad_value": -1}, "uint8.*-1"),
        ([([1], 1), ([1, 2], 2)], {"pad_value": (0, 0, 0)}, "samples' structure"),
        ([X, X], {"max_bytes": 100}, "Raise max_bytes"),
        ([1, 2], {"sampler": lambda rng: [[0, 2]]}, r"range\(2\).*Received: 2"),
        ([1, 2], {"sampler": lambda rng: [0, 1]}, "each a non-empty list"),
        ([1, 2], {"collate": lambda samples: None}, "collate must return the batch"),
        ([1, 2], {"batch_size": None}, "pass batch_size"),
    ],
)
def test_refused_when_read(dataset, samples, options, message, workers):
    with pytest.raises(sf.FeedError, match=message):
        list(dataset(samples, **{"batch_size": 2, "workers": workers, **options}))


@pytest.mark.parametrize("fraction", [0, 1, 0.01, 80, "half"])
def test_a_split_must_leave_samples_on_both_sides(dataset, fraction):
    with pytest.raises(sf.FeedError, match="between 0 and 1"):
        dataset(X, 2).split(fraction)


def test_a_closed_dataset_says_so(dataset):
    data = dataset(X, 2, workers=1)
    batches = iter(data)
    next(batches)
    data.close()
    for use in (lambda: next(batches), lambda: list(data)):
        with pytest.raises(sf.FeedError, match="closed"):
            use()
