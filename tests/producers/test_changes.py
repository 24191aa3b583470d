"""A change to the user's objects acts from the next epoch or call, as it does with `workers=0`."""

import importlib
import itertools
import os
import uuid

import keras
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from marks import everywhere, linux, unwarned
from models import assert_same_weights, linear
from support import flat, kill, producers, write_script
from user_code import Resize, Rows

import keras_sharedfeed as sf

pytestmark = unwarned


def changing(kind):
    """A transform that gives 1, and how to make it give 2."""
    resize, size = Resize(), 1

    def enclosing(sample):
        return size

    def rebind():
        nonlocal size
        size = 2

    return {
        "attribute": (resize, lambda: setattr(resize, "size", 2)),
        "list": (resize, lambda: resize.options["steps"].append(2)),
        "large array": (resize, lambda: resize.table[:4].fill(1)),
        "closure": (enclosing, rebind),
        "method": (resize.__call__, lambda: setattr(resize, "size", 2)),
    }[kind]


@everywhere
@pytest.mark.parametrize("kind", ["attribute", "list", "large array", "closure", "method"])
def test_a_changed_transform_acts_from_the_next_pass(dataset, kind, options):
    transform, change = changing(kind)
    data = dataset(range(4), 2, transform=transform, **options)
    assert flat(data) == [1] * 4
    before = producers()
    change()
    assert flat(data) == flat(data) == [2] * 4
    assert producers() == before


@everywhere
@pytest.mark.parametrize("column", [np.array, list, pd.Series], ids=["array", "list", "series"])
def test_a_few_labels_that_are_corrected_in_place_act(dataset, column, options):
    labels = column([0] * 300_000)
    data = dataset((labels,), 100_000, **options)
    for count, place in enumerate([777, 123_456, 299_999], 1):
        labels[place] = 1
        with data.replace() as anew:
            assert sum(flat(anew)) == sum(flat(data)) == count


@everywhere
@pytest.mark.parametrize("hold", [lambda rows: rows, lambda rows: (rows,)], ids=["list", "columns"])
def test_a_source_may_grow_and_shrink_between_passes(dataset, hold, options):
    rows = list(range(5))
    data = dataset(hold(rows), 2, **options)
    for length in (6, 9, 3):
        rows[:] = range(length)
        assert flat(data) == rows
    assert len(data) == 2


def test_a_split_of_a_source_that_has_shrunk_is_refused(dataset):
    rows = list(range(10))
    first, _ = dataset((rows,), 2, workers=0).split(0.5)
    del rows[5:]
    with pytest.raises(ValueError, match="shrunk from 10 to 5"):
        flat(first)


@everywhere
def test_a_sampler_is_asked_again_if_it_changes_after_it_was_asked_ahead(dataset, options):
    chosen = [0]
    data = dataset(range(9), sampler=lambda rng: [chosen], **options)
    for chosen[0] in range(3):
        assert flat(data) == chosen


@linux
def test_large_data_is_hashed_once_a_pass_and_small_changes_act_each_epoch(dataset):
    class Counted(list):
        shape, reductions = (1 << 30,), 0

        def __reduce_ex__(self, protocol):
            Counted.reductions += 1
            return list, ([],)

    Counted.__module__ = "numpy"  # A library's array tells its size by its shape.
    source = Rows([(np.ones(4, "f"), np.ones(1, "f"))] * 40)
    source.table, counts = Counted(), []
    note = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: counts.append(Counted.reductions))
    data = dataset(source, 2, workers=1)
    linear().fit(data, steps_per_epoch=4, epochs=10, callbacks=[note], verbose=0)
    assert np.diff(counts).tolist() == [0, 0, 0, 0, 1, 0, 0, 0, 0]


MODULE = """
    import functools, threading

    SIZE, _TABLE, LOCK, MISSING = 1, None, threading.Lock(), object()

    def helper(value, offset=0, flag=MISSING):
        assert flag is MISSING
        return value + offset

    def decorate(function):
        return functools.wraps(function)(lambda *args: function(*args))

    class Scale:
        factor = 1

        @property
        def extra(self):
            return 0  # extra

        @decorate
        def __call__(self, sample):
            global _TABLE
            with LOCK:
                _TABLE = _TABLE or [0]
            return helper(SIZE * self.factor) + self.extra  # call
"""


@pytest.fixture
def module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    return importlib.import_module(write_script(tmp_path, MODULE, f"m{uuid.uuid4().hex}.py").stem)


EDITS = {
    "a global": lambda module, n: setattr(module, "SIZE", n),
    "a class attribute": lambda module, n: setattr(module.Scale, "factor", n),
    "a function": lambda module, n: setattr(module, "helper", lambda value: n),
    "a method": lambda module, n: setattr(module.Scale, "__call__", lambda self, sample: n),
    "a default": lambda module, n: setattr(module.helper, "__defaults__", (n - 1, module.MISSING)),
}


@linux
@pytest.mark.parametrize("edit", EDITS)
def test_what_the_script_sets_in_its_own_module_reaches_the_producers(dataset, module, edit):
    data = dataset(range(4), 2, transform=module.Scale(), workers=1, executor="processes")
    for value in (2, 3):
        EDITS[edit](module, value)
        assert flat(data) == [value] * 4


@linux
@pytest.mark.parametrize("how", ["attribute", "getattr", "import"])
def test_a_setting_of_another_module_reaches_the_producers(dataset, module, how):
    scope = {"__name__": "__main__", "config": module}
    body = {
        "attribute": "return config.SIZE",
        "getattr": "return getattr(config, 'SI' + 'ze'.upper())",
        "import": f"from {module.__name__} import SIZE; return SIZE",
    }[how]
    exec(f"def transform(sample): {body}", scope)
    data = dataset(range(4), 2, transform=scope["transform"], workers=1, executor="processes")
    for module.SIZE in (2, 3):
        assert flat(data) == [module.SIZE] * 4


