"""Tells what kind of input is being read, and how a user would wrap it."""

import inspect
import sys
from collections.abc import Sequence
from typing import NamedTuple

from keras_sharedfeed.batches.batch import Batch
from keras_sharedfeed.batches.composite import Foreign
from keras_sharedfeed.batches.tree import flatten
from keras_sharedfeed.delivery.pipeline import Pipeline
from keras_sharedfeed.plan.generators import reachable
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.producers.executor import Executor
from keras_sharedfeed.producers.threads import Threads
from keras_sharedfeed.sources.image_layers import among
from keras_sharedfeed.sources.iterables import is_stream, length_of
from keras_sharedfeed.sources.source import Division, Traits
from keras_sharedfeed.sources.tf_data import TFData
from keras_sharedfeed.system.imports import is_a

TF_DATA, ARRAYS = "tf.data pipeline", "arrays"
FOREIGN = (
    TF_DATA,
    "DataLoader",
    "Grain dataset",
)  # These load in ways of their own, even if wrapped.


class Loader(NamedTuple):
    """Whatever loads the batches. The defaults describe an input that Keras reads by itself.

    Attributes:
        kind: What its users call it, or "" if our producers do the loading.
        indexed: The arguments with which a `SharedQueueDataset` would divide its work, if any do.
        stream: Those with which one would read it in a single producer.
        workers: The number of its own workers, if it has any.
        option: The argument that sets their number, if any number gives the same samples.
        inner: What `sf.profile` would have to read, to do their work in this process.
        tf_data: The `tf.data.Dataset`, if it is one.
        image_layers: The layers that its code holds, and whose work `sf.augment` can do.
    """

    kind: str = ""
    indexed: str = ""
    stream: str = ""
    workers: int = 0
    option: str = ""
    inner: str = "dataset"
    tf_data: Foreign = None
    image_layers: Sequence[str] = ()
    is_wrapped: bool = False
    traits: Traits = Traits(Division.NONE)
    settings: Settings = Settings()
    executor: type[Executor] = Threads
    example: Batch | None = None


def loader_of(given: object, pipeline: Pipeline | None) -> Loader:
    """Describes the input as it is now. `pipeline` is its own, if it is a dataset of ours."""
    if pipeline is None:
        return _plain(given)._replace(image_layers=_image_layers(given))
    traits = pipeline.traits
    loader = Loader() if traits.is_indexed else _plain(pipeline.source.given())
    if isinstance(pipeline.source, TFData):
        loader = _plain(pipeline.source.dataset)
    return (loader if loader.kind in FOREIGN else Loader())._replace(
        stream="",
        image_layers=_image_layers(pipeline.settings.functions, pipeline.source.user_code()),
        is_wrapped=True,
        traits=traits,
        settings=pipeline.settings,
        executor=pipeline.executor,
        example=pipeline.example,
    )


def _image_layers(*roots: object) -> list[str]:
    """A generator that runs holds its layers in its variables, or finds them among its globals."""
    frames = [one.gi_frame for one in roots if inspect.isgenerator(one) and one.gi_frame]
    named = (frame.f_globals.get(name) for frame in frames for name in frame.f_code.co_names)
    return among(reachable([*roots, *named, *(dict(frame.f_locals) for frame in frames)]))


def _plain(given: Foreign) -> Loader:
    tf = sys.modules.get("tensorflow")
    if tf and isinstance(given, tf.data.Dataset | tf.distribute.DistributedDataset):
        return Loader(TF_DATA, tf_data=given)
    if is_a(given, "torch.utils.data", "DataLoader"):
        loader = Loader("DataLoader", "", "loader", given.num_workers, inner="loader.dataset")
        if is_a(given.dataset, "torch.utils.data", "IterableDataset") or not given.batch_sampler:
            return loader
        indexed = "loader.dataset, sampler=loader.batch_sampler, collate=loader.collate_fn"
        return loader._replace(indexed=indexed, option="num_workers")
    if is_a(given, "keras.utils", "PyDataset"):
        workers = given.workers * given.use_multiprocessing
        indexed = "dataset" * (length_of(given) is not None)
        return Loader("PyDataset", indexed, "dataset", workers, "workers")
    if type(given).__module__.startswith("grain."):
        is_indexed = hasattr(given, "__getitem__") and not is_stream(given)
        return Loader("Grain dataset", "dataset, shuffle=False" * is_indexed, "dataset")
    if inspect.isgenerator(given) or inspect.isgeneratorfunction(given):
        return Loader("generator", "", "generator_function")
    if hasattr(given, "shape") or isinstance(given, dict | tuple | list):
        fields = flatten(given)[1] if (length_of(given) or 0) < 100 else [given]
        if all(hasattr(field, "shape") for field in fields):
            return Loader(ARRAYS, "(x, y), batch_size")
    if hasattr(given, "__getitem__") and length_of(given) is not None:
        return Loader("dataset", "dataset, batch_size")
    return Loader("iterable", "", "iterable")
