"""Keeps a number of producer processes running, and decides what follows when one dies."""

import os
import time
from collections.abc import Mapping
from typing import NamedTuple

from keras_sharedfeed.errors import FeedError, ProducerError
from keras_sharedfeed.measure.counters import ProducerTotals
from keras_sharedfeed.measure.meter import ProducerStatus
from keras_sharedfeed.producers.failure import Failure
from keras_sharedfeed.producers.jobs import IndexedJob, Notice
from keras_sharedfeed.producers.pool import ProducerInfo, Task
from keras_sharedfeed.producers.processes import producer as program
from keras_sharedfeed.producers.processes import transport
from keras_sharedfeed.producers.processes.transport import READY, RETIRE, Report, TicketQueue
from keras_sharedfeed.system import process
from keras_sharedfeed.system.forks import CAN_FORK, ForkServer
from keras_sharedfeed.system.process import Descriptors

KILLS_AT_START = 10  # So many in a row are an error. Any other death at the start is one at once.
_DYING_SECONDS, _EXIT_SECONDS = 5.0, 2.0
_ONE_THREAD = (
    *("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"),
    *("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"),
)
_DEFAULTS = {
    **dict.fromkeys(_ONE_THREAD, "1"),
    # Keep freed memory, since fresh pages for every sample cost more than filling them.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
    # Large copies go past the cache, which saves reading each line of a slot before writing it.
    "GLIBC_TUNABLES": f"glibc.cpu.x86_non_temporal_threshold={1 << 18}",
    "TF_CPP_MIN_LOG_LEVEL": "2",
}
# Dask sets this for its own memory manager, which does not watch producers.
_NOT_THE_USERS = "MALLOC_TRIM_THRESHOLD_", "65536"
_NO_ACCELERATORS = {
    **dict.fromkeys(("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"), ""),
    # A backend fails if one of these tells it to use a device that it cannot see.
    **dict.fromkeys(("JAX_PLATFORMS", "JAX_PLATFORM_NAME", "JAX_DEFAULT_DEVICE"), "cpu"),
    "KERAS_TORCH_DEVICE": "cpu",
}
DEATHS_A_SAMPLE = 4


def _environment() -> dict[str, str]:
    if process.is_child:
        raise FeedError(
            "A producer cannot start producers. A module that it imported reads a dataset: "
            'move that code under `if __name__ == "__main__":`, or pass workers=0 there.'
        )
    given = dict(item for item in os.environ.items() if item != _NOT_THE_USERS)
    return {**_DEFAULTS, **given, **_NO_ACCELERATORS}


class Producer(process.ChildProcess):
    """The trainer's handle on one producer process."""

    def __init__(self, fds: Descriptors, cwd: str, server: ForkServer | None) -> None:
        super().__init__(
            program.__name__, fds, cwd, _environment(), server.fork if server else None
        )
        self._started_at = time.perf_counter()
        self.ready_at: float | None = None
        self.status = ProducerStatus(self.page)
        self.inbox = transport.Inbox(self.channel)

    @property
    def number(self) -> int:
        """The number of the last ticket that it took."""
        return transport.Ticket.number_in(self.page[transport.HELD])

    def info(self) -> ProducerInfo:
        if self.ready_at is None:
            return ProducerInfo(0.0, 0.0, None, self.pid)
        times = time.perf_counter() - self.ready_at, self.ready_at - self._started_at
        return ProducerInfo(self.status.busy_seconds(), *times, self.pid)


class News(NamedTuple):
    """The reports that have come, and the producers that have died, each with its ending."""

    reports: list[Report]
    deaths: list[tuple[Producer, str]]


