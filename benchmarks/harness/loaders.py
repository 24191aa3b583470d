"""Each way of feeding `fit`, with the settings that are worth trying on a few cores."""

import contextlib
import os

import numpy as np

CORES = len(os.sched_getaffinity(0))
LOADERS = {}  # name -> (a context manager that gives the input of fit, its settings)
OURS = "sharedfeed"
PEERS = ["PyDataset", "from_generator", "DataLoader", "Grain", "SPDL"]


def loader(name, *settings):
    def register(function):
        LOADERS[name] = contextlib.contextmanager(function), list(settings or [{}])
        return function

    return register


def index_batches(work):
    return np.random.default_rng().permutation(len(work)).reshape(-1, work.batch_size)


class Collate:
    def __init__(self, work):
        self.work = work

    def __call__(self, indices):
        samples = [self.work[index] for index in indices.tolist()]
        return tuple(np.stack(field) for field in zip(*samples, strict=True))


def prefetched(work, batches):
    import tensorflow as tf

    shapes = (work.batch_size, *work.shape), (work.batch_size,)
    signature = tf.TensorSpec(shapes[0], work.dtype), tf.TensorSpec(shapes[1], tf.int64)
    dataset = tf.data.Dataset.from_generator(batches, output_signature=signature)
    return dataset.apply(tf.data.experimental.assert_cardinality(work.batches)).prefetch(4)


@loader(OURS)
def ours(work, **settings):
    import keras_sharedfeed as sf

    with sf.SharedQueueDataset(work, work.batch_size, **settings) as dataset:
        yield dataset


loader("sharedfeed, threads", {"executor": "threads"})(ours)


@loader(
    "PyDataset",
    {"workers": 1},
    {"workers": CORES},
    {"workers": CORES, "use_multiprocessing": True},
)
def py_dataset(work, **settings):
    import keras

    class Batches(keras.utils.PyDataset):
        def __len__(self):
            return work.batches

        def __getitem__(self, index):
            return Collate(work)(self.order[index])

        def on_epoch_end(self):
            self.order = index_batches(work)

    batches = Batches(**settings)
    batches.on_epoch_end()
    yield batches


@loader("from_generator")
def from_generator(work):
    yield prefetched(work, lambda: map(Collate(work), index_batches(work)))


@loader("DataLoader", {"num_workers": 0}, {"num_workers": CORES}, {"num_workers": 2 * CORES})
def data_loader(work, num_workers):
    from torch.utils.data import DataLoader

    yield DataLoader(
        work,
        work.batch_size,
        shuffle=True,
        num_workers=num_workers,
        persistent_workers=num_workers > 0,
    )


@loader("Grain", {"threads": 0}, {"threads": CORES}, {"threads": 0, "processes": CORES})
def grain_dataset(work, threads, processes=0):
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    batches = grain.MapDataset.source(work).shuffle(seed=0).batch(work.batch_size)
    dataset = batches.to_iter_dataset(grain.ReadOptions(threads, prefetch_buffer_size=2 * threads))
    if processes:
        dataset = dataset.mp_prefetch(grain.MultiprocessingOptions(processes, 2))
    yield prefetched(work, lambda: iter(dataset))


def _adopt(work):
    global _collate
    _collate = Collate(work)


def _collate_adopted(indices):
    return _collate(indices)


@loader("SPDL", {"threads": 1}, {"threads": CORES}, {"threads": CORES, "processes": True})
def spdl_pipeline(work, threads, processes=False):
    import multiprocessing
    from concurrent.futures import ProcessPoolExecutor

    from spdl.pipeline import PipelineBuilder

    with contextlib.ExitStack() as stack:
        collate, executor = Collate(work), None
        if processes:
            pool = ProcessPoolExecutor(
                threads, multiprocessing.get_context("spawn"), _adopt, [work]
            )
            collate, executor = _collate_adopted, stack.enter_context(pool)

        def batches():
            source = PipelineBuilder().add_source(iter(index_batches(work)))
            stage = source.pipe(collate, concurrency=threads * (1 + processes), executor=executor)
            pipeline = stage.add_sink(3).build(num_threads=threads)
            with pipeline.auto_stop():
                yield from pipeline.get_iterator(timeout=60)

        yield prefetched(work, batches)


@loader("tf.data ops")
def tf_ops(work):
    import tensorflow as tf

    indices = tf.data.Dataset.from_tensor_slices(index_batches(work).ravel())
    yield work.tf_batches(tf, indices).prefetch(tf.data.AUTOTUNE)


@loader("in memory")
def in_memory(work):
    import tensorflow as tf

    yield tf.data.Dataset.from_tensors(Collate(work)(index_batches(work)[0])).repeat(work.batches)
