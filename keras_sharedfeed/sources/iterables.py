"""Anything iterable, as a stream: a DataLoader, or a dataset of torch, Hugging Face or Grain."""

import copy
import functools
import itertools
import re
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.composite import Foreign
from keras_sharedfeed.errors import AlreadySplit, BadValue, empty_source
from keras_sharedfeed.plan import ownership
from keras_sharedfeed.plan.order import Shard
from keras_sharedfeed.plan.randomness import Randomness
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.sources.source import Division, Iteration, Stream, Traits
from keras_sharedfeed.system.imports import is_a

_FUNCTIONS_SEARCHED = 200


def length_of(iterable: object) -> int | None:
    try:
        return len(iterable) if isinstance(iterable, Sized) else None
    except (TypeError, NotImplementedError):  # A DataLoader raises if its dataset has no length.
        return None


def begun(iterable: Iterable[object]) -> Iterator[object]:
    """Returns an iterator over the items, of which the first has been read already."""
    items = (item for item in iterable)  # A second call of `iter` might rewind the iterable.
    return itertools.chain(list(itertools.islice(items, 1)), items)


def _resumable(iterable: Iterable[object], iteration: Iteration) -> Iterable[object]:
    return iteration.checkpoint.iterate(iterable) if iteration.checkpoint else iterable


def set_epoch(iterable: object, epoch: int) -> None:
    for part in _parts(iterable):
        if callable(method := getattr(part, "set_epoch", None)):
            method(epoch)


def refuse_second_split(iterable: object) -> None:
    """Raises if an iterable that is about to be sharded divides itself among workers already."""
    for part in _parts(iterable):
        by_stage = is_a(part, "webdataset", "DataPipeline") and "split_by_node" in repr(
            part.pipeline
        )
        if getattr(part, "num_replicas", 1) > 1 or getattr(part, "_distributed", None) or by_stage:
            raise AlreadySplit(
                f"This {type(part).__name__} gives each worker its part already, so sf.shard would "
                "leave most samples out. Drop one of the two."
            )


def _parts(iterable: object) -> Iterator[Foreign]:
    """Yields the iterable, and the datasets and samplers inside it, each once."""
    found = [iterable]
    for part in found:
        yield part
        if hasattr(part, "set_epoch") and not is_a(part, "torch.utils.data", "DataLoader"):
            continue  # This part passes the epoch on to what it holds.
        chained = getattr(part, "datasets", None)
        inner = [getattr(part, name, None) for name in ("dataset", "sampler", "batch_sampler")]
        for one in [*inner, *(chained if isinstance(chained, list | tuple) else ())]:
            if one is not None and not any(one is known for known in found):
                found.append(one)


@dataclass(frozen=True)
class Divider:
    """The way in which one iterable divides its items, used as its own library would use it."""

    part: Callable[[Iteration], Iterable[object]]  # It gives the items of `iteration.shard`.
    pieces: int | None = None  # With more parts than this, some would get no items.
    needs_process: bool = False  # It works through a global, so threads cannot share it.


def divider_of(iterable: Foreign) -> Divider | None:
    """Returns None if the iterable has no such way, or if its parts would not add up to it."""
    if is_a(iterable, "datasets", "IterableDataset"):
        if any(map(_counts_items, _stages(getattr(iterable, "_ex_iterable", None)))):
            return None
        shards = iterable.num_shards if hasattr(iterable, "shard") else 1
        return Divider(functools.partial(_hugging_face_part, iterable), shards)
    if is_a(iterable, "webdataset", "DataPipeline"):
        is_whole = iterable.repetitions == 1 and "islice" not in repr(iterable.pipeline)
        if is_whole and type(files := iterable.pipeline[0]).__name__ == "SimpleShardList":
            return Divider(functools.partial(_webdataset_part, iterable), len(files.urls))
    elif _asks_for_worker_info(iterable):
        return Divider(functools.partial(_torch_part, iterable), needs_process=True)
    return None


def _hugging_face_part(dataset: Foreign, iteration: Iteration) -> Iterable[object]:
    part: Iterable[object] = dataset.shard(iteration.shard.count, iteration.shard.index, False)
    set_epoch(part, iteration.pass_)
    return _resumable(part, iteration)


