"""A queue on this machine: its host, its clients, and the messages between them.

Batches lie in the host's slots of shared memory, where clients write and read them in place. Only
small JSON messages cross the Unix socket:

    put:  "reserve" -> a slot;  the client writes the batch;  "commit"
    get:  "get" -> a slot;  a later message lists it as "free"

The host decides the time-outs, so a call either has its effect or is told that it has none.
"""

import contextlib
import json
import math
import os
import random
import selectors
import socket
import threading
import time
import uuid
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from keras_sharedfeed.batches.arrays import TEXT, numpy_dtype
from keras_sharedfeed.batches.batch import Batch
from keras_sharedfeed.batches.slots import Arena, Slots, SlotWriter, load
from keras_sharedfeed.batches.spec import BatchSpec
from keras_sharedfeed.batches.tree import from_json, paths
from keras_sharedfeed.errors import BadValue, FeedError, QueueFinished, warn
from keras_sharedfeed.queues.endpoint import (
    ASK_SECONDS,
    GRACE_SECONDS,
    Endpoint,
    HostLost,
    HostSilent,
    Options,
    Status,
)
from keras_sharedfeed.system import sockets
from keras_sharedfeed.system.memory import SharedFile
from keras_sharedfeed.system.process import close_in_forks
from keras_sharedfeed.system.sockets import NameLock, socket_path

Message: TypeAlias = dict[str, Any]

VERSION = 2
LIMIT = 1 << 20  # A message needs few bytes, since it only describes a batch.

_SPARE_SLOTS = 16


def encode(message: Message) -> bytes:
    return sockets.frame(json.dumps(message, separators=(",", ":")).encode())


def pop(received: bytearray) -> Message | None:
    """Takes the first message out, if it is all there. A malformed one is a `ValueError`."""
    if (data := sockets.pop(received, LIMIT)) is None:
        return None
    message = json.loads(data.decode())
    if not isinstance(message, dict):
        raise ValueError("a message must be a JSON object")
    return message


class Item(NamedTuple):
    """One batch in the queue."""

    slot: int
    nbytes: int
    described: Message  # It tells a reader where the fields lie in the slot.


class Buffer:
    """Holds the queue's batches and applies its rules. It knows nothing of sockets.

    A batch is written into a reserved slot and only then committed, so none is ever partial.
    """

    def __init__(self, options: Options) -> None:
        self.options = options
        self.slots = Slots()
        self.finished = False
        self._items: deque[Item] = deque()
        self._reserved: dict[int, tuple[int, bool]] = {}  # Each slot has (nbytes, returned).
        self._nbytes = self._put = self._taken = self._dropped = 0

    @property
    def status(self) -> Status:
        counts = self._put, self._taken, self._dropped
        return Status(len(self._items), self._nbytes, *counts, self.finished and not self._reserved)

    @property
    def oldest(self) -> float | None:
        """The time at which the oldest batch was put."""
        return min((item.described["finished"] for item in self._items), default=None)

    def reserve(self, nbytes: int, *, returned: bool = False) -> int | None:
        reserved = sum(size for size, _ in self._reserved.values())
        fits = returned or self._fits(len(self._reserved) + 1, reserved + nbytes)
        if not fits and self.options.when_full == "block":
            return None
        slot = self.slots.take()
        self._reserved[slot] = nbytes, returned
        return slot

    def commit(self, slot: int, described: Message) -> None:
        nbytes, returned = self._reserved.pop(slot)
        if returned:
            self.put_back(Item(slot, nbytes, described))
            return
        while self.options.when_full == "drop_oldest" and not self._fits(1, nbytes):
            self.free(self._remove(0).slot)
            self._dropped += 1
        self._items.append(Item(slot, nbytes, described))
        self._nbytes += nbytes
        self._put += 1

    def take(self) -> Item | None:
        options, size = self.options, len(self._items)
        # When the bytes are full before `min_after_dequeue` is reached, waiting would never end.
        stuck = size and self._nbytes + self._nbytes // size > options.max_bytes
        if size <= (0 if self.finished or stuck else options.min_after_dequeue):
            return None
        self._taken += 1
        place = random.SystemRandom().randrange(size) if options.order == "random" else 0
        return self._remove(place)

    def put_back(self, item: Item) -> None:
        self._items.appendleft(item)
        self._nbytes += item.nbytes
        self._taken -= 1

    def free(self, slot: int) -> None:
        self._reserved.pop(slot, None)
        self.slots.give_back(slot)
        self.slots.trim(keep=self.options.capacity - len(self._items) + _SPARE_SLOTS)

    def _fits(self, count: int, nbytes: int) -> bool:
        options = self.options
        has_place = len(self._items) + count <= options.capacity
        return has_place and self._nbytes + nbytes <= options.max_bytes

    def _remove(self, place: int) -> Item:
        item = self._items[place]
        del self._items[place]
        self._nbytes -= item.nbytes
        return item


