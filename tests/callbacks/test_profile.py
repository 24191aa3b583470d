"""`sf.profile` reads any input with no model, and names its slow lines."""

import time

import keras
import numpy as np
import pytest
from marks import everywhere, linux
from support import flat, library, run_script

import keras_sharedfeed as sf


def loader():
    """Producers get a local function by value, and so need not import this module and Keras."""

    def load(index):
        time.sleep(0.02)
        return np.full(2, index)

    return load


load = loader()


class Samples:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return load(index)


def generator():
    yield from map(load, range(8))


def py_dataset():
    return type("Batches", (Samples, keras.utils.PyDataset), {})()


def data_loader(**options):
    return library("torch").utils.data.DataLoader(Samples(), 1, **options)


def from_generator():
    tf = library("tensorflow")
    return tf.data.Dataset.from_generator(generator, output_signature=tf.TensorSpec([2], tf.int64))


INPUTS = {
    "an indexed source": Samples,
    "a generator function": lambda: generator,
    "a generator": generator,
    "a map": lambda: map(load, range(99)),
    "a PyDataset": py_dataset,
    "a DataLoader": data_loader,
    "Grain": lambda: library("grain").MapDataset.range(8).map(load),
    "tf.data": from_generator,
}


def assert_blames_the_sleep(found):
    spot = found.hot_spots[0]
    assert spot.where == f"test_profile.py:{load.__code__.co_firstlineno + 1}"
    assert spot.what == "time.sleep(0.02)" and spot.share > 0.5
    assert spot.where in str(found) and spot.what in str(found)


@pytest.mark.parametrize("kind", INPUTS)
def test_any_input_gives_its_rate_and_its_line(kind):
    found = sf.profile(INPUTS[kind](), 0.6)
    assert_blames_the_sleep(found)
    assert 0 < found.rate < (55 if kind != "Grain" else 500)
    assert (found.input_wait, found.estimated_gain) == (None, None)


@everywhere
def test_a_dataset_of_ours_is_profiled_in_its_producers_and_keeps_its_place(dataset, options):
    data, twin = (dataset(range(12), 2, transform=load, shuffle=True, **options) for _ in range(2))
    state = data.get_state()
    assert_blames_the_sleep(sf.profile(data, 0.6))
    assert data.get_state() == state and flat(data) == flat(twin)


@linux
def test_a_loader_with_workers_says_what_to_profile_in_its_place():
    found = sf.profile(data_loader(num_workers=1, multiprocessing_context="fork"), 0.4)
    assert "sf.profile(loader.dataset)" in found.evidence and not found.hot_spots


def test_arrays_and_a_single_item_have_no_line_to_blame():
    assert not sf.profile((np.zeros((9, 2)), np.zeros(9)), 0.1).hot_spots
    found = sf.profile(iter([1]))
    assert "one item" in found.evidence and found.rate is None


@pytest.mark.parametrize(
    ("data", "seconds", "message"),
    [
        (iter(()), 1, "is empty"),
        (lambda: iter(()), 1, "is empty"),
        (5, 1, "Received.*int"),
        *(([1], seconds, "seconds") for seconds in (0, -1, None, float("inf"), "5")),
    ],
)
def test_bad_input_is_refused(data, seconds, message):
    with pytest.raises(sf.FeedError, match=message):
        sf.profile(data, seconds)


def test_an_error_of_the_input_is_the_users_own():
    class Broken(Samples):
        def __getitem__(self, index):
            return 1 / (3 - index)

    with pytest.raises(ZeroDivisionError):
        sf.profile(Broken())


def test_it_imports_no_framework_and_names_a_notebooks_cell(tmp_path):
    printed = run_script(tmp_path, "callbacks/notebook.py")
    assert printed.splitlines()[-2:] == ["Cell In[2]:3 time.sleep(0.01)"] * 2
