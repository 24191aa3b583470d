"""How the workers that step together talk. A process that trains alone is its only peer."""

import contextlib
import json
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from keras_sharedfeed.batches.arrays import numpy_dtype
from keras_sharedfeed.batches.batch import Array
from keras_sharedfeed.errors import BadValue, warn
from keras_sharedfeed.plan.order import Shard, key_of

# From this worker's row of int64, with shape (1, n), to the rows of all workers.
Gather: TypeAlias = Callable[[Array], Array]

_STALL_SECONDS = 120.0  # It is long, since another worker may be saving or compiling.


@dataclass
class Peers:
    """The workers that step together. All must make the same calls in the same order.

    Attributes:
        index: The number of this worker.
        parts: For each worker, the part of each batch that it takes.
        join_arrays: Whether a step makes one array of the parts of each field.
        have_own_data: Whether each has a dataset of its own, and not a shard of one.
        waits: For each worker, its input wait in this epoch.
    """

    index: int = 0
    parts: Sequence[int] = (0,)
    gather: Gather = np.asarray
    join_arrays: bool = False
    have_own_data: bool = False
    stop_requested: bool = False
    stop_agreed: bool = False
    waits: list[float] = field(default_factory=list)

    @property
    def count(self) -> int:
        return len(self.parts)

    @property
    def shard(self) -> Shard:
        """Workers that hold one model between them have the same."""
        return Shard(self.parts[self.index], max(self.parts) + 1)

    @property
    def firsts(self) -> list[int]:
        """The first worker of each part."""
        return [self.parts.index(part) for part in range(self.shard.count)]

    def rows_to_predict(self, part_rows: Sequence[int]) -> slice:
        """Returns the rows that `predict` keeps here: all, unless each has its own data."""
        start = sum(part_rows[: self.shard.index])
        own = slice(start, start + part_rows[self.shard.index])
        return own if self.have_own_data else slice(None)

    def should_stop(self) -> bool:
        """Whether `stop_requested` is in force for this step, on every worker alike."""
        return self.stop_agreed if self.count > 1 else self.stop_requested

    def vote(self, *numbers: float) -> list[list[float]]:
        """Returns the numbers of every worker. Each must give equally many."""
        mine = np.array([numbers], np.float64).view(np.int64)
        rows: list[list[float]] = self.gather(mine).view(np.float64).tolist()
        return rows

    def exchange(self, message: bytes) -> list[bytes]:
        """Every worker's message, in their order."""
        with self._announcing_a_long_wait():
            sizes = [int(size) for (size,) in self.vote(len(message))]
        if not any(sizes):
            return [b""] * self.count
        # Few distinct lengths, since a backend may compile for each.
        unit = 1 << max(10, max(sizes).bit_length() - 2)
        padded = bytearray(message).ljust(-(-max(sizes) // unit) * unit, b"\0")
        rows = self.gather(np.frombuffer(padded, np.int64)[None])
        return [row.tobytes()[:size] for row, size in zip(rows, sizes, strict=True)]

    def exchange_json(self, value: object) -> list[Any]:
        return [*map(json.loads, self.exchange(json.dumps(value).encode()))]

    def agree(self, mine: Mapping[str, object], remedy: str = "") -> None:
        """Raise on every worker unless all say the same of their datasets."""
        theirs = self.exchange_json(mine)
        for key in dict.fromkeys(key for other in theirs for key in other):
            values = [other.get(key) for other in theirs]
            if any(value != values[0] for value in values):
                raise BadValue(
                    f"All workers must read the same dataset in the same way, but its {key} is, "
                    f"by worker, {values}. Run the same script on the same data everywhere.{remedy}"
                )

    def exchange_arrays(self, arrays: Sequence[Array]) -> list[list[Array]]:
        """Returns, for each of these arrays of numbers, the same array of every part."""
        heads = self.exchange_json([(a.dtype.name, a.shape, a.nbytes) for a in arrays])
        bodies = self.exchange(b"".join(array.tobytes() for array in arrays))
        columns: list[list[Array]] = [[] for _ in arrays]
        for worker in self.firsts:
            start = 0
            for column, (dtype, shape, size) in zip(columns, heads[worker], strict=True):
                flat = np.frombuffer(bodies[worker][start : start + size], numpy_dtype(dtype))
                column.append(flat.reshape(shape))
                start += size
        return columns

    def elect(self, paths: Sequence[str]) -> list[bool]:
        """Tells for each path whether this worker writes it. All must call it, even with no paths.

        The worker that first makes a marker beside the file wins, and the first worker tries before
        the others. For a URL, the first worker that has it wins.
        """
        if self.count == 1:
            return [True] * len(paths)
        told = self.exchange_json([uuid.uuid4().hex, [path for path in paths if "://" in path]])
        markers = {path: _marker(path, told[0][0]) for path in paths if "://" not in path}
        is_mine: dict[Path, bool] = {}
        for is_my_turn in (self.index == 0, self.index > 0):
            if is_my_turn:
                is_mine = {marker: _is_first_to_make(marker) for marker in set(markers.values())}
            self.exchange(b"")
        for marker in filter(is_mine.get, is_mine):
            with contextlib.suppress(OSError):
                marker.rmdir()
        taken = {url for _, urls in told[: self.index] for url in urls}
        return [is_mine[markers[path]] if path in markers else path not in taken for path in paths]

    @contextlib.contextmanager
    def _announcing_a_long_wait(self) -> Iterator[None]:
        """A collective cannot be asked whether it has ended, so another thread speaks."""
        message = (
            f"Worker {self.index} has waited {_STALL_SECONDS:.0f} s for the others. All must call "
            "fit, evaluate and predict alike, and have sf.BackupAndRestore if one has."
        )
        timer = threading.Timer(_STALL_SECONDS, warn, [message])
        if self.count > 1:
            timer.start()
        try:
            yield
        finally:
            timer.cancel()


def _marker(path: str, election: str) -> Path:
    """Returns a marker's path, which is the same for one file under any name, even a new file."""
    whole = Path(path).resolve()
    folder = next(one for one in (whole, *whole.parents) if one.is_dir())
    return folder / f".sharedfeed-{key_of(election, str(whole.relative_to(folder))):x}"


def _is_first_to_make(marker: Path) -> bool:
    """Uses `mkdir`, which is atomic even on a network's file system, where listings can be old."""
    try:
        marker.mkdir()
    except OSError as error:  # If nothing can be written there, the callback will say so.
        return not isinstance(error, FileExistsError)
    return True
