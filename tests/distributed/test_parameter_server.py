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

HEAD = """
    import json, os, resource, time
    import keras, numpy as np, tensorflow as tf
    import keras_sharedfeed as sf
    from clusters import error_of, report
    from models import classification, classifier
    from partitioned import WORDS, embedder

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
        # Only the embedder has variables of these lengths.
        cut = lambda shape, dtype: [3 if shape[0] in (7, 77) else 1, *[1] * (shape.rank - 1)]
        resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
        return tf.distribute.ParameterServerStrategy(resolver, variable_partitioner=cut)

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
    """What the chief reports. At the very end a worker is killed, and started again."""
    script = """
    logical = [tf.config.LogicalDeviceConfiguration()] * (me + 1)
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], logical)
    if me:
        tf.config.threading.set_inter_op_parallelism_threads(1)

    def samples(start=0, step=1):
        return ((np.array([i, me], "float32"), 0.0) for i in range(start, 101, step))

    datasets = {
        "even": numbered(0.002),
        "uneven": numbered(0.1 if me else 0.02),
        "labelled": sf.SharedQueueDataset((x, y), 8, workers=1),
        "stream": sf.SharedQueueDataset(lambda shard: samples(*shard), 4, workers=1),
        "starved": sf.SharedQueueDataset(
            lambda shard: (time.sleep(0.04 * me) or sample for sample in samples(*shard)),
            4,
            workers=1,
            capacity=1,  # Batches that were built during one slow step would hide the wait.
            name="starved",
        ),
        "skipped": sf.SharedQueueDataset(samples, 4),
        "broken": sf.SharedQueueDataset((x, y), 4, transform=lambda sample: {}["key"], workers=1),
        "words": sf.SharedQueueDataset(WORDS, 26, workers=0),
        "huge": sf.SharedQueueDataset(
            range(10**9), 1, transform=lambda i: (x[i % 101], y[i % 101]), shuffle=True, workers=0
        ),
    }
    peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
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
    before = peak()
    model.fit(parts["huge"], steps_per_epoch=3, epochs=2, verbose=0)
    growth = peak() - before
    cut = build(embedder)
    cut.fit(parts["words"], epochs=3, verbose=0)
    cut.save("cut.keras")
    report(
        "chief.json",
        growth=growth,
        devices=[device.name for device in tf.config.list_logical_devices("CPU")],
        shards=[len(getattr(v.value, "variables", [v])) for v in cut.optimizer.variables],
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
    part, marks = parts["even"], []

    def watch(epoch, logs):
        marks.append(counter.seen.numpy()[:, 1].sum())
        if os.path.exists("alone"):
            counter.stop_training = marks[-1] > marks[-2]
        elif len(marks) > 1 and marks[-1] == marks[-2]:
            open("alone", "w").close()
        open("running", "w").close()

    counts = count_epochs(counter, part, 2000, keras.callbacks.LambdaCallback(on_epoch_end=watch))
    report("killed.json", counts=counts, repeated=part.stats().repeated)
    """
    folder = tmp_path_factory.mktemp("calm")
    with Cluster(folder, HEAD + script, chief=1, worker=2, ps=1) as cluster:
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
    script = """
        import keras, tensorflow as tf
        import keras_sharedfeed as sf
        from keras_sharedfeed.system.sockets import free_ports

        addresses = [f"127.0.0.1:{port}" for port in free_ports(4)]
        spec = tf.train.ClusterSpec({"worker": addresses[:2], "ps": addresses[2:]})
        config = tf.compat.v1.ConfigProto(inter_op_parallelism_threads=3)
        tasks = [(job, index) for job in spec.jobs for index in range(2)]
        servers = [tf.distribute.Server(spec, *task, config=config) for task in tasks]
        resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(spec, rpc_layer="grpc")
        cut = tf.distribute.experimental.partitioners.MinSizePartitioner(64, max_shards=2)
        strategy = tf.distribute.ParameterServerStrategy(resolver, variable_partitioner=cut)
        rows = tf.random.uniform((10, 8))
        data = tf.data.Dataset.from_tensor_slices((rows, rows)).shuffle(10).repeat().batch(16)
        sf.serve(data)
        with strategy.scope():
            model = keras.Sequential([keras.layers.Dense(8)])
            model.compile("sgd", "mse", steps_per_execution=2)
        sf.distribute(model)
        callbacks = [
            keras.callbacks.TensorBoard("logs"),
            keras.callbacks.ModelCheckpoint("model.keras"),
            keras.callbacks.BackupAndRestore("backup"),
        ]
        part = sf.shard(data, strategy)
        stop = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: 1 / (1 - epoch))
        try:
            model.fit(part, epochs=3, steps_per_epoch=4, callbacks=[*callbacks, stop], verbose=0)
        except ZeroDivisionError:
            resumed = model.fit(part, epochs=3, steps_per_epoch=4, callbacks=callbacks, verbose=0)
        print(resumed.epoch, int(model.optimizer.iterations), len(model.weights[0].value.variables))
    """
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
