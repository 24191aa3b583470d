"""A large cached sample is read only where it is touched, and is its reader's own all the same."""

import sys
import tracemalloc

import numpy as np
import pytest
from marks import linux, unwarned
from support import flat, library

import keras_sharedfeed as sf

pytestmark = [linux, unwarned]
SIZE = 3_000_000  # So many floats take 12 MB.


def volume(number):
    return np.full(SIZE, number, "float32")


@pytest.mark.parametrize("has_torch", [False, True])
def test_a_patch_of_a_cached_volume_copies_no_volume(dataset, monkeypatch, has_torch):
    library("torch")
    if not has_torch:
        monkeypatch.delitem(sys.modules, "torch")
    volumes = sf.cache(range(2), volume)
    data = dataset(volumes, 2, transform=lambda volume: volume[5:7], workers=0)
    assert flat(data) == [0, 0, 1, 1]
    tracemalloc.start()
    try:
        assert flat(data) == [0, 0, 1, 1] and volumes[1][9] == 1
        assert tracemalloc.get_traced_memory()[1] < SIZE
    finally:
        tracemalloc.stop()


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("through", ["numpy", "torch"])
def test_work_in_place_does_not_reach_a_cached_volume(dataset, through):
    view = np.asarray if through == "numpy" else library("torch").from_numpy

    def transform(volume):
        part = view(volume)[:2]
        part += 10
        return np.asarray(part)

    volumes = sf.cache(range(2), volume)
    data = dataset(volumes, 2, transform=transform, workers=0)
    assert [flat(data) for _ in range(3)] == [[10, 10, 11, 11]] * 3
    volumes[1][:] = 7
    assert volumes[1].min() == volumes[1].max() == 1


def test_a_volume_that_is_held_outlasts_the_emptying_of_its_cache():
    volumes = sf.cache(range(2), volume)
    volumes[0]
    held, store = volumes[0], volumes._current().store
    store.drop()
    assert volumes[1][0] == 1 and store.get(1) is not None and store.get(0) is None
    assert held.max() == 0