@linux
def test_producers_run_the_code_that_was_imported_and_not_an_edit_of_its_file(dataset, module):
    edited = MODULE.replace("  # call", " + 10").replace("  # extra", " + 100")
    edited = edited.replace("value + offset", "value + 1000").replace("= 1, None", "= 5, None")
    write_script(os.path.dirname(module.__file__), edited, os.path.basename(module.__file__))
    data = dataset(range(4), 2, transform=module.Scale(), capacity=1, executor="processes")
    assert flat(data) == [1] * 4
    kill(*producers())
    with pytest.warns(sf.FeedWarning, match="is replaced"):
        assert [flat(data) for _ in range(4)] == [[1] * 4] * 4


@linux
def test_a_change_to_the_environment_acts_from_the_next_pass(dataset, monkeypatch):
    data = dataset(range(4), 2, transform=lambda _: int(os.environ["SCALE"]), workers=1)
    for scale in (1, 2):
        monkeypatch.setenv("SCALE", str(scale))
        assert flat(data) == [scale] * 4
        assert len(producers()) == 1


@linux
def test_a_keras_layer_that_is_left_alone_does_not_restart_a_stream(dataset):
    layer = keras.layers.RandomFlip()

    def stream():
        yield os.getpid() + (layer is None)

    data = dataset(stream, 1)
    assert flat(data) == flat(data) != [os.getpid()]


@linux
def test_a_changed_stream_acts_from_the_next_pass_and_its_generator_runs_on(dataset):
    def passes(workers):
        rng, shift = np.random.default_rng(0), [0]
        data = dataset(lambda: iter(rng.integers(100, size=4) + shift[0]), 2, workers=workers)
        return [flat(data) for shift[0] in (0, 0, 1000, 2000)]

    assert passes("auto") == passes(0)


def fit_with_changes(source, change, **options):
    model = linear(run_eagerly=True)
    callback = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: change(epoch))
    with sf.SharedQueueDataset(source, 2, **options) as data:
        model.fit(data, steps_per_epoch=3, epochs=3, callbacks=[callback], verbose=0)
    return model


@linux
def test_a_stream_that_changes_in_the_middle_of_a_pass_goes_on_in_a_thread():
    def fit(workers):
        target = [0]

        def stream():
            for number in itertools.count():
                yield np.full(4, number / 20, "f"), np.array(target, "f")

        return fit_with_changes(stream, lambda epoch: target.__setitem__(0, epoch), workers=workers)

    with pytest.warns(sf.FeedWarning) as told:
        changed = fit("auto")
    assert sum("changed in the middle of a pass" in str(one.message) for one in told) == 1
    assert_same_weights(changed, fit(0))


@linux
def test_a_source_that_is_sent_each_epoch_needs_no_new_place_in_shared_memory(dataset):
    source = Rows([0])
    data = dataset(source, 1, workers=1, capacity=2)
    for source.rows[0] in range(80):
        assert flat(data) == source.rows
    files = (f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd"))
    sizes = [os.stat(path).st_size for path in files if "memfd:" in os.path.realpath(path)]
    assert max(sizes) < 40 << 38  # Each place is 2**38 bytes from the next.


class World:
    """Every kind of thing that a user may change, each of which shows in the batches."""

    def __init__(self, module):
        self.module, self.resize, self.offset = module, Resize(), [0]
        self.rows, self.labels = list(range(7)), np.zeros(400_000, "f")
        module.SIZE = module.Scale.factor = 1
        scale, resize, offset, labels = module.Scale(), self.resize, self.offset, self.labels

        def transform(row):
            x = [row, resize(row), scale(row), offset[0]]
            return np.array(x, "f") / 20, labels[row : row + 1]

        self.transform = transform

    def change(self, kind, value):
        {
            "nothing": lambda: None,
            "attribute": lambda: setattr(self.resize, "size", value),
            "closure": lambda: self.offset.__setitem__(0, value),
            "global": lambda: setattr(self.module, "SIZE", value),
            "class": lambda: setattr(self.module.Scale, "factor", value),
            "row": lambda: self.rows.__setitem__(value, 9),
            "growth": lambda: self.rows.append(value),
            "label": lambda: self.labels.__setitem__(value, 1 + self.labels[value]),
        }[kind]()


KINDS = "nothing", "attribute", "closure", "global", "class", "row", "growth", "label"
CHANGES = st.lists(st.tuples(st.sampled_from(KINDS), st.integers(0, 6)), min_size=2, max_size=2)


@linux
@settings(max_examples=12)
@given(st.lists(st.tuples(st.sampled_from(["fit", "evaluate", "iter"]), CHANGES), min_size=2))
def test_random_changes_give_what_they_give_with_no_workers(module, calls):
    def run(workers):
        world, model, results = World(module), linear(run_eagerly=True), []
        options = {"transform": world.transform, "seed": 1, "workers": workers}
        with sf.SharedQueueDataset(world.rows, 3, **options) as data:
            for call, changes in calls[:4]:
                pending = iter(changes)
                change = lambda *_, pending=pending: world.change(*next(pending))  # noqa: E731
                if call == "fit":
                    callback = keras.callbacks.LambdaCallback(on_epoch_begin=change)
                    results += model.fit(data, epochs=2, callbacks=[callback], verbose=0).history[
                        "loss"
                    ]
                    continue
                change()
                results.append(
                    model.evaluate(data, verbose=0) if call == "evaluate" else str([*data])
                )
            assert bool(producers()) == bool(workers)
        return results

    assert run("auto") == run(0)
