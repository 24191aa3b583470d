"""Seeded property tests of the order, the batch layout and resuming."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support import flat, ids

import keras_sharedfeed as sf


@pytest.mark.quick
@given(
    length=st.integers(1, 200) | st.integers(16_000, 70_000),
    size=st.integers(20, 5000),
    seed=st.integers(0, 2**70),
)
def test_a_shuffled_pass_is_a_permutation(length, size, seed):
    batches = ids(
        sf.SharedQueueDataset(np.arange(length), size, shuffle=True, seed=seed, workers=0)
    )
    assert sorted(sample for batch in batches for sample in batch) == list(range(length))
    assert all(len(batch) == size for batch in batches[:-1])


@pytest.mark.quick
def test_every_sample_is_as_likely_in_every_place():
    data = sf.SharedQueueDataset(np.arange(5), 5, shuffle=True, workers=0)
    orders = np.array([flat(data) for _ in range(2000)])
    counts = np.array([np.bincount(place) for place in orders.T])
    assert abs(counts - 400).max() < 70  # four standard deviations
    assert len(np.unique(orders, axis=0)) == 120


numbers = arrays.boolean_dtypes() | arrays.integer_dtypes() | arrays.floating_dtypes()
columns = arrays.array_shapes(min_dims=0, min_side=0, max_side=3).flatmap(
    lambda shape: arrays.arrays(numbers | arrays.complex_number_dtypes(), (5, *shape))
) | st.lists(st.text(), min_size=5, max_size=5).map(lambda text: np.array(text, object))
tables = st.recursive(
    columns,
    lambda parts: (
        st.lists(parts, min_size=1, max_size=3).map(tuple)
        | st.dictionaries(st.text(max_size=2), parts, min_size=1, max_size=3)
    ),
    max_leaves=5,
)


def assert_rows_equal(batch, table, rows):
    assert type(batch) is type(table)
    if isinstance(table, np.ndarray):
        np.testing.assert_array_equal(batch, table[rows])
        assert batch.dtype == table.dtype.newbyteorder("=")
        assert table.dtype == object or not batch.size or batch.ctypes.data % 64 == 0
    else:
        assert len(batch) == len(table)
        for key in table if isinstance(table, dict) else range(len(table)):
            assert_rows_equal(batch[key], table[key], rows)


@settings(max_examples=25)
@given(table=tables, by_sample=st.booleans())
def test_any_structure_comes_through_shared_memory_unchanged_and_aligned(table, by_sample):
    transform = (lambda sample: sample) if by_sample else None
    with sf.SharedQueueDataset(table, 3, transform=transform, workers=1) as data:
        first, second = data
    assert_rows_equal(first, table, slice(0, 3))
    assert_rows_equal(second, table, slice(3, 5))
