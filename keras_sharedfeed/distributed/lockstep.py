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

import numpy as np

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.batch import Array, Batch, Position, on_heap, to_numpy
from keras_sharedfeed.batches.collate import pad_values
from keras_sharedfeed.batches.composite import Composite
from keras_sharedfeed.batches.digest import digest
from keras_sharedfeed.batches.spec import BatchSpec
from keras_sharedfeed.bridge.call import Call
from keras_sharedfeed.bridge.devices.device import Device
from keras_sharedfeed.bridge.feed import Feed
from keras_sharedfeed.bridge.local import LocalFeed
from keras_sharedfeed.bridge.peers import Peers
from keras_sharedfeed.delivery.pipeline import Pipeline
from keras_sharedfeed.delivery.position import Batches, Item, PassEnd
from keras_sharedfeed.delivery.stages import Stage
from keras_sharedfeed.distributed import writers
from keras_sharedfeed.distributed.same_order import SameOrder
from keras_sharedfeed.errors import BadBatch, BadValue, FeedError
from keras_sharedfeed.plan.order import key_of
from keras_sharedfeed.plan.settings import Settings


class Vote(NamedTuple):
    """What one worker says of its part of the coming step."""

    rows: float = 0
    is_going: float = False  # Its part of the pass has not ended.
    is_stopping: float = False
    has_failed: float = False
    waited: float = 0.0  # These are seconds.
    shapes: float = 0
    order: float = 0
    content: float = 0  # This is a digest, if another worker should have the same part.


class LockstepFeed(LocalFeed):
    """Feeds the steps of one worker among several, or of the replicas of a single one."""

    def __init__(self, pipeline: Pipeline, call: Call, peers: Peers, device: Device) -> None:
        super().__init__(pipeline, call, peers, device)
        if peers.count > 1:
            writers.install()
            self._timer.worker = peers.index
            self._batches = Lockstep(self._batches, self)


class Lockstep(Stage):
    """The outermost stage in a cluster. Its answers are the same on every worker."""

    def __init__(self, inner: Batches, feed: Feed) -> None:
        super().__init__(inner)
        pipeline, reading, epochs, peers = feed.pipeline, feed.reading, feed.epochs, feed.peers
        self._traits, self._reading = pipeline.traits, reading
        self._runs_on, self._peers, self._pipeline = epochs.runs_on, peers, pipeline
        self._shapes = Shapes(peers, pipeline.settings)
        self._order = SameOrder(pipeline)
        self._has_groups = peers.shard.count < peers.count
        self._empty: Batch | None = None
        self._position = Position()  # This is after the latest step.
        # This worker's own pass has ended, and it steps on no rows until the others' have.
        self._own_end: PassEnd | None = None
        self._is_in_pass = False
        identity = {} if peers.have_own_data else pipeline.identity()
        peers.agree(identity | {"shuffle": reading.shuffle, "steps": epochs.steps})

    def begin_epoch(self) -> Position:
        own = self._inner.begin_epoch()
        self._peers.waits = [0.0] * self._peers.count
        # In the middle of a stream's pass, the workers' own positions differ.
        if self._runs_on and self._is_in_pass:
            return self._position
        self._position, self._own_end = own, None
        if self._peers.have_own_data and self._traits.is_indexed:
            # One that resumes in the middle of a pass may have been through its own data.
            positions = [Position(*one) for one in self._peers.exchange_json(own)]
            if not own.batch and any(one.batch for one in positions):
                self._own_end = PassEnd(own)
        else:
            self._peers.agree({"position": list(own)})
        if self._empty is None:
            self.peek()
        return own

    def peek(self) -> Batch | None:
        # A worker that has no sample still needs the shapes, to build the model and to step.
        with _failing_together(lambda: self._peers.exchange(b"!")):
            batch = self._inner.peek() or self._pipeline.example
        mine = json.dumps(BatchSpec.of(batch).to_json()) if batch else ""
        answers = self._peers.exchange(mine.encode())
        _raise_if_failed([answer == b"!" for answer in answers])
        if not any(answers):
            return None
        spec = BatchSpec.from_json(json.loads(next(filter(None, answers))))
        self._empty = batch.emptied() if batch else spec.zeros(0)
        return batch if batch and batch.rows else spec.zeros(1)

    def take(self) -> Item:
        while True:
            own, votes = self._vote()
            part = own if isinstance(own, Batch) else self._empty
            self._is_in_pass = any(vote.is_going for vote in votes)
            move = self._reading.after if self._is_in_pass else self._reading.next_pass
            self._position = own.after if self._traits.is_indexed else move(self._position)
            if not self._is_in_pass:
                self._own_end = None
                return PassEnd(self._position)
            if part and any(vote.rows for vote in votes):
                if len({vote.shapes for vote in votes}) > 1:
                    part = self._shapes.unify(part)
                rows = tuple(int(votes[worker].rows) for worker in self._peers.firsts)
                return replace(part, after=self._position, part_rows=rows)

    def upcoming(self) -> Batch | None:
        return None if self._own_end else self._inner.upcoming()

    def pass_is_over(self) -> bool:
        """All workers must ask together, since their parts may end at different steps."""
        is_over = self._own_end is not None or self._inner.pass_is_over()
        return all(self._peers.exchange(b"!" * is_over))

    def is_spent(self) -> bool:
        return self._traits.is_live and any(self._peers.exchange(b"!" * self._inner.is_spent()))

    def _vote(self) -> tuple[Item, list[Vote]]:
        """Returns this worker's own item, and what all say of theirs."""
        peers, asked = self._peers, time.perf_counter()
        with _failing_together(lambda: peers.vote(*Vote(has_failed=True))):
            own = self._own_end or self._inner.take()
        batch, self._own_end = (own, None) if isinstance(own, Batch) else (None, own)
        mine = Vote(
            rows=batch.rows if batch else 0,
            is_going=batch is not None,
            is_stopping=peers.stop_requested,
            waited=time.perf_counter() - asked,
            shapes=self._shapes.key(batch or self._empty),
            order=self._order.key(batch),
            content=digest(batch.leaves) if batch and self._has_groups else 0,
        )
        votes = [Vote(*numbers) for numbers in peers.vote(*mine)]
        _raise_if_failed([vote.has_failed for vote in votes])
        peers.waits = [wait + vote.waited for wait, vote in zip(peers.waits, votes, strict=True)]
        peers.stop_agreed = any(vote.is_stopping for vote in votes)
        self._order.check([vote.order for vote in votes], self._position.batch)
        if self._has_groups:
            self._check_groups(votes)
        return own, votes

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


