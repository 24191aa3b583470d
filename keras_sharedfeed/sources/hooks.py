"""A PyDataset's `on_epoch_begin` and `on_epoch_end`, run in the trainer on the user's own object.

The PyDataset's own epoch lasts from one `on_epoch_begin` to its `on_epoch_end`. One begins with
each pass, and with each of Keras's epochs that begins in the middle of a pass.
"""

from collections.abc import Callable, Mapping
from typing import Any

from keras_sharedfeed.batches.batch import Position
from keras_sharedfeed.batches.digest import ItemDigest
from keras_sharedfeed.errors import BadValue, warn
from keras_sharedfeed.plan.order import key_of
from keras_sharedfeed.plan.randomness import NOT_RESTORED, Randomness

_NEVER = Position(-1)


class EpochHooks:
    """Runs the hooks at the places where an unbroken run would, also after a resume."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._latest = _NEVER  # The PyDataset's latest epoch began here.
        # Its epochs have begun at these places inside a pass.
        self._mid_pass: set[Position] = set()
        self._ended_at: Position | None = None  # Keras's last epoch ended here.
        self._open: int | None = None  # This is the key of an epoch whose end is still to come.
        self._sharded = False
        self._ends_first = False  # Stock `fit` calls `on_epoch_end` once before the first epoch.
        self._is_restored = False
        # Its own generators, before the first hook and after the latest.
        self._first_state: str | None = None
        self._last_state: str | None = None

    def expect_fit(self) -> None:
        self._ends_first |= self._latest == _NEVER and not self._is_restored

    def begin(self, seed: int, at: Position | None, *, sharded: bool) -> None:
        """Begins the epoch that holds `at`. None stands for one outside the dataset's passes."""
        self.end()
        self._sharded = sharded
        if self._latest == _NEVER:
            self._first_state = Randomness.held_by(self._dataset).save()
        if at is None:
            self._begin(key_of(seed, "hooks"))
            return
        # Shards that have shuffled apart come together if a hook makes the order from nothing.
        if sharded:
            self.expect_fit()
        if self._latest == _NEVER:
            self._end_first(key_of(seed, "hooks", "shards"))
        if at == self._ended_at and at.batch:
            self._mid_pass.add(at)
        starts = {*map(Position, range(max(0, min(self._latest.pass_, at.pass_)), at.pass_ + 1))}
        *earlier, own = sorted(start for start in starts | self._mid_pass if start <= at)
        # After a resume, the epochs before bring the object to where it was.
        for start in [*(start for start in earlier if start > self._latest), own]:
            self.end()
            self._begin(key_of(seed, "hooks", *(start if start.batch else start[:1])))
        self._latest, self._ended_at = own, None

    def end(self, epoch_ended_at: Position | None = None) -> None:
        self._ended_at = epoch_ended_at or self._ended_at
        if self._open is not None:
            key, self._open = self._open, None
            self._run(self._dataset.on_epoch_end, key + 1)

    def save(self, position: Position, *, epoch_done: bool) -> dict[str, Any]:
        is_due = position.batch and (epoch_done or position == self._ended_at)
        starts = sorted(self._mid_pass | ({position} if is_due else set()))
        generators = self._first_state
        if self._latest == _NEVER:
            generators = Randomness.held_by(self._dataset).save()
        parts: dict[str, object] = {
            "rounds": [list(start) for start in starts],
            "generators": generators,
        }
        parts["ends_first"] = self._ends_first
        return {key: part for key, part in parts.items() if part}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._mid_pass, self._ended_at = {Position(*at) for at in state.get("rounds", ())}, None
        saved, self._is_restored = state.get("generators"), True
        if self._latest == _NEVER:
            self._ends_first = bool(state.get("ends_first"))
        if saved and self._latest == _NEVER and not Randomness.held_by(self._dataset).load(saved):
            warn(NOT_RESTORED.format("PyDataset"))

    def _end_first(self, key: int) -> None:
        own = Randomness.held_by(self._dataset).numbered
        if self._sharded and any(generator.origin == "used entropy" for _, generator in own):
            if self._first_batch_after_end(key) != self._first_batch_after_end(key):
                raise BadValue(
                    "The shards of a PyDataset need one order, but this one has drawn from a "
                    "generator with no seed, and on_epoch_end goes on from that order. Give the "
                    "generator a seed."
                )
        elif self._ends_first:
            self._run(self._dataset.on_epoch_end, key)

    def _first_batch_after_end(self, key: int) -> ItemDigest:
        self._run(self._dataset.on_epoch_end, key)
        with Randomness.of(self._dataset).seeded(key):
            return ItemDigest().with_item(self._dataset[0])

    def _begin(self, key: int) -> None:
        self._open = key
        self._run(self._dataset.on_epoch_begin, key)

    def _run(self, hook: Callable[[], Any], key: int) -> None:
        # Seeded, so that every worker of a cluster and every resumed run shuffles alike.
        with Randomness.of().seeded(key):
            if self._sharded:
                own = Randomness.held_by(self._dataset)
                own.load(self._last_state)  # Threads may have drawn from them since.
                own.unseeded().seed(key_of(key, "own"))
                hook()
                self._last_state = own.save()
            else:
                hook()
