"""A chief, two workers and one ps."""

import json
from collections import Counter

import numpy as np
import pytest
from clusters import Cluster, run_cluster
from models import classification, classifier
from support import median, scalars

HEAD = """
    import json, os, time
    import keras, numpy as np, tensorflow as tf
    import keras_sharedfeed as sf
    from clusters import error_of, report
    from models import classification, classifier

    me = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
    x, y = classification()

    def numbered(pause):
        # Each sample is its own number, and then the worker that built it.
        def build(index):
            time.sleep(pause)
            return np.array([index, me], "float32"), np.float32(0)

        return sf.SharedQueueDataset(range(101), 4, transform=build, workers=1)

    class Counting(keras.Sequential):
        def __init__(self):
            super().__init__([keras.Input((2,)), keras.layers.Dense(1)])
            self.seen = tf.Variable(tf.zeros((101, 2)), trainable=False)
            self.compile(keras.optimizers.SGD(0.0), "mse")

        def train_step(self, data):
            ones = tf.ones(tf.shape(data[0])[:1])
            self.seen.assign_add(tf.scatter_nd(tf.cast(data[0], tf.int32), ones, (101, 2)))
            return super().train_step(data)

    def connect():
        resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
        return tf.distribute.ParameterServerStrategy(resolver)

    def build(make):
        with strategy.scope():
            return sf.distribute(make())

    def count_epochs(model, data, epochs, *callbacks, **options):
        totals = [model.seen.numpy()]
        look = lambda *_: totals.append(model.seen.numpy())
        note = keras.callbacks.LambdaCallback(on_epoch_end=look)
        model.fit(data, epochs=epochs, callbacks=[note, *callbacks], verbose=0, **options)
        return np.diff(totals, axis=0)
"""


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    script = """
    def samples(start=0, step=1):
        return ((np.array([i, me], "float32"), 0.0) for i in range(start, 101, step))

    datasets = {
        "even": numbered(0.002),
        "uneven": numbered(0.1 if me else 0.02),
        "labelled": sf.SharedQueueDataset((x, y), 4, workers=1),
        "stream": sf.SharedQueueDataset(lambda shard: samples(*shard), 4, workers=1),
        "starved": sf.SharedQueueDataset(
            lambda shard: (time.sleep(0.04 * me) or sample for sample in samples(*shard)),
            4,
            workers=1,
            name="starved",
        ),
        "skipped": sf.SharedQueueDataset(samples, 4),
        "broken": sf.SharedQueueDataset((x, y), 4, transform=lambda sample: {}["key"], workers=1),
    }
    sf.serve(*datasets.values())
    strategy = connect()
    parts = {name: sf.shard(data, strategy) for name, data in datasets.items()}
    counter, frozen, model = build(Counting), build(classifier), build(classifier)
    labelled = parts["labelled"]
    even, iterations = count_epochs(counter, parts["even"], 3), int(counter.optimizer.iterations)
    count_epochs(counter, parts["starved"], 2, sf.FeedMonitor())
    frozen.optimizer.learning_rate = 0.0
    callbacks = [
        keras.callbacks.ModelCheckpoint("best.keras"),
        keras.callbacks.LearningRateScheduler(lambda epoch: 0.02),
        keras.callbacks.EarlyStopping("val_loss", min_delta=100, patience=2),
        sf.BackupAndRestore("backup", 10),
    ]
    learning = model.fit(labelled, validation_data=labelled, epochs=9, callbacks=callbacks)
    report(
        "chief.json",
        even=even,
        iterations=iterations,
        uneven=count_epochs(counter, parts["uneven"], 2, sf.FeedMonitor()),
        steps=count_epochs(counter, parts["even"], 4, steps_per_epoch=13),
        stream=count_epochs(counter, parts["stream"], 2),
        skipped=count_epochs(counter, parts["skipped"], 2),
        frozen=frozen.fit(labelled, validation_data=labelled, epochs=2, verbose=0).history,
        evaluate=[frozen.evaluate(labelled, verbose=0), frozen.evaluate(x, y, verbose=0)],
        predict=[frozen.predict(labelled, verbose=0), frozen.predict(x, verbose=0)],
        learning=learning.history,
        chief_producers=sum(part.stats().producers for part in parts.values()),
        errors={
            "serve": error_of(lambda: sf.shard(sf.SharedQueueDataset((x, y), 4), strategy)),
            "shard": error_of(lambda: model.fit(datasets["labelled"])),
            "data": error_of(lambda: model.fit(parts["broken"], verbose=0)),
        },
    )
    """
    folder = tmp_path_factory.mktemp("calm")
    run_cluster(folder, HEAD + script, chief=1, worker=2, ps=1)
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
    loss, accuracy = expected = classifier().evaluate(x, y, verbose=0)
    assert calm["iterations"] == 3 * 26
    for key, value in {"loss": loss, "accuracy": accuracy}.items():
        np.testing.assert_allclose(
            calm["frozen"][key] + calm["frozen"][f"val_{key}"], value, atol=1e-5
        )
    np.testing.assert_allclose(calm["evaluate"], [expected] * 2, atol=1e-5)
    np.testing.assert_allclose(calm["predict"], [classifier().predict(x, verbose=0)] * 2, atol=1e-5)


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


def test_the_others_finish_a_killed_workers_share_and_it_can_rejoin(tmp_path):
    script = """
    data = numbered(0.005)
    sf.serve(data)
    strategy = connect()
    model, part, marks = build(Counting), sf.shard(data, strategy), []

    def watch(epoch, logs):
        marks.append(model.seen.numpy()[:, 1].sum())
        if len(marks) > 1 and marks[-1] == marks[-2]:
            open("alone", "w").close()
        elif os.path.exists("alone"):
            model.stop_training = True
        open("running", "w").close()

    counts = count_epochs(model, part, 400, keras.callbacks.LambdaCallback(on_epoch_end=watch))
    report("chief.json", counts=counts, repeated=part.stats().repeated)
    """
    with Cluster(tmp_path, HEAD + script, chief=1, worker=2, ps=1) as cluster:
        cluster.start_all()
        cluster.await_file("running")
        cluster.tasks["worker", 1].kill()
        cluster.tasks.pop(("worker", 1))
        cluster.await_file("alone")
        cluster.start("worker", 1)
        assert cluster.wait() == [0, 0, 0, 0]
        assert "Worker 1 is gone" in cluster.output("chief", 0)
    result = json.loads((tmp_path / "chief.json").read_text())
    counts = np.array(result["counts"])
    times = Counter(counts.sum(axis=2).ravel())
    assert set(times) <= {1, 2}
    assert times[2] <= 4 * result["repeated"] <= 4
    assert counts[-1, :, 1].any()
