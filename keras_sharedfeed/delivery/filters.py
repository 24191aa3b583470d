"""Filters between a reader and its cursor. They decide which of the batches make a step."""

from collections import deque
from dataclasses import replace

from keras_sharedfeed.batches.batch import Batch, Position
from keras_sharedfeed.batches.spec import BatchSpec
from keras_sharedfeed.delivery.position import Item, PassEnd
from keras_sharedfeed.delivery.reader import Items, Passes, Reader
from keras_sharedfeed.errors import ProducerError, warn
from keras_sharedfeed.plan.reading import Reading

_SKIPS_NAMED = 10
# A pass that has delivered nothing after so many, and that may never end, is given up.
_SKIPS_BEFORE_GIVING_UP = 10_000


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
