"""Feed Keras from shared memory, and see in TensorBoard why the GPU waits.

```python
import keras_sharedfeed as sf

train = sf.SharedQueueDataset((paths, labels), batch_size=64, transform=load_and_augment)
model.fit(train, epochs=10, callbacks=[sf.FeedMonitor("logs")])
```

Terms:
    sample: One example: an array, or tuples and dicts of arrays, numbers and text.
    batch: The samples of one step, stacked field by field.
    source: Where the samples come from. An *indexed* source has a length, and can give any sample
        at any time. A *stream* gives its items only in order.
    pass: Once through a dataset. Each pass has its own shuffle and its own random draws.
    epoch: Keras's unit of training. It is one pass, unless `steps_per_epoch` is set.
    trainer: The process that calls `fit`, or that iterates over the dataset.
    producer: A process or a thread that reads samples, transforms them and builds batches. The
        argument `workers` counts producers, as it does in Keras and torch.
    queue: The batches that are ready, or being built, ahead of their steps.
    worker: One of several trainers that train one model. JAX and torch call it a *rank*. (A *Dask
        worker* is Dask's own term: it runs producers.)
    shard: One worker's part of a dataset. The files of `write_shards` are called shards too.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from keras_sharedfeed.callbacks.backup import BackupAndRestore as BackupAndRestore
    from keras_sharedfeed.callbacks.diagnosis.report import Diagnosis as Diagnosis
    from keras_sharedfeed.callbacks.loggers import DataAgeLogger as DataAgeLogger
    from keras_sharedfeed.callbacks.loggers import FeedMonitor as FeedMonitor
    from keras_sharedfeed.callbacks.loggers import GPUIdleLogger as GPUIdleLogger
    from keras_sharedfeed.callbacks.loggers import QueueFillLogger as QueueFillLogger
    from keras_sharedfeed.callbacks.profile import profile as profile
    from keras_sharedfeed.dataset import SharedQueueDataset as SharedQueueDataset
    from keras_sharedfeed.delivery.pack import pack as pack
    from keras_sharedfeed.distributed.distribute import distribute as distribute
    from keras_sharedfeed.distributed.serve import serve as serve
    from keras_sharedfeed.distributed.shard import shard as shard
    from keras_sharedfeed.errors import FeedError as FeedError
    from keras_sharedfeed.errors import FeedTimeout as FeedTimeout
    from keras_sharedfeed.errors import FeedWarning as FeedWarning
    from keras_sharedfeed.errors import ProducerError as ProducerError
    from keras_sharedfeed.errors import QueueFinished as QueueFinished
    from keras_sharedfeed.io.augment.transform import augment as augment
    from keras_sharedfeed.io.cache.cached import cache as cache
    from keras_sharedfeed.io.images.reader import read_images as read_images
    from keras_sharedfeed.io.tables.csv.reader import read_csv as read_csv
    from keras_sharedfeed.io.tables.jsonl import read_jsonl as read_jsonl
    from keras_sharedfeed.io.tables.parquet import read_parquet as read_parquet
    from keras_sharedfeed.io.tables.tfrecord import read_tfrecord as read_tfrecord
    from keras_sharedfeed.measure.counters import Stats as Stats
    from keras_sharedfeed.prepare.fitted import FittedTransformer as FittedTransformer
    from keras_sharedfeed.prepare.shards import write_shards as write_shards
    from keras_sharedfeed.prepare.transformer import fit_transformer as fit_transformer
    from keras_sharedfeed.queues.shared_queue import SharedQueue as SharedQueue
    from keras_sharedfeed.sources.interleave import interleave as interleave

__version__ = "0.3.0"

# Names are loaded on first use, so that a producer, which imports the package, needs no framework.
_EXPORTS = {
    "callbacks.backup": ["BackupAndRestore"],
    "callbacks.loggers": ["DataAgeLogger", "FeedMonitor", "GPUIdleLogger", "QueueFillLogger"],
    "callbacks.diagnosis.report": ["Diagnosis"],
    "callbacks.profile": ["profile"],
    "dataset": ["SharedQueueDataset"],
    "delivery.pack": ["pack"],
    "errors": ["FeedError", "FeedTimeout", "FeedWarning", "ProducerError", "QueueFinished"],
    "measure.counters": ["Stats"],
    "prepare.fitted": ["FittedTransformer"],
    "prepare.shards": ["write_shards"],
    "prepare.transformer": ["fit_transformer"],
    "queues.shared_queue": ["SharedQueue"],
    "io.augment.transform": ["augment"],
    "io.cache.cached": ["cache"],
    "io.tables.csv.reader": ["read_csv"],
    **{f"io.tables.{kind}": [f"read_{kind}"] for kind in ("jsonl", "parquet", "tfrecord")},
    "io.images.reader": ["read_images"],
    "sources.interleave": ["interleave"],
    **{f"distributed.{name}": [name] for name in ("distribute", "serve", "shard")},
}
_EXTRAS = {
    "prepare": "tables",
    "io.tables": "tables",
    "io.images": "images",
    "io.augment": "images",
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    except ModuleNotFoundError as error:
        for folder, extra in _EXTRAS.items():
            if _HOMES[name].startswith(folder):
                command = f'pip install "keras-sharedfeed[{extra}]"'
                error.add_note(f'sf.{name} needs the extra "{extra}": {command}.')
        raise


def __dir__() -> list[str]:
    return __all__
