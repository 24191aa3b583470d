"""keras.distribution over several real processes, against one process."""

import functools
import json
import re

import keras
import numpy as np
import pytest
import rank_cases
from models import assert_same_outcome, classification, outcome, weights_of
from rank_cases import as_it_is, dataset, reset_classifier, trained
from ranks import output, run_ranks, started
from support import ROOT, eventually, median, run_script, scalars

pytestmark = [pytest.mark.backends("jax", "torch"), pytest.mark.filterwarnings("ignore:Skipped")]

UNUSED = {"tensorflow", "jax", "torch"} - {keras.backend.backend()}  # Keras would import them


@functools.cache
def alone(case):
    return case(as_it_is)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("two_ranks")


@pytest.fixture(scope="module")
def two_ranks(folder):
    return run_ranks(folder, "distributed/two_ranks.py", devices=2)


@pytest.mark.parametrize("case", rank_cases.CASES)
def test_two_ranks_equal_one_process(two_ranks, case):
    for rank in two_ranks:
        assert_same_outcome(rank[case.__name__], alone(case))


def test_a_dataset_that_is_sharded_already_is_not_split_again(two_ranks):
    for rank in two_ranks:
        assert_same_outcome(rank["sharded"][0], alone(rank_cases.short_last_batch))
        assert_same_outcome(rank["sharded"][1], alone(rank_cases.one_row_left))


def test_each_rank_has_dropout_masks_of_its_own(two_ranks):
    assert [rank["masks"] for rank in two_ranks] == [[16, 16]] * 2


def in_order(n=65):
    return outcome(reset_classifier(), dataset(classification(n), shuffle=False))


def test_a_step_takes_a_batch_of_a_py_dataset_on_each_rank(two_ranks):
    for rank in two_ranks:
        assert_same_outcome(rank["py_dataset"], in_order())


def test_the_first_ranks_keras_seed_shuffles_for_all(two_ranks):
    model = reset_classifier()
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


def test_batches_that_are_sent_ahead_of_the_vote_give_the_same(two_ranks):
    for rank in two_ranks:
        assert_same_outcome(rank["staged"], alone(rank_cases.short_last_batch))


def test_the_callbacks_of_keras_write_once_in_a_shared_folder(two_ranks, folder):
    rank_cases.assert_written_once(folder / "shared")
    for rank in two_ranks:
        np.testing.assert_array_equal(*rank["checkpoint"])


def uninterrupted(folder, n=65):
    data_of = functools.partial(dataset, classification(n), 14, seed=None)
    return {**rank_cases.resumed(data_of, folder, -1, False), "statuses": [143]}


def test_sigterm_saves_all_ranks_and_they_resume_with_the_saved_seed(two_ranks, tmp_path):
    expected = uninterrupted(tmp_path)
    for rank in two_ranks:
        assert_same_outcome(rank["resumed"], expected)


def test_ranks_with_data_of_their_own_resume_although_one_has_been_through_it(two_ranks):
    for stopped, whole in (rank["own_resumed"] for rank in two_ranks):
        assert_same_outcome(stopped, {**whole, "statuses": [143]})


def test_a_state_that_ranks_have_saved_fits_a_new_dataset(two_ranks):
    for rank in two_ranks:
        np.testing.assert_allclose(rank["state"], in_order()["weights"], atol=1e-5)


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


def test_four_ranks_that_hold_two_models(tmp_path, hide):
    hide(*UNUSED)
    ranks = run_ranks(tmp_path, "distributed/four_ranks.py", count=4)
    expected = {
        "by_process": trained(reset_classifier(), dataset(classification(67))),
        "resumed": uninterrupted(tmp_path / "alone", 67),
        "unsharded": outcome(reset_classifier(), dataset(classification(65))),
    }
    for rank in ranks:
        for name, values in expected.items():
            assert_same_outcome(rank[name], values)
        assert rank["held"] == [4, 4]
        assert "Ranks 0 and 1 hold one model between them" in rank["differ"]
        assert "gives each batch to one reader" in rank["queue"]
    assert len(list((tmp_path / "logs/feed/train").iterdir())) == 4


def test_the_example_trains_and_a_killed_rank_is_an_error_on_the_other(tmp_path, hide):
    hide(*UNUSED)
    with started(tmp_path, "distributed/example_then_lose_a_rank.py", ROOT / "examples") as ranks:
        eventually(lambda: "FeedError" in output(tmp_path, 0) or ranks[0].poll() is not None, 280)
    assert float(re.search(r"Test accuracy: ([\d.]+)%", output(tmp_path, 0))[1]) > 95
    assert "Another worker has failed" in output(tmp_path, 0)


@pytest.mark.backends("jax")
def test_several_devices_of_one_process(tmp_path, hide):
    hide(*UNUSED)
    run_script(tmp_path, "distributed/several_jax_devices.py", env={"JAX_NUM_CPU_DEVICES": "4"})
    expected = outcome(reset_classifier(), dataset(classification(65)))
    for number in range(2):
        assert_same_outcome(json.loads((tmp_path / f"{number}.json").read_text()), expected)
