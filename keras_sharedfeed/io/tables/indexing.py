"""Indexes many files on all cores, with a progress bar."""

import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor, wait

import pyarrow as pa

from keras_sharedfeed.errors import FeedError, empty_source, warn
from keras_sharedfeed.io.storage.store import REQUESTS, File, any_remote, in_parallel
from keras_sharedfeed.io.tables.index import (
    Index,
    IndexCache,
    Indexer,
    Scan,
    ScannedChunk,
    ScanTask,
    entry_name,
)
from keras_sharedfeed.measure.watchdog import TICK
from keras_sharedfeed.system import machine
from keras_sharedfeed.system.helper import HelperProcess

_QUIET_SECONDS = 1.0  # The bar appears after this time.
_SPREAD_BYTES = 32 * 10**6  # So much is worth starting processes for.
_MOST_CORES = 16  # More would only wait for the threads that cut the files into chunks.


def index_files(files: list[File], scan: Scan) -> list[Index]:
    """Returns the indexes of the files that have rows."""
    stamps = in_parallel(
        lambda f: f.store.listed_stamp(f.path) or f.store.stamp(f.path), files, any_remote(files)
    )
    cache = IndexCache([*map(entry_name, files, stamps)])
    indexes = [Index(file, stamp, scan, cache) for file, stamp in zip(files, stamps, strict=True)]
    if missing := [index for index in indexes if not index.load()]:
        if cache.writable != cache.root:
            warn(
                f"{cache.root} is not writable, so new indexes are kept in {cache.writable}. Set "
                "SHAREDFEED_CACHE to choose another folder."
            )
        try:
            _ParallelIndexer(missing, scan).build()
        except BaseException:
            cache.release()  # Otherwise a traceback would hold it.
            raise
    cache.trim()
    if not (filled := [index for index in indexes if len(index.chunks)]):
        raise empty_source(f"{indexes[0].name} has no rows")
    return filled


class _ParallelIndexer(Indexer):
    """Some threads cut files up, and one for each core examines the chunks.

    Where there is enough to read, each of those has a process do so.
    """

    def __init__(self, indexes: list[Index], scan: Scan) -> None:
        from tqdm.auto import tqdm  # Producers import this module, and need no bar.

        self.stop = threading.Event()
        cores = max(1, min(int(machine.cores()), _MOST_CORES))
        is_remote = any_remote(index.file for index in indexes)
        cutters = min(len(indexes), REQUESTS // 2 if is_remote else cores)
        self.lead = max(2, 4 * cores // cutters)
        self._indexes, self._lock = indexes, threading.Lock()
        total = sum(index.stamp.size or 0 for index in indexes)
        self._helpers = defaultdict[int, HelperProcess](HelperProcess)  # Each thread has its own.
        self._is_spread = scan.reads_all and cores > 1 and total > _SPREAD_BYTES
        self._cutters = ThreadPoolExecutor(cutters)
        # Threads that take the GIL from each other are slower than one.
        self._examiners = ThreadPoolExecutor(cores if self._is_spread or not scan.reads_all else 1)
        self._bar = tqdm(
            total=total, desc="Indexing", unit="B", unit_scale=True, delay=_QUIET_SECONDS
        )

    def build(self) -> None:
        # An interrupt while a thread starts would leave that thread at work, and unknown.
        begin = threading.Event()

        def build(index: Index) -> None:
            if begin.wait() and not self.stop.is_set():
                index.build(self)

        try:
            builds = [self._cutters.submit(build, index) for index in self._indexes]
            begin.set()
            for future in builds:
                # In turns: Python misses a Ctrl-C that comes just before a wait, until that ends.
                while not wait([future], TICK).done:
                    pass
                future.result()
        finally:
            self.stop.set()  # After an error or Ctrl-C, each build saves what it has.
            begin.set()
            self._cutters.shutdown(cancel_futures=True)
            self._examiners.shutdown()
            for helper in self._helpers.values():
                helper.close()
            self._bar.close()
            pa.default_memory_pool().release_unused()

    def submit(self, task: ScanTask) -> ScanTask:
        return self._examiners.submit(self._examine, task).result

    def _examine(self, task: ScanTask) -> ScannedChunk:
        return self._helpers[threading.get_ident()].run(task) if self._is_spread else task()

    def advance(self, nbytes: int, *, is_download: bool = False) -> None:
        if is_download and self.stop.is_set():
            raise FeedError("Indexing was stopped.")
        with self._lock:
            self._bar.total += nbytes * is_download
            self._bar.update(nbytes)
