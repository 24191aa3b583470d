"""A chief, two workers and one ps."""

import json
from collections import Counter

import numpy as np
import pytest
from clusters import Cluster
from models import classification, classifier
from partitioned import WORDS, embedder
from support import median, run_script, scalars

import keras_sharedfeed as sf
from keras_sharedfeed.system.sockets import free_ports


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    """What the chief reports. At the very end a worker is killed, and started again."""
    folder = tmp_path_factory.mktemp("calm")
    with Cluster(folder, "distributed/parameter_server.py", chief=1, worker=2, ps=1) as cluster:
        cluster.start_all()
        cluster.await_file("best.keras")
        cluster.await_file("running")
        cluster.tasks.pop(("worker", 1)).kill()
        cluster.await_file("alone")
        cluster.start("worker", 1)
        assert cluster.wait() == [0, 0, 0, 0]
    return {**json.loads((folder / "chief.json").read_text()), "folder": folder}


@pytest.mark.parametrize("name", ["even", "uneven", "stream", "skipped"])
def test_every_sample_is_trained_once_an_epoch_and_built_on_a_worker(calm, name):
    counts = np.array(calm[name])
    assert (counts.sum(axis=2) == 1).all()
    assert counts.sum(axis=(0, 1)).all()
    assert calm["chief_producers"] == 0


def test_steps_per_epoch_runs_on_through_passes(calm):
    assert (np.sum(calm["steps"], axis=(0, 2)) == 2).all()


def test_a_worker_slowed_five_times_takes_less_and_stands_out(calm):
    fast, slow = np.sum(calm["uneven"], axis=(0, 1))
    assert fast > 1.5 * slow
    runs = [scalars(calm["folder"] / f"logs/feed/train/worker_{index}") for index in range(2)]
    fast, slow = (median(run["idle/input_wait_seconds"]) for run in runs)
    assert slow > 2 * fast


def test_every_workers_diagnosis_names_the_starved_one(calm):
    for index in range(2):
        run = scalars(calm["folder"] / f"logs/feed/starved/worker_{index}")
        assert run["diagnosis"][-1][1].startswith(b"Worker 1 is starved")


def test_metrics_iterations_and_predictions_are_exact(calm):
    x, y = classification()
    stock = classifier()
    stock.run_eagerly = True
    loss, accuracy = expected = stock.evaluate(x, y, batch_size=len(x), verbose=0)
    assert calm["iterations"] == 3 * 26
    for key, value in {"loss": loss, "accuracy": accuracy}.items():
        np.testing.assert_allclose(
            calm["frozen"][key] + calm["frozen"][f"val_{key}"], value, atol=1e-5
        )
    np.testing.assert_allclose(calm["evaluate"], [expected] * 2, atol=1e-5)
    np.testing.assert_allclose(calm["predict"], [stock(x)] * 2, atol=1e-5)


def test_ordinary_callbacks_work(calm):
    losses = calm["learning"]["loss"]
    assert len(losses) == 3
    assert losses[-1] < losses[0]
    assert (calm["folder"] / "best.keras").exists()


def test_mistakes_and_a_workers_exception_reach_the_chief(calm):
    errors = calm["errors"]
    assert "sf.serve" in errors["serve"]
    assert "sf.shard(dataset, strategy)" in errors["shard"]
    assert errors["data"].startswith("ProducerError: On worker")
    assert "KeyError" in errors["data"]


def test_a_billion_samples_cost_the_chief_no_memory(calm):
    assert calm["growth"] < 2e8


def test_tf_config_settings_reach_the_servers(calm):
    tasks = Counter(name.partition("/device")[0] for name in calm["devices"])
    assert [tasks[f"/job:worker/replica:0/task:{index}"] for index in range(2)] == [1, 2]
    assert "gets 2 inter-op threads" in (calm["folder"] / "worker1.log").read_text()


def test_partitioned_variables_train_and_are_saved_as_if_whole(calm):
    import keras

    assert calm["shards"].count(3) == 2 * 4  # Adam's, for all weights but the last bias
    whole = embedder()
    whole.run_eagerly = True
    for _ in range(3):
        whole.train_on_batch(*WORDS)
    saved = keras.saving.load_model(calm["folder"] / "cut.keras")
    variables = (model.weights + model.optimizer.variables for model in (saved, whole))
    for ours, stock in zip(*variables, strict=True):
        np.testing.assert_allclose(ours.numpy(), stock.numpy(), atol=1e-5)


@pytest.mark.parametrize("task", [None, "ps", "worker", "evaluator"])
@pytest.mark.parametrize(("other", "missing"), [("worker", "chief"), ("chief", "worker")])
def test_a_cluster_that_lacks_a_job_is_an_error_in_every_task(task, other, missing, monkeypatch):
    ports = zip(["ps", other], free_ports(2), strict=True)
    config = {"cluster": {job: [f"127.0.0.1:{port}"] for job, port in ports}}
    monkeypatch.setenv("GRPC_FAIL_FAST", "use_caller")
    monkeypatch.setenv("TF_CONFIG", json.dumps(config | {"task": {"type": task} if task else {}}))
    with pytest.raises(ValueError, match=f'needs (a|one) "{missing}"'):
        sf.serve()


def test_a_cluster_in_one_process_trains_on_tf_data_with_the_callbacks_of_keras(tmp_path):
    script = "distributed/cluster_in_one_process.py"
    assert run_script(tmp_path, script, forked=True) == "[1, 2] 12 2\n"
    assert (tmp_path / "model.keras").exists() and list(tmp_path.glob("logs/train/events.*"))


def test_the_others_finish_a_killed_workers_share_and_it_can_rejoin(calm):
    assert "Worker 1 is gone" in (calm["folder"] / "chief0.log").read_text()
    result = json.loads((calm["folder"] / "killed.json").read_text())
    counts = np.array(result["counts"])
    times = Counter(counts.sum(axis=2).ravel())
    assert set(times) <= {1, 2}
    assert times[2] <= 4 * result["repeated"] <= 4
    assert counts[-1, :, 1].any()
