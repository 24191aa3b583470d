"""Small machines, long runs, and generators that travel inside a transform."""

import gc
import random
import threading

import numpy as np
import psutil
import pytest
from support import producers, run_script

import keras_sharedfeed as sf


def test_keeping_every_batch_works_under_a_descriptor_limit_and_outside_dev_shm(tmp_path):
    script = """
        import resource
        import numpy as np, psutil
        import keras_sharedfeed as sf

        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        data = sf.SharedQueueDataset(
            range(3000), 1, transform=lambda i: np.full(10_000, i), workers=4, max_bytes=10**6
        )
        kept = list(data)
        assert all((batch == i).all() for i, batch in enumerate(kept))
        maps = psutil.Process().memory_maps()
        assert not [m for m in maps if m.path.startswith("/dev/shm")]
        print(sum(m.rss for m in maps if "memfd" in m.path))
    """
    assert 0 < int(run_script(tmp_path, script)) < 4e6  # of the 240 MB that are kept


def test_running_out_of_memory_is_an_error_with_the_sizes(dataset):
    huge = lambda i: np.broadcast_to(np.float32(0), (10**13,))  # noqa: E731
    with pytest.raises(
        sf.FeedError, match=r"needs 40,000,\d+.\d MB, and [\d,.]+ MB is free"
    ) as caught:
        list(dataset([0], 1, transform=huge, workers=1))
    assert isinstance(caught.value, MemoryError)


def footprint():
    """It may fall during a test, as what earlier tests left is collected. It must not rise."""
    gc.collect()
    me, family = psutil.Process(), producers()
    counts = me.num_fds(), threading.active_count(), len(family), sum(p.num_fds() for p in family)
    shared = sum(m.rss for m in me.memory_maps() if "memfd" in m.path)
    return np.array(counts), shared + sum(process.memory_info().rss for process in family)


def test_two_hundred_epochs_level_off(dataset):
    data = dataset(np.zeros((64, 10_000)), 8, transform=lambda row: row + 1, workers=2, capacity=6)
    for epoch in range(200):
        for number, _ in enumerate(data):
            if number == 3 and epoch % 3 == 0:
                break
        if epoch == 50:
            counts, memory = footprint()
    assert (footprint()[0] <= counts).all()
    assert footprint()[1] < memory + 15e6  # a leak of one batch an epoch would be 100 MB


def test_fifty_open_and_close_cycles_leave_nothing():
    def cycle(number):
        source = np.zeros((8, 10_000)) if number % 2 else lambda: iter(range(8))
        with sf.SharedQueueDataset(source, 2, workers=1) as data:
            next(iter(data))

    cycle(0)
    counts, memory = footprint()
    for number in range(50):
        cycle(number)
    assert (footprint()[0] <= counts).all()
    assert footprint()[1] <= memory


class Augmenter:
    def __init__(self):
        self.parts = [{"numpy": np.random.default_rng(0)}, np.random.RandomState(0)]
        self.python = random.Random(0)

    def __call__(self, sample):
        return self.parts[0]["numpy"].random(), self.parts[1].rand(), self.python.random()


AT_THE_TOP_OF_A_MODULE = Augmenter()


def augment_with_a_global(sample):
    return AT_THE_TOP_OF_A_MODULE(sample)


def draws(data):
    return np.concatenate([np.ravel(batch) for _ in range(2) for batch in data])


@pytest.mark.parametrize("transform", [Augmenter(), augment_with_a_global], ids=["held", "global"])
def test_a_generator_inside_a_transform_never_repeats_and_does_not_depend_on_workers(
    dataset, transform
):
    several, inline = (draws(dataset(range(24), 2, transform=transform, workers=n)) for n in (3, 0))
    assert len(np.unique(several)) == 24 * 2 * 3
    np.testing.assert_array_equal(several, inline)


def test_a_keras_random_layer_is_reseeded_too(dataset):
    import keras

    noise = keras.layers.GaussianNoise(1.0, seed=1)
    noise.build((2,))
    options = {"transform": lambda row: noise(row, training=True)}
    several, inline = (draws(dataset(np.zeros((8, 2)), 1, workers=n, **options)) for n in (2, 0))
    assert len(np.unique(several)) == 32
    np.testing.assert_array_equal(several, inline)
