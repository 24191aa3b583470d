"""One worker's batches under MultiWorkerMirroredStrategy, where all must take the same steps.

Before each step the workers vote. That tells them the batch's true size, keeps a worker whose
stream has ended stepping (on no rows) until all have, and carries a stop or a failure to all.
"""

import contextlib
import json
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from keras_sharedfeed.batches.batch import Batch, Position
from keras_sharedfeed.batches.spec import BatchSpec
from keras_sharedfeed.bridge.feed import Feed
from keras_sharedfeed.delivery.iterator import BatchIterator
from keras_sharedfeed.delivery.position import Identity
from keras_sharedfeed.errors import BadValue, FeedError


class Lockstep:
    """It stands in for a `BatchIterator`, and its answers are the same on every worker."""

    def __init__(self, own: BatchIterator, feed: Feed) -> None:
        pipeline, options, epochs, peers = feed.pipeline, feed.options, feed.epochs, feed.peers
        self.position = Position(own.position.pass_)
        self._own, self._traits, self._options = own, pipeline.traits, options
        self._runs_on, self._peers = epochs.runs_on, peers
        self._empty: Batch | None = None
        self._ended = False  # this worker's part of the pass
        self._agree(pipeline.identity() | {"shuffle": options.shuffle, "steps": epochs.steps})

    def begin_epoch(self) -> None:
        self._own.begin_epoch()
        self._peers.waits = [0.0] * self._peers.count
        # In the middle of a stream's pass, the workers' own positions differ.
        if not (self._runs_on and self.position.batch):
            self._agree({"position": list(self._own.position)})
            self.position, self._ended = self._own.position, False
            if self._empty is None:
                self.peek()

    def end_epoch(self) -> None:
        self._own.end_epoch()

    def peek(self) -> Batch | None:
        # A worker that has no sample still needs the shapes, to build the model and to step.
        with _failing_together(lambda: self._peers.exchange(b"!")):
            batch = self._own.peek()
        mine = json.dumps(BatchSpec.of(batch).to_json()) if batch else ""
        answers = self._peers.exchange(mine.encode())
        _raise_if_failed([answer == b"!" for answer in answers])
        if not any(answers):
            return None
        spec = BatchSpec.from_json(json.loads(next(filter(None, answers))))
        self._empty = batch.emptied() if batch else spec.zeros(0)
        return batch if batch and batch.rows else spec.zeros(1)

    def take(self) -> Batch | None:
        peers = self._peers
        while True:
            asked = time.perf_counter()
            with _failing_together(lambda: peers.vote(0, 0, 0, 1, 0)):
                batch = None if self._ended else self._own.take()
            self._ended, waited = batch is None, time.perf_counter() - asked
            own_rows = batch.rows if batch else 0
            votes = peers.vote(own_rows, not self._ended, peers.stop_requested, 0, waited)
            rows, going, stopping, failed, waits = np.array(votes).T
            _raise_if_failed(failed.tolist())
            peers.waits, peers.stop_agreed = (peers.waits + waits).tolist(), bool(stopping.any())
            move = self._options.after if going.any() else self._options.next_pass
            self.position = self._own.position if self._traits.is_indexed else move(self.position)
            if not going.any():
                self._ended = False
                return None
            if rows.any() and (part := batch or self._empty):
                return replace(
                    part, after=self.position, part_rows=tuple(map(int, rows[peers.firsts]))
                )

    def upcoming(self) -> Batch | None:
        return None if self._ended else self._own.upcoming()

    def pass_is_over(self) -> bool:
        """One worker cannot tell for all that a stream is at its end."""
        return self._traits.is_indexed and self._own.pass_is_over()

    def is_spent(self) -> bool:
        return self._traits.is_live and any(self._peers.exchange(b"!" * self._own.is_spent()))

    def _agree(self, mine: Identity) -> None:
        theirs = self._peers.exchange_json(mine)
        for key in mine:
            values = [other.get(key) for other in theirs]
            if any(value != values[0] for value in values):
                raise BadValue(
                    f"All workers must read the same dataset in the same way, but its {key} is, "
                    f"by worker, {values}. Run the same script on the same data everywhere."
                )


@contextlib.contextmanager
def _failing_together(tell: Callable[[], object]) -> Iterator[None]:
    try:
        yield
    except FeedError:
        with contextlib.suppress(FeedError):
            tell()
        raise


def _raise_if_failed(failed: Sequence[object]) -> None:
    if any(failed):
        worker = failed.index(True)
        raise FeedError(f"Worker {worker} could not read its data. Its output says why.")
