"""The program that a producer process runs."""

import contextlib
import gc
import io
import os
import socket
import time
from collections.abc import Callable
from typing import Any

from keras_sharedfeed.batches.batch import Batch
from keras_sharedfeed.batches.slots import Arena, SlotWriter
from keras_sharedfeed.errors import BadValue, ProducerError
from keras_sharedfeed.producers.changes import changed_since_import, source_roots, transform_roots
from keras_sharedfeed.producers.failure import Failure, own_error
from keras_sharedfeed.producers.jobs import IndexedJob, Notice
from keras_sharedfeed.producers.pickles.shared import unpack
from keras_sharedfeed.producers.processes.transport import (
    HELD,
    READY,
    RETIRE,
    SLOTS_A_VERSION,
    Report,
    Ticket,
    send,
)
from keras_sharedfeed.producers.runner import Runner
from keras_sharedfeed.producers.snapshot import Snapshot
from keras_sharedfeed.producers.status import ProducerStatus
from keras_sharedfeed.system import process
from keras_sharedfeed.system.memory import SharedFile


def main(*inherited: int) -> None:
    channel, page, (queue, slots, *pickles) = process.join_parent(*inherited)
    tickets, ticket = socket.socket(fileno=queue), page[HELD]
    # A child that user code forks must not act as a producer, nor hide this one's death.
    process.close_in_forks(channel, tickets)
    try:
        producer = _Producer(ProducerStatus(page), SharedFile(slots), pickles)
    except BaseException as raised:
        send(channel, Failure.of(own_error(raised, "start")))
        os._exit(1)
    send(channel, READY)
    # The kernel takes a ticket off the common queue and puts it on our page in one call, so
    # wherever we die, the trainer knows which job went with us.
    while tickets.recv_into(ticket) and (number := Ticket.number_in(ticket)) != RETIRE:
        try:
            report = producer.work(ticket)
        except Exception as raised:
            report = Report(number, [], failure=Failure.of(own_error(raised, "build a batch")))
        send(channel, tuple(report))
    channel.detach()  # The trainer kills a producer whose channel closes, so it stays to the end.
    # Python's own exit can lose what is buffered, if a reference cycle holds the file.
    for value in gc.get_objects():
        if issubclass(type(value), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError):
                value.flush()


class _Producer:
    def __init__(self, status: ProducerStatus, slots: SharedFile, pickles: list[int]) -> None:
        self._notices: list[Notice] = []
        inherited, transforms, *source = map(SharedFile, pickles)
        (interpreter, limit), _ = _load(inherited, 0)
        interpreter.adopt()
        self._status, self._slots = status, Arena(slots, limit)
        self._settings = self._load(transforms, 0, transform_roots)
        self._source_version = -1
        # The source as it was at first use, unless each reader publishes its own.
        self._first = [self._runner_for(file, 0) for file in source]
        self._runner = self._first[0] if self._first else None

    def work(self, ticket: memoryview) -> Report:
        number, slot, job = Ticket.unpack(ticket, self._slots)
        if isinstance(job, IndexedJob) and (version := job.source_version) != self._source_version:
            start, _ = self._slots.extent(max(0, version) % SLOTS_A_VERSION)
            self._runner = (
                self._first[0] if version < 0 else self._runner_for(self._slots.file, start)
            )
            self._source_version = version
        assert self._runner is not None
        writer = SlotWriter(self._slots, slot)
        stored, mapping = [], self._slots.mapping_seconds

        def store(batch: Batch) -> None:
            fields, batch.leaves = [*map(writer.store, batch.leaves)], []
            stored.append(
                (batch.tree, fields, batch.rows, batch.nbytes, batch.skipped, batch.marks)
            )

        batches, error, notices, generators = self._runner.run(job, writer.allocate, store)
        failure = None if error is None else Failure.of(error)
        notices, self._notices = (*self._notices, *notices), []
        cost: tuple[float, ...] = ()
        if batches:
            wall, cpu, queued, source, transform, _, *caching = batches[0].cost
            paging = (self._slots.mapping_seconds - mapping) / len(batches)
            share = 1 - paging / wall if paging else 1.0
            cost = wall * share, cpu * share, queued * share, source * share, transform, paging
            cost += (*caching,)
        news = failure, notices, generators, self._runner.missing
        return Report(number, stored, writer.size, cost, time.perf_counter(), *news)

    def _runner_for(self, file: SharedFile, at: int) -> Runner:
        return Runner(self._load(file, at, source_roots), self._settings, self._status)

    def _load(self, file: SharedFile, at: int, roots: Callable[[Any], dict[str, object]]) -> Any:
        value, imported = _load(file, at)
        if paths := Snapshot(roots(value)).imports_unlike(imported):
            self._notices.append(changed_since_import(paths))
        return value


def _load(file: SharedFile, at: int) -> Any:
    try:
        return unpack(file, at)
    except BadValue:
        raise
    except BaseException as raised:  # a module may call sys.exit as it is imported
        raise ProducerError(
            f"A producer could not load the source or a transform: {type(raised).__name__}: "
            f"{raised}\nDefine them in the main script or in a module that can be imported "
            "without side effects, or pass workers=0 to stay in this process."
        ) from raised
