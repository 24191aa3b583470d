"""What iterables and samplers of other libraries have in common. None of those is imported."""

import itertools
import sys
from collections.abc import Iterable, Iterator, Sized

from keras_sharedfeed.batches.composite import Foreign
from keras_sharedfeed.errors import AlreadySplit


def is_a(value: object, module: str, name: str) -> bool:
    """A library that has not been imported cannot have made the value."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and kind in type(value).__mro__  # torch's would take any iterable


def length_of(iterable: object) -> int | None:
    try:
        return len(iterable) if isinstance(iterable, Sized) else None
    except (TypeError, NotImplementedError):  # a DataLoader whose dataset has none
        return None


def begun(iterable: Iterable[object]) -> Iterator[object]:
    """Its items, of which the first has been read."""
    items = (item for item in iterable)  # which calls `iter` only once: that may rewind it
    return itertools.chain(list(itertools.islice(items, 1)), items)


def set_epoch(iterable: object, epoch: int) -> None:
    for part in _parts(iterable):
        if callable(method := getattr(part, "set_epoch", None)):
            method(epoch)


def refuse_second_split(iterable: object) -> None:
    """For one that is about to be sharded."""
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
    """It, and the datasets and samplers inside it, each once."""
    found = [iterable]
    for part in found:
        yield part
        if hasattr(part, "set_epoch") and not is_a(part, "torch.utils.data", "DataLoader"):
            continue  # it answers for what it holds
        chained = getattr(part, "datasets", None)
        inner = [getattr(part, name, None) for name in ("dataset", "sampler", "batch_sampler")]
        for one in [*inner, *(chained if isinstance(chained, list | tuple) else ())]:
            if one is not None and not any(one is known for known in found):
                found.append(one)
