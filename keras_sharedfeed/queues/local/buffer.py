"""The local queue's contents and rules, apart from any socket."""

import random
from collections import deque
from typing import NamedTuple

from keras_sharedfeed.batches.slots import Slots
from keras_sharedfeed.queues.endpoint import Options, Status
from keras_sharedfeed.queues.local.messages import Message

_SPARE_SLOTS = 16


class Item(NamedTuple):
    slot: int
    nbytes: int
    described: Message  # what a reader needs to find the batch in the slot


class Buffer:
    """A batch is written into a reserved slot, and only then committed: none is ever partial."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.slots = Slots()
        self.finished = False
        self._items: deque[Item] = deque()
        self._reserved: dict[int, tuple[int, bool]] = {}  # by slot, its bytes and `returned`
        self._nbytes = self._put = self._taken = self._dropped = 0

    @property
    def status(self) -> Status:
        counts = self._put, self._taken, self._dropped
        return Status(len(self._items), self._nbytes, *counts, self.finished and not self._reserved)

    @property
    def oldest(self) -> float | None:
        """When that batch was put."""
        return min((item.described["finished"] for item in self._items), default=None)

    def reserve(self, nbytes: int, *, returned: bool = False) -> int | None:
        reserved = sum(size for size, _ in self._reserved.values())
        fits = returned or self._fits(len(self._reserved) + 1, reserved + nbytes)
        if not fits and self.options.when_full == "block":
            return None
        slot = self.slots.take()
        self._reserved[slot] = nbytes, returned
        return slot

    def commit(self, slot: int, described: Message) -> None:
        nbytes, returned = self._reserved.pop(slot)
        if returned:
            self.put_back(Item(slot, nbytes, described))
            return
        while self.options.when_full == "drop_oldest" and not self._fits(1, nbytes):
            self.free(self._remove(0).slot)
            self._dropped += 1
        self._items.append(Item(slot, nbytes, described))
        self._nbytes += nbytes
        self._put += 1

    def take(self) -> Item | None:
        options, size = self.options, len(self._items)
        # When the bytes are full before `min_after_dequeue` is reached, waiting would never end.
        stuck = size and self._nbytes + self._nbytes // size > options.max_bytes
        if size <= (0 if self.finished or stuck else options.min_after_dequeue):
            return None
        self._taken += 1
        place = random.SystemRandom().randrange(size) if options.order == "random" else 0
        return self._remove(place)

    def put_back(self, item: Item) -> None:
        self._items.appendleft(item)
        self._nbytes += item.nbytes
        self._taken -= 1

    def free(self, slot: int) -> None:
        self._reserved.pop(slot, None)
        self.slots.give_back(slot)
        self.slots.trim(keep=self.options.capacity - len(self._items) + _SPARE_SLOTS)

    def _fits(self, count: int, nbytes: int) -> bool:
        options = self.options
        has_place = len(self._items) + count <= options.capacity
        return has_place and self._nbytes + nbytes <= options.max_bytes

    def _remove(self, place: int) -> Item:
        item = self._items[place]
        del self._items[place]
        self._nbytes -= item.nbytes
        return item
