"""Resumes a stream by reading it again, and checks that it gives the batches that it gave."""

from collections.abc import Sequence

from keras_sharedfeed.batches.batch import Batch, Position
from keras_sharedfeed.batches.digest import ItemDigest
from keras_sharedfeed.delivery.position import Item, PassEnd
from keras_sharedfeed.delivery.reader import Reader
from keras_sharedfeed.errors import BadValue, warn
from keras_sharedfeed.plan.order import Shard

# These are more positions than can be read ahead of the step that is saved.
_DIGESTS_KEPT = 1 << 14


class Digests:
    """Holds, for each recent position, a digest of the batches of that pass before it."""

    def __init__(self, shard: Shard) -> None:
        self._shard = [*shard]
        self._digests: dict[Position, ItemDigest] = {}
        self._expected: tuple[Position, ItemDigest] | None = None

    def note(self, batch: Batch) -> None:
        pass_, number = batch.after
        before = self._digests.get(Position(pass_, number - 1)) if number > 1 else ItemDigest()
        self._digests.pop(batch.after, None)
        if before:
            self._digests[batch.after] = before.with_item(tuple(batch.leaves))
        if len(self._digests) > _DIGESTS_KEPT:
            self._digests = dict([*self._digests.items()][_DIGESTS_KEPT // 2 :])

    def pass_over(self) -> None:
        """The stream has gone to the restored state by itself, so its digest is taken over."""
        self._digests.update([self._expected] if self._expected else ())
        self._expected = None

    def check(self, reached: Position) -> None:
        """Raises unless the batches before `reached` are those of the restored state."""
        if self._expected and self._expected != (reached, self._digests.get(reached)):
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
        item_digest = (
            self._expected[1] if self._expected and is_pending else self._digests.get(position)
        )
        return item_digest and [*self._shard, *item_digest]

    def restore(self, position: Position, saved: Sequence[int]) -> None:
        """Another shard's digest says nothing of this one's batches."""
        self._expected = (position, ItemDigest(*saved[2:])) if saved[:2] == self._shard else None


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
