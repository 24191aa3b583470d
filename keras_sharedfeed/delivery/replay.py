"""Resumes a stream by reading it again, and checks that it gives what it gave before."""

from collections.abc import Sequence

from keras_sharedfeed.batches.batch import Batch, Position
from keras_sharedfeed.batches.digest import Marks
from keras_sharedfeed.delivery.position import Item, PassEnd
from keras_sharedfeed.delivery.reader import Reader
from keras_sharedfeed.errors import BadValue, warn
from keras_sharedfeed.plan.order import Shard

_KEPT = 1 << 14  # These are more positions than can be read ahead of the step that is saved.


class Digests:
    """Holds, for each recent position, a digest of the batches of that pass before it."""

    def __init__(self, shard: Shard) -> None:
        self._shard = [*shard]
        self._marks: dict[Position, Marks] = {}
        self._expected: tuple[Position, Marks] | None = None

    def note(self, batch: Batch) -> None:
        before = self._marks.get(Position(batch.after.pass_, batch.after.batch - 1), Marks())
        self._marks.pop(batch.after, None)
        self._marks[batch.after] = before.with_item(tuple(batch.leaves))
        if len(self._marks) > _KEPT:
            self._marks = dict([*self._marks.items()][_KEPT // 2 :])

    def check(self, reached: Position) -> None:
        """Raises unless the batches before `reached` are those of the restored state."""
        if self._expected and self._expected != (reached, self._marks.get(reached)):
            raise BadValue(
                "A stream is resumed by reading it again, but its first "
                f"{self._expected[0].batch} batches are not those that it gave before, so samples "
                "would be repeated and missed. Seed its shuffle, draw from a parameter `rng`, and "
                "give an interleave weights. To go on now from the start of this pass, mark it as "
                "fresh data with max_age=1e9."
            )
        self._expected = None

    def save(self, position: Position) -> list[int] | None:
        is_pending = self._expected and self._expected[0] == position
        marks = self._expected[1] if self._expected and is_pending else self._marks.get(position)
        return marks and [*self._shard, *marks]

    def restore(self, position: Position, saved: Sequence[int]) -> None:
        """Another shard's digest says nothing of this one's batches."""
        self._expected = (position, Marks(*saved[2:])) if saved[:2] == self._shard else None


class Replay:
    """A filter that passes over a reader's batches until it stands at `start`."""

    def __init__(self, reader: Reader, start: Position, digests: Digests) -> None:
        warn(f"Resuming a stream: its first {start.batch} batches are read again and passed over.")
        self._reader, self._digests = reader, digests
        self._start: Position | None = start

    def next(self, wanted: float, wait: bool) -> Item | None:
        reader, item = self._reader, None
        while self._start:
            if isinstance(item, PassEnd) or reader.position == self._start:
                self._start = None
                self._digests.check(reader.position)
            elif (item := reader.next(wanted, wait)) is None:
                return None
        return item if isinstance(item, PassEnd) else reader.next(wanted, wait)
