"""What each kind of source provides to a pipeline: its passes, and readers that go through them."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from keras_sharedfeed.batches.batch import Batch, Position
from keras_sharedfeed.batches.spec import BatchSpec
from keras_sharedfeed.delivery.position import ReadOptions
from keras_sharedfeed.delivery.replay import Replay
from keras_sharedfeed.measure.counters import QueueFill
from keras_sharedfeed.measure.policy import Policy
from keras_sharedfeed.producers.autotuner import Autotuner, ClusterAutotuner
from keras_sharedfeed.producers.pools import Pools
from keras_sharedfeed.producers.streams import producer_count


class Moved(Exception):
    """A thread has replaced the producers. The reader must be asked for its batch again."""


class Reader(ABC):
    """Asks producers for batches, and gives them in their order."""

    position: Position  # of the batch that `next` gives
    fill = QueueFill()  # as of the last `look`
    wanted = math.inf  # batches that may be asked for before `next` needs them

    @abstractmethod
    def look(self, peeked: int) -> None:
        """Ask for batches, and count those that are ready, `peeked` among them."""

    @abstractmethod
    def next(self, loans: int) -> Batch | None:
        """Wait for the batch at `position`, and move on. None comes once, after each pass."""

    @abstractmethod
    def close(self, *, broken: bool) -> None:
        """Give up the batches that were asked for, or keep them for the next reader."""

    def is_ready(self) -> bool:
        """Whether `next` would give a batch without waiting or building, as of the last `look`."""
        return False

    def prefetch(self) -> None:
        """Ask for as many batches as there is room for, if it knows which come next."""

    def end_epoch(self) -> None:
        """Not called if the epoch is left early."""

    def preview(self) -> "Reader | None":
        """Another reader to peek into, if peeking into this one would have effects."""
        return None

    def pass_is_over(self) -> bool:
        """Whether `next` is known to give None. It does not wait."""
        return False

    def is_spent(self) -> bool:
        """Whether no pass will ever give a batch again."""
        return False


class Passes(ABC):
    """One dataset's. Its attributes are what all of its readers share."""

    samples: int | None  # the source's length, where it has one that stays
    replay: Replay | None = None  # A stream has one if it is read again to resume.
    version = 0  # of the user's objects, as far as their changes act
    parts: int  # that a pass is cut into, where that changes what its batches hold

    def __init__(self, pools: Pools) -> None:
        workers = producer_count(pools.source.traits, pools.settings)
        kind = ClusterAutotuner if pools.settings.on_dask else Autotuner
        self.pools, self.autotuner = pools, kind(pools, workers)
        self.traits, self.settings, self.counts = pools.source.traits, pools.settings, pools.counts
        self.spec, self.lock = BatchSpec(), threading.RLock()
        self.peeked: list[Batch | None] = []  # from a live stream, which cannot give it again

    @property
    def needs_spec(self) -> bool:
        """A shard takes every step, with no rows if need be, so it must know the fields."""
        return self.settings.shard.count > 1 and self.spec.empty is None

    def move_to_thread(self, reason: str) -> None:
        """From now on one thread builds the batches, in order, from the user's own objects."""
        self.pools.move_to_thread(reason)
        self.autotuner.policy = Policy(1, fixed=True)

    def close(self) -> None:
        """It leaves no cycle, so the user's objects go as soon as the dataset does."""
        self.pools.close()

    @abstractmethod
    def catch_up(self, position: Position, *, large: bool) -> None:
        """Called as an epoch begins there. It moves `version` if batches must be built anew.

        With `large`, it looks for changes inside large data too.
        """

    @abstractmethod
    def restart(self) -> None:
        """Makes later readers use new producers, which get the settings as they are then."""

    @abstractmethod
    def length(self, options: ReadOptions, pass_: int) -> int | None:
        """Batches in that pass, where that is known."""

    @abstractmethod
    def reader(self, options: ReadOptions, start: Position) -> Reader: ...

    @abstractmethod
    def save(self, position: Position, *, epoch_done: bool) -> dict[str, Any]:
        """What a state needs besides the position, to bring user code back to where it was."""

    @abstractmethod
    def restore(self, position: Position, state: Mapping[str, Any]) -> None: ...
