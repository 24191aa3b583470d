"""keras.distribution over several real processes, against one process."""

import functools

import keras
import numpy as np
import pytest
import rank_cases
from models import assert_same_outcome, classification, classifier, outcome, weights_of
from rank_cases import as_it_is, dataset
from ranks import JOIN, run_ranks
from support import median, scalars

pytestmark = [pytest.mark.backends("jax", "torch"), pytest.mark.filterwarnings("ignore:Skipped")]


@functools.cache
def alone(case):
    return case(as_it_is)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("two_ranks")


@pytest.fixture(scope="module")
def two_ranks(folder):
    script = """
    from rank_cases import CASES, as_it_is, dataset, one_row_left, short_last_batch

    keras.distribution.set_distribution(way := keras.distribution.DataParallel())
    x, y = classification(65)
    found = {case.__name__: case(as_it_is) for case in CASES}
    found["sharded"] = [short_last_batch(sf.shard), one_row_left(lambda d: sf.shard(d, way))]

    class Batches(keras.utils.PyDataset):
        def __len__(self):
            return 5

        def __getitem__(self, index):
            return x[16 * index : 16 * index + 16], y[16 * index : 16 * index + 16]

    found["py_dataset"] = outcome(classifier(), dataset(Batches(), None, shuffle=False))

    model = classifier()
    keras.utils.set_random_seed(7 + me)
    model.fit(data := dataset((x, y), seed=None), epochs=2, verbose=0)
    found["keras_seed"] = weights_of(model)
    found["dataset"] = [data.get_state()["pass"], data.stats().samples]
    found["dataset"].append(sum(len(labels) for _, labels in data))
    keras.utils.set_random_seed(0)

    slow = lambda sample: time.sleep(0.02 * me) or sample
    starved = dataset((x, y), 10, transform=slow, workers=1)
    model.fit(starved, epochs=2, callbacks=[sf.FeedMonitor()], verbose=0)

    cut = lambda samples: (np.stack([s[0][: 4 - me] for s in samples]), y[: len(samples)])
    fit = functools.partial(model.fit, verbose=0)
    found["errors"] = {
        "length": error_of(lambda: fit(dataset((x[me:], y[me:])))),
        "samples": error_of(lambda: fit(dataset((x[:64][me::2], y[:64][me::2])))),
        "seed": error_of(lambda: fit(dataset((x, y), seed=me))),
        "count": error_of(lambda: fit(sf.shard(dataset((x, y)), index=me, count=5))),
        "data": error_of(lambda: fit(dataset((x, y), transform=lambda s: 1 / (1 - me) and s))),
        "shapes": keras.backend.backend() == "jax"
        and error_of(lambda: fit(dataset((x, y), collate=cut))),
    }

    way.auto_shard_dataset = False
    own = np.arange(65) % 32 // 16 == me
    found["own"] = outcome(classifier(), dataset((x[own], y[own]), 16, shuffle=False))
    if keras.backend.backend() == "torch":
        import torch

        way.auto_shard_dataset = True
        sampler = torch.utils.data.DistributedSampler(x[:64], shuffle=False)
        found["sampler"] = outcome(classifier(), dataset((x, y), 16, sampler=sampler))["weights"]
        keras.distribution.set_distribution(None)
        found["no_distribution"] = one_row_left(sf.shard)
    report(f"{me}.json", **found)
    """
    return run_ranks(folder, JOIN + script)


@pytest.mark.parametrize("case", rank_cases.CASES)
def test_two_ranks_equal_one_process(two_ranks, case):
    for rank in two_ranks:
        assert_same_outcome(rank[case.__name__], alone(case))


def test_a_dataset_that_is_sharded_already_is_not_split_again(two_ranks):
    for rank in two_ranks:
        assert_same_outcome(rank["sharded"][0], alone(rank_cases.short_last_batch))
        assert_same_outcome(rank["sharded"][1], alone(rank_cases.one_row_left))


def in_order(n=65):
    return outcome(classifier(), dataset(classification(n), shuffle=False))


def test_a_step_takes_a_batch_of_a_py_dataset_on_each_rank(two_ranks):
    for rank in two_ranks:
        assert_same_outcome(rank["py_dataset"], in_order())


def test_the_first_ranks_keras_seed_shuffles_for_all(two_ranks):
    model = classifier()
    keras.utils.set_random_seed(7)
    model.fit(dataset(classification(65), seed=None), epochs=2, verbose=0)
    for rank in two_ranks:
        np.testing.assert_allclose(rank["keras_seed"], weights_of(model), atol=1e-5)


def test_the_users_dataset_has_the_position_and_the_figures_and_stays_whole(two_ranks):
    assert [rank["dataset"] for rank in two_ranks] == [[2, 66, 65], [2, 64, 65]]


def test_ranks_with_data_of_their_own_are_not_split_and_predict_their_own(two_ranks):
    expected = in_order()
    for me, rank in enumerate(two_ranks):
        own = expected["predict"][np.arange(65) % 32 // 16 == me]
        assert_same_outcome(rank["own"], {**expected, "predict": own})


@pytest.mark.backends("torch")
def test_a_distributed_sampler_has_split_the_data_already(two_ranks):
    for rank in two_ranks:
        np.testing.assert_allclose(rank["sampler"], in_order(64)["weights"], atol=1e-5)


@pytest.mark.backends("torch")
def test_a_shard_is_exact_in_a_process_group_with_no_distribution(two_ranks):
    expected = dict(alone(rank_cases.one_row_left))
    predicted = expected.pop("predict")
    for me, rank in enumerate(two_ranks):
        assert_same_outcome(rank["no_distribution"], expected)
        own = predicted[np.arange(257) % 32 // 16 == me]
        np.testing.assert_allclose(rank["no_distribution"]["predict"], own, atol=1e-5)


def test_a_starved_rank_stands_out_in_its_own_run(two_ranks, folder):
    runs = [scalars(folder / f"logs/feed/train/worker_{index}") for index in range(2)]
    fed, starved = (median(run["idle/input_wait_fraction"]) for run in runs)
    assert starved > fed + 0.2
    assert all(run["diagnosis"][-1][1].startswith(b"Worker 1 is starved") for run in runs)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("length", "its length is, by worker, [65, 64]"),
        ("samples", "auto_shard_dataset = False"),
        ("seed", "its seed is, by worker, [0, 1]"),
        ("count", "into 2 parts, but sf.shard was given count=5"),
        pytest.param("shapes", "by worker, [(4,), (3,)]", marks=pytest.mark.backends("jax")),
    ],
)
def test_a_mistake_is_named_on_every_rank(two_ranks, mistake, message):
    assert all(message in rank["errors"][mistake] for rank in two_ranks)


def test_a_data_error_on_one_rank_is_an_error_on_all(two_ranks):
    bystander, culprit = (rank["errors"]["data"] for rank in two_ranks)
    assert "Worker 1 could not read its data" in bystander
    assert "ZeroDivisionError" in culprit
