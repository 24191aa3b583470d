"""One worker's batches in a cluster where all must take the same steps.

Before each step the workers vote. That tells them the batch's true size, keeps a worker whose
stream has ended stepping (on no rows) until all have, and carries a stop or a failure to all.
"""

import contextlib
import json
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from keras_sharedfeed.batches.batch import Batch, Position
from keras_sharedfeed.batches.digest import digest
from keras_sharedfeed.batches.spec import BatchSpec
from keras_sharedfeed.bridge.cluster.same_order import SameOrder
from keras_sharedfeed.bridge.cluster.shapes import Shapes
from keras_sharedfeed.bridge.feed import Feed
from keras_sharedfeed.delivery.iterator import BatchIterator
from keras_sharedfeed.errors import BadValue, FeedError


class Vote(NamedTuple):
    """What one worker says of its part of the coming step."""

    rows: float = 0
    is_going: float = False  # its part of the pass has not ended
    is_stopping: float = False
    has_failed: float = False
    waited: float = 0.0  # seconds
    shapes: float = 0
    order: float = 0
    content: float = 0  # a digest, if another worker should have the same part


class Lockstep:
    """It stands in for a `BatchIterator`, and its answers are the same on every worker."""

    def __init__(self, own: BatchIterator, feed: Feed) -> None:
        pipeline, options, epochs, peers = feed.pipeline, feed.options, feed.epochs, feed.peers
        self.position = Position(own.position.pass_)
        self._own, self._traits, self._options = own, pipeline.traits, options
        self._runs_on, self._peers, self._pipeline = epochs.runs_on, peers, pipeline
        self._shapes = Shapes(peers, pipeline.settings)
        self._order = SameOrder(pipeline)
        self._has_groups = peers.shard.count < peers.count
        self._empty: Batch | None = None
        self._ended = False  # this worker's part of the pass
        self._is_in_pass = False
        identity = {} if peers.have_own_data else pipeline.identity()
        peers.agree(identity | {"shuffle": options.shuffle, "steps": epochs.steps})

    def begin_epoch(self) -> None:
        self._own.begin_epoch()
        self._peers.waits = [0.0] * self._peers.count
        # In the middle of a stream's pass, the workers' own positions differ.
        if self._runs_on and self._is_in_pass:
            return
        self.position, self._ended = self._own.position, False
        if self._peers.have_own_data and self._traits.is_indexed:
            # One that resumes in the middle of a pass may have been through its own data.
            positions = [Position(*one) for one in self._peers.exchange_json(self.position)]
            self._ended = not self.position.batch and any(one.batch for one in positions)
        else:
            self._peers.agree({"position": list(self.position)})
        if self._empty is None:
            self.peek()

    def end_epoch(self) -> None:
        self._own.end_epoch()

    def peek(self) -> Batch | None:
        # A worker that has no sample still needs the shapes, to build the model and to step.
        with _failing_together(lambda: self._peers.exchange(b"!")):
            batch = self._own.peek() or self._pipeline.example
        mine = json.dumps(BatchSpec.of(batch).to_json()) if batch else ""
        answers = self._peers.exchange(mine.encode())
        _raise_if_failed([answer == b"!" for answer in answers])
        if not any(answers):
            return None
        spec = BatchSpec.from_json(json.loads(next(filter(None, answers))))
        self._empty = batch.emptied() if batch else spec.zeros(0)
        return batch if batch and batch.rows else spec.zeros(1)

    def take(self) -> Batch | None:
        while True:
            part, votes = self._vote()
            self._is_in_pass = any(vote.is_going for vote in votes)
            move = self._options.after if self._is_in_pass else self._options.next_pass
            self.position = self._own.position if self._traits.is_indexed else move(self.position)
            if not self._is_in_pass:
                self._ended = False
                return None
            if part and any(vote.rows for vote in votes):
                if len({vote.shapes for vote in votes}) > 1:
                    part = self._shapes.unify(part)
                rows = tuple(int(votes[worker].rows) for worker in self._peers.firsts)
                return replace(part, after=self.position, part_rows=rows)

    def upcoming(self) -> Batch | None:
        return None if self._ended else self._own.upcoming()

    def pass_is_over(self) -> bool:
        """All workers must ask together, since their parts may end at different steps."""
        return all(self._peers.exchange(b"!" * (self._ended or self._own.pass_is_over())))

    def is_spent(self) -> bool:
        return self._traits.is_live and any(self._peers.exchange(b"!" * self._own.is_spent()))

    def _vote(self) -> tuple[Batch | None, list[Vote]]:
        """This worker's part of the step, and what all say of theirs."""
        peers, asked = self._peers, time.perf_counter()
        with _failing_together(lambda: peers.vote(*Vote(has_failed=True))):
            batch = None if self._ended else self._own.take()
        self._ended, waited = batch is None, time.perf_counter() - asked
        part = batch or self._empty
        mine = Vote(
            rows=batch.rows if batch else 0,
            is_going=not self._ended,
            is_stopping=peers.stop_requested,
            waited=waited,
            shapes=self._shapes.key(part),
            order=self._order.key(batch),
            content=digest(batch.leaves) if batch and self._has_groups else 0,
        )
        votes = [Vote(*numbers) for numbers in peers.vote(*mine)]
        _raise_if_failed([vote.has_failed for vote in votes])
        peers.waits = [wait + vote.waited for wait, vote in zip(peers.waits, votes, strict=True)]
        peers.stop_agreed = any(vote.is_stopping for vote in votes)
        self._order.check([vote.order for vote in votes], self.position.batch)
        if self._has_groups:
            self._check_groups(votes)
        return part, votes

    def _check_groups(self, votes: list[Vote]) -> None:
        firsts = self._peers.firsts
        for worker, (vote, part) in enumerate(zip(votes, self._peers.parts, strict=True)):
            if vote.content != votes[firsts[part]].content:
                raise BadValue(
                    f"Ranks {firsts[part]} and {worker} hold one model between them, so they need "
                    "the same batches, but theirs differ. Give them the same source, and let a "
                    "transform or a generator function draw its random numbers from `rng`."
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
