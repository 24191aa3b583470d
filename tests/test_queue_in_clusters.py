"""A SharedQueue under MultiWorkerMirroredStrategy. The examples cover a parameter server."""

import json

from clusters import launch


def test_two_workers_train_each_batch_of_one_queue_once(tmp_path):
    script = """
        import os
        import keras, numpy as np, tensorflow as tf
        import keras_sharedfeed as sf
        from clusters import report

        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        me, name = strategy.cluster_resolver.task_id, os.getcwd()
        shared = sf.SharedQueue.connect(name, timeout=200) if me else sf.SharedQueue(name)
        if me == 0:
            for start in range(0, 63, 3):
                shared.put((np.zeros((3, 1), "float32"), np.arange(start, start + 3.0)))
            shared.finish()
        with strategy.scope():
            model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
            model.compile("sgd", "mae")
        data = sf.shard(sf.SharedQueueDataset(shared, 8), strategy)
        loss = sf.distribute(model).fit(data, verbose=0).history["loss"]
        report(f"{me}.json", loss=loss, samples=data.stats().samples)
    """
    launch(tmp_path, script)
    workers = [json.loads((tmp_path / f"{index}.json").read_text()) for index in range(2)]
    assert sum(worker["samples"] for worker in workers) == 63
    assert all(worker["samples"] for worker in workers)
    assert all(abs(worker["loss"][0] - 31) < 1e-4 for worker in workers)
