"""PyDataset and tf.data, wrapped as they are."""

import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from models import assert_same_weights, echo, linear, recorder
from support import flat, ids, regression, scalars

import keras_sharedfeed as sf

X, Y = regression()


def growing_py_dataset():
    class Growing(keras.utils.PyDataset):
        def __init__(self):
            super().__init__()
            self.x, self.y, self.order, self.calls = X, Y, np.arange(10), []

        def __len__(self):
            return len(self.order) // 5

        def __getitem__(self, index):
            rows = self.order[5 * index : 5 * index + 5]
            return self.x[rows], self.y[rows]

        def on_epoch_begin(self):
            self.calls.append("begin")

        def on_epoch_end(self):
            self.calls.append("end")
            self.order = np.random.permutation(len(self.order) + 5)

    return Growing()


def test_a_py_dataset_that_changes_between_epochs_is_never_read_stale(dataset):
    runs = []
    for workers in (0, 2):
        source = growing_py_dataset()
        model, new_epoch, epochs = recorder()
        model.fit(dataset(source, workers=workers), epochs=3, callbacks=[new_epoch], verbose=0)
        assert source.calls == ["end", *["begin", "end"] * 3]
        assert [sorted(np.ravel(epoch)) for epoch in epochs] == [
            list(range(n)) for n in (15, 20, 25)
        ]
        runs.append(epochs)
    assert runs[0] == runs[1]


def test_a_py_dataset_with_hooks_resumes_exactly(dataset):
    data, resumed = (dataset(growing_py_dataset(), workers=0) for _ in "ab")
    list(data), list(data)
    batches = iter(data)
    next(batches)
    resumed.set_state(data.get_state())
    np.testing.assert_array_equal([x for x, _ in resumed], [x for x, _ in batches])


def test_an_endless_py_dataset_is_a_stream(dataset):
    class Endless(keras.utils.PyDataset):
        num_batches = None

        def __getitem__(self, index):
            return np.full((1, 1), index)

    assert echo().predict(dataset(Endless(), workers=0), steps=3, verbose=0).tolist() == [
        [0],
        [1],
        [2],
    ]


def test_a_py_dataset_cannot_be_batched_again():
    with pytest.raises(sf.FeedError, match="whole batches already"):
        sf.SharedQueueDataset(growing_py_dataset(), 4)


def test_a_wrapped_tf_dataset_trains_alike_and_gets_the_plots(dataset, tmp_path):
    pipeline = tf.data.Dataset.from_tensor_slices((X, Y)).batch(8)
    ours, plain, data = linear(), linear(), dataset(pipeline)
    assert len(data) == 7
    ours.fit(data, validation_data=data, epochs=2, callbacks=[sf.FeedMonitor(tmp_path)], verbose=0)
    plain.fit(pipeline, epochs=2, shuffle=False, verbose=0)
    assert_same_weights(ours, plain)
    logged = set(scalars(tmp_path / "feed/train"))
    assert logged >= {"queue/fill", "data_age/seconds", "idle/input_wait_fraction"}
    assert not [thread for thread in threading.enumerate() if thread.name == "sharedfeed"]


def test_tf_dataset_elements_can_be_transformed_batched_and_padded(dataset):
    pipeline = tf.data.Dataset.range(1, 4).map(tf.range)
    data = dataset(pipeline, 2, transform=lambda row: row + 1, pad_value=0)
    assert [batch.tolist() for batch in data] == [[[1, 0], [1, 2]], [[1, 2, 3]]]
    assert ids(dataset(tf.data.Dataset.range(5), 2, drop_remainder=True)) == [[0, 1], [2, 3]]


def test_ragged_and_sparse_tensors_reach_the_step(dataset):
    class Sum(keras.Model):
        def predict_step(self, data):
            return tf.reduce_sum(data["ragged"], 1) + tf.sparse.reduce_sum(data["sparse"], 1)

    columns = {"ragged": tf.ragged.constant([[1.0], [], [2, 3]]), "sparse": tf.sparse.eye(3)}
    pipeline = tf.data.Dataset.from_tensor_slices(columns).batch(2)
    assert Sum().predict(dataset(pipeline), verbose=0).tolist() == [2, 1, 6]


def test_a_tf_data_service(dataset):
    service = tf.data.experimental.service
    dispatcher = service.DispatchServer()
    worker = service.WorkerServer(service.WorkerConfig(dispatcher.target.split("://")[1]))
    remote = tf.data.Dataset.range(40).apply(
        service.distribute("distributed_epoch", dispatcher.target)
    )
    data = dataset(remote, 8, timeout=120)
    assert sorted(flat(data)) == sorted(flat(data)) == list(range(40))
    data.close()
    del worker


def test_an_error_in_a_tf_dataset_keeps_its_cause(dataset):
    pipeline = tf.data.Dataset.from_tensor_slices(["1", "x"]).map(tf.strings.to_number)
    with pytest.raises(sf.ProducerError) as caught:
        list(dataset(pipeline, 1))
    assert isinstance(caught.value.__cause__, tf.errors.InvalidArgumentError)


def test_a_stuck_tf_dataset_times_out(dataset):
    release = threading.Event()
    stuck = tf.data.Dataset.from_generator(
        lambda: [release.wait(60)], output_signature=tf.TensorSpec((), tf.bool)
    )
    with pytest.raises(sf.FeedTimeout, match="reading thread"):
        list(dataset(stuck, 1, timeout=0.5))
    release.set()


def test_layers_adapt_from_as_tf_dataset(dataset):
    data = dataset(X, 8)
    state, scale = data.get_state(), keras.layers.Normalization()
    scale.adapt(data.as_tf_dataset())
    np.testing.assert_allclose(np.ravel(scale.mean), X.mean(0), atol=1e-5)
    assert data.get_state() == state
    words = keras.layers.TextVectorization()
    words.adapt(dataset(["a b", "b c", "b"], 2, workers=0).as_tf_dataset())
    assert words.get_vocabulary()[2] == "b"
    padded = dataset([[1] * n for n in range(1, 40)], 2, pad_value=0, workers=1).as_tf_dataset()
    assert sum(int(tf.reduce_sum(batch)) for batch in padded) == sum(range(40))
