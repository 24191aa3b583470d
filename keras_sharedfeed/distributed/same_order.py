"""Workers that each hold a whole source, and leave out the others' parts, need it in one order."""

from collections.abc import Iterator, Sequence

from keras_sharedfeed.batches.batch import Batch
from keras_sharedfeed.batches.composite import Foreign
from keras_sharedfeed.batches.digest import ItemDigest, digest
from keras_sharedfeed.bridge.compat import member, without_v1_wrapper
from keras_sharedfeed.delivery.pipeline import Pipeline
from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.sources.tf_data import TFData

_UNSEEDED = [0, 0]


class SameOrder:
    """Gives each batch a key that the workers compare, and raises if theirs differ."""

    def __init__(self, pipeline: Pipeline) -> None:
        source, settings = pipeline.source, pipeline.settings
        self._is_tf_data, self._is_indexed = isinstance(source, TFData), source.traits.is_indexed
        self._is_checked = settings.shard.count > 1 and settings.max_age is None
        self._seeds = None
        if self._is_checked and isinstance(source, TFData):
            self._seeds = _seeds_if_augmented(source.dataset)

    def key(self, batch: Batch | None) -> int:
        """Workers vote on this."""
        if not (self._is_checked and batch and batch.item_digest):
            return 0
        item_digest = ItemDigest(*batch.item_digest)
        return item_digest.labels or self._seeds or item_digest.targets

    def check(self, keys: Sequence[float], step: int) -> None:
        other = next((n for n, key in enumerate(keys) if key != keys[0]), None)
        if other is None or (self._is_indexed and not all(keys)):
            return
        remedy = (
            "Give each shuffle and list_files one `seed=` on all workers, and leave its "
            "`deterministic` option on."
            if self._is_tf_data
            else "Sort its files, and seed the shuffle that it makes when it is created."
            if self._is_indexed
            else "Sort its files and seed its shuffle, or use a generator function with a "
            "parameter `rng` (the same on all workers) or `shard` (to read a part of its own)."
        )
        raise BadValue(
            "Every worker holds this whole source and leaves out the others' parts, so it must "
            f"give the same items in the same order everywhere. But batch {step} differs between "
            f"workers 0 and {other}, so some rows would be trained twice and some never. {remedy}"
        )


def refuse_unseeded_shuffle(source: object) -> None:
    """This is for workers that cannot compare batches. An endless dataset has no pass to divide."""
    if isinstance(source, TFData) and not source.is_endless and _UNSEEDED in _seeds(source.dataset):
        raise BadValue(
            "The shards of a tf.data.Dataset need one order, but this one is shuffled with no "
            "seed. Give each shuffle and list_files one `seed=` on all workers."
        )


def _seeds(dataset: Foreign) -> list[list[int]]:
    shuffles = (step for step in _steps(dataset) if type(step).__name__.endswith("ShuffleDataset"))
    return [[int(member(step, name)) for name in ("_seed", "_seed2")] for step in shuffles]


def _seeds_if_augmented(dataset: Foreign) -> int | None:
    """Returns a digest of its shuffles' seeds, if all are set and its values may rightly differ."""
    seeds, operations = _seeds(dataset), set()
    for step in _steps(dataset):
        for function in member(step, "_functions")():
            graph = member(function, "function").graph.as_graph_def()
            bodies = graph.node, *(inner.node_def for inner in graph.library.function)
            operations |= {node.op for body in bodies for node in body}
    is_augmented = any(word in name for name in operations for word in ("Random", "Sample"))
    has_inner_shuffle = any("Shuffle" in name for name in operations)
    return digest(seeds) if is_augmented and not (has_inner_shuffle or _UNSEEDED in seeds) else None


def _steps(dataset: Foreign) -> Iterator[Foreign]:
    yield (dataset := without_v1_wrapper(dataset))
    for one in member(dataset, "_inputs")():
        yield from _steps(one)
