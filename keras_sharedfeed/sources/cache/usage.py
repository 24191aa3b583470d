"""What the caches have done in this thread, for the producer to report with its batches.

A cache may lie anywhere: in an interleave, or inside an object of the user's.
"""

import threading


class _Usage(threading.local):
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.reads = self.hits = self.refusals = 0
        self.notices: dict[str, str] = {}  # by a kind that names the cache


usage = _Usage()
