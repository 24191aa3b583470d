"""Feeds ParameterServerStrategy: a thread for each worker runs steps there, at that worker's pace.

Keras's loop on the chief only hears of steps that have finished. TensorFlow's ClusterCoordinator
would not do: it cannot tell a worker which batches to build ahead.
"""

import contextlib
import functools
import json
import threading
import time
import uuid
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.arrays import tensorflow_dtype
from keras_sharedfeed.batches.batch import Batch, Position
from keras_sharedfeed.batches.spec import BatchSpec
from keras_sharedfeed.bridge.call import Call
from keras_sharedfeed.bridge.compat import member
from keras_sharedfeed.bridge.feed import Feed, Step
from keras_sharedfeed.bridge.peers import Peers
from keras_sharedfeed.delivery.pipeline import Pipeline
from keras_sharedfeed.delivery.position import no_data
from keras_sharedfeed.distributed.strategies import service, sharded
from keras_sharedfeed.distributed.strategies.remote import WorkerClient, WorkerLost
from keras_sharedfeed.distributed.strategies.replica_step import ReplicaStep
from keras_sharedfeed.distributed.strategies.scheduler import Assignment, Scheduler, StreamScheduler
from keras_sharedfeed.errors import BadValue, FeedError, warn
from keras_sharedfeed.measure.counters import BatchRecord, ProducerTotals
from keras_sharedfeed.measure.timer import StepTimer
from keras_sharedfeed.measure.watchdog import TICK, Watchdog

_RETRY_SECONDS = 0.5
_FIRST_ROOM = 2


class _Worker:
    """What the chief knows of one worker."""

    def __init__(self, remote: WorkerClient, pipeline: Pipeline) -> None:
        self.remote, self.index = remote, remote.index
        self.room = _FIRST_ROOM
        self.lost = self.busy = False
        self.timer = StepTimer(pipeline.totals, traces=True)
        self.timer.worker = self.index
        self.producers = ProducerTotals()
        self.gpus: dict[int, tuple[float, float]] = {}
        self.timer.producers, self.timer.gpus = lambda: self.producers, lambda: self.gpus


@dataclass
class _Done:
    """An assignment that a worker has finished. Without a record it had no batch, and no step."""

    worker: _Worker
    assignment: Assignment
    result: Any = None
    record: BatchRecord | None = None
    shapes: int = 0  # This tells which traced function ran.
    seconds: float = 0.0


