"""A client of a queue on this machine. It writes and reads batches in the host's slots."""

import contextlib
import os
import socket
import time
import weakref
from collections.abc import Iterator

from keras_sharedfeed.batches.batch import Batch
from keras_sharedfeed.batches.slots import Arena, SlotWriter, load
from keras_sharedfeed.batches.spec import BatchSpec
from keras_sharedfeed.batches.tree import from_json
from keras_sharedfeed.errors import BadValue, FeedError, QueueFinished
from keras_sharedfeed.queues.endpoint import (
    ASK_SECONDS,
    GRACE_SECONDS,
    Endpoint,
    HostLost,
    HostSilent,
    Options,
    Status,
)
from keras_sharedfeed.queues.local import messages
from keras_sharedfeed.queues.local.messages import Message
from keras_sharedfeed.system.memory import SharedFile
from keras_sharedfeed.system.process import not_for_forks
from keras_sharedfeed.system.sockets import socket_path


class _Connection(Arena):
    """The host's slots, over a connection for one call at a time. Lent batches keep it open."""

    def __init__(self, name: str) -> None:
        self.channel = socket.socket(socket.AF_UNIX)
        weakref.finalize(self, self.channel.close).atexit = False
        self.channel.settimeout(GRACE_SECONDS)
        self.channel.connect(str(socket_path(name)))
        data, fds, _, _ = socket.recv_fds(self.channel, 1 << 16, 1)
        if not fds:
            raise ConnectionError("it hung up")
        os.set_inheritable(fds[0], False)
        super().__init__(SharedFile(fds[0]), None)
        self._received = bytearray(data)
        self.hello = self._answer()
        self.answered, self.limit = True, self.hello.get("limit")
        self.let_go = self.channel.close
        not_for_forks.add(self)

    def ask(self, seconds: float = 0.0, **request: object) -> Message:
        self.channel.settimeout(seconds + GRACE_SECONDS)
        self.tell(seconds=seconds, **request)
        self.answered = False
        answer = self._answer()
        self.answered = True
        return answer

    def tell(self, **request: object) -> None:
        free = [self.free.popleft() for _ in range(len(self.free))]
        data = messages.encode({**request, "free": free})
        if len(data) > messages.LIMIT:
            raise BadValue("This batch has too many fields to describe. Stack them into arrays.")
        self.channel.sendall(data)

    def abandon(self) -> None:
        with contextlib.suppress(OSError):
            self.tell(do="abandon", answered=self.answered)

    def _answer(self) -> Message:
        while (answer := messages.pop(self._received)) is None:
            if not (data := self.channel.recv(1 << 16)):
                raise ConnectionError("it hung up")
            self._received += data
        return answer


class LocalEndpoint(Endpoint):
    def __init__(self, name: str) -> None:
        self.host = "its host program on this machine"
        self._name = name
        self._idle: list[_Connection] = []

    def open(self) -> None:
        self._idle, self.life = [], None
        with self._connection():
            pass

    def put(self, batch: Batch, seconds: float, *, returned: bool = False) -> bool:
        with self._connection() as connection:
            request = {"do": "reserve", "nbytes": batch.nbytes, "returned": returned}
            answer = self._ask(
                connection, seconds, **request, schema=BatchSpec.of(batch).ranks_to_json()
            )
            if "schema" in answer:  # the queue's: this raises, or puts the keys in its order
                BatchSpec.from_json(answer["schema"]).check(batch)
                answer = self._ask(connection, seconds, **request, schema=answer["schema"])
            if "slot" in answer:
                writer = SlotWriter(connection, answer["slot"])
                fields = [writer.store(leaf) for leaf in batch.leaves]
                described = {"tree": batch.tree, "fields": fields, "size": writer.size}
                self._commit(connection, {**described, "finished": batch.finished})
        if answer.get("over"):
            raise QueueFinished
        return "slot" in answer

    def get(self, seconds: float) -> tuple[Batch | None, Status]:
        with self._connection() as connection:
            answer, batch = self._ask(connection, seconds, do="get"), None
            if "slot" in answer:
                described = answer["batch"]
                memory = connection.lend(answer["slot"], described["size"])
                fields = [(name, tuple(shape), at) for name, shape, at in described["fields"]]
                leaves = [load(memory, field) for field in fields]
                batch = Batch.of(from_json(described["tree"]), leaves)
                batch.finished = described["finished"]
        if answer.get("over"):
            raise QueueFinished
        return batch, Status(*answer["found"])

    def status(self) -> Status:
        with self._connection() as connection:
            self._ask(connection, ASK_SECONDS, do="status")
        return self.seen

    def oldest_age(self) -> float | None:
        with self._connection() as connection:
            oldest: float | None = self._ask(connection, ASK_SECONDS, do="oldest")["oldest"]
        return None if oldest is None else time.perf_counter() - oldest

    def finish(self) -> None:
        with self._connection() as connection:
            self._ask(connection, ASK_SECONDS, do="finish")

    def close(self) -> None:
        self._idle = []

    def _commit(self, connection: _Connection, described: Message) -> None:
        try:
            self._ask(connection, do="commit", batch=described)
        except TimeoutError:
            if connection.answered:  # it was not sent
                raise
            # The host reads it when it goes on, so the batch counts as put.
            self.seen = self.seen._replace(size=self.seen.size + 1)

    def _ask(self, connection: _Connection, seconds: float = 0.0, **request: object) -> Message:
        answer = connection.ask(seconds, **request)
        if "refused" in answer:
            raise FeedError(f"The host of the queue {self._name!r} refused: {answer['refused']}")
        self.seen = Status(*answer["status"])
        return answer

    @contextlib.contextmanager
    def _connection(self) -> Iterator[_Connection]:
        connection = None
        try:
            connection = self._idle_connection() or self._connect()
            yield connection
        except BaseException as error:
            if connection is not None:
                connection.abandon()
            if isinstance(error, TimeoutError | BlockingIOError):  # the latter: a full backlog
                raise HostSilent from error
            if isinstance(error, OSError):
                raise HostLost(str(error)) from error
            raise
        if connection.answered:
            self._idle.append(connection)
        else:
            connection.abandon()

    def _idle_connection(self) -> _Connection | None:
        with contextlib.suppress(IndexError):
            while (connection := self._idle.pop()).channel.fileno() < 0:
                pass  # it was our parent's, before a fork
            return connection
        return None

    def _connect(self) -> _Connection:
        connection = _Connection(self._name)
        hello = connection.hello
        if hello["version"] not in (messages.VERSION, messages.LIMITED_VERSION):
            raise FeedError(
                f"The queue {self._name!r} speaks version {hello['version']}, and this program "
                f"{messages.VERSION}. Use one release of keras_sharedfeed for both."
            )
        if self.life not in (None, hello["id"]):
            raise HostLost("it has been started anew")
        self.life, self.options = hello["id"], Options(*hello["options"])
        self.seen = Status(*hello["status"])
        return connection
