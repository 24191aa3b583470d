"""Sends a source or the transforms to every worker, once.

A shipment is a set of worker plugins. So the scheduler holds it, whichever workers die, and gives
it to each that joins before that runs a task. Scattered data would be lost with its holders, and
would draw the tasks to them.
"""

import asyncio
import contextlib
import math
import os
import pickle
import sys
import time
import uuid
import weakref
from collections import deque
from collections.abc import Callable
from typing import cast

import numpy as np
from distributed import Client

from keras_sharedfeed.distributed.dask import stubs
from keras_sharedfeed.distributed.dask.environment import Environment
from keras_sharedfeed.distributed.dask.messages import Manifest
from keras_sharedfeed.producers.contents import Contents
from keras_sharedfeed.producers.pickles.data import Destination
from keras_sharedfeed.producers.pickles.shared import PickleLayout
from keras_sharedfeed.sources.needs import MachineBound, Needs, Reduced, portable_stamp, spot_checks
from keras_sharedfeed.sources.shared_list import Texts
from keras_sharedfeed.sources.source import Source

_COLUMNS_SEARCHED = 64
_LIST_OF_FILES = 4  # If fewer of the sampled items name files, that may be chance.
# The scheduler copies a plugin for every worker at once, and a message cannot hold over 2 GB.
_PIECE_BYTES = 1 << 24
_ATTEMPTS = 5

# By client and source. The sides of a split send theirs once.
_sources: "weakref.WeakValueDictionary[tuple[str, int], Shipment]" = weakref.WeakValueDictionary()


class OtherMachine(Destination):
    """The destination of one pickle, on a machine that may not have this one's files."""

    is_far = True

    def __init__(self) -> None:
        self.needs, self._searched = Needs(), 0

    def identity(self, path: str) -> None:
        self.needs.files[os.path.abspath(path)] = portable_stamp(path)

    def reduce(self, value: object) -> Reduced | None:
        kind, tables = type(value), sys.modules.get("datasets.table")
        if issubclass(kind, MachineBound):  # `isinstance` would ask a proxy.
            return cast(MachineBound, value).reduce_elsewhere(self.needs)
        if tables and issubclass(kind, tables.MemoryMappedTable):  # It travels as a path.
            self.identity(vars(value)["path"])
        elif type(value) is Texts or (type(value) is np.ndarray and value.dtype.kind in "OU"):
            self.look_for_files(value.item, value.size)
        return None

    def look_for_files(self, item: Callable[[int], object], length: int) -> None:
        """Notes the files that a column of the user's names, since their code may open them."""
        self._searched += length >= _LIST_OF_FILES
        found = spot_checks(item, length) if self._searched <= _COLUMNS_SEARCHED else {}
        self.needs.named |= found if len(found) >= _LIST_OF_FILES else {}


class Shipment:
    """A pickle for all workers, made in the trainer's thread and sent on the client's loop."""

    def __init__(
        self,
        client: Client,
        value: object,
        what: str,
        environment: Environment | None = None,
    ) -> None:
        """`value` is copied now, since the user may change it while it is being sent."""
        self.name = f"sharedfeed-{uuid.uuid4().hex}"
        self._users: set[object] = set()  # Several datasets may share a shipment.
        self.is_gone = False  # It says whether it has left the cluster.
        self.sent_at = math.inf
        self._client, self._value = client, value  # Holding the value keeps its id in use.
        image = PickleLayout(value, what, destination := OtherMachine())
        for values in image.lists:
            destination.look_for_files(values.__getitem__, len(values))
        self.what = what
        self.contents: Contents | None = None  # These are the source's, as it was copied.
        pieces = {f"{self.name}-{n}": piece for n, piece in enumerate(_cut(image))}
        manifest = Manifest(image.what, image.size, [*pieces], destination.needs, environment)
        self._unsent = deque([*pieces.items(), (self.name, pickle.dumps(manifest))])
        self._names: list[str] = []  # These plugins may be on the cluster.
        self._sending: asyncio.Task[None] | None = None

    @classmethod
    def of_source(
        cls, client: Client, source: Source, contents: Contents, user: object
    ) -> "Shipment":
        """Returns the source's shipment.

        That of another dataset is shared, if it is still current.
        """
        found = _sources.get(key := (client.id, id(source)))
        if found and found.contents == contents and found.join(user):
            return found
        made = _sources[key] = cls(client, source, "source")
        made.contents = contents
        made.join(user)
        return made

    def join(self, user: object) -> bool:
        """Adds a user, and only then looks, since a finalizer may remove the last other one."""
        self._users.add(user)
        return not self.is_gone

    async def send(self) -> None:
        """Returns when every worker has it, however many ask."""
        self._sending = self._sending or asyncio.create_task(self._send())
        await asyncio.shield(self._sending)

    def leave(self, user: object) -> None:
        """Removes a user. It is safe in a finalizer. Await `remove_if_gone` next."""
        self._users.discard(user)
        self.is_gone = self.is_gone or not self._users

    async def remove_if_gone(self) -> None:
        if not (self.is_gone and self._sending):
            return
        self._unsent.clear()
        await asyncio.wait([self._sending])
        names, self._names = self._names, []
        # A worker that dies meanwhile makes a call fail, but the others are told all the same.
        removals = (self._client.unregister_worker_plugin(name) for name in reversed(names))
        await asyncio.gather(*removals, return_exceptions=True)
        with contextlib.suppress(Exception):  # Another user, or the janitor, may have been quicker.
            if names:
                await self._client.unregister_scheduler_plugin(self.name)

    async def _send(self) -> None:
        if self.is_gone:
            return
        self._names = [self.name]
        await self._client.register_plugin(stubs.janitor(self.name, self._client.id), self.name)
        while self._unsent:
            name, data = self._unsent.popleft()
            self._names += [name] * (name != self.name)
            for attempts_left in reversed(range(_ATTEMPTS)):
                try:
                    await self._client.register_plugin(stubs.piece(data), name)
                    break
                except OSError:  # A worker has died, and the others may not have it yet.
                    if not attempts_left or self._client.status != "running":
                        self.is_gone = True
                        raise
        self.sent_at = time.perf_counter()


def _cut(image: PickleLayout) -> list[bytes]:
    pieces = []
    for start in range(0, image.size, _PIECE_BYTES):
        piece = bytearray(min(_PIECE_BYTES, image.size - start))
        for at, part in image.parts:
            if start - len(part) < at < start + len(piece):
                first, common = (
                    max(0, at - start),
                    part[max(0, start - at) : start + len(piece) - at],
                )
                piece[first : first + len(common)] = common
        pieces.append(bytes(piece))
    return pieces