class Shapes:
    """Pads a worker's part of a step to the longest sample of all workers, or refuses it."""

    def __init__(self, peers: Peers, settings: Settings) -> None:
        self._peers = peers
        # What a batch_transform has made of a padded batch cannot be padded further.
        self._pad_value = settings.pad_value if settings.batch_transform is None else None
        self._must_agree = peers.join_arrays or self._pad_value is not None

    def key(self, batch: Batch | None) -> int:
        """Returns a hash of the shapes to vote on. If these differ, all workers call `unify`."""
        if batch is None or not self._must_agree:
            return 0
        return key_of(*map(str, self._shapes(batch))) >> 12

    def unify(self, batch: Batch) -> Batch:
        """Returns the batch with the shapes that one process would have given the whole step."""
        told = self._peers.exchange_json(self._shapes(batch) if batch.rows else None)
        fills = pad_values(self._pad_value, batch.tree)
        leaves = list(batch.leaves)
        for number, shapes in enumerate(zip(*filter(None, told), strict=True)):
            leaf, fill = leaves[number], fills[number]
            is_ragged = type(leaf) is Composite and None in leaf.shape
            is_alike = all(shape == shapes[0] for shape in shapes)
            if is_alike or fill is not None or (is_ragged and self._peers.join_arrays):
                leaves[number] = _padded(leaf, [*map(max, zip(*shapes, strict=True))], fill)
            elif self._peers.join_arrays:
                raise BadBatch(
                    "The parts of a step become one array, so their samples must have one shape, "
                    f"but those of {trees.field_name(batch.tree, number)} are, by worker, "
                    f"{[*map(tuple, shapes)]}. Pad them to a fixed length, or with pad_value and "
                    "no batch_transform."
                )
        return replace(batch, leaves=leaves)

    def _shapes(self, batch: Batch) -> list[Sequence[int]]:
        """Returns the shape of one sample of each field."""
        is_ragged = (type(leaf) is Composite and None in leaf.shape for leaf in batch.leaves)
        pairs = zip(batch.leaves, is_ragged, strict=True)
        return [tuple((leaf.dense() if ragged else leaf).shape[1:]) for leaf, ragged in pairs]


def _padded(leaf: Array, shape: list[int], fill: object) -> Array:
    if list(leaf.shape[1:]) == shape:
        return leaf
    array = to_numpy(leaf)
    padded = on_heap((len(array), *shape), array.dtype)
    padded[...] = 0 if fill is None else fill
    if array.size:
        padded[np.s_[:,] + tuple(map(slice, array.shape[1:]))] = array
    return padded
