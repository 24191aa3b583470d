"""The base of a source that adds something to an indexed one."""

from collections.abc import Sequence
from typing import Any

from keras_sharedfeed.batches.batch import Allocate, Array, Batch
from keras_sharedfeed.plan.order import Rows
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.sources.source import Indexed


class Wrapper(Indexed):
    """Forwards everything. One that changes samples overrides `sample`, `samples` and `gather`."""

    def __init__(self, source: Indexed) -> None:
        self.source, self.traits = source, source.traits

    def __len__(self) -> int:
        return len(self.source)

    def sample(self, index: int) -> Any:
        return self.source.sample(index)

    def rows(self) -> Rows:
        return self.source.rows()

    def preload(self, indices: Array) -> None:
        self.source.preload(indices)

    def samples(self, indices: Array) -> Sequence[Any] | None:
        return self.source.samples(indices)

    def gather(self, indices: Array, allocate: Allocate) -> Batch | None:
        return self.source.gather(indices, allocate)

    def label(self, index: int) -> str | None:
        return self.source.label(index)

    def begin_pass(self, seed: int, pass_: int | None) -> None:
        self.source.begin_pass(seed, pass_)

    def end_pass(self) -> None:
        self.source.end_pass()

    def check(self, settings: Settings) -> None:
        self.source.check(settings)

    def name(self, index: int) -> str:
        return self.source.name(index)

    def user_code(self) -> object | None:
        return self.source.user_code()
