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

HEAD = """
    import os, sys, time
    import keras, numpy as np, tensorflow as tf
    import keras_sharedfeed as sf
    from clusters import error_of, report
    from models import classification, classifier, outcome

    x, y = classification()
"""
TWO_DEVICES = """
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
"""
# Left alone, MultiWorkerMirroredStrategy takes one CPU device of each worker.
TWO_REPLICAS = """
    from tensorflow.python.distribute.collective_all_reduce_strategy import (
        CollectiveAllReduceExtended,
    )

    CollectiveAllReduceExtended._initialize_local_devices = lambda self, resolver, worker: (
        (f"{worker}/device:CPU:0", f"{worker}/device:CPU:1"), "CPU"
    )
"""
JOIN = """
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    me = resolver.task_id
    strategy = tf.distribute.MultiWorkerMirroredStrategy(resolver)

    def model_of(*extra, distribute=True):
        with strategy.scope():
            model = classifier(*(make() for make in extra))
        return sf.distribute(model) if distribute else model

    def part(source, size=20, **options):
        return sf.shard(sf.SharedQueueDataset(source, size, **options), strategy)
"""


def alone(n=101, size=20, **options):
    x, y = classification()
    return outcome(
        classifier(), sf.SharedQueueDataset((x[:n], y[:n]), size, seed=0, workers=0), **options
    )


def reports(folder):
    return [json.loads((folder / f"{index}.json").read_text()) for index in range(2)]


@pytest.fixture(scope="module")
def two_workers(tmp_path_factory):
    script = (
        """
    import json

    # A resolver in place of TF_CONFIG.
    config = json.loads(os.environ.pop("TF_CONFIG"))
    given = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec(config["cluster"]), task_type="worker", task_id=config["task"]["index"]
    )
    tf.distribute.cluster_resolver.TFConfigClusterResolver = lambda: given
    """
        + JOIN
        + """
    from rank_cases import *

    def model_in_scope(build):
        with strategy.scope():
            return sf.distribute(build())

    def uneven(shard):
        yield from zip(*(field[:30] if shard.index else field[30:] for field in (x, y)))

    def broken(sample):
        return sample if me == 0 else 1 / 0

    model, streamed = model_of(), model_of()
    normalised = model_of(keras.layers.BatchNormalization)
    normalised.fit(part((x, y), workers=0), verbose=0)
    streamed.fit(part(uneven, workers=1), epochs=2, verbose=0)
    slow = lambda sample: time.sleep(0.05 * me) or sample
    starved, failing = part((x, y), transform=slow, workers=1), part((x, y), transform=broken)
    model_of().fit(starved, epochs=2, callbacks=[sf.FeedMonitor()], verbose=0)
    name = os.getcwd()
    shared = sf.SharedQueue.connect(name, timeout=200) if me else sf.SharedQueue(name)
    if me == 0:
        for start in range(0, 63, 3):
            shared.put((np.zeros((3, 1), "float32"), np.arange(start, start + 3.0)))
        shared.finish()
    with strategy.scope():
        zero = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
        zero.compile("sgd", "mae")
    queued = part(shared, 8)
    stray = keras.metrics.SparseCategoricalAccuracy()
    with strategy.scope():
        outside = sf.distribute(classifier())
        outside.compile(loss="sparse_categorical_crossentropy", metrics=[stray])
    rows = tf.data.Dataset.from_tensor_slices((x, y))
    noisy = lambda *fields: tuple(v + tf.random.normal(tf.shape(v), 0, 1e-7) for v in fields)
    floats = rows.map(lambda x, y: (x, tf.cast(y, "float32")))
    fit = lambda source: model_of().fit(part(source, workers=1), verbose=0)
    stopped = model_of()

    def mixed():
        yield from ((x[n], y[n]) for n in np.random.default_rng().permutation(101))

    class Shuffled(keras.utils.PyDataset):
        order = np.random.default_rng().permutation(100).reshape(4, 25)
        __len__ = lambda self: 4
        __getitem__ = lambda self, index: (x[self.order[index]], y[self.order[index]])

    # tf.data's own read-ahead may or may not begin the next shuffle, which uses up a seed.
    exact = tf.data.Options()
    exact.experimental_optimization.inject_prefetch = False
    tutorial = sf.shard(rows.shuffle(101, seed=1).repeat().batch(20).with_options(exact), strategy)
    checkpoint = fit_with_callbacks(reused := model_of(), tutorial, "shared")
    fit_with_callbacks(reused, tutorial, f"disk{me}")
    refused = lambda data: error_of(lambda: stopped.fit(data, verbose=0))
    report(
        f"{me}.json",
        checkpoint=checkpoint,
        orders={
            "unseeded": refused(sf.shard(rows.shuffle(101).batch(50), strategy)),
            "seeded by worker": refused(part(rows.shuffle(101, seed=me + 1), 50)),
            "augmented": refused(part(floats.shuffle(101).map(noisy), 50)),
            "augmented, seeded by worker": refused(part(floats.shuffle(9, me + 1).map(noisy), 50)),
            "generator": refused(part(mixed, 50, workers=1)),
            "PyDataset": refused(part(Shuffled(), None, workers=0)),
        },
        steps_in_another_order=stopped.optimizer.iterations.numpy(),
        augmented=fit(floats.shuffle(101, seed=1).map(noisy)).model.optimizer.iterations.numpy(),
        padded=padded_sequences(lambda data: sf.shard(data, strategy), model_in_scope),
        clipped=clipped_gradients(lambda data: sf.shard(data, strategy), model_in_scope),
        masks=dropout_masks(lambda data: sf.shard(data, strategy), model_in_scope),
        whole=outcome(model, part((x, y)), class_weight={0: 2.0}),
        arrays=[model.evaluate(x, y, verbose=0), model.predict(x, verbose=0)],
        one_sample=outcome(model_of(), part((x[:1], y[:1]), workers=0)),
        normalised=[bool(np.isfinite(w).all()) for w in normalised.get_weights()],
        stream=[
            streamed.optimizer.iterations.numpy(),
            streamed.evaluate(part(uneven, workers=1), verbose=0),
            streamed.evaluate(x, y, verbose=0),
        ],
        queue=[sf.distribute(zero).fit(queued, verbose=0).history["loss"], queued.stats().samples],
        errors={
            "shard": error_of(lambda: model.fit(sf.SharedQueueDataset((x, y), 8))),
            "arrays": error_of(lambda: model.fit(x, y)),
            "distribute": error_of(lambda: model_of(distribute=False).fit(part((x, y)))),
            "scope": error_of(lambda: classifier().fit(part((x, y)))),
            "length": error_of(lambda: model.fit(part((x[me:], y[me:])))),
            "seed": error_of(lambda: model.fit(part((x, y), seed=me))),
            "size": error_of(lambda: model.fit(part((x, y), 8 + me))),
            "metric": error_of(lambda: outside.evaluate(part((x, y), workers=0), verbose=0)),
            "data": error_of(lambda: model.fit(failing, verbose=0)),
        },
    )
    """
    )
    folder = tmp_path_factory.mktemp("two_workers")
    run_cluster(folder, HEAD + script, worker=2)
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
    script = """
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        model = classifier()
    model.steps_per_execution = 2
    report("0.json", **outcome(model, sf.SharedQueueDataset((x, y), 5, seed=0)))
    model.steps_per_execution = 1
    model.fit(x, y, verbose=0)  # Keras's own way still works
    import gc, weakref
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        model = classifier()
    model.fit(sf.SharedQueueDataset((x, y), 50, workers=0), verbose=0)
    model = weakref.ref(model)
    gc.collect()
    assert model() is None, "the traced step keeps its model alive"
    """
    run_script(tmp_path, HEAD + TWO_DEVICES + script, forked=True)
    assert_same_outcome(json.loads((tmp_path / "0.json").read_text()), alone(size=5))


