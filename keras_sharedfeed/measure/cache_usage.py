"""What the caches have done in this thread, for the producer to report with its batches.

A cache may lie anywhere: in an interleave, or inside an object of the user's.
"""

import os
import threading
import weakref
from typing import Protocol


class _Usage(threading.local):
    """Counts one thread's reads from caches since its job began."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.reads = self.hits = self.refusals = 0
        self.notices: dict[str, str] = {}  # Each key names its cache.


class _Start:
    """The latest time that a dataset has started or seen a change. Each cache then looks again.

    A producer takes over its trainer's token, by which they know that one of them has checked.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()  # It is held while a cache looks.
        self.renew()

    def renew(self) -> None:
        self.token = int.from_bytes(os.urandom(8))


class Growing(Protocol):
    """A cache in memory."""

    def bytes_to_come(self) -> int:
        """Returns how much more memory it will take."""


usage, start = _Usage(), _Start()
growing: "weakref.WeakSet[Growing]" = weakref.WeakSet()


def promised_memory() -> int:
    """Returns the bytes that this process's caches have yet to take."""
    return sum(cache.bytes_to_come() for cache in [*growing])