@dataclass(eq=False)
class _Client:
    """What the host knows about one connection."""

    channel: socket.socket
    received: bytearray = field(default_factory=bytearray)
    unsent: bytearray = field(default_factory=bytearray)
    reserved: int | None = None
    borrowed: set[int] = field(default_factory=set)
    unconfirmed: Item | None = None  # It was sent, but the client may not have received it.


class _Waiter(NamedTuple):
    """A request that waits for a batch, or for room for `nbytes`."""

    deadline: float
    found: Status  # This is how the queue stood when the request came.
    nbytes: int = 0


class Host:
    """Serves a local queue from one thread. It copies no batch, and waits for no client."""

    def __init__(self, name: str, options: Options) -> None:
        self._name, self._name_lock, self._pid = name, NameLock(name), os.getpid()
        self._buffer, self._id = Buffer(options), uuid.uuid4().hex
        self._schema: list[object] | None = None
        self._readers: dict[_Client, _Waiter] = {}
        self._writers: dict[_Client, _Waiter] = {}
        self._clients: set[_Client] = set()
        path = str(self._name_lock.path)
        self._listener = socket.create_server(path, family=socket.AF_UNIX, backlog=1024)
        self._listener.setblocking(False)
        self._stop_receiver, self._stop_sender = socket.socketpair()
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._selector.register(self._stop_receiver, selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._serve, name="sharedfeed host", daemon=True)
        close_in_forks(self._listener, self._stop_receiver, self._stop_sender)
        self._thread.start()

    def close(self) -> None:
        if self._pid != os.getpid():
            return
        self._stop_sender.close()
        with contextlib.suppress(RuntimeError):  # The garbage collector may run in that thread.
            self._thread.join(5)
        status = self._buffer.status
        if status.size and status.finished:
            warn(
                f"The host of the queue {self._name!r} has closed with {status.size} batches "
                "unread. Keep it open until size() is 0, or make the queue in the reader."
            )

    def _serve(self) -> None:
        try:
            while True:
                waiters = (self._readers | self._writers).values()
                deadline = min((waiter.deadline for waiter in waiters), default=None)
                for key, _ in self._selector.select(deadline and deadline - time.perf_counter()):
                    if key.fileobj is self._stop_receiver:
                        return
                    if key.fileobj is self._listener:
                        self._accept()
                    elif key.data in self._clients:
                        self._read_requests(key.data)
                self._serve_waiters()
        finally:
            self._name_lock.release()
            channels = [client.channel for client in self._clients]
            for channel in (self._listener, self._stop_receiver, self._stop_sender, *channels):
                channel.close()
            self._selector.close()
            self._buffer.slots.close()

    def _accept(self) -> None:
        try:
            channel, _ = self._listener.accept()
        except OSError:  # This process may have run out of descriptors.
            time.sleep(0.01)
            return
        hello = {"version": VERSION, "id": self._id, "options": self._buffer.options}
        try:
            channel.setblocking(False)
            data = encode(
                {**hello, "limit": self._buffer.slots.limit, "status": self._buffer.status}
            )
            socket.send_fds(channel, [data], [self._buffer.slots.file.fd])
        except OSError:
            channel.close()
            return
        close_in_forks(channel)
        client = _Client(channel)
        self._clients.add(client)
        self._selector.register(channel, selectors.EVENT_READ, client)

    def _read_requests(self, client: _Client) -> None:
        try:
            if client.unsent:
                self._flush(client)
                return
            if not (data := client.channel.recv(1 << 16)):
                raise ConnectionError
            client.received += data
            while client in self._clients and (request := pop(client.received)) is not None:
                self._handle(client, request)
        except BlockingIOError:
            pass
        except OSError:
            self._disconnect(client)
        except Exception as error:  # A bad request must harm no other client.
            self._answer(client, refused=f"Malformed message: {error!r:.200}")
            self._disconnect(client)

    def _handle(self, client: _Client, request: Message) -> None:
        buffer, do = self._buffer, request["do"]
        if do == "abandon":  # The client has stopped waiting, but may still hold batches.
            if not request["answered"]:
                self._take_back(client)
            self._withdraw(client)
        client.unconfirmed = None
        for slot in request.get("free", ()):
            client.borrowed.remove(slot)
            buffer.free(slot)
        if client in self._readers or client in self._writers:
            raise ValueError("a request must be answered before the next")
        if do == "get":
            self._readers[client] = _Waiter(_deadline(request), buffer.status)
        elif do == "reserve":
            self._reserve(client, request)
        elif do == "commit":
            self._commit(client, request["batch"])
        elif do in ("status", "finish"):
            buffer.finished |= do == "finish"
            self._answer(client)
        elif do == "oldest":
            self._answer(client, oldest=buffer.oldest)
        elif do != "abandon":
            raise ValueError(f"there is no request {do!r}")

    def _reserve(self, client: _Client, request: Message) -> None:
        nbytes = request["nbytes"]
        if client.reserved is not None or type(nbytes) is not int or nbytes < 0:
            raise ValueError("a client may reserve one slot, of some bytes")
        self._buffer.options.check_size(nbytes)
        if request.get("returned") and self._schema == request["schema"]:
            client.reserved = self._buffer.reserve(nbytes, returned=True)
            self._answer(client, slot=client.reserved)
        elif self._schema in (None, request["schema"]):
            self._schema = self._schema or _checked_schema(request["schema"])
            self._writers[client] = _Waiter(_deadline(request), self._buffer.status, nbytes)
        else:
            self._answer(client, schema=self._schema)

    def _commit(self, client: _Client, described: Message) -> None:
        slot, size = client.reserved, described["size"]
        if slot is None or self._schema is None:
            raise ValueError("nothing is reserved")
        start, room = self._buffer.slots.extent(slot)
        in_file = os.fstat(self._buffer.slots.file.fd).st_size - start
        if type(size) is not int or not 0 <= size <= min(room, in_file):
            raise ValueError("the batch is not in its slot")
        for name, shape, offset in described["fields"]:
            width = 0 if name in TEXT else _plain_itemsize(name)
            counts = all(type(n) is int and n >= 0 for n in (offset, *shape))
            if not counts or offset + width * math.prod(shape) > size:
                raise ValueError("a field lies outside its slot")
        if described["tree"] != self._schema[0] or len(described["fields"]) != len(self._schema[1]):  # type: ignore[arg-type]
            raise ValueError("the batch is not the one that was announced")
        described["finished"] = float(described["finished"])
        self._buffer.commit(slot, described)
        client.reserved = None
        self._answer(client)

    def _serve_waiters(self) -> None:
        """Answers the readers and writers that can be answered, each in the order of arrival."""
        buffer = self._buffer
        while self._readers and (item := buffer.take()):
            found = self._readers.pop(client := next(iter(self._readers))).found
            client.borrowed.add(item.slot)
            buffer.slots.lent.add(item.slot)
            client.unconfirmed = item
            self._answer(client, slot=item.slot, batch=item.described, found=found)
        for client, waiter in list(self._writers.items()):
            if buffer.finished or (slot := buffer.reserve(waiter.nbytes)) is None:
                break
            del self._writers[client]
            client.reserved = slot
            self._answer(client, slot=slot)
        now = time.perf_counter()
        sides = (self._readers, buffer.status.finished), (self._writers, buffer.finished)
        for waiters, over in sides:
            for client in [one for one in waiters if over or waiters[one].deadline <= now]:
                self._answer(client, found=waiters.pop(client).found, over=over)

    def _answer(self, client: _Client, **answer: object) -> None:
        client.unsent += encode({**answer, "status": self._buffer.status})
        try:
            self._flush(client)
        except OSError:
            self._take_back(client)
            self._disconnect(client)

    def _flush(self, client: _Client) -> None:
        with contextlib.suppress(BlockingIOError):
            del client.unsent[: client.channel.send(client.unsent)]
        # A client that does not read is not listened to either, so it cannot fill our memory.
        events = selectors.EVENT_WRITE if client.unsent else selectors.EVENT_READ
        self._selector.modify(client.channel, events, client)

    def _take_back(self, client: _Client) -> None:
        """Returns a batch to the queue, if the answer that announced it never arrived."""
        if client.unconfirmed:
            client.borrowed.remove(client.unconfirmed.slot)
            self._buffer.put_back(client.unconfirmed)

    def _withdraw(self, client: _Client) -> None:
        """Cancels the client's waiting request and its reservation."""
        self._readers.pop(client, None)
        self._writers.pop(client, None)
        if client.reserved is not None:
            self._buffer.free(client.reserved)
            client.reserved = None

    def _disconnect(self, client: _Client) -> None:
        if client in self._clients:
            self._clients.remove(client)
            self._withdraw(client)
            for slot in client.borrowed:
                self._buffer.free(slot)
            self._selector.unregister(client.channel)
            client.channel.close()


