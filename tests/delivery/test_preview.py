"""`repr(dataset)`, and what `peek` leaves alone. The conformance test peeks into each source."""

import numpy as np
import pytest
from marks import linux, unwarned
from support import filled_queue, flat, producers

import keras_sharedfeed as sf

pytestmark = unwarned
X, Y = np.zeros((1000, 4), "float32"), np.arange(1000) % 2


def test_peek_settles_no_seed_and_draws_no_number(dataset):
    def run(peeks):
        np.random.seed(1)
        data = dataset(np.arange(20), 4, shuffle=True, seed=None, workers=0)
        seen = [data.peek().tolist() for _ in range(peeks)]
        return seen, (flat(data), np.random.random(), data.stats().samples)

    (first, second), result = run(2)
    assert result == run(0)[1]
    assert first == second == result[0][:4]


def test_peek_leaves_no_producer_running(dataset):
    before = producers()
    assert dataset((X, Y), 8).peek()[0].shape == (8, 4)
    assert {*producers()} <= {*before}


@linux
def test_peek_moves_no_cursor(dataset):
    calls = []

    def counting(_):
        calls.append(1)
        return len(calls)

    assert dataset(Y, 2, transform=counting).peek().tolist() == [1, 2]
    assert not calls


def test_peek_refuses_to_lose_the_batches_of_an_interleaved_queue(dataset):
    with filled_queue([Y]) as queue:
        data = dataset(sf.interleave([queue]))
        with pytest.raises(ValueError, match="would be lost"):
            data.peek()
        assert flat(data) == Y.tolist()


def test_repr_shows_length_fields_and_shapes(dataset):
    data = dataset(({"x": X}, Y), 64, workers=0)
    assert repr(data) == (
        "<SharedQueueDataset: 1,000 samples in 16 batches of 64; "
        "first sample: ({'x': float32 (4,)}, int64 ())>"
    )
    part = sf.shard(data.balance().bucket(Y + 1, max_tokens=8), index=1, count=2)
    assert "in batches of 8 tokens, balanced, bucketed, shard 1 of 2;" in repr(part)
    next(iter(data))
    assert repr(data).endswith("first batch: ({'x': float32 (64, 4)}, int64 (64,))>")


def test_repr_runs_none_of_the_users_code(dataset):
    calls = []
    data = dataset(lambda: calls.append(1) or iter(X), 2, workers=0)
    assert repr(data) == "<SharedQueueDataset: a stream in batches of 2; peek() shows its fields>"
    changed = dataset(X, 2, transform=lambda row: calls.append(1) or row[:3], workers=0)
    assert repr(changed).endswith("first sample before any transform: float32 (4,)>")
    assert not calls
    changed.peek()
    assert repr(changed).endswith("first batch: float32 (2, 3)>")
