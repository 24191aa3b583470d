"""What each kind of source provides to a cursor: its passes, and readers that go through them."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Protocol

from keras_sharedfeed.batches.batch import Batch, Position
from keras_sharedfeed.batches.slots import MAX_LENT
from keras_sharedfeed.batches.spec import BatchSpec
from keras_sharedfeed.delivery.position import Item
from keras_sharedfeed.measure.counters import QueueFill
from keras_sharedfeed.plan.reading import Reading
from keras_sharedfeed.producers.jobs import Outcome
from keras_sharedfeed.producers.pool import Pool, Task
from keras_sharedfeed.producers.pools import Pools


class Items(Protocol):
    """Batches in their order, with a `PassEnd` after each pass: a reader, or a filter over one."""

    def next(self, wanted: float, wait: bool) -> Item | None:
        """Returns the next item and moves on.

        Args:
            wanted: The batches that the epoch may still take, with this one.
            wait: If it is False, the result is None unless the item is ready.
        """


class Reader(ABC):
    """Keeps producers busy with the coming batches, and gives them in their order."""

    position: Position  # This is where the next item stands.
    fill = QueueFill()  # This is how full its queue was at the last `poll`.

    @abstractmethod
    def next(self, wanted: float, wait: bool) -> Item | None:
        """See `Items`."""

    @abstractmethod
    def poll(self, wanted: float, held: int) -> None:
        """Asks for more batches, and counts those that are ready. The caller has `held` of them."""

    @abstractmethod
    def close(self, *, broken: bool) -> None:
        """Gives up the batches that were asked for, or keeps them for the next reader."""

    def end_epoch(self) -> None:
        """This is not called if the epoch is left early."""

    def is_stale(self, position: Position) -> bool:
        """Whether a new reader must take over there, since the user's objects have changed."""
        return False

    def is_spent(self) -> bool:
        """Whether no pass will ever give a batch again."""
        return False


class Passes(ABC):
    """One dataset's passes over its source. It holds what all of that dataset's readers share.

    Attributes:
        samples: The source's length, where it has one that stays.
        parts: Into how many parts a pass is cut, where that changes what its batches hold.
        version: It rises when a change to the user's objects outdates the batches built so far.
        must_keep_reader: Whether a new reader would give a pass in another order than the first.
        spec: The fields that every batch must have.
        lock: Whoever uses a reader holds it.
    """

    samples: int | None
    parts: int
    version = 0
    must_keep_reader = False

    def __init__(self, pools: Pools) -> None:
        self.pools, self.settings, self.traits = pools, pools.settings, pools.source.traits
        self.spec, self.lock = BatchSpec(), threading.RLock()

    @abstractmethod
    def length(self, reading: Reading, pass_: int) -> int | None:
        """Returns the number of batches in that pass, where it is known."""

    @abstractmethod
    def reader(self, reading: Reading, start: Position) -> Reader:
        """Opens a reader. One that cannot seek to `start` stands at the beginning of its pass."""

    @abstractmethod
    def catch_up(self, position: Position, *, large: bool) -> None:
        """Acts on changes to the user's objects, as an epoch begins at `position`.

        With `large`, it looks for changes inside large data too.
        """

    @abstractmethod
    def save(self, position: Position, *, epoch_done: bool) -> dict[str, Any]:
        """Returns what a state needs besides the position, to bring user code back there."""

    @abstractmethod
    def restore(self, position: Position, state: Mapping[str, Any], seed: int) -> None:
        """Takes up what `save` has returned."""

    def seek(self, reader: Reader, start: Position) -> Items:
        """Returns the reader's items from `start` on."""
        return reader

    def preview(self, reading: Reading) -> Reader | None:
        """Opens a reader to peek into, if peeking into an ordinary one would have effects."""
        return None

    def look_ahead_buffer(self) -> list[Item]:
        """Returns the list in which a cursor holds the item that it has looked at."""
        return []

    def close(self) -> None:
        """It leaves no reference cycle, so the user's objects go as soon as the dataset does."""
        self.pools.close()

    # The rest is for readers.

    @property
    def needs_spec(self) -> bool:
        """A shard takes every step, with no rows if need be, so it must know the fields."""
        return self.settings.shard.count > 1 and self.spec.empty is None

    def read_ahead(self, wanted: float) -> float:
        """Returns how many batches may be asked for, if the epoch may still take `wanted`.

        Threads build nothing for a later epoch, since a callback may be about to change the objects
        that they use.
        """
        return math.inf if self.pools.executor.has_copies else wanted

    def collect(self, pool: Pool, task: Task, reading: Reading) -> Outcome | None:
        """Waits for a task. None says that a thread has taken over, which must be asked again."""
        if (outcome := self.pools.collect(pool, task, MAX_LENT + reading.burst)) is None:
            self._restart()
        return outcome

    def accept(self, batch: Batch) -> None:
        """Learns from a batch that a reader is about to give, and checks its fields."""
        self.pools.autotuner.weigh(batch)
        if batch.leaves:
            self.spec.check(batch)

    @abstractmethod
    def _restart(self) -> None:
        """Makes readers use new producers."""
