"""A client of a queue on a TensorFlow server. Batches travel as typed tensors."""

import hashlib
import json
import threading
import time
import uuid
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from keras_sharedfeed.batches.batch import Batch
from keras_sharedfeed.batches.dtypes import TEXT, tensorflow_dtype
from keras_sharedfeed.batches.spec import BatchSpec
from keras_sharedfeed.errors import BadValue, QueueFinished
from keras_sharedfeed.queues.endpoint import Endpoint, HostLost, Options, Status
from keras_sharedfeed.queues.remote.graph import Control, Register, Transfer
from keras_sharedfeed.queues.remote.session import Session
from keras_sharedfeed.system.sockets import listens

_BELL_SECONDS = 2.0  # how long a lost token can hold a client up
_GLANCE_SECONDS = 0.02
_TRANSFER_LIMIT = 2**31 - 2**24  # a protocol buffer's


@dataclass
class _Link:
    """One connection to one life of the queue."""

    session: Session
    control: Control
    spec: BatchSpec | None = None
    transfer: Transfer | None = None


class RemoteEndpoint(Endpoint):
    is_remote = True

    def __init__(self, name: str, address: str, options: Options | None) -> None:
        """With `options`, it makes the queue if the server does not have it."""
        self.host = f"the server at {address}"
        self.options, self._insists = options, options is not None
        self._name, self._address = name, address
        self._key = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:32]
        self._building = threading.Lock()
        self._link: _Link | None = None

    def open(self) -> None:
        self.close()
        if not listens(self._address):
            raise HostLost("nothing listens there")
        session = Session(self._address)
        try:
            self._link = self._join(session)
        except BaseException:
            session.close()
            raise
        self._insists = False  # from now on, a server that comes back empty gets the queue anew

    def put(self, batch: Batch, seconds: float) -> bool:
        link, deadline = self._linked(), time.perf_counter() + seconds
        if batch.nbytes > _TRANSFER_LIMIT:
            raise BadValue("A batch must take under 2 GB to reach a server. Put smaller ones.")
        transfer = self._transfer(link, BatchSpec.of(batch))
        assert transfer is not None and link.spec is not None
        link.spec.check(batch)
        leaves = [_encoded(leaf) for leaf in batch.leaves]
        fresh = False  # whether `seen` is
        while True:
            # A batch is sent only when there seems to be room, since sending is what takes time.
            if self._has_room(link, batch) or self.seen.finished:
                values = [time.perf_counter() - batch.finished, batch.nbytes, *leaves]
                feeds = dict(zip(transfer.inputs, values, strict=True))
                moved, status = link.session.run(transfer.put, feeds)
                self._note(status)
                if moved:
                    return True
                if self.seen.finished:
                    raise QueueFinished
                fresh = True
            left = deadline - time.perf_counter()
            if left <= 0 and fresh:
                return False
            # There may be room by now, and another client may have taken the token for it.
            patience = min(left, _BELL_SECONDS if fresh else _GLANCE_SECONDS)
            status = link.session.wait_for(link.control.await_room, patience) if left > 0 else None
            self._note(link.session.run(link.control.status) if status is None else status)
            fresh = True

    def get(self, seconds: float) -> tuple[Batch | None, Status]:
        link, deadline = self._linked(), time.perf_counter() + seconds
        options, found = link.control.options, None
        # The bell is where readers stand in line. At a well-filled queue there is none.
        in_line = 2 * self.seen.size <= options.capacity + options.min_after_dequeue
        while True:
            left, status = deadline - time.perf_counter(), None
            if in_line and left > 0 and not self.seen.finished:
                status = link.session.wait_for(link.control.await_data, min(left, _BELL_SECONDS))
                found = found or (Status() if status is None else Status(*status.tolist()))
            in_line = True
            if transfer := self._transfer(link, None):
                moved, status, age, leaves = link.session.run(transfer.get)
            else:
                moved, status = False, link.session.run(link.control.status)
            self._note(status)
            if moved:
                batch = _decoded(link, leaves)
                batch.finished -= max(0.0, float(age))
                found = found or Status(self.seen.size + 1, self.seen.nbytes + batch.nbytes)
                return batch, found
            if self.seen.finished and not self.seen.size:
                raise QueueFinished
            if time.perf_counter() >= deadline:
                return None, self.seen

    def status(self) -> Status:
        link = self._linked()
        return self._note(link.session.run(link.control.status))

    def finish(self) -> None:
        link = self._linked()
        self._note(link.session.run(link.control.finish))

    def close(self) -> None:
        link, self._link = self._link, None
        if link is not None:
            link.session.close()

    def _linked(self) -> _Link:
        if (link := self._link) is None:
            raise HostLost("the connection was closed")
        return link

    def _note(self, status: Any) -> Status:
        *counts, finished = status.tolist()
        self.seen = Status(*counts)._replace(finished=bool(finished))
        return self.seen

    def _has_room(self, link: _Link, batch: Batch) -> bool:
        options, seen = link.control.options, self.seen
        fits = seen.size < options.capacity and seen.nbytes + batch.nbytes <= options.max_bytes
        return fits or not seen.size or options.when_full == "drop_oldest"

    def _join(self, session: Session) -> _Link:
        """The name holds the options and an id, since a queue once closed cannot be reopened."""
        with session.building():
            register = Register(self._key)
        entry = session.run(register.read)
        link = self._attach(session, entry) if entry else None
        if link is None or (self._insists and self.seen.finished and not self.seen.size):
            if self.options is None:
                raise HostLost("it has no queue of that name")
            proposed = json.dumps({"id": uuid.uuid4().hex, "options": self.options})
            entry = session.run(register.swap, register.feeds(entry, proposed))
            link = self._attach(session, entry)
        if self._insists and link.control.options != self.options:
            raise BadValue(
                f"{self.host.capitalize()} has a queue {self._name!r} with {link.control.options}. "
                "Join it with SharedQueue.connect, or choose another name."
            )
        self.options = link.control.options
        return link

    def _attach(self, session: Session, entry: bytes) -> _Link:
        described = json.loads(entry)
        with session.building():
            control = Control(f"{self._key}/{described['id']}", Options(*described["options"]))
        session.run(control.create)
        self._note(session.run(control.status))
        return _Link(session, control)

    def _transfer(self, link: _Link, proposed: BatchSpec | None) -> Transfer | None:
        """None until the first `put` of any client has set the schema."""
        with self._building:
            if link.transfer is None:
                register = link.control.schema
                if proposed is None:
                    text = link.session.run(register.read)
                else:
                    _dtypes(proposed)
                    feeds = register.feeds("", json.dumps(proposed.ranks_to_json()))
                    text = link.session.run(register.swap, feeds)
                if text:
                    link.spec = BatchSpec.from_json(json.loads(text))
                    with link.session.building():
                        link.transfer = Transfer(link.control, _dtypes(link.spec))
            return link.transfer


def _dtypes(spec: BatchSpec) -> list[Any]:
    try:
        return [tf.as_dtype(tensorflow_dtype(name)) for name, _ in spec.fields]
    except TypeError as error:
        raise BadValue(
            f"A server holds only TensorFlow's dtypes: {error} Convert the field."
        ) from None


def _encoded(leaf: Any) -> Any:
    if leaf.dtype != object:
        return leaf
    encode = lambda v: v if isinstance(v, bytes) else v.encode(errors="surrogatepass")  # noqa: E731
    return np.array([*map(encode, leaf.flat)], object).reshape(leaf.shape)


def _decoded(link: _Link, leaves: list[Any]) -> Batch:
    assert link.spec is not None
    arrays = []
    for leaf, (name, _) in zip(leaves, link.spec.fields, strict=True):
        array = np.asarray(leaf, object if name in TEXT else None)
        if name == "str":
            text = [value.decode(errors="surrogatepass") for value in array.flat]
            array = np.array(text, object).reshape(array.shape)
        arrays.append(array)
    return Batch.of(link.spec.tree, arrays)