def _deadline(request: Message) -> float:
    if not 0 <= request["seconds"] <= 86_400:
        raise ValueError("a wait must last between no time and a day")
    return time.perf_counter() + float(request["seconds"])


def _checked_schema(schema: list[object]) -> list[object]:
    tree, kinds = schema
    if not isinstance(kinds, list) or not kinds or len(paths(from_json(tree))) != len(kinds):
        raise ValueError("a schema must give a dtype and a rank for each field")
    return schema


def _plain_itemsize(name: str) -> int:
    dtype = numpy_dtype(name)
    if dtype.hasobject:
        raise ValueError("a field cannot hold objects")
    return dtype.itemsize


class _Connection(Arena):
    """A client's socket and its view of the host's slots. It serves one call at a time.

    Batches that point into the slots keep it open.
    """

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
        close_in_forks(self.channel)

    def ask(self, seconds: float = 0.0, **request: object) -> Message:
        self.channel.settimeout(seconds + GRACE_SECONDS)
        self.tell(seconds=seconds, **request)
        self.answered = False
        answer = self._answer()
        self.answered = True
        return answer

    def tell(self, **request: object) -> None:
        free = [self.free.popleft() for _ in range(len(self.free))]
        data = encode({**request, "free": free})
        if len(data) > LIMIT:
            raise BadValue("This batch has too many fields to describe. Stack them into arrays.")
        self.channel.sendall(data)

    def abandon(self) -> None:
        """Tells the host that the current call was given up, so that it undoes it."""
        with contextlib.suppress(OSError):
            self.tell(do="abandon", answered=self.answered)

    def _answer(self) -> Message:
        while (answer := pop(self._received)) is None:
            if not (data := self.channel.recv(1 << 16)):
                raise ConnectionError("it hung up")
            self._received += data
        return answer


