"""Replicas that step together, on real clusters."""

import json
import signal

import numpy as np
import pytest
from clusters import Cluster, run_cluster
from models import assert_same_outcome, classification, classifier, outcome
from rank_cases import as_it_is, assert_written_once, clipped_gradients, padded_sequences
from support import median, run_script, scalars

import keras_sharedfeed as sf


def alone(n=101, size=20, **options):
    x, y = classification()
    return outcome(
        classifier(), sf.SharedQueueDataset((x[:n], y[:n]), size, seed=0, workers=0), **options
    )


def reports(folder):
    return [json.loads((folder / f"{index}.json").read_text()) for index in range(2)]


@pytest.fixture(scope="module")
def two_workers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two_workers")
    run_cluster(folder, "distributed/two_workers.py", worker=2)
    return folder


def test_two_workers_equal_one_process(two_workers):
    expected = alone(class_weight={0: 2.0})
    for worker in reports(two_workers):
        assert_same_outcome(worker["whole"], expected)
        np.testing.assert_allclose(worker["arrays"][0], expected["evaluate"], atol=1e-5)
        np.testing.assert_allclose(worker["arrays"][1], expected["predict"], atol=1e-5)


def test_fewer_samples_than_workers(two_workers):
    expected = alone(1)
    for worker in reports(two_workers):
        assert_same_outcome(worker["one_sample"], expected)
        assert all(worker["normalised"])


def test_streams_of_different_lengths_stop_together_and_lose_nothing(two_workers):
    for worker in reports(two_workers):
        steps, streamed, whole = worker["stream"]
        assert steps == 2 * 8
        np.testing.assert_allclose(streamed, whole, atol=1e-5)


def test_two_workers_train_each_batch_of_one_queue_once(two_workers):
    losses, samples = zip(*(worker["queue"] for worker in reports(two_workers)), strict=True)
    assert sum(samples) == 63
    assert all(samples)
    np.testing.assert_allclose(losses, [[31]] * 2, atol=1e-4)


def test_a_starved_worker_stands_out_in_its_own_run(two_workers):
    runs = [scalars(two_workers / f"logs/feed/train/worker_{index}") for index in range(2)]
    fed, starved = (median(run["idle/input_wait_fraction"]) for run in runs)
    assert starved > fed + 0.2
    other, own = (run["diagnosis"][-1][1].decode() for run in runs)
    assert other.startswith("Worker 1 is starved")
    assert own.startswith("Worker 1 is starved")
    assert "Producers wait on I/O" in own


def test_a_stream_in_another_order_on_each_worker_is_refused_before_a_step(two_workers):
    for worker in reports(two_workers):
        for name, error in worker["orders"].items():
            assert "batch 0 differs between workers 0 and 1" in error, name
            assert {"generator": "`rng`", "PyDataset": "is created"}.get(name, "`seed=`") in error
        assert worker["steps_in_another_order"] == 0


def test_a_seeded_stream_may_be_augmented_differently_on_each_worker(two_workers):
    assert [worker["augmented"] for worker in reports(two_workers)] == [6, 6]


def test_workers_pad_as_one_process_would(two_workers):
    expected = padded_sequences(as_it_is)
    for worker in reports(two_workers):
        assert_same_outcome(worker["padded"], expected)


def test_workers_clip_their_gradients_as_one_process_would(two_workers):
    expected = clipped_gradients(as_it_is)
    for worker in reports(two_workers):
        assert_same_outcome(worker["clipped"], expected)


def test_each_worker_has_dropout_masks_of_its_own(two_workers):
    assert [worker["masks"] for worker in reports(two_workers)] == [[16, 16]] * 2


def test_the_tutorials_callbacks_write_once_in_a_shared_folder(two_workers):
    assert_written_once(two_workers / "shared")
    for worker in reports(two_workers):
        np.testing.assert_array_equal(*worker["checkpoint"])


def test_workers_with_disks_of_their_own_keep_their_files(two_workers):
    for index in range(2):
        assert_written_once(two_workers / f"disk{index}")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("shard", "sf.shard(dataset, strategy)"),
        ("arrays", "sf.shard("),
        ("distribute", "sf.distribute(model)"),
        ("scope", "strategy.scope()"),
        ("length", "its length is, by worker, [101, 100]"),
        ("seed", "its seed is"),
        ("size", "its batch_size is"),
        ("metric", "made outside the strategy"),
    ],
)
def test_a_mistake_is_named_on_every_worker(two_workers, mistake, message):
    assert all(message in worker["errors"][mistake] for worker in reports(two_workers))


def test_a_data_error_on_one_worker_is_an_error_on_all(two_workers):
    bystander, culprit = (worker["errors"]["data"] for worker in reports(two_workers))
    assert "Worker 1 could not read its data" in bystander
    assert "ZeroDivisionError" in culprit


def test_mirrored_strategy_needs_no_helper(tmp_path):
    run_script(tmp_path, "distributed/mirrored_strategy.py", forked=True)
    assert_same_outcome(json.loads((tmp_path / "0.json").read_text()), alone(size=5))


def test_two_replicas_on_each_of_two_workers_with_and_without_their_parts_sent_ahead(tmp_path):
    run_cluster(tmp_path, "distributed/two_replicas_a_worker.py", worker=2)
    expected = alone(size=14)
    for worker in reports(tmp_path):
        assert_same_outcome(worker["plain"], expected)
        assert_same_outcome(worker["ahead"], expected)


def test_sigterm_on_one_worker_saves_all_and_three_workers_resume(tmp_path):
    with Cluster(tmp_path, "distributed/pausing_worker.py", worker=2) as cluster:
        cluster.start_all(7)
        cluster.await_file("paused")
        cluster.tasks["worker", 1].send_signal(signal.SIGTERM)
        (tmp_path / "go").touch()
        assert cluster.wait() == [143, 143]
    assert all((tmp_path / f"backup{index}/backup.zip").exists() for index in range(2))
    with Cluster(tmp_path, "distributed/pausing_worker.py", worker=3) as cluster:
        cluster.start_all(-1)
        assert cluster.wait() == [0, 0, 0]
    expected = alone()
    for worker in reports(tmp_path):
        np.testing.assert_allclose(worker["weights"], expected["weights"], atol=1e-5)
        np.testing.assert_allclose(worker["loss"], expected["history"][0][1:], atol=1e-5)


def test_when_a_worker_is_killed_the_other_ends_with_an_error(tmp_path):
    with Cluster(tmp_path, "distributed/pausing_worker.py", worker=2) as cluster:
        cluster.start_all(3)
        cluster.await_file("paused")
        cluster.tasks["worker", 1].kill()
        assert cluster.wait()[0] != 0
        assert "Another worker has failed" in cluster.output("worker", 0)
