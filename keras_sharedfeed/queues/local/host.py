"""Serves a local queue from one thread. It copies no batch, and waits for no client.

Time-outs are decided here, so a call either has its effect or is told that it has none.
"""

import contextlib
import math
import os
import selectors
import socket
import threading
import time
import uuid
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from keras_sharedfeed.batches.arrays import TEXT, numpy_dtype
from keras_sharedfeed.batches.tree import from_json, paths
from keras_sharedfeed.errors import warn
from keras_sharedfeed.queues.endpoint import Options, Status
from keras_sharedfeed.queues.local import messages
from keras_sharedfeed.queues.local.buffer import Buffer, Item
from keras_sharedfeed.queues.local.messages import Message
from keras_sharedfeed.system.process import not_for_forks
from keras_sharedfeed.system.sockets import Claim


@dataclass(eq=False)
class _Client:
    channel: socket.socket
    received: bytearray = field(default_factory=bytearray)
    unsent: bytearray = field(default_factory=bytearray)
    reserved: int | None = None
    loans: set[int] = field(default_factory=set)
    unconfirmed: Item | None = None  # sent, but the client has not spoken since


class _Waiter(NamedTuple):
    client: _Client
    deadline: float
    found: Status
    nbytes: int = 0


class Host:
    def __init__(self, name: str, options: Options) -> None:
        self._name, self._claim, self._pid = name, Claim(name), os.getpid()
        self._buffer, self._id = Buffer(options), uuid.uuid4().hex
        self._schema: list[object] | None = None
        self._readers: deque[_Waiter] = deque()
        self._writers: deque[_Waiter] = deque()
        self._clients: set[_Client] = set()
        path = str(self._claim.path)
        self._listener = socket.create_server(path, family=socket.AF_UNIX, backlog=1024)
        self._listener.setblocking(False)
        self._alarm, self._bell = socket.socketpair()
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._selector.register(self._alarm, selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._serve, name="sharedfeed host", daemon=True)
        self._thread.start()
        not_for_forks.add(self)

    def close(self) -> None:
        if self._pid != os.getpid():
            return
        self._bell.close()
        with contextlib.suppress(RuntimeError):  # collected in that very thread
            self._thread.join(5)
        status = self._buffer.status
        if status.size and status.finished:
            warn(
                f"The host of the queue {self._name!r} has closed with {status.size} batches "
                "unread. Keep it open until size() is 0, or make the queue in the reader."
            )

    def let_go(self) -> None:
        channels = [client.channel for client in list(self._clients)]
        for channel in (self._listener, self._alarm, self._bell, *channels):
            channel.close()

    def _serve(self) -> None:
        try:
            while True:
                deadline = min((w.deadline for w in (*self._readers, *self._writers)), default=None)
                for key, _ in self._selector.select(deadline and deadline - time.perf_counter()):
                    if key.fileobj is self._alarm:
                        return
                    if key.fileobj is self._listener:
                        self._accept()
                    elif key.data in self._clients:
                        self._hear(key.data)
                self._serve_waiters()
        finally:
            self._claim.release()
            self.let_go()
            self._selector.close()
            self._buffer.slots.close()

    def _accept(self) -> None:
        try:
            channel, _ = self._listener.accept()
        except OSError:  # out of descriptors, perhaps
            time.sleep(0.01)
            return
        hello = {"version": messages.VERSION, "id": self._id, "options": self._buffer.options}
        if limit := self._buffer.slots.limit:
            hello |= {"version": messages.LIMITED_VERSION, "limit": limit}
        try:
            channel.setblocking(False)
            data = messages.encode({**hello, "status": self._buffer.status})
            socket.send_fds(channel, [data], [self._buffer.slots.file.fd])
        except OSError:
            channel.close()
            return
        client = _Client(channel)
        self._clients.add(client)
        self._selector.register(channel, selectors.EVENT_READ, client)

    def _hear(self, client: _Client) -> None:
        try:
            if client.unsent:
                self._flush(client)
                return
            if not (data := client.channel.recv(1 << 16)):
                raise ConnectionError
            client.received += data
            while (
                client in self._clients and (request := messages.pop(client.received)) is not None
            ):
                self._handle(client, request)
        except BlockingIOError:
            pass
        except OSError:
            self._dismiss(client)
        except Exception as error:  # whatever is wrong with it, it is this client's alone
            self._answer(client, refused=f"Malformed message: {error!r:.200}")
            self._dismiss(client)

    def _handle(self, client: _Client, request: Message) -> None:
        buffer, do = self._buffer, request["do"]
        if do == "abandon":  # the client stopped waiting, but still holds batches
            if client.unconfirmed and not request["answered"]:
                client.loans.remove(client.unconfirmed.slot)
                buffer.put_back(client.unconfirmed)
            self._withdraw(client)
        client.unconfirmed = None
        for slot in request.get("free", ()):
            client.loans.remove(slot)
            buffer.free(slot)
        if any(waiter.client is client for waiter in (*self._readers, *self._writers)):
            raise ValueError("a request must be answered before the next")
        if do == "get":
            self._readers.append(_Waiter(client, _deadline(request), buffer.status))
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
            self._writers.append(_Waiter(client, _deadline(request), self._buffer.status, nbytes))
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
        """First come, first served, on both sides."""
        buffer = self._buffer
        while self._readers and (item := buffer.take()):
            client, _, found, _ = self._readers.popleft()
            client.loans.add(item.slot)
            buffer.slots.lent.add(item.slot)
            client.unconfirmed = item
            self._answer(client, slot=item.slot, batch=item.described, found=found)
        while self._writers and not buffer.finished:
            if (slot := buffer.reserve(self._writers[0].nbytes)) is None:
                break
            client = self._writers.popleft().client
            client.reserved = slot
            self._answer(client, slot=slot)
        now = time.perf_counter()
        sides = (self._readers, buffer.status.finished), (self._writers, buffer.finished)
        for waiters, over in sides:
            for waiter in [waiter for waiter in waiters if over or waiter.deadline <= now]:
                waiters.remove(waiter)
                self._answer(waiter.client, found=waiter.found, over=over)

    def _answer(self, client: _Client, **answer: object) -> None:
        client.unsent += messages.encode({**answer, "status": self._buffer.status})
        try:
            self._flush(client)
        except OSError:
            if client.unconfirmed:  # it never got there
                client.loans.remove(client.unconfirmed.slot)
                self._buffer.put_back(client.unconfirmed)
            self._dismiss(client)

    def _flush(self, client: _Client) -> None:
        with contextlib.suppress(BlockingIOError):
            del client.unsent[: client.channel.send(client.unsent)]
        # A client that does not read is not listened to either, so it cannot fill our memory.
        events = selectors.EVENT_WRITE if client.unsent else selectors.EVENT_READ
        self._selector.modify(client.channel, events, client)

    def _withdraw(self, client: _Client) -> None:
        for waiters in (self._readers, self._writers):
            for waiter in [waiter for waiter in waiters if waiter.client is client]:
                waiters.remove(waiter)
        if client.reserved is not None:
            self._buffer.free(client.reserved)
            client.reserved = None

    def _dismiss(self, client: _Client) -> None:
        if client in self._clients:
            self._clients.remove(client)
            self._withdraw(client)
            for slot in client.loans:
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
