"""The program that a producer process runs."""

import os
import socket
import time
from typing import Any

import numpy as np

from keras_sharedfeed.batches.batch import Batch
from keras_sharedfeed.batches.slots import STRIDE, Arena, SlotWriter
from keras_sharedfeed.errors import FeedError, ProducerError
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.producers import shared_pickle
from keras_sharedfeed.producers.builder import Builder
from keras_sharedfeed.producers.failure import Failure
from keras_sharedfeed.producers.indexed import IndexedBuilder
from keras_sharedfeed.producers.processes.transport import (
    READY,
    RETIRE,
    Report,
    Ticket,
    send,
    ticket_holder,
)
from keras_sharedfeed.producers.status import ProducerStatus
from keras_sharedfeed.producers.streams import StreamBuilder
from keras_sharedfeed.sources.source import Indexed, Source, Stream
from keras_sharedfeed.system import process
from keras_sharedfeed.system.clock import Clock
from keras_sharedfeed.system.memory import SharedFile


def make_builder(source: Source, settings: Settings, status: ProducerStatus) -> Builder:
    if isinstance(source, Indexed):
        return IndexedBuilder(source, settings, status)
    assert isinstance(source, Stream)
    return StreamBuilder(source, settings, status)


def main(*inherited: int) -> None:
    channel, page, (tickets, slots, *pickles) = process.join_parent(*inherited)
    try:
        worker = _Worker(ProducerStatus(page), SharedFile(slots), tuple(pickles))
    except FeedError as error:
        send(channel, Failure.of(error))
        os._exit(1)
    send(channel, READY)
    worker.serve(socket.socket(fileno=tickets), ticket_holder(page), channel)
    os._exit(0)


class _Worker:
    def __init__(self, status: ProducerStatus, slots: SharedFile, parcels: tuple[int, ...]) -> None:
        self._status, self._arena = status, Arena(slots)
        self._clock = Clock(time.process_time)
        self._settings, *source = (_load(SharedFile(fd), 0) for fd in parcels)
        self._builder = make_builder(source[0], self._settings, status) if source else None
        self._takes_editions, self._source_version = not source, -1

    def serve(self, tickets: socket.socket, held: memoryview, channel: socket.socket) -> None:
        # The kernel takes a ticket off the common queue and puts it on our status in one call, so
        # wherever we die, the trainer knows which job went with us.
        while tickets.recv_into(held):
            ticket = Ticket.unpack(held)
            if ticket.number == RETIRE:
                return
            try:
                report = self._work(ticket)
            except FeedError as error:
                report = Report(ticket.number, [], failure=Failure.of(error))
            send(channel, tuple(report))

    def _work(self, ticket: Ticket) -> Report:
        job, listed = ticket.job, None
        if self._takes_editions and job.source_version != self._source_version:
            source = _load(self._arena.file, job.source_version * STRIDE)
            self._builder = make_builder(source, self._settings, self._status)
            self._source_version = job.source_version
        assert self._builder is not None
        if ticket.listed >= 0:
            buffer = self._arena.buffer(ticket.slot, 8 * ticket.listed, grow=True)
            listed = np.frombuffer(buffer, np.int64, ticket.listed).copy()
        writer = SlotWriter(self._arena, ticket.slot)
        stored, mapping = [], self._arena.mapping_seconds

        def store(batch: Batch) -> None:
            fields, batch.leaves = [*map(writer.store, batch.leaves)], []
            stored.append((batch.tree, fields, batch.rows, batch.nbytes, batch.skipped))

        batches, error, ended = self._builder.run(job, listed, self._clock, writer.allocate, store)
        cost: tuple[float, ...] = ()
        if batches:
            wall, cpu, queued, source, transform, _ = batches[0].cost
            paging = (self._arena.mapping_seconds - mapping) / len(batches)
            share = 1 - paging / wall if paging else 1.0
            cost = wall * share, cpu * share, queued * share, source * share, transform, paging
        failure = Failure.of(error) if isinstance(error, FeedError) else None
        finished = time.monotonic()
        return Report(ticket.number, stored, writer.size, cost, finished, failure, ended)


def _load(file: SharedFile, at: int) -> Any:
    try:
        return shared_pickle.unpack(file, at)
    except Exception as raised:
        raise ProducerError(
            f"A producer could not load the source or a transform: {type(raised).__name__}: "
            f"{raised}\nDefine them in the main script or in a module that can be imported "
            "without side effects, or pass workers=0 to stay in this process."
        ) from raised
