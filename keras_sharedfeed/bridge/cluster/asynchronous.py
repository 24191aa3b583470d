"""Feeds ParameterServerStrategy: a thread for each worker runs steps there, at that worker's pace.

Keras's loop on the chief only hears of steps that have finished. TensorFlow's ClusterCoordinator
would not do: it cannot tell a worker which batches to build ahead.
"""

import contextlib
import functools
import threading
import time
import uuid
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import keras
import tensorflow as tf

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.batch import Batch, Cost
from keras_sharedfeed.batches.dtypes import tensorflow_dtype
from keras_sharedfeed.batches.spec import BatchSpec
from keras_sharedfeed.bridge.call import Call
from keras_sharedfeed.bridge.cluster import service
from keras_sharedfeed.bridge.cluster.remote import Remote, WorkerLost
from keras_sharedfeed.bridge.cluster.replica_step import (
    FUNCTIONS,
    ReplicaStep,
    check_made_in_scope,
    replaced,
)
from keras_sharedfeed.bridge.cluster.scheduler import Assignment, Scheduler, StreamScheduler
from keras_sharedfeed.bridge.cluster.service import Message
from keras_sharedfeed.bridge.compat import member
from keras_sharedfeed.bridge.feed import Feed, Step
from keras_sharedfeed.dataset import SharedQueueDataset
from keras_sharedfeed.delivery.indexed import IndexedPipeline
from keras_sharedfeed.delivery.position import identity
from keras_sharedfeed.errors import FeedError, warn
from keras_sharedfeed.measure.counters import (
    BatchRecord,
    GpuTimes,
    ProducerTotals,
    QueueFill,
    StepTimer,
)
from keras_sharedfeed.measure.watchdog import TICK, Watchdog

_RETRY_SECONDS = 0.5
_FIRST_ROOM = 2


@dataclass
class _Worker:
    remote: Remote
    timer: StepTimer
    room: int = _FIRST_ROOM
    steps: int = 0
    lost: bool = False
    playing: Assignment | None = None
    producers: ProducerTotals = field(default_factory=ProducerTotals)
    gpus: GpuTimes = field(default_factory=dict)


@dataclass
class _Done:
    """A card that has been played. Without a reading there was no batch for it, and no step."""

    worker: _Worker
    card: Assignment
    result: Any = None
    reading: BatchRecord | None = None
    shapes: Any = None
    seconds: float = 0.0


