"""A `keras.utils.PyDataset`: indexed batches, with hooks that may change it between passes."""

import sys
from collections.abc import Callable
from typing import Any

from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.plan.order import key_of
from keras_sharedfeed.plan.randomness import Randomness
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.sources.generator import GeneratorFunction
from keras_sharedfeed.sources.source import Division, Indexed, Traits, Wrapper

_HOOKS = ("on_epoch_begin", "on_epoch_end")


def from_py_dataset(dataset: Any) -> Indexed | GeneratorFunction:
    if _length(dataset) is None:
        return Endless(dataset)
    base, batches = sys.modules["keras"].utils.PyDataset, PyDatasetBatches(dataset)
    own = (getattr(getattr(dataset, hook), "__func__", None) for hook in _HOOKS)
    return batches if [*own] == [getattr(base, hook) for hook in _HOOKS] else EpochHooks(batches)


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
    traits = Traits(Division.BY_INDEX, item="batch")

    def __init__(self, dataset: Any) -> None:
        self.dataset, self.count = dataset, int(dataset.num_batches)

    def __len__(self) -> int:
        return self.count

    def check(self, settings: Settings) -> None:
        super().check(settings)
        _refuse_batching(settings)

    def sample(self, index: int) -> Any:
        return self.dataset[index]

    def name(self, index: int) -> str:
        return f"item {index} of the PyDataset"


class EpochHooks(Wrapper):
    """The hooks run in the trainer, on the user's own object; producers get it as they leave it."""

    source: PyDatasetBatches

    def __init__(self, source: PyDatasetBatches) -> None:
        super().__init__(source)
        self.traits = source.traits._replace(has_hooks=True)
        self._dataset = source.dataset
        self._passes = 0  # of the dataset's own that have begun
        self._open: int | None = None  # the key of a pass whose end is still to come

    def begin_pass(self, seed: int, pass_: int | None) -> None:
        self.end_pass()
        if pass_ is None:
            self._begin(key_of(seed, "hooks"))
            return
        # After a resume, the hooks of the passes before bring the object to where it was.
        for earlier in range(self._passes, pass_):
            self._begin(key_of(seed, "hooks", earlier))
            self.end_pass()
        self._passes = pass_ + 1
        self._begin(key_of(seed, "hooks", pass_))

    def end_pass(self) -> None:
        if self._open is not None:
            key, self._open = self._open, None
            self._run(self._dataset.on_epoch_end, key + 1)

    def _begin(self, key: int) -> None:
        self._open = key
        self._run(self._dataset.on_epoch_begin, key)
        if not len(self):
            raise BadValue("A PyDataset must hold a batch, but its epoch hooks left it empty.")

    def _run(self, hook: Callable[[], Any], key: int) -> None:
        # Seeded, so that every worker of a cluster and every resumed run shuffles alike.
        with Randomness.of().seeded(key):
            hook()
        self.source.count = int(self._dataset.num_batches)


class Endless(GeneratorFunction):
    """One with no length. Its only pass never ends."""

    traits = Traits(Division.NONE, item="batch")

    def __init__(self, dataset: Any) -> None:
        def batches() -> Any:
            dataset.on_epoch_begin()
            return iter(dataset)

        super().__init__(batches)

    def check(self, settings: Settings) -> None:
        super().check(settings)
        _refuse_batching(settings)