class LocalEndpoint(Endpoint):
    """A client of a queue on this machine. Each concurrent call gets a connection of its own."""

    def __init__(self, name: str) -> None:
        self.host = "its host program on this machine"
        self._name = name
        self._idle: list[_Connection] = []

    def open(self) -> None:
        self._idle, self.queue_id = [], None
        with self._connection():
            pass

    def put(self, batch: Batch, seconds: float, *, returned: bool = False) -> bool:
        with self._connection() as connection:
            request = {"do": "reserve", "nbytes": batch.nbytes, "returned": returned}
            answer = self._ask(
                connection, seconds, **request, schema=BatchSpec.of(batch).ranks_to_json()
            )
            if "schema" in answer:  # The queue has another. This raises, or reorders the keys.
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
        return Status(*self._request("status")["status"])

    def oldest_age(self) -> float | None:
        oldest: float | None = self._request("oldest")["oldest"]
        return None if oldest is None else time.perf_counter() - oldest

    def finish(self) -> None:
        self._request("finish")

    def close(self) -> None:
        self._idle = []

    def _request(self, do: str) -> Message:
        with self._connection() as connection:
            return self._ask(connection, ASK_SECONDS, do=do)

    def _commit(self, connection: _Connection, described: Message) -> None:
        try:
            self._ask(connection, do="commit", batch=described)
        except TimeoutError:
            if connection.answered:  # The request was not sent.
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
        """Gives a connection for one call, and turns its errors into `HostLost` or `HostSilent`."""
        connection = None
        try:
            connection = self._connect()
            yield connection
        except BaseException as error:
            if connection is not None:
                connection.abandon()
            if isinstance(error, TimeoutError | BlockingIOError):  # The latter is a full backlog.
                raise HostSilent from error
            if isinstance(error, OSError):
                raise HostLost(str(error)) from error
            raise
        if connection.answered:
            self._idle.append(connection)
        else:
            connection.abandon()

    def _connect(self) -> _Connection:
        """Returns an idle connection, or makes one. Those from before a fork have been closed."""
        with contextlib.suppress(IndexError):
            while True:
                if (connection := self._idle.pop()).channel.fileno() >= 0:
                    return connection
        connection = _Connection(self._name)
        hello = connection.hello
        if hello["version"] != VERSION:
            raise FeedError(
                f"The queue {self._name!r} speaks version {hello['version']}, and this program "
                f"{VERSION}. Use one release of keras_sharedfeed for both."
            )
        if self.queue_id not in (None, hello["id"]):
            raise HostLost("it has been started anew")
        self.queue_id, self.options = hello["id"], Options(*hello["options"])
        self.seen = Status(*hello["status"])
        return connection
