"""What every kind of source must do. A new kind adds one function to `KINDS`.

Each source holds the ids 0 to 13 in the first field of its samples.
"""

import contextlib
import functools
import json
import sys

import numpy as np
import pytest
from support import filled_queue, library
from user_code import DictRows, Restarting, Resumable, first_field, with_draw

import keras_sharedfeed as sf

pytestmark = [
    pytest.mark.quick,
    pytest.mark.filterwarnings(
        "error::keras_sharedfeed.errors.FeedWarning",
        "ignore:Resuming a stream",
        "ignore:Every worker reads this whole stream",
    ),
]

IDS = np.arange(14)
SHUFFLED, BUFFERED = {"batch_size": 4, "shuffle": True}, {"shuffle_buffer": 3}
PASSES = 2


def written(path, text):
    path.write_text(text)
    return path


def memory_map(folder):
    np.save(folder / "ids.npy", IDS)
    return np.load(folder / "ids.npy", "r")


def shards(folder, format):
    paths = sf.write_shards({"id": IDS}, folder / "shards", 3, format=format)
    return {"parquet": sf.read_parquet, "tfrecord": sf.read_tfrecord}[format](paths)


def images(folder):
    from PIL import Image

    for number in IDS:
        Image.new("L", (1, 1), int(number)).save(folder / f"{number:02}.png")
    return sf.read_images(folder, labels=None, color_mode="grayscale")


def py_dataset(folder):
    """It shuffles between epochs, so each use needs a new one."""
    import keras

    class Shuffling(keras.utils.PyDataset):
        num_batches, order = 7, IDS

        def __getitem__(self, index):
            return self.order[2 * index : 2 * index + 2]

        def on_epoch_end(self):
            self.order = np.random.permutation(self.order)

    return Shuffling


def tf_data(folder):
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices(IDS).batch(4)


def drawing(folder):
    """It holds a generator that runs on from pass to pass, so each use needs a new one."""

    class Drawing:
        def __init__(self):
            self.rng = np.random.default_rng(1)

        def __call__(self):
            yield from self.rng.permutation(14)

    return Drawing