def test_two_replicas_on_each_of_two_workers_with_and_without_their_parts_sent_ahead(tmp_path):
    script = """
    from keras_sharedfeed.bridge.cluster.mirrored import Replicas

    def arrive(self, parts, batch, stock=Replicas.arrive):
        seen.add(tuple((part[0].device[-5:], len(part[0])) for part in parts.leaves))
        return stock(self, parts, batch)

    assert strategy.num_replicas_in_sync == 4
    plain = outcome(model_of(), part((x, y), 14))
    seen, Replicas.arrive, Replicas.stages = set(), arrive, lambda *_: True
    report(f"{me}.json", plain=plain, ahead=outcome(model_of(), part((x, y), 14)))
    last = (("CPU:0", 1), ("CPU:1", 1 - me))
    assert seen == {(("CPU:0", 4), ("CPU:1", 3)), last}, seen
    """
    run_cluster(tmp_path, HEAD + TWO_DEVICES + TWO_REPLICAS + JOIN + script, worker=2)
    expected = alone(size=14)
    for worker in reports(tmp_path):
        assert_same_outcome(worker["plain"], expected)
        assert_same_outcome(worker["ahead"], expected)


PAUSING = """
    def pause(batch, logs):
        if me == 1 and model.optimizer.iterations.numpy() == int(sys.argv[1]):
            open("paused", "w").close()
            while not os.path.exists("go"):
                time.sleep(0.01)

    model = model_of()
    pauser = keras.callbacks.LambdaCallback(on_train_batch_begin=pause)
    callbacks = [pauser, sf.BackupAndRestore(f"backup{me}")]
    history = model.fit(part((x, y), workers=1), epochs=2, callbacks=callbacks, verbose=0).history
    weights = np.concatenate([weight.ravel() for weight in model.get_weights()])
    report(f"{me}.json", weights=weights, loss=history["loss"])
"""


def test_sigterm_on_one_worker_saves_all_and_three_workers_resume(tmp_path):
    with Cluster(tmp_path, HEAD + JOIN + PAUSING, worker=2) as cluster:
        cluster.start_all(7)
        cluster.await_file("paused")
        cluster.tasks["worker", 1].send_signal(signal.SIGTERM)
        (tmp_path / "go").touch()
        assert cluster.wait() == [143, 143]
    assert all((tmp_path / f"backup{index}/backup.zip").exists() for index in range(2))
    with Cluster(tmp_path, HEAD + JOIN + PAUSING, worker=3) as cluster:
        cluster.start_all(-1)
        assert cluster.wait() == [0, 0, 0]
    expected = alone()
    for worker in reports(tmp_path):
        np.testing.assert_allclose(worker["weights"], expected["weights"], atol=1e-5)
        np.testing.assert_allclose(worker["loss"], expected["history"][0][1:], atol=1e-5)


def test_when_a_worker_is_killed_the_other_ends_with_an_error(tmp_path):
    with Cluster(tmp_path, HEAD + JOIN + PAUSING, worker=2) as cluster:
        cluster.start_all(3)
        cluster.await_file("paused")
        cluster.tasks["worker", 1].kill()
        assert cluster.wait()[0] != 0
        assert "Another worker has failed" in cluster.output("worker", 0)
