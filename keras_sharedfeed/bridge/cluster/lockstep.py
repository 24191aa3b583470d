"""Feeds replicas that step together: MirroredStrategy and MultiWorkerMirroredStrategy.

Before each step the workers vote. That tells them the batch's true size, keeps a worker whose
stream has ended stepping (on no rows) until all have, and carries a stop or a failure to all.
"""

import contextlib
import json
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.batch import Batch
from keras_sharedfeed.batches.spec import BatchSpec
from keras_sharedfeed.bridge.call import Call
from keras_sharedfeed.bridge.cluster.peers import Peers, lost_worker, place_in
from keras_sharedfeed.bridge.cluster.replica_step import (
    FUNCTIONS,
    ReplicaStep,
    check_made_in_scope,
    replaced,
)
from keras_sharedfeed.bridge.feed import Execution, Feed
from keras_sharedfeed.bridge.tensors import tensorflow_leaf
from keras_sharedfeed.dataset import SharedQueueDataset
from keras_sharedfeed.delivery.position import identity
from keras_sharedfeed.errors import BadValue, FeedError
from keras_sharedfeed.plan.order import Position
from keras_sharedfeed.producers.failure import show_cause

_PEER_ERRORS = (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError)


class _Part(NamedTuple):
    """This worker's part of a step."""

    batch: Batch
    all_rows: int


class LockstepFeed(Feed):
    def __init__(self, dataset: SharedQueueDataset, call: Call) -> None:
        super().__init__(dataset, call)
        self._peers = Peers(place_in(call.model.distribute_strategy))
        self.is_alone = self._peers.place.count == 1
        self._blank: Batch | None = None
        self._ended = self._stop_agreed = False
        self._all_rows = self._steps_in_pass = 0
        self._pass = self.position.pass_
        self._agree(identity(self.pipeline) | {"shuffle": self.route.shuffle, "steps": self.steps})

    @contextlib.contextmanager
    def catch_stop_iteration(self) -> Iterator[None]:
        model, role = self.call.model, self.call.role
        if role != "predict":
            check_made_in_scope(model)
        name = f"{FUNCTIONS[role]}_function"
        stock, step = getattr(model, name), ReplicaStep.of(model, role)

        def function(given: Any) -> Any:
            if not isinstance(given, Execution) and not (
                isinstance(given, list) and isinstance(given[0], _Part)
            ):
                return stock(given)  # a callback has called train_on_batch or its like
            results = [self._run(step, part) for part in given]
            if role != "predict":
                return results[-1]
            return keras.tree.map_structure(lambda *parts: tf.concat(parts, 0), *results)

        vars(function)["_replica_step"] = step
        with replaced(model, name, function), super().catch_stop_iteration():
            yield

    def peek(self) -> Batch:
        if self.is_alone:
            return super().peek()
        # A worker that has no sample still needs the shapes, to build the model and to step.
        with self._failing_together(lambda: self.exchange(b"!")):
            batch = self._reader().peek()
        answers = self.exchange(
            json.dumps(BatchSpec.of(batch).to_json()).encode() if batch else b""
        )
        self._raise_if_failed([answer == b"!" for answer in answers])
        if not any(answers):
            raise self._no_data()
        spec = BatchSpec.from_json(json.loads(next(filter(None, answers))))
        self._blank = batch.emptied() if batch else spec.zeros(0)
        return self.call.weighted(batch if batch and batch.rows else spec.zeros(1))

    def should_stop(self) -> bool:
        return self.stop_requested if self.is_alone else self._stop_agreed

    def at_last_step(self) -> bool:
        # One worker cannot tell for all that a stream is at its end.
        knows = self.is_alone or self.steps or self.pipeline.source.traits.is_indexed
        return bool(knows) and super().at_last_step()

    def exchange(self, message: bytes) -> list[bytes]:
        return self._peers.exchange(message)

    def _agree(self, mine: dict[str, Any]) -> None:
        theirs = [json.loads(m) for m in self.exchange(json.dumps(mine).encode())]
        for key in mine:
            values = [other.get(key) for other in theirs]
            if any(value != values[0] for value in values):
                raise BadValue(
                    f"All workers must read the same dataset in the same way, but its {key} is, "
                    f"by worker, {values}. Run the same script on the same data everywhere."
                )

    def _begin_epoch(self) -> None:
        super()._begin_epoch()
        if not self.is_alone and not (self.steps and self._steps_in_pass and not self.route.rewind):
            self._agree({"position": list(self.position)})
            self._pass, self._steps_in_pass = self.position
            self._ended = False
            if self._blank is None:
                self.peek()

    def _is_spent(self) -> bool:
        spent = super()._is_spent()
        return any(self.exchange(b"!" * spent)) if self.pipeline.source.traits.is_live else spent

    def _reached(self) -> Position:
        if self.is_alone or self.pipeline.source.traits.is_indexed:
            return super()._reached()
        return Position(self._pass, self._steps_in_pass)

    def _take(self) -> Batch | None:
        if self.is_alone:
            batch = super()._take()
            self._all_rows = batch.rows if batch else 0
            return batch
        while True:
            asked = time.monotonic()
            with self._failing_together(lambda: self._peers.vote(0, 0, 0, 1, 0)):
                batch = None if self._ended else self._readers[0].take(self.timer)
            self._ended = batch is None
            waited = time.monotonic() - asked
            votes = self._peers.vote(
                batch.rows if batch else 0, not self._ended, self.stop_requested, 0, waited
            )
            rows, going, stopping, failed, waits = votes.T
            self._raise_if_failed(failed.tolist())
            self.waits = [
                a + b for a, b in zip(self.waits or 0 * waits, waits.tolist(), strict=True)
            ]
            self._stop_agreed, self._all_rows = bool(stopping.any()), int(rows.sum())
            if not going.any():
                self._pass += not self.route.rewind
                self._steps_in_pass, self._ended = 0, False
                return None
            self._steps_in_pass += 1
            if self._all_rows:
                return batch or self._blank

    @contextlib.contextmanager
    def _failing_together(self, tell: Any) -> Iterator[None]:
        try:
            yield
        except FeedError as error:
            show_cause(error)
            with contextlib.suppress(FeedError):
                tell()
            raise

    def _raise_if_failed(self, failed: list[Any]) -> None:
        if any(failed):
            raise FeedError(
                f"Worker {failed.index(True)} could not read its data. Its output says why."
            )

    def _hand_over(self, batch: Batch) -> Any:
        return _Part(batch, self._all_rows)

    def _run(self, step: ReplicaStep, part: _Part) -> Any:
        model, tree = self.call.model, part.batch.tree
        with tf.device("CPU:0"):
            leaves = [tensorflow_leaf()(leaf) for leaf in part.batch.leaves]

        def run(all_rows: Any, *leaves: Any) -> Any:
            return step(trees.unflatten(tree, leaves), all_rows)

        def trace(specs: list[Any]) -> Any:
            signature = [tf.TensorSpec((), tf.int32), *specs]
            return tf.function(run, signature, autograph=False, jit_compile=model.jit_compile)

        specs = [tf.type_spec_from_value(leaf) for leaf in leaves]
        key = tree, tuple((type(spec), spec.dtype, spec.shape.rank) for spec in specs)
        function = run if model.run_eagerly else step.traced(key, specs, trace)
        try:
            return function(tf.constant(part.all_rows), *leaves)
        except _PEER_ERRORS as error:
            if self.is_alone:
                raise
            raise lost_worker(error) from error
