"""Anything iterable is a stream, with the real libraries."""

import random

import numpy as np
import pytest
from marks import linux, unwarned
from support import flat, ids, library

import keras_sharedfeed as sf

pytestmark = unwarned
ALL = list(range(24))


def torch_stream(kind="divides"):
    data = library("torch").utils.data

    def share(items):
        info = data.get_worker_info()
        return items[info.id :: info.num_workers] if info else items

    class Whole(data.IterableDataset):
        def __len__(self):
            return 24

        def __iter__(self):
            return iter(ALL)

    class Divides(Whole):
        def __init__(self):
            self.rng, self.epoch = random.Random(0), None

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            info = data.get_worker_info()
            for number in share(self.rng.sample(ALL, 24)):
                yield number, self.epoch, info.id if info else -1

    class OnlySeeds(Whole):
        def __iter__(self):
            random.seed(data.get_worker_info().id)
            return super().__iter__()

    return {"whole": Whole, "divides": Divides, "only seeds": OnlySeeds}[kind]()


def hugging_face(shards=4):
    return library("datasets").Dataset.from_dict({"id": ALL}).to_iterable_dataset(shards)


def web_dataset(folder):
    wds = library("webdataset")
    for file in range(3):
        with wds.TarWriter(str(folder / f"{file}.tar")) as tar:
            for number in ALL[8 * file : 8 * file + 8]:
                tar.write({"__key__": str(number), "cls": number})
    paths = [str(folder / f"{file}.tar") for file in range(3)]
    return wds.WebDataset(paths, shardshuffle=False).decode().to_tuple("cls")


def shards_of(whole, count):
    parts = [sf.shard(whole, index=index, count=count) for index in range(count)]
    return [flat(part) for part in parts]


def test_an_object_with_iter_is_read_anew_each_pass_and_told_the_epoch(dataset):
    class Counting:
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __len__(self):
            return 5

        def __iter__(self):
            self.left = list(range(10 * self.epoch, 10 * self.epoch + 5))
            return self

        def __next__(self):
            if not self.left:
                raise StopIteration
            return self.left.pop(0)

    data = dataset(Counting(), 3, workers=0)
    assert len(data) == 2
    assert [ids(data), ids(data)] == [[[0, 1, 2], [3, 4]], [[10, 11, 12], [13, 14]]]


def test_a_torch_stream_with_a_length_is_streamed_in_its_order(dataset):
    data = dataset(torch_stream("whole"), 5, workers=0)
    assert (len(data), flat(data)) == (5, ALL)
    with pytest.warns(sf.FeedWarning, match="workers=2 has no effect"):
        dataset(torch_stream("whole"), 5, workers=2)


@linux
def test_a_torch_stream_divides_itself_among_producers_and_resumes(dataset):
    data, resumed = (dataset(torch_stream(), 4, workers=2) for _ in "ab")
    assert len(data) == 6
    passes = [[np.concatenate(field) for field in zip(*data, strict=True)] for _ in range(2)]
    for epoch, (numbers, epochs, workers) in enumerate(passes):
        assert (sorted(numbers), set(epochs), set(workers)) == (ALL, {epoch}, {0, 1})
    assert passes[0][0].tolist() != passes[1][0].tolist()
    next(batches := iter(data))
    resumed.set_state(data.get_state())
    with pytest.warns(sf.FeedWarning, match="read again"):
        assert ids(resumed) == ids(batches)


@linux
def test_a_torch_stream_that_asks_only_for_a_seed_is_not_read_twice(dataset):
    assert flat(dataset(torch_stream("only seeds"), 4, workers=2)) == ALL


def test_a_torch_stream_in_threads_is_read_by_one(dataset):
    with pytest.warns(sf.FeedWarning, match="workers=2 has no effect"):
        data = dataset(torch_stream(), 4, workers=2, executor="threads")
    assert sorted(flat(data)) == ALL


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_hugging_face_stream_is_divided_among_shards_and_producers(dataset, shuffled):
    source = hugging_face().shuffle(seed=0, buffer_size=4) if shuffled else hugging_face()
    whole = dataset(source, 4, transform=lambda row: row["id"], workers=2, executor="threads")
    passes = [flat(whole), flat(whole)]
    assert sorted(passes[0]) == sorted(passes[1]) == ALL
    assert passes[0] != passes[1] if shuffled else passes[0][:8] == [0, 1, 2, 3, 6, 7, 8, 9]
    first, second = shards_of(whole.replace(workers=0), 2)
    assert (len(first), sorted(first + second)) == (12, ALL)