class Supervisor:
    """Starts and retires the producers of one ticket queue, and listens to them."""

    def __init__(
        self,
        tickets: TicketQueue,
        fds: Descriptors,
        counts: ProducerTotals,
        cwd: str | None = None,
        with_keras: Mapping[str, str] | None = None,
    ) -> None:
        """Each producer inherits `fds`. The seconds of those that end are added to `counts`.

        If they need Keras, it is imported once for all, with the variables `with_keras`.
        """
        self._with_keras = with_keras if CAN_FORK else None
        self._server: ForkServer | None = None
        self.producers: dict[int, Producer] = {}  # The key is the descriptor of its channel.
        self.failure: BaseException | None = None  # None is started until this has been raised.
        self._tickets, self._fds, self._counts = tickets, fds, counts
        self._cwd = cwd or os.getcwd()
        self._poller = process.poller()
        self._deaths_at_start = 0

    def resize(self, size: int) -> None:
        tickets = self._tickets
        while len(self.producers) - tickets.retirements < size and self.failure is None:
            fds = self._fds._replace(passed=[tickets.theirs.fileno(), *self._fds.passed])
            if self._with_keras is not None:
                modules, env = ["keras", program.__name__], {**_environment(), **self._with_keras}
                self._server = ForkServer.shared(modules, env, self._cwd)
            producer = Producer(fds, self._cwd, self._server)
            self.producers[producer.channel.fileno()] = producer
            self._poller.register(producer.channel, process.READABLE)
        while len(self.producers) - tickets.retirements > size and tickets.retire_one():
            pass

    def listen(self, seconds: float) -> News:
        news = News([], [])
        for fd, _ in self._poller.poll(seconds * 1000):
            self._read(self.producers[fd], news)
        return news

    def reap(self) -> News:
        """Finds the dead whose channels stay open, since a child of their own has them."""
        news = News([], [])
        for producer in [p for p in self.producers.values() if p.has_exited()]:
            self._read(producer, news, dead=True)
        return news

    def raise_failure(self) -> None:
        """Raises what has kept producers from starting, after which they are started again."""
        if self.failure is not None:
            error, self.failure = self.failure, None
            raise error

    def holder(self, number: int) -> Producer | None:
        return next((p for p in self.producers.values() if p.number == number), None)

    def abandon(self, producer: Producer) -> set[int]:
        """Stop it, and say which tickets went with it. It may have taken more just now."""
        producer.kill()
        producer.has_exited(_DYING_SECONDS)
        reports = (Report(*message) for message in producer.inbox.read() if type(message) is tuple)
        numbers = {producer.number, *(report.number for report in reports)}
        self._tickets.retirements -= RETIRE in numbers
        self.remove(producer)
        return numbers

    def remove(self, producer: Producer, grace: float = 0.0) -> str:
        """The result says how it ended."""
        self._poller.unregister(producer.channel)
        del self.producers[producer.channel.fileno()]
        self._counts.add_seconds(*producer.info()[:2])
        return producer.stop(grace)

    def close(self) -> None:
        """Lets the producers end as programs do, and kills those that take too long."""
        producers, self.producers = self.producers.values(), {}
        self._tickets.recall()
        for producer in producers:
            self._counts.add_seconds(*producer.info()[:2])
            self._tickets.retire_one()
        deadline = time.perf_counter() + _EXIT_SECONDS
        try:
            used = [one for one in producers if one.number]  # The others have built nothing.
            while time.perf_counter() < deadline and not all(one.has_exited() for one in used):
                time.sleep(0.002)
        finally:
            for producer in producers:
                producer.kill()
            for producer in producers:
                producer.stop()
            self._server = None

    def _read(self, producer: Producer, news: News, *, dead: bool = False) -> None:
        for message in producer.inbox.read():
            if message == READY:
                producer.ready_at, self._deaths_at_start = time.perf_counter(), 0
            elif isinstance(message, Failure):
                self.failure = message.rebuild()
                self.remove(producer)
                return
            else:
                news.reports.append(Report(*message))
        if dead or producer.inbox.closed:
            self._handle_exit(producer, news)

    def _handle_exit(self, producer: Producer, news: News) -> None:
        if producer.number == RETIRE:
            self._tickets.retirements -= 1
            self.remove(producer)
            return
        how = self.remove(producer, grace=1.0)
        was_killed = how in ("SIGKILL", "SIGTERM", "SIGINT")
        if how == "SIGKILL":
            how += ", which is also what a machine that is out of memory sends"
        self._deaths_at_start += producer.ready_at is None
        if producer.ready_at is None and (
            not was_killed or self._deaths_at_start >= KILLS_AT_START
        ):
            self._deaths_at_start = 0
            self.failure = ProducerError(
                f"Producers die as they start ({how}). Their output above may say why; "
                "pass workers=0 to debug in this process."
            )
        else:
            news.deaths.append((producer, how))


def blame(task: Task, sample: int, circumstances: str) -> str | None:
    """Returns the message to fail with, or None if the task is to be issued again."""
    task.deaths += (sample,)
    if (deaths := task.deaths.count(sample)) >= DEATHS_A_SAMPLE or task.cancelled_at is not None:
        return (
            f"{deaths} producers in a row died{circumstances}.\n"
            "Mend or remove it, or pass workers=0 to debug in this process."
        )
    # The first retry is an exact repeat. A second death in a bulk read is no accident.
    if sample < 0 and deaths > 1 and isinstance(task.job, IndexedJob):
        task.job = task.job._replace(careful=True)
    return None


def death_notice(circumstances: str) -> Notice:
    return Notice(
        "death", f"A producer died{circumstances} and is replaced. stats().restarts counts these."
    )