def _webdataset_part(dataset: Foreign, iteration: Iteration) -> Iterator[object]:
    part, files = copy.copy(dataset), copy.copy(dataset.pipeline[0])
    files.urls = files.urls[iteration.shard.index :: iteration.shard.count]
    part.pipeline = [files, *part.pipeline[1:]]
    yield from part


def _torch_part(dataset: Iterable[object], iteration: Iteration) -> Iterator[object]:
    """Poses as a DataLoader's worker, to a dataset that asks `get_worker_info` which one it is."""
    set_epoch(dataset, iteration.pass_)
    # All parts get one seed, as a DataLoader's copies do. Each may shuffle before it divides.
    Randomness.held_by(dataset).seed(iteration.key)
    home = sys.modules["torch.utils.data"].get_worker_info.__globals__
    home["_worker_info"] = info = _WorkerInfo(dataset, iteration.shard, iteration.key)
    try:
        items = begun(_resumable(dataset, iteration))
        # A dataset that has asked only for a seed would give every worker all of its items.
        if info.was_divided or not iteration.shard.index:
            yield from items
    finally:
        if home["_worker_info"] is info:  # The next pass may have set its own by now.
            home["_worker_info"] = None


class _WorkerInfo:
    """Stands in for torch's `WorkerInfo`, and notes whether the dataset asks for the count."""

    def __init__(self, dataset: object, shard: Shard, key: int) -> None:
        self.dataset, self.id, self.seed = dataset, shard.index, (key >> 2) + shard.index
        self.was_divided, self._count = False, shard.count

    @property
    def num_workers(self) -> int:
        self.was_divided = True
        return self._count


def _asks_for_worker_info(dataset: Foreign) -> bool:
    if not is_a(dataset, "torch.utils.data", "IterableDataset"):
        return False
    if is_a(dataset, "torch.utils.data", "ChainDataset"):
        return isinstance(dataset.datasets, list | tuple) and all(
            map(_asks_for_worker_info, dataset.datasets)
        )
    own = (kind for kind in type(dataset).__mro__ if ownership.is_users(kind.__module__))
    members: list[Any] = [member for kind in own for member in vars(kind).values()]
    found = [getattr(member, "__func__", member) for member in members]
    for function in itertools.islice(found, _FUNCTIONS_SEARCHED):
        if type(function) is types.FunctionType and ownership.is_users(function.__module__):
            if "get_worker_info" in ownership.names(function.__code__):
                return True
            found += (value for _, _, value in ownership.mentioned(function))
    return False


def _stages(stage: object) -> Iterator[object]:
    """Yields the stages of a Hugging Face `IterableDataset`."""
    yield stage
    for inner in getattr(stage, "ex_iterables", None) or [getattr(stage, "ex_iterable", None)]:
        if inner is not None:
            yield from _stages(inner)


def _counts_items(stage: object) -> bool:
    """Returns whether a stage keeps other items of a part than of the whole, as `take` does."""
    stops = getattr(stage, "stopping_strategy", "all_exhausted_without_replacement")
    is_counting = re.match("Take|Skip|Step|NoneType", type(stage).__name__)
    return bool(is_counting) or stops != "all_exhausted_without_replacement"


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
        self._length = length_of(iterable)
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
            refuse_second_split(self._iterable)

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

    def items(self, iteration: Iteration) -> Iterator[Any]:
        if self._divider and iteration.shard.count > 1:
            yield from self._divider.part(iteration)
            return
        # Workers that each read it whole must shuffle it alike.
        with Randomness.of().seeded(iteration.key):
            set_epoch(self._iterable, iteration.pass_)
            items = begun(_resumable(self._iterable, iteration))
        yield from map(trees.with_lists, items) if self.traits.item == "batch" else items


def _is_filtered(dataset: object) -> bool:
    is_filter = type(dataset).__name__ == "FilterMapDataset"
    return is_filter or any(map(_is_filtered, getattr(dataset, "parents", ())))
