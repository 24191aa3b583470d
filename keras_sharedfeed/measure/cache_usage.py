"""What the caches have done in this thread, for the producer to report with its batches.

A cache may lie anywhere: in an interleave, or inside an object of the user's.
"""

import os
import threading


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


usage, start = _Usage(), _Start()
