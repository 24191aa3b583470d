"""A `tf.data.Dataset`: a stream that lives in TensorFlow's runtime, so a thread reads it."""

from collections.abc import Iterator
from typing import Any

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.batch import Batch, packed, to_numpy
from keras_sharedfeed.batches.composite import Foreign, is_composite
from keras_sharedfeed.errors import BadValue, empty_source
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.sources.source import Division, Iteration, Location, Stream, Traits

_INFINITE = -1  # This is `tf.data.INFINITE_CARDINALITY`.


class TFData(Stream):
    """Reads a `tf.data.Dataset` with one iterator for each pass."""

    def __init__(self, dataset: Any) -> None:
        self.dataset, self._readings = dataset, 0
        cardinality = int(dataset.cardinality())
        self._length = cardinality if cardinality >= 0 else None
        self.is_endless = cardinality == _INFINITE
        specs = [spec for spec in trees.flatten(dataset.element_spec)[1] if hasattr(spec, "shape")]
        self._dense = all(type(spec).__name__ == "TensorSpec" for spec in specs)
        self.traits = Traits(Division.NONE, Location.TRAINER)
        self._scalars = self._dense and all(spec.shape.rank == 0 for spec in specs)

    def length(self) -> int | None:
        return self._length

    def check(self, settings: Settings) -> None:
        super().check(settings)
        if self._length == 0:
            raise empty_source("this tf.data.Dataset is empty")
        if _is_plain(settings) and settings.whole_batches and self._scalars:
            raise BadValue(
                "With batch_size=None the source's items are whole batches, but this "
                "tf.data.Dataset gives single values. Pass a batch_size, or call its .batch()."
            )
        if not self._dense and not _is_plain(settings):
            raise BadValue(
                "Ragged and sparse tensors have no NumPy form, so transforms, padding and "
                "shuffle_buffer cannot apply to them. Do that work in the tf.data pipeline."
            )

    def items(self, iteration: Iteration) -> Iterator[Any]:
        for element in self._read(self.dataset, iteration):
            tree, leaves = trees.flatten(element)
            yield trees.unflatten(tree, [v if is_composite(v) else to_numpy(v) for v in leaves])

    def batches(self, iteration: Iteration, settings: Settings) -> Iterator[Batch] | None:
        """With nothing to do in Python, its tensors go to the step as they are."""
        if not _is_plain(settings):
            return None
        drop = settings.drop_remainder and not iteration.every_sample
        size, dataset = settings.batch_size, self.dataset
        return self._tensors(
            dataset.batch(size, drop_remainder=drop) if size else dataset, iteration
        )

    def _tensors(self, dataset: Foreign, iteration: Iteration) -> Iterator[Batch]:
        for element in self._read(dataset, iteration):
            tree, leaves = trees.flatten(element)
            yield Batch.of(tree, leaves if self._dense else [*map(packed, leaves)])

    def _read(self, dataset: Foreign, iteration: Iteration) -> Iterator[Any]:
        """Each iterator takes a shuffle's next seed, so a resumed run uses up the earlier ones."""
        for _ in range(self._readings, iteration.pass_):
            iter(dataset)
        self._readings = max(self._readings, iteration.pass_) + 1
        yield from dataset


def _is_plain(settings: Settings) -> bool:
    others = settings.batch_transform, settings.shuffle_buffer
    return not settings.works_on_samples and others == (None, None)
