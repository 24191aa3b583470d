"""A `keras.utils.PyDataset`: indexed batches, with hooks that may change it between passes."""

import copy
import sys
from collections.abc import Iterator
from typing import Any

from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.sources.generator import GeneratorFunction
from keras_sharedfeed.sources.hooks import EpochHooks
from keras_sharedfeed.sources.source import Division, Indexed, Iteration, Traits

_HOOKS = ("on_epoch_begin", "on_epoch_end")


def from_py_dataset(dataset: Any) -> Indexed | GeneratorFunction:
    return Endless(dataset) if _length(dataset) is None else PyDatasetBatches(dataset)


def _has_hooks(dataset: Any) -> bool:
    base = sys.modules["keras"].utils.PyDataset
    own = (getattr(getattr(dataset, hook), "__func__", None) for hook in _HOOKS)
    return [*own] != [getattr(base, hook) for hook in _HOOKS]


def _length(dataset: Any) -> int | None:
    try:
        length: int | None = dataset.num_batches
    except NotImplementedError:
        return None
    return length


def _refuse_batching(settings: Settings) -> None:
    if not settings.whole_batches:
        raise BadValue(
            "A PyDataset's items are whole batches already, so batch_size and sampler cannot "
            "apply. Drop them, and set the size in the PyDataset."
        )


class PyDatasetBatches(Indexed):
    """A PyDataset with a length, of which each item is one batch."""

    def __init__(self, dataset: Any) -> None:
        self.dataset, self.count = dataset, int(dataset.num_batches)
        self.traits = Traits(
            Division.BY_INDEX, item="batch", has_hooks=_has_hooks(dataset), is_mutable=True
        )
        if self.traits.has_hooks:
            self.hooks = EpochHooks(dataset)

    def __len__(self) -> int:
        return self.count

    def check(self, settings: Settings) -> None:
        super().check(settings)
        _refuse_batching(settings)

    def refresh(self) -> None:
        self.count = int(self.dataset.num_batches)

    def given(self) -> object:
        return self.dataset

    def sample(self, index: int) -> Any:
        return self.dataset[index]

    def name(self, index: int) -> str:
        return f"item {index} of the PyDataset"


class Endless(GeneratorFunction):
    """A PyDataset with no length. Its only pass never ends."""

    def __init__(self, dataset: Any) -> None:
        def batches() -> Any:
            dataset.on_epoch_end()  # Stock `fit` calls it once before the first epoch.
            dataset.on_epoch_begin()
            return iter(dataset)

        super().__init__(batches)
        self._dataset = dataset
        self.traits = Traits(
            Division.NONE, item="batch", has_hooks=_has_hooks(dataset), is_mutable=True
        )

    def given(self) -> object:
        return self._dataset

    def items(self, iteration: Iteration) -> Iterator[Any]:
        """The hooks run here, between two items, so that a resume replays them as well."""
        for number, batch in enumerate(super().items(iteration), 1):
            if (
                not (self.traits.has_hooks and iteration.epoch_steps)
                or number % iteration.epoch_steps
            ):
                yield batch
                continue
            last = copy.deepcopy(batch)
            self._dataset.on_epoch_end()
            yield last
            self._dataset.on_epoch_begin()

    def check(self, settings: Settings) -> None:
        super().check(settings)
        _refuse_batching(settings)