@linux
def test_a_hugging_face_stream_is_predicted_in_its_own_order(dataset):
    from models import echo

    data = dataset(hugging_face(), 5, transform=lambda row: float(row["id"]))
    assert sorted(order := flat(data)) == ALL != order
    assert echo().predict(data, verbose=0).tolist() == ALL


@pytest.mark.parametrize(("stage", "expected"), [("take", ALL[:7]), ("skip", ALL[7:])])
def test_a_stream_that_counts_its_items_is_not_divided(dataset, stage, expected):
    source = getattr(hugging_face(), stage)(7)
    assert flat(dataset(source, 4, transform=lambda row: row["id"], executor="threads")) == expected


def test_a_stream_of_fewer_files_than_shards_is_read_whole_by_each(dataset):
    whole = dataset(hugging_face(2), 6, transform=lambda row: row["id"], workers=0)
    with pytest.warns(sf.FeedWarning, match="Every worker reads this whole stream"):
        parts = shards_of(whole, 3)
    assert (sorted(np.ravel(parts)), len(parts[2])) == (ALL, 8)


def test_a_web_dataset_is_divided_by_file(dataset, tmp_path):
    source = web_dataset(tmp_path)
    with pytest.warns(sf.FeedWarning, match="only 3 files"):
        data = dataset(source, 4, workers=5, executor="threads")
    assert ids(data)[:3] == [ALL[start : start + 4] for start in (0, 8, 16)]
    assert sorted(flat(data)) == ALL
    assert shards_of(data.replace(workers=0), 3) == [ALL[:8], ALL[8:16], ALL[16:]]
    assert flat(dataset(source.slice(5), 4, executor="threads")) == ALL[:5]


@linux
def test_a_data_loader_runs_in_a_producer_with_workers_of_its_own(dataset):
    samples = [(number, f"row {number}") for number in ALL]
    loader = library("torch").utils.data.DataLoader(samples, 5, shuffle=True, num_workers=1)
    data = dataset(loader)
    numbers, texts = map(np.concatenate, zip(*data, strict=True))
    assert (len(data), sorted(numbers)) == (5, ALL)
    assert texts.tolist() == [f"row {number}" for number in numbers]
    assert flat(data) != numbers.tolist()
    with pytest.raises(ValueError, match=r"whole batches already.*loader\.dataset"):
        dataset(loader, 5)


def test_the_shards_of_a_shuffling_data_loader_do_not_overlap(dataset):
    loader = library("torch").utils.data.DataLoader(ALL, 6, shuffle=True)
    with pytest.warns(sf.FeedWarning, match="Every worker reads this whole stream"):
        first, second = shards_of(dataset(loader, workers=0), 2)
    assert sorted(first + second) == ALL


def test_a_data_loaders_sampler_is_told_the_epoch_and_is_not_split_twice(dataset):
    torch = library("torch").utils.data
    sampler = torch.DistributedSampler(ALL, num_replicas=2, rank=0)
    data = dataset(torch.DataLoader(ALL, 4, sampler=sampler), workers=0)
    for epoch in range(2):
        assert (flat(data), sampler.epoch) == (list(sampler), epoch)
    with pytest.raises(ValueError, match="DistributedSampler gives each worker its part already"):
        sf.shard(data, index=0, count=2)


def test_grain_datasets_are_streamed_if_they_leave_items_out(dataset):
    even = library("grain").MapDataset.source(ALL).filter(lambda number: number % 2 == 0)
    for source in (even, even.to_iter_dataset()):
        assert flat(dataset(source, 5, workers=0)) == ALL[::2]


def test_iterables_can_be_interleaved(dataset):
    mixed = sf.interleave([torch_stream("whole"), dict(enumerate(ALL)).values()], [1, 1])
    assert flat(dataset(mixed, 8, workers=0)) == sorted(ALL * 2)