# From a folder to the source, or to its class; and the dataset's arguments.
KINDS = {
    "arrays": (lambda _: (IDS, IDS % 2), SHUFFLED),
    "memory map": (memory_map, SHUFFLED),
    "list": (lambda _: [{"id": number} for number in range(14)], SHUFFLED),
    "indexed object": (lambda _: DictRows(IDS), SHUFFLED),
    "list of batches": (lambda _: np.split(IDS, 7), {"shuffle": True}),
    "data frame": (lambda _: library("pandas").DataFrame({"id": IDS}), SHUFFLED),
    "Hugging Face": (lambda _: library("datasets").Dataset.from_dict({"id": IDS}), SHUFFLED),
    "sampler": (lambda _: IDS, {"sampler": lambda rng: np.array_split(rng.permutation(14), 4)}),
    "CSV": (
        lambda to: sf.read_csv(written(to / "a.csv", "\n".join(map(str, ["id", *IDS])))),
        SHUFFLED,
    ),
    "JSON Lines": (
        lambda to: sf.read_jsonl(written(to / "a.jsonl", "".join(f'{{"id": {n}}}\n' for n in IDS))),
        SHUFFLED,
    ),
    "Parquet": (functools.partial(shards, format="parquet"), SHUFFLED),
    "TFRecord": (functools.partial(shards, format="tfrecord"), SHUFFLED),
    "images": (images, SHUFFLED),
    "cache": (lambda _: sf.cache(DictRows(IDS)), SHUFFLED),
    "PyDataset with hooks": (py_dataset, {}),
    "generator": (lambda _: lambda rng: iter(rng.permutation(14)), SHUFFLED | BUFFERED),
    "generator with a state": (drawing, {"batch_size": 4}),
    "generator in shards": (
        lambda _: lambda shard: iter(range(shard.index, 14, shard.count)),
        {"batch_size": 4, "workers": 1},
    ),
    "iterable": (lambda _: Restarting(IDS), SHUFFLED | BUFFERED),
    "iterable with a state": (lambda _: functools.partial(Resumable, 14), {"batch_size": 4}),
    "interleave": (lambda _: sf.interleave([IDS[:5], IDS[5:]]), SHUFFLED),
    "interleave with a stream": (
        lambda _: sf.interleave([IDS[:5], lambda: iter(IDS[5:])], [1, 2]),
        {"batch_size": 4},
    ),
    "balance": (lambda _: (IDS, IDS % 2), SHUFFLED),
    "bucket": (lambda _: IDS, SHUFFLED),
    "bucket by max_tokens": (lambda _: IDS, SHUFFLED),
    "pack": (lambda _: sf.pack(np.split(IDS, [3, 4, 9]), 2), SHUFFLED | {"batch_size": 3}),
    "tf.data": (tf_data, {}),
    "SharedQueue": (lambda _: None, {}),
}
# What is then made of the dataset.
DERIVED = {
    "balance": lambda data: data.balance(),
    "bucket": lambda data: data.bucket(IDS // 5),
    "bucket by max_tokens": lambda data: data.bucket(IDS // 5 + 1, max_tokens=9),
}
# A SharedQueue is read once and by the trainer, so it has no executor and no position.
REPEATABLE = [kind for kind in KINDS if kind != "SharedQueue"]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return functools.cache(lambda kind: KINDS[kind][0](tmp_path_factory.mktemp("source")))


@pytest.fixture
def make(kind, sources, dataset):
    """Makes a dataset of the test's kind. It has no producers, unless it is given an executor."""
    queue = functools.cache(lambda: filled_queue(np.split(IDS, 7)))

    def make(**where):
        source = queue() if kind == "SharedQueue" else sources(kind)
        options = KINDS[kind][1] | (where if "executor" in where else where | {"workers": 0})
        data = dataset(
            source() if isinstance(source, type | functools.partial) else source, **options
        )
        return stack.enter_context(DERIVED[kind](data)) if kind in DERIVED else data

    with contextlib.ExitStack() as stack:
        yield make


def values(batch):
    return first_field(batch).ravel().tolist()


def steps(data, first_pass=0):
    """Each batch up to the end of the last pass, with the state that it leaves."""
    passes = range(first_pass, PASSES)
    return [(values(batch), json.dumps(data.get_state())) for _ in passes for batch in data]


@pytest.mark.parametrize("kind", KINDS)
def test_each_sample_comes_once_a_pass(kind, make):
    data = make()
    for _ in range(PASSES if kind in REPEATABLE else 1):
        assert sorted(value for batch in data for value in values(batch)) == IDS.tolist()


@pytest.mark.parametrize("kind", REPEATABLE)
def test_batches_draws_and_states_are_alike_on_all_executors(kind, make):
    expected = steps(make(transform=with_draw))
    has_processes = sys.platform == "linux" and kind != "tf.data"
    for executor in ["threads", "processes"][: 1 + has_processes]:
        assert steps(make(transform=with_draw, executor=executor, workers=1)) == expected


@pytest.mark.parametrize("kind", KINDS)
def test_shards_are_disjoint_and_complete(kind, make):
    parts = [sf.shard(make(), index=index, count=3) for index in range(3)]
    for _ in range(PASSES if kind in REPEATABLE else 1):
        taken = [value for part in parts for batch in part for value in values(batch)]
        assert sorted(taken) == IDS.tolist()


@pytest.mark.parametrize("executor", [{}, {"executor": "threads", "workers": 1}], ids=str)
@pytest.mark.parametrize("kind", REPEATABLE)
def test_a_run_resumes_from_every_step(kind, make, executor):
    run = steps(make(transform=with_draw))
    for step, (_, saved) in enumerate(run, 1):
        resumed, state = make(transform=with_draw, **executor), json.loads(saved)
        resumed.set_state(state)
        assert steps(resumed, state["pass"]) == run[step:]


@pytest.mark.parametrize("kind", KINDS)
def test_peek_shows_a_batch_and_changes_no_other(kind, make):
    options = {} if kind == "SharedQueue" else {"transform": with_draw}
    data = make(**options)
    seen = values(data.peek())
    if kind == "SharedQueue":
        assert [values(batch) for batch in data] == [seen, *IDS.reshape(7, 2)[1:].tolist()]
        return
    run = steps(make(**options))
    assert steps(data) == run
    assert seen == run[0][0] or kind == "PyDataset with hooks"  # It runs no hook.


@pytest.mark.parametrize("kind", ["arrays", "interleave", "pack", *DERIVED])
def test_a_pass_is_finished_by_another_number_of_shards(kind, make):
    before = [sf.shard(make(), index=index, count=2) for index in range(2)]
    taken = [value for part in before for value in values(next(iter(part)))]
    for index in range(3):
        after = sf.shard(make(executor="threads", workers=2), index=index, count=3)
        with after:
            after.set_state(before[0].get_state())
            taken += (value for batch in after for value in values(batch))
    assert sorted(taken) == IDS.tolist()
