"""The program that a producer process runs."""

import contextlib
import functools
import gc
import io
import os
import socket
import time
from typing import Any

from keras_sharedfeed.batches.batch import Batch
from keras_sharedfeed.batches.slots import Arena, SlotWriter
from keras_sharedfeed.errors import BadValue, CannotLoad
from keras_sharedfeed.measure.meter import Meter, ProducerStatus
from keras_sharedfeed.measure.sampler import StackSampler
from keras_sharedfeed.measure.stacks import Profile
from keras_sharedfeed.producers.failure import Failure, own_error
from keras_sharedfeed.producers.jobs import Effect, IndexedJob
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
from keras_sharedfeed.producers.trial import OrderCheck, is_on_trial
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
    del producer
    gc.collect()
    gc.freeze()  # This spares the exit several more collections, which take a second after Keras.


class _Producer:
    """Loads the user's objects, and builds the job of each ticket in its slot."""

    def __init__(self, status: ProducerStatus, slots: SharedFile, pickles: list[int]) -> None:
        inherited, self._transforms, *self._first_source = map(SharedFile, pickles)
        interpreter, limit = _load(inherited, 0)
        interpreter.adopt()
        self._slots = arena = Arena(slots, limit)
        self._meter = Meter(status, time.process_time, lambda: arena.mapping_seconds)
        self._runner: Runner | None = None
        self._version = -1
        self._sampler, self._is_warm = StackSampler(), False
        if self._first_source:  # A source with hooks comes only with its jobs.
            self._take_up(-1)

    def work(self, ticket: memoryview) -> Report:
        number, slot, job = Ticket.unpack(ticket, self._slots)
        if isinstance(job, IndexedJob) and job.source_version != self._version:
            self._take_up(job.source_version)
        assert self._runner is not None
        writer = SlotWriter(self._slots, slot)
        stored = []

        def store(batch: Batch) -> None:
            fields, batch.leaves = [*map(writer.store, batch.leaves)], []
            stored.append(
                (batch.tree, fields, batch.rows, batch.nbytes, batch.skipped, batch.item_digest)
            )

        # The first job is not sampled. It opens and imports things, and `OrderCheck` would take
        # the sampler's thread for one of the user's.
        profile = Profile() if job.is_profiled and self._is_warm else None
        self._sampler.aim(profile)
        outcome, self._is_warm = self._runner.run(job, writer.allocate, store), True
        self._sampler.aim(None)
        failure = None if outcome.error is None else Failure.of(outcome.error)
        cost = tuple(outcome.batches[0].cost) if outcome.batches else ()
        news = failure, outcome.notices, outcome.generators, self._runner.missing
        effect = self._check.after(job) if self._check else Effect.NONE
        found = Profile({**(profile or {}), **(outcome.profile or {})}) or None
        finished = time.perf_counter()
        rest = int(effect), found, outcome.checkpoint
        return Report(number, stored, writer.size, cost, finished, *news, *rest)

    def _take_up(self, version: int) -> None:
        fresh = functools.partial(self._new_runner, version)
        self._runner = runner = fresh()
        # A source with hooks comes anew each epoch, and checking each copy would cost too much.
        is_again = runner.source.traits.has_hooks and self._version >= 0
        self._version, is_checked = version, is_on_trial(runner.source, runner.settings)
        self._check = OrderCheck(runner, fresh) if is_checked and not is_again else None

    def _new_runner(self, version: int) -> Runner:
        """Each has a new copy of the user's objects, as the trainer sent them."""
        settings = source = None
        if version >= 0:
            start, _ = self._slots.extent(version % SLOTS_A_VERSION)
            settings, source = _load(self._slots.file, start)
        settings = _load(self._transforms, 0) if settings is None else settings
        source = _load(self._first_source[0], 0) if source is None else source
        return Runner(source, settings, self._meter, has_copies=True)


def _load(file: SharedFile, at: int) -> Any:
    try:
        return unpack(file, at)
    except BadValue:
        raise
    except BaseException as raised:  # A module may call sys.exit as it is imported.
        raise CannotLoad(
            f"A producer could not load the source or a transform: {type(raised).__name__}: "
            f"{raised}\nA producer imports their modules without running your script. Pass "
            'executor="threads" with workers=1 to use them in this process.'
        ) from raised