class AsyncFeed(Feed):
    def __init__(self, dataset: SharedQueueDataset, call: Call) -> None:
        super().__init__(dataset, call)
        cluster = member(call.model.distribute_strategy, "_cluster_resolver").cluster_spec()
        self._workers = [
            _Worker(
                Remote(index, cluster.num_tasks("ps")),
                StepTimer(self.pipeline.totals, traces=True, worker=index),
            )
            for index in range(cluster.num_tasks("worker"))
        ]
        self.timers = [worker.timer for worker in self._workers]
        for w in self._workers:
            w.timer.producers = functools.partial(getattr, w, "producers")
            w.timer.gpus = functools.partial(getattr, w, "gpus")
        self._id = uuid.uuid4().hex
        self._scheduler: Scheduler | StreamScheduler | None = None
        self._spec: Any = None
        self._change = threading.Condition()
        self._done: deque[_Done] = deque()
        self._failure: BaseException | None = None
        self._threads: list[threading.Thread] = []
        self._running = False

    @contextlib.contextmanager
    def catch_stop_iteration(self) -> Iterator[None]:
        model, role = self.call.model, self.call.role
        if role != "predict":
            check_made_in_scope(model)
        self._step = ReplicaStep.of(model, role)

        def function(finished: Any) -> Any:
            results = [done.result for done in finished]
            if role != "predict":
                return results[-1]
            return keras.tree.map_structure(lambda *parts: tf.concat(parts, 0), *results)

        vars(function)["_replica_step"] = self._step
        with replaced(model, f"{FUNCTIONS[role]}_function", function):
            try:
                yield
            except BaseException:
                self._stop(wait=False)
                raise
            self._stop(wait=True)

    def peek(self) -> Batch:
        """A stand-in: real batches never come to the chief."""
        positions = [
            self.position._replace(batch=n)
            for n in range(self.pipeline.length(self.route, self.position.pass_) or 1)
        ]
        attempts = ((worker, position) for position in positions for worker in self._workers)
        while self._spec is None:
            worker, position = next(attempts, (None, None))
            if worker is None:
                raise self._no_data()
            with contextlib.suppress(WorkerLost):
                self._spec = worker.remote.ask(self._request("peek", worker, [position]))["spec"]
        return BatchSpec.from_json(self._spec).zeros(1)

    def at_last_step(self) -> bool:
        return self._scheduler is not None and self._scheduler.epoch_is_over

    def _epoch(self) -> Iterator[Step]:
        self._begin_epoch()
        first, in_order = (
            self.step,
            self.call.role == "predict" and isinstance(self._scheduler, Scheduler),
        )
        self._running, self._failure = True, None
        self._threads = [
            threading.Thread(target=self._drive, args=[worker], name="sharedfeed", daemon=True)
            for worker in self._workers
        ]
        for thread in self._threads:
            thread.start()
        early: dict[int, _Done] = {}
        while done := self._await():
            if done.reading is not None:
                early[done.card.number if in_order else self.step] = done
            while self.step in early:
                self.step += 1
                yield self.step - 1, self.step - 1, iter([early.pop(self.step - 1)])
        if self._scheduler and self._scheduler.is_spent:
            self._run_dry()
        elif self.step == first:
            raise self._no_data()

    def _begin_epoch(self) -> None:
        pipeline, route = self.pipeline, self.route
        restored = self._restores != pipeline.restores
        if self._scheduler is None or restored or not self._scheduler.epoch_is_over:
            self._restores, self.position, self._id = (
                pipeline.restores,
                pipeline.start(route),
                uuid.uuid4().hex,
            )
            if isinstance(pipeline, IndexedPipeline):
                after = functools.partial(pipeline.after, route)
                self._scheduler = Scheduler(self.position, after, route.ahead)
            else:
                self._scheduler = StreamScheduler(
                    self.position, len(self._workers), route, self.steps
                )
        indexed = isinstance(self._scheduler, Scheduler)
        self.step = self.resumed_step or (self.position.batch if indexed and not self.steps else 0)
        self.resumed_step = None
        if self.steps and (self.call.role == "train" or not indexed):
            self._scheduler.begin_epoch(self.steps - self.step)
            if route.rewind:
                self._id = uuid.uuid4().hex
        else:
            length = pipeline.length(route, self.position.pass_) if indexed else None
            self._scheduler.begin_epoch(length and length - self.position.batch)

    def _await(self) -> _Done | None:
        """The next card that a worker has played; None when the epoch is over."""
        assert self._scheduler is not None
        # Each worker applies `timeout` to its own batches. Here it covers having no worker left.
        watchdog = Watchdog(None, self._explain)
        orphaned = Watchdog(self.pipeline.settings.timeout, self._explain)
        with self._change:
            while not self._done:
                if self._failure is not None:
                    raise self._failure
                if self._scheduler.epoch_is_over:
                    return None
                self._change.wait(TICK)
                (orphaned if all(worker.lost for worker in self._workers) else watchdog).check()
            done = self._done.popleft()
            self._account(done)
            self._change.notify_all()
        return done

    def _account(self, done: _Done) -> None:
        assert self._scheduler is not None
        self._scheduler.finish(done.card, stepped=done.reading is not None)
        self.position = self._scheduler.position
        if not self.route.rewind:
            self.pipeline.move(self.position, self.route.shuffle)
        if done.reading is not None:
            done.worker.timer.add(done.reading, 0.0, done.shapes)
            done.worker.timer.lap(done.seconds)

    def _stop(self, *, wait: bool) -> None:
        """Steps that are under way finish before Keras reads the metrics."""
        with self._change:
            self._running = False
            self._change.notify_all()
        watchdog = Watchdog(None, self._explain)
        for thread, worker in zip(self._threads if wait else [], self._workers, strict=False):
            while thread.is_alive() and not worker.lost:
                thread.join(TICK)
                watchdog.check()
        while wait and self._done:
            self._account(self._done.popleft())

    def _explain(self) -> str:
        busy = [w.remote.index for w in self._workers if w.playing is not None]
        lost = [w.remote.index for w in self._workers if w.lost]
        return f"Workers in a step or waiting for data: {busy}. Workers that are gone: {lost}."

    # The workers' threads.

    def _drive(self, worker: _Worker) -> None:
        try:
            while cards := self._draw(worker):
                try:
                    done = self._play(worker, cards)
                except WorkerLost:
                    self._lose(worker, cards[0])
                    continue
                with self._change:
                    worker.playing = None
                    self._done.append(done)
                    self._change.notify_all()
            if worker.gpus and not worker.lost:
                with contextlib.suppress(WorkerLost):
                    worker.remote.ask({"do": "rest"})
        except BaseException as error:
            with self._change:
                self._failure, self._running = self._failure or error, False
                self._change.notify_all()

    def _draw(self, worker: _Worker) -> list[Assignment]:
        assert self._scheduler is not None
        me = threading.current_thread()
        while self._running and me in self._threads:
            back = worker.lost and worker.remote.reconnect()
            with self._change:
                worker.lost &= not back
                # No running ahead of Keras's loop: a callback may be about to stop it.
                unheard = sum(done.worker is worker for done in self._done)
                may_play = self._running and me in self._threads and not worker.lost and not unheard
                if may_play and (cards := self._scheduler.play(worker.remote.index, worker.room)):
                    worker.playing = cards[0]
                    return cards
                if self._running and not worker.lost:
                    self._change.wait(TICK)
            if worker.lost:
                time.sleep(_RETRY_SECONDS)
        return []

    def _play(self, worker: _Worker, cards: list[Assignment]) -> _Done:
        began = time.monotonic()
        answer = worker.remote.ask(
            self._request("stage", worker, [card.position for card in cards])
        )
        before, now = worker.producers, ProducerTotals(*answer["producers"])
        with self._change:
            self.pipeline.counts.add_growth(before, now, "restarts", "skipped", "dropped")
            if answer["spent"] and isinstance(self._scheduler, StreamScheduler):
                self._scheduler.is_spent = True
        worker.room, worker.producers = answer["room"], now
        worker.gpus = {index: tuple(times) for index, times in answer["gpus"]}
        if answer["spec"] is None:
            return _Done(worker, cards[0])
        function = self._function(answer["spec"])
        try:
            result = worker.remote.run(function, tf.constant(self._id))
        except WorkerLost:
            with self._change:
                self.pipeline.counts.repeated += 1  # it may have got as far as the update
            raise
        worker.steps += 1
        rows, wait, level, age, age_steps, cost = answer["reading"]
        reading = BatchRecord(rows, wait, QueueFill(*level), age, age_steps, Cost(*cost))
        return _Done(worker, cards[0], result, reading, id(function), time.monotonic() - began)

    def _lose(self, worker: _Worker, card: Assignment) -> None:
        assert self._scheduler is not None
        index = worker.remote.index
        if isinstance(self._scheduler, StreamScheduler) and not self.pipeline.source.traits.is_live:
            raise FeedError(
                f"Worker {index} is gone, and its part of the stream cannot be rebuilt. With an "
                "indexed source or a SharedQueue, the others would take over."
            )
        with self._change:
            worker.lost, worker.playing, worker.producers = True, None, ProducerTotals()
            self._scheduler.fold(index, card)
            self._change.notify_all()
        warn(f"Worker {index} is gone. The others take over until it is started again.")

    def _request(self, do: str, worker: _Worker, positions: list[Any]) -> Message:
        class_weight = self.call.arguments.get("class_weight") or {}
        return {
            "do": do,
            "feed": self._id,
            "role": self.call.role,
            "dataset": self.dataset._served,
            "identity": identity(self.pipeline),
            "route": self.route,
            "place": [worker.remote.index, len(self._workers)],
            "positions": positions,
            "pass": positions[0].pass_,
            "class_weight": [(int(label), float(weight)) for label, weight in class_weight.items()],
            "warm": worker.steps > 0,
        }

    def _function(self, described: Any) -> Any:
        tree, step = trees.from_json(described[0]), self._step
        specs = [tf.TensorSpec(shape, tensorflow_dtype(name)) for name, shape in described[1]]

        def trace(specs: list[Any]) -> Any:
            def run(feed: Any) -> Any:
                return step(trees.unflatten(tree, service.take_op(feed, specs)))

            return tf.function(run, autograph=False).get_concrete_function(
                tf.TensorSpec((), tf.string)
            )

        return step.traced(
            ("remote", tree, tuple((s.dtype, s.shape.rank) for s in specs)), specs, trace
        )
