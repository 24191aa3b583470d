"""The program that a producer process runs."""

import faulthandler
import fcntl
import os
import signal
import socket
import sys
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
from keras_sharedfeed.producers.jobs import RETIRE, ProducerStatus, Ticket
from keras_sharedfeed.producers.processes import wire
from keras_sharedfeed.producers.streams import StreamBuilder
from keras_sharedfeed.sources.source import Indexed, Source, Stream
from keras_sharedfeed.system.clock import Clock
from keras_sharedfeed.system.memory import SharedFile

READY = "ready"
STACK_SIGNAL = signal.SIGUSR1
active = False  # true in a producer


def make_builder(source: Source, settings: Settings, status: ProducerStatus) -> Builder:
    if isinstance(source, Indexed):
        return IndexedBuilder(source, settings, status)
    assert isinstance(source, Stream)
    return StreamBuilder(source, settings, status)


def main(lifeline: int, results: int, desk: int, tickets: int, slots: int, *parcels: int) -> None:
    """All arguments are descriptors. The parcels are the settings and, if fixed, the source."""
    global active
    active = True
    _die_with_trainer(lifeline)
    # Pre-emption signals every process of a job. The trainer needs us until it has saved.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    faulthandler.register(STACK_SIGNAL, desk, all_threads=True)
    for fd in (lifeline, results, desk, tickets, slots, *parcels):
        os.set_inheritable(fd, False)
    channel = socket.socket(fileno=results)
    desk_file = SharedFile(desk)
    try:
        worker = _Worker(
            ProducerStatus(desk_file.map(0, ProducerStatus.SIZE)), SharedFile(slots), parcels
        )
    except FeedError as error:
        wire.send(channel, Failure.of(error))
        os._exit(1)
    wire.send(channel, READY)
    worker.serve(socket.socket(fileno=tickets), channel)
    os._exit(0)


def _die_with_trainer(lifeline: int) -> None:
    """Have the kernel kill this process group when the pipe's other end closes.

    That takes no thread, so it works while user code holds the GIL. PR_SET_PDEATHSIG would not
    do: it fires when the thread that started us ends.
    """
    if sys.platform == "linux":
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    else:
        signal.signal(signal.SIGIO, lambda *_: os._exit(1))
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    try:
        os.read(lifeline, 1)
    except BlockingIOError:
        return
    os._exit(1)  # it had closed already


class _Worker:
    def __init__(self, status: ProducerStatus, slots: SharedFile, parcels: tuple[int, ...]) -> None:
        self._status, self._arena = status, Arena(slots)
        self._clock = Clock(time.process_time)
        self._settings, *source = (_load(SharedFile(fd), 0) for fd in parcels)
        self._builder = make_builder(source[0], self._settings, status) if source else None
        self._takes_editions, self._source_version = not source, -1

    def serve(self, tickets: socket.socket, channel: socket.socket) -> None:
        # The kernel takes a ticket off the common queue and puts it on our status in one call, so
        # wherever we die, the trainer knows which job went with us.
        while tickets.recv_into(self._status.ticket):
            ticket = Ticket.unpack(self._status.ticket)
            if ticket.number == RETIRE.number:
                return
            try:
                report = self._work(ticket)
            except FeedError as error:
                report = wire.Report(ticket.number, [], failure=Failure.of(error))
            wire.send(channel, tuple(report))

    def _work(self, ticket: Ticket) -> wire.Report:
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
        return wire.Report(ticket.number, stored, writer.size, cost, finished, failure, ended)


def _load(file: SharedFile, at: int) -> Any:
    try:
        return shared_pickle.unpack(file, at)
    except Exception as raised:
        raise ProducerError(
            f"A producer could not load the source or a transform: {type(raised).__name__}: "
            f"{raised}\nDefine them in the main script or in a module that can be imported "
            "without side effects, or pass workers=0 to stay in this process."
        ) from raised
