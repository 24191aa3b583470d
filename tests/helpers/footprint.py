"""Measures what a script and its producers hold, so that a leak shows."""

import gc
import threading

import psutil
from support import producers


def counts():
    """The descriptors and threads of this process, and the descriptors of each producer."""
    gc.collect()
    me, family = psutil.Process(), producers()
    return me.num_fds(), threading.active_count(), [one.num_fds() for one in family]


def private_bytes():
    sizes = [one.memory_info() for one in [psutil.Process(), *producers()]]
    return sum(size.rss - size.shared for size in sizes)
