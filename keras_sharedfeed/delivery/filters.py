"""Filters between a reader and its cursor. They decide which of the batches make a step."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from keras_sharedfeed.batches.batch import Batch, Position
from keras_sharedfeed.batches.digest import ItemDigest
from keras_sharedfeed.batches.spec import BatchSpec
from keras_sharedfeed.delivery.position import Item, PassEnd
from keras_sharedfeed.delivery.reader import Items, Passes, Reader
from keras_sharedfeed.errors import BadValue, ProducerError, warn
from keras_sharedfeed.plan.order import Shard
from keras_sharedfeed.plan.reading import Reading

_SKIPS_NAMED = 10
# A pass that has delivered nothing after so many, and that may never end, is given up.
_SKIPS_BEFORE_GIVING_UP = 10_000
_DIGESTS_KEPT = (
    1 << 14
)  # These are more positions than can be read ahead of the step that is saved.


def steps_of(reader: Reader, passes: Passes, reading: Reading, start: Position) -> Items:
    """Returns the reader's items from `start` on, such that each batch makes a step."""
    items = _SkipCounter(passes.seek(reader, start), passes, reading, start)
    return _EveryStep(items, passes.spec) if passes.settings.shard.count > 1 else _NonEmpty(items)


class _SkipCounter:
    """Counts and names the samples that `on_error="skip"` has left out, and raises if all were."""

    def __init__(self, items: Items, passes: Passes, reading: Reading, start: Position) -> None:
        self._items, self._passes, self._reading = items, passes, reading
        self._has_rows, self._skipped, self._reason = start.batch > 0, 0, ""

    def next(self, wanted: float, wait: bool) -> Item | None:
        item = self._items.next(wanted, wait)
        if isinstance(item, Batch):
            if item.skipped:
                self._count(item)
            self._has_rows = self._has_rows or item.rows > 0
        elif item is not None:
            if self._skipped and not self._has_rows and not item.after.batch:
                raise self._all_skipped()
            self._has_rows, self._skipped = False, 0
        return item

    def _count(self, batch: Batch) -> None:
        counts, reasons = self._passes.pools.counts, batch.skipped
        for reason in dict.fromkeys(reasons[: max(0, _SKIPS_NAMED - counts.skipped)]):
            warn(f"Skipped: {reason}\nstats().skipped counts these; the first ten are named.")
        counts.skipped += len(reasons)
        self._skipped, self._reason = self._skipped + len(reasons), reasons[-1]
        is_hopeless = not self._has_rows and self._skipped >= _SKIPS_BEFORE_GIVING_UP
        if is_hopeless and self._passes.length(self._reading, batch.after.pass_) is None:
            raise self._all_skipped()

    def _all_skipped(self) -> ProducerError:
        return ProducerError(
            f"All {self._skipped} samples of the pass were skipped. The last: {self._reason}\n"
            'Pass on_error="raise" to see its traceback.'
        )


class _NonEmpty:
    """Leaves out the batches whose samples were all skipped."""

    def __init__(self, items: Items) -> None:
        self._items = items

    def next(self, wanted: float, wait: bool) -> Item | None:
        while isinstance(item := self._items.next(wanted, wait), Batch) and not item.rows:
            pass
        return item


class _EveryStep:
    """Gives a shard's empty batches the fields of the others, since every shard takes every step.

    Those that come before the fields are known wait here until they are.
    """

    def __init__(self, items: Items, spec: BatchSpec) -> None:
        self._items, self._spec = items, spec
        self._waiting: deque[Batch] = deque()

    def next(self, wanted: float, wait: bool) -> Item | None:
        while not (self._waiting and self._spec.empty):
            item = self._items.next(wanted, wait)
            if isinstance(item, PassEnd):
                self._waiting.clear()
            if not isinstance(item, Batch):
                return item
            self._waiting.append(item)
        batch = self._waiting.popleft()
        if batch.leaves:
            return batch
        return replace(self._spec.empty.emptied(), after=batch.after, item_digest=batch.item_digest)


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