class ParameterServerFeed(Feed):
    """The chief's feed. It assigns batches to workers, and yields the steps that they finish."""

    def __init__(self, pipeline: Pipeline, call: Call) -> None:
        super().__init__(pipeline, call, Peers())
        if self._preprocessor:
            raise BadValue(
                "Under ParameterServerStrategy batches never come to the model's preprocessor. "
                "Apply it in a batch_transform, and set `model.preprocessor = None`."
            )
        sharded.install()
        assert pipeline.placement is not None and pipeline.placement.served is not None
        self._number = pipeline.placement.served
        service.offer([(self._number, pipeline)])  # Workers may run in this very process.
        cluster = member(call.model.distribute_strategy, "_cluster_resolver").cluster_spec()
        indices, servers = range(cluster.num_tasks("worker")), cluster.num_tasks("ps")
        self._workers = [_Worker(WorkerClient(index, servers), pipeline) for index in indices]
        self.timers = [worker.timer for worker in self._workers]
        self._spec: BatchSpec | None = None
        self._change = threading.Condition()
        self._done: deque[_Done] = deque()
        self._failure: BaseException | None = None
        self._threads: list[threading.Thread] = []
        self._running = False
        self._schedule()

    @contextlib.contextmanager
    def catch_stop_iteration(self) -> Iterator[None]:
        self._step = step = ReplicaStep.of(self.call.model, self.call.role)
        with step.installed(lambda finished: step.combined([done.result for done in finished])):
            try:
                yield
            except BaseException:
                self._stop(wait=False)
                raise
            self._stop(wait=True)

    def peek(self) -> Batch:
        """Returns zeros in the shape of a batch, since real batches never come to the chief."""
        pass_ = self.epochs.position.pass_
        if self._spec is None:
            batches = range(self.pipeline.length(self.reading, pass_) or 1)
            specs = (self._describe(Position(pass_, batch)) for batch in batches)
            self._spec = next((spec for spec in specs if spec is not None), None)
        if self._spec is None:
            raise no_data(self.call.role, spent=self.pipeline.traits.is_live)
        return self._hand_over(self._spec.zeros(1))

    def at_last_step(self) -> bool:
        return self._scheduler.epoch_is_over

    def _describe(self, position: Position) -> BatchSpec | None:
        """Asks the workers for that batch's fields. If all of them are gone, it waits."""
        watchdog = Watchdog(self.pipeline.settings.timeout, self._explain)
        while True:
            for worker in self._workers:
                if worker.lost and not worker.remote.reconnect():
                    continue
                try:
                    worker.lost, described = False, self._ask(worker, "peek", [position])["spec"]
                except WorkerLost:
                    self._mark_lost(worker)
                    continue
                if described:
                    return BatchSpec.from_json(described)
            if not all(worker.lost for worker in self._workers):
                return None
            watchdog.check()
            time.sleep(_RETRY_SECONDS)

    def _schedule(self) -> None:
        """Begin at the dataset's position. The new id makes each worker begin anew too."""
        pipeline, reading = self.pipeline, self.reading
        self._id, self._restores = uuid.uuid4().hex, pipeline.progress.restores
        start = pipeline.progress.start(reading)
        self._scheduler: Scheduler | StreamScheduler = (
            Scheduler(start, reading, functools.partial(pipeline.length, reading))
            if pipeline.traits.is_indexed
            else StreamScheduler(start, reading, len(self._workers), self.epochs.runs_on)
        )

    def _epoch(self) -> Iterator[Step]:
        epochs = self.epochs
        in_order = self.reading.every_sample and self.pipeline.traits.is_indexed
        if self._handover is None and self.pipeline.source.layout():  # Keras has not peeked.
            self.peek()
        self._begin_epoch()
        self._running, self._failure = True, None
        drive = functools.partial(threading.Thread, None, self._drive, "sharedfeed", daemon=True)
        self._threads = [drive(args=[worker]) for worker in self._workers]
        for thread in self._threads:
            thread.start()
        early: dict[int, _Done] = {}
        while done := self._await():
            if done.record is not None:
                early[done.assignment.number if in_order else epochs.step] = done
            while (step := epochs.step) in early:
                epochs.commit(epochs.position)
                yield step, step, iter([early.pop(step)])
        self._end_epoch(spent=self._scheduler.is_spent)

    def _begin_epoch(self) -> None:
        pipeline, reading, indexed = self.pipeline, self.reading, self.pipeline.traits.is_indexed
        restored = pipeline.progress.was_restored(self._restores, reading)
        if restored or not self._scheduler.epoch_is_over:
            self._schedule()
        elif reading.limit and not indexed:  # The workers stand in the middle of their streams.
            self._id = uuid.uuid4().hex
        position = self._scheduler.position
        self.epochs.begin(position)
        length = pipeline.length(reading, position.pass_) if indexed else None
        self._scheduler.begin_epoch(self.epochs.steps_left(length))

    def _await(self) -> _Done | None:
        """Returns the next assignment that a worker has finished, or None at the epoch's end."""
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
        self._scheduler.finish(done.assignment, stepped=done.record is not None)
        self.epochs.commit(self._scheduler.position, 0)
        if done.record is not None:
            done.worker.timer.add(done.record, 0.0, done.shapes)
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
        busy = [worker.index for worker in self._workers if worker.busy]
        lost = [worker.index for worker in self._workers if worker.lost]
        return f"Workers in a step or waiting for data: {busy}. Workers that are gone: {lost}."

    # The workers' threads.

    def _drive(self, worker: _Worker) -> None:
        try:
            while assignments := self._await_turn(worker):
                try:
                    done = self._train(worker, assignments)
                except WorkerLost:
                    self._lose(worker, assignments[0])
                    continue
                with self._change:
                    worker.busy = False
                    self._done.append(done)
                    self._change.notify_all()
            if self.call.role == "train" and not worker.lost:
                with contextlib.suppress(WorkerLost):
                    self._ask(worker, "rest", [])
        except BaseException as error:
            with self._change:
                self._failure, self._running = self._failure or error, False
                self._change.notify_all()

    def _await_turn(self, worker: _Worker) -> list[Assignment]:
        me = threading.current_thread()
        while self._running and me in self._threads:
            back = worker.lost and worker.remote.reconnect()
            with self._change:
                worker.lost &= not back
                # No running ahead of Keras's loop: a callback may be about to stop it.
                unheard = sum(done.worker is worker for done in self._done)
                may_go = self._running and me in self._threads and not worker.lost and not unheard
                if may_go and (assignments := self._scheduler.assign(worker.index, worker.room)):
                    worker.busy = True
                    return assignments
                if self._running and not worker.lost:
                    self._change.wait(TICK)
            if worker.lost:
                time.sleep(_RETRY_SECONDS)
        return []

    def _train(self, worker: _Worker, assignments: list[Assignment]) -> _Done:
        began, counts = time.perf_counter(), self.pipeline.counts
        answer = self._ask(worker, "stage", [assignment.position for assignment in assignments])
        producers = ProducerTotals(*answer["producers"])
        with self._change:
            counts.add_growth(worker.producers, producers, "restarts", "skipped", "dropped")
            self._scheduler.is_spent |= answer["spent"]
        worker.room, worker.producers = answer["room"], producers
        worker.gpus = {index: tuple(times) for index, times in answer["gpus"]}
        if answer["spec"] is None:
            return _Done(worker, assignments[0])
        function = _traced(self._step, BatchSpec.from_json(answer["spec"]))
        try:
            result = worker.remote.run(function, tf.constant(json.dumps([worker.index, self._id])))
        except WorkerLost:
            with self._change:
                counts.repeated += 1  # It may have got as far as the update.
            raise
        record = BatchRecord.from_json(answer["record"])
        return _Done(
            worker, assignments[0], result, record, id(function), time.perf_counter() - began
        )

    def _lose(self, worker: _Worker, assignment: Assignment) -> None:
        self._mark_lost(worker)
        with self._change:
            self._scheduler.fail(worker.index, assignment)
            self._change.notify_all()

    def _mark_lost(self, worker: _Worker) -> None:
        if not (self.pipeline.traits.is_indexed or self.pipeline.traits.is_live):
            raise FeedError(
                f"Worker {worker.index} is gone, and its part of the stream cannot be rebuilt. "
                "With an indexed source or a SharedQueue, the others would take over."
            )
        with self._change:
            worker.lost, worker.busy, worker.producers = True, False, ProducerTotals()
        warn(f"Worker {worker.index} is gone. The others take over until it is started again.")

    def _ask(self, worker: _Worker, do: str, positions: list[Position]) -> service.Message:
        request = {
            "do": do,
            "feed": self._id,
            "role": self.call.role,
            "dataset": self._number,
            "identity": self.pipeline.identity(),
            "reading": self.reading,
            "place": [worker.index, len(self._workers)],
            "positions": positions,
            "handover": self._handover,
            "was_timed": worker.timer.was_timed,
        }
        return worker.remote.ask(request)


def _traced(step: ReplicaStep, spec: BatchSpec) -> Any:
    """Returns the function that a worker runs, which steps on the batch that is staged there."""
    specs = [tf.TensorSpec(shape, tensorflow_dtype(name)) for name, shape in spec.fields]

    def trace(specs: list[Any]) -> Any:
        def run(use: Any) -> Any:
            return step(trees.unflatten(spec.tree, service.take_op(use, specs)))

        return tf.function(run, autograph=False).get_concrete_function(tf.TensorSpec((), tf.string))

    return step.traced(("remote", spec.tree), specs, trace)
