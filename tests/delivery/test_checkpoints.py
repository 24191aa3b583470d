"""Streams that have a state resume by it where that is exact, and are read again where not."""

import base64
import itertools
import json
import pickle
import random

import numpy as np
import pytest
from marks import linux, unwarned
from support import flat, library
from user_code import Resumable

import keras_sharedfeed as sf

pytestmark = unwarned


def values(batches):
    return [(batch["id"] if isinstance(batch, dict) else batch).tolist() for batch in batches]


def interrupted(data, steps):
    """Returns the state after so many steps, and the batches up to the end of the next pass."""
    batches = iter(data)
    list(itertools.islice(batches, steps))
    return json.loads(json.dumps(data.get_state())), values([*batches, *data])


def resumed(data, state):
    data.set_state(state)
    return values([*data, *data])


class Noisy(Resumable):
    def item(self, number):
        return number + random.random()


def test_no_item_is_read_again(dataset):
    state, rest = interrupted(dataset(Noisy(50), 8, workers=0), 4)
    assert resumed(dataset(source := Noisy(50), 8, workers=0), state) == rest
    assert source.reads == 18 + 50


class InADict:
    """It goes on from wherever it was left, and changes the state that it was given."""

    def __init__(self):
        self.state = {"epoch": 0, "place": 0}

    def __iter__(self):
        state = self.state
        while state["place"] < 20:
            state["place"] += 1
            yield 100 * state["epoch"] + state["place"]
        state.update(epoch=state["epoch"] + 1, place=0)

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_the_next_pass_goes_on_from_the_loaded_state(dataset):
    state, rest = interrupted(dataset(InADict(), 4, workers=0), 2)
    assert resumed(dataset(InADict(), 4, workers=0), state) == rest


class Buffered(Resumable):
    """Its state does not hold the items that wait in its buffer."""

    def __iter__(self):
        items = super().__iter__()
        while buffer := list(itertools.islice(items, 10)):
            yield from buffer


class Unsaveable(Resumable):
    def state_dict(self):
        return {"generator": random.Random(0)}


class Unloadable(Resumable):
    def load_state_dict(self, state):
        self.start = 9
        raise KeyError("at")


@pytest.mark.parametrize("kind", [Buffered, Unsaveable, Unloadable])
def test_a_stream_whose_state_is_not_exact_is_read_again(dataset, kind):
    state, rest = interrupted(dataset(kind(50), 8, workers=0), 2)
    with pytest.warns(sf.FeedWarning, match="read again"):
        assert resumed(dataset(kind(50), 8, workers=0), state) == rest


def test_a_state_runs_no_code_when_it_is_loaded(dataset, tmp_path):
    class Maker:
        def __reduce__(self):
            return (tmp_path / "made").touch, ()

    state, rest = interrupted(dataset(Resumable(50), 8, workers=0), 2)
    saved = json.loads(state["checkpoints"]["parts"][0][1])
    saved[0][0] = base64.b64encode(pickle.dumps(Maker())).decode()
    state["checkpoints"]["parts"][0][1] = json.dumps(saved)
    with pytest.warns(sf.FeedWarning, match="read again"):
        assert resumed(dataset(Resumable(50), 8, workers=0), state) == rest
    assert not (tmp_path / "made").exists()


def test_reading_ahead_keeps_a_reused_buffer_apart_and_an_error_in_its_place(dataset):
    class Reusing(Resumable):
        buffer = np.zeros(1)

        def item(self, number):
            self.buffer[0] = self.place + 0 // (10 - self.place)
            return self.buffer

    batches = iter(dataset(Reusing(50), 4, workers=0))
    assert flat(itertools.islice(batches, 2)) == [*range(1, 9)]
    with pytest.raises(sf.ProducerError, match=r"item 9 of the stream.*ZeroDivisionError"):
        next(batches)


def hugging_face(shards):
    rows = library("datasets").Dataset.from_dict({"id": range(61)})
    return rows.to_iterable_dataset(num_shards=shards)


def grain():
    source = library("grain").MapDataset.range(90).seed(1).shuffle()
    return source.filter(lambda number: number % 3).to_iter_dataset()


def stateful_loader():
    kind = library("torchdata.stateful_dataloader").StatefulDataLoader
    generator = library("torch").Generator().manual_seed(0)
    return kind(range(61), batch_size=8, shuffle=True, generator=generator)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: hugging_face(1), {"batch_size": 8, "workers": 0}),
        (lambda: hugging_face(3), {"batch_size": 8, "workers": 2, "executor": "threads"}),
        (grain, {"batch_size": 8, "workers": 0}),
        (stateful_loader, {"workers": 0}),
    ],
    ids=["Hugging Face", "Hugging Face in two parts", "Grain", "torchdata"],
)
def test_the_streams_of_libraries_resume_from_every_step_unread(dataset, make, options):
    for steps in range(1, 9):
        state, rest = interrupted(dataset(make(), **options), steps)
        assert resumed(dataset(make(), **options), state) == rest


def test_the_shuffle_buffer_of_hugging_face_loses_nothing(dataset):
    def make():
        source = hugging_face(4).shuffle(seed=0, buffer_size=10)
        return dataset(source, 8, workers=2, executor="threads")

    state, rest = interrupted(make(), 3)
    with pytest.warns(sf.FeedWarning, match="read again"):
        assert resumed(make(), state) == rest


@linux
def test_another_number_of_shards_resumes_in_producer_processes(dataset):
    state, rest = interrupted(dataset(Resumable(48), 8, workers=0), 3)
    with pytest.warns(sf.FeedWarning, match="Every worker reads this whole stream"):
        parts = [sf.shard(dataset(Resumable(48), 8), index=n, count=2) for n in range(2)]
    halves = [resumed(part, state) for part in parts]
    assert [first + second for first, second in zip(*halves, strict=True)] == rest
