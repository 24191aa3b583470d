"""An iterable as a stream: each pass calls `iter` on it."""

from collections.abc import Iterable, Iterator
from typing import Any

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.composite import Foreign
from keras_sharedfeed.errors import BadValue, empty_source
from keras_sharedfeed.plan.randomness import Randomness
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.sources.iterables import protocol
from keras_sharedfeed.sources.iterables.protocol import Divider, divider_of, is_a
from keras_sharedfeed.sources.source import Division, Stream, Traits, Visit


def is_stream(value: Foreign) -> bool:
    """Whether it is to be iterated, even if it seems to take an index."""
    if is_a(value, "torch.utils.data", "IterableDataset"):
        return str(type(value).__getitem__.__module__).startswith("torch.")
    is_grain = type(value).__module__.startswith("grain.")
    return is_grain and _is_filtered(value)  # Its indices give None for what it leaves out.


def can_start_again(value: object) -> bool:
    """An iterator can only if its `__iter__` does more than to return it."""
    code = getattr(getattr(type(value), "__iter__", None), "__code__", None)
    is_rewound = code is not None and bool(code.co_names)
    return isinstance(value, Iterable) and (is_rewound or not isinstance(value, Iterator))


class Iterated(Stream):
    """It is read whole, until `placed` finds that it can be divided."""

    def __init__(self, iterable: Foreign, divider: Divider | None = None) -> None:
        self._iterable, self._divider = iterable, divider
        self._length = protocol.length_of(iterable)
        is_loader = is_a(iterable, "torch.utils.data", "DataLoader")
        is_batched = is_loader and iterable.batch_sampler is not None
        self.traits = Traits(
            Division.BY_PRODUCER if divider else Division.NONE,
            item="batch" if is_batched else "sample",
            pieces=divider.pieces if divider else None,
            has_order=True,
        )

    def check(self, settings: Settings) -> None:
        super().check(settings)
        if self._length == 0:
            name = type(self._iterable).__name__
            raise empty_source(f"this {name} is empty")
        if self.traits.item == "batch" and not settings.whole_batches:
            raise BadValue(
                "This DataLoader's items are whole batches already, so batch_size cannot apply. "
                "Drop it, or pass `loader.dataset` as the source."
            )
        if settings.shard.count > 1:
            protocol.refuse_second_split(self._iterable)

    def placed(self, settings: Settings, *, in_processes: bool) -> Stream:
        divider, workers = divider_of(self._iterable), settings.shard.count
        if divider is None or (divider.pieces or workers + 1) < max(2, workers):
            return self
        if divider.needs_process and not in_processes:
            return self
        # Each part may end with a short batch, which would make the length inexact.
        is_exact = self._length is not None and settings.workers is None and workers == 1
        return self if is_exact else Iterated(self._iterable, divider)

    def length(self) -> int | None:
        return self._length

    def given(self) -> object:
        return self._iterable

    def user_code(self) -> object:
        # The generators of the parts must not differ.
        return () if self._divider else self._iterable

    def items(self, visit: Visit) -> Iterator[Any]:
        if self._divider and visit.shard.count > 1:
            yield from self._divider.part(visit)
            return
        # Workers that each read it whole must shuffle it alike.
        with Randomness.of().seeded(visit.key):
            protocol.set_epoch(self._iterable, visit.pass_)
            items = protocol.begun(self._iterable)
        yield from map(trees.with_lists, items) if self.traits.item == "batch" else items


def _is_filtered(dataset: object) -> bool:
    is_filter = type(dataset).__name__ == "FilterMapDataset"
    return is_filter or any(map(_is_filtered, getattr(dataset, "parents", ())))
