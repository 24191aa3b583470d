"""Under `on_error="skip"`, leaves out the samples that do not fit the rest of their batch."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.batch import Allocate, Batch, on_heap
from keras_sharedfeed.batches.collate import Namer, Stacker
from keras_sharedfeed.batches.padding import Padder
from keras_sharedfeed.batches.spec import BatchSpec
from keras_sharedfeed.errors import BadBatch

Collator: TypeAlias = Stacker | Padder

_MOST_KINDS = 8  # in one batch


class _Kind(NamedTuple):
    """Samples that fit together."""

    collator: Collator
    indices: list[int]


class Sorter:
    """It sorts samples by kind, and keeps the commonest. The first may be the odd one."""

    def __init__(
        self,
        make: Callable[[Allocate], Collator],
        allocate: Allocate,
        name: Namer,
        usual: Callable[[], Batch],
    ) -> None:
        """`usual` gives a batch of other samples, to decide between kinds that are as common."""
        self._make, self._allocate, self._name, self._usual = make, allocate, name, usual
        self._kinds: list[_Kind] = []
        self._misfit: BadBatch | None = None
        self._skipped: list[str] = []

    def add(self, index: int, sample: object) -> None:
        misfit = None
        for kind in self._kinds:
            try:
                kind.collator.add(index, sample)
                return kind.indices.append(index)
            except BadBatch as error:
                misfit = misfit or error
        try:
            (collator := self._make(on_heap if self._kinds else self._allocate)).add(index, sample)
        except BadBatch as error:  # it fits no batch
            return self._skipped.append(str(error))
        self._kinds.append(_Kind(collator, [index]))
        self._misfit = self._misfit or misfit
        if self._misfit and len(self._kinds) > _MOST_KINDS:
            raise self._misfit
        return None

    def finish(self) -> Batch:
        batches = [kind.collator.finish() for kind in self._kinds] or [Batch()]
        kept = self._commonest(batches, self._misfit) if self._misfit else batches[0]
        for kind, batch in zip(self._kinds, batches, strict=False):
            if batch is not kept:
                why = f"is {_sketch(batch)}, where the others of its batch are {_sketch(kept)}."
                self._skipped += (f"{self._name(index)} {why}" for index in kind.indices)
        kept.skipped = tuple(self._skipped)
        return kept

    def _commonest(self, batches: list[Batch], misfit: BadBatch) -> Batch:
        """If most of the samples would be lost, the fault is not theirs."""
        total = sum(batch.rows for batch in batches)
        largest = max(batches, key=lambda batch: batch.rows)
        if 2 * largest.rows > total:
            return largest
        usual = self._usual()
        for exact in (True, False) if isinstance(self._kinds[0].collator, Padder) else (True,):
            alike = [b for b in batches if _sketch(b, exact) == _sketch(usual, exact)]
            if len(alike) == 1 and 2 * alike[0].rows >= total:
                return alike[0]
        raise misfit


def _sketch(batch: Batch, with_sizes: bool = True) -> str:
    """Of one sample, such as `(uint8[32, 32, 3], int64[])`."""
    fields = BatchSpec.of(batch).fields
    sizes = ([*shape[1:]] if with_sizes else len(shape) for _, shape in fields)
    names = [f"{dtype}{size}" for (dtype, _), size in zip(fields, sizes, strict=True)]
    return str(trees.unflatten(batch.tree, names)).replace("'", "")
