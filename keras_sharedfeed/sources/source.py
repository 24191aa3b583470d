"""What the engine asks of a source. `sources/` has one file for each kind."""

import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_sharedfeed.batches.batch import Allocate, Array, Batch
from keras_sharedfeed.plan.order import Rows, Shard
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.producers.shared_pickle import SharedPickle

_parcels: "weakref.WeakKeyDictionary[Source, weakref.ref[SharedPickle]]" = (
    weakref.WeakKeyDictionary()
)
_BLOCK = 64
_packing = threading.Lock()


class Visit(NamedTuple):
    """One pass over a stream, by one producer."""

    key: int  # the same for all shards of a pass
    shuffle: bool
    shard: Shard
    every_sample: bool = False


class Source:
    in_process = False  # cannot leave this process, so it is read in a thread
    is_live = False  # others fill it, and what has been read is gone
    is_remote = False  # on another machine
    gives_batches = False  # unless the user says otherwise
    has_hooks = False  # changes between passes, so each pass is shipped anew
    shards_itself = False  # a stream that gives only the items of `Visit.shard`
    runs_once = False  # a stream that is read in one producer, although it shards itself

    def check(self, settings: Settings) -> None:
        """Raise if the settings cannot apply to this source."""

    def parcel(self) -> SharedPickle:
        """The shared copy. The sides of a split use one, for as long as either holds it."""
        with _packing:
            parcel = _parcels[self]() if self in _parcels else None
            if parcel is None:
                parcel = SharedPickle(self, "source")
                _parcels[self] = weakref.ref(parcel)
            return parcel


class Indexed(Source, ABC):
    runs_user_code = True  # which may draw random numbers

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def sample(self, index: int) -> Any: ...

    def rows(self) -> Rows:
        return Rows(len(self))

    def samples(self, indices: Array) -> Sequence[Any] | None:
        """These samples, if it is quicker to read them at once."""
        return None

    def gather(self, indices: Array, allocate: Allocate) -> Batch | None:
        """These samples as a batch, if that needs no loop over them."""
        return None

    def preload(self, indices: Array) -> None:
        """A hint that these samples are read next."""

    def label(self, index: int) -> str | None:
        """What names this sample to a person, such as its path. It must not load anything."""
        return None

    def begin_pass(self, seed: int, pass_: int | None) -> None:
        """Called in the trainer if `has_hooks`. `pass_` is None outside the dataset's own."""

    def end_pass(self) -> None:
        """Called in the trainer if `has_hooks`."""

    def items(self, visit: Visit) -> Iterator[Any]:
        """One pass as a stream, for `interleave` and for the tools that prepare data."""
        if self.has_hooks:
            self.begin_pass(visit.key, None)
        rows = self.rows()
        order = rows.shuffled(visit.key, _BLOCK) if visit.shuffle else np.arange
        stride = _BLOCK * rows.span(_BLOCK)
        for start in range(0, len(rows), stride):
            indices = rows.resolve(order(start, min(start + stride, len(rows))))
            indices = indices[(visit.shard.index - start) % visit.shard.count :: visit.shard.count]
            self.preload(indices)
            yield from map(self.sample, indices.tolist())
        if self.has_hooks:
            self.end_pass()

    def name(self, index: int) -> str:
        label = self.label(index)
        return f"sample {index} ({label})" if label else f"sample {index}"


class Stream(Source, ABC):
    shuffles_itself = False  # follows `Visit.shuffle` without a buffer

    @abstractmethod
    def items(self, visit: Visit) -> Iterator[Any]: ...

    def batches(self, visit: Visit, settings: Settings) -> Iterator[Batch] | None:
        """Finished batches, if the source can meet `settings` better than the engine."""
        return None

    def length(self) -> int | None:
        """Items in a pass, where that is known."""
        return None
