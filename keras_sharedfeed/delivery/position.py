"""Every rule on passes, epochs, position and resume. Nothing here reads data.

A *pass* goes once through a dataset. A *position* names the next batch of a pass. An *epoch* is
Keras's: one pass, or `steps_per_epoch` steps that run on from one pass into the next.

A dataset's position moves only when a step takes a batch, and then to that batch's `after`. So a
batch can be fetched any time before its step, and a saved state is still true.
"""

import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, TypeAlias

from keras_sharedfeed.batches.batch import Batch, Position
from keras_sharedfeed.errors import BadValue, warn
from keras_sharedfeed.plan.reading import Reading
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.sources.source import Traits

STATE_VERSION = 1
_OPTIONAL = {"split", "interleave"}  # States of release 0.1.0 lack these parts of an identity.
_ADDED = {"balance", "bucket", "pack"}  # A state lacks these where its dataset did.
Identity: TypeAlias = Mapping[str, object]  # It holds all that gives a position its meaning.
# It takes the number of a pass, and gives that of its batches where it is known.
PassLength: TypeAlias = Callable[[int], int | None]


class PassEnd(NamedTuple):
    """It comes after the last batch of each pass."""

    after: Position  # This is where the next pass begins.


Item: TypeAlias = Batch | PassEnd


class Batches(Protocol):
    """What a consumer reads from: a `Cursor`, or a `Stage` around one."""

    def begin_epoch(self) -> Position:
        """Takes up the user's objects as they are now, and returns where the epoch begins."""

    def take(self) -> Item:
        """Waits for the next item. The call after a `PassEnd` starts the next pass."""

    def peek(self) -> Batch | None:
        """Waits for the batch that `take` gives next, or one like it. None says there is none."""

    def upcoming(self) -> Batch | None:
        """Returns the batch that `take` gives next, if it is ready. An error waits for `take`."""

    def pass_is_over(self) -> bool:
        """Whether a `PassEnd` comes next. It waits to learn that of a stream that is not live."""

    def end_epoch(self) -> None:
        """This is not called if the epoch is left early."""

    def is_spent(self) -> bool:
        """Whether no pass will ever give a batch again."""

    def close(self) -> None:
        """It is safe in a finalizer, and when Python exits."""


class Progress:
    """Where a dataset stands, which is after the last batch that a step has taken.

    Attributes:
        shuffled: Whether the pass at `position` is shuffled.
        resuming: Whether it was put there, and no step has been taken since.
        has_state: Whether it was put there by a saved state.
        restores: How often it has been put somewhere.
    """

    def __init__(self, position: Position = Position(), shuffled: bool = False) -> None:  # noqa: B008
        self.position = position
        self.shuffled = shuffled
        self.resuming = False
        self.has_state = False
        self.restores = 0
        self._model: Callable[[], object] | None = None  # This is the latest one that was trained.

    def begin_fit(self, model: object, position: Position, shuffled: bool) -> None:
        """Goes to where a `fit` begins, unless a state has been set or the model trains on."""
        trains_on = position == Position() and self._model is not None and self._model() is model
        self._model = weakref.ref(model)
        if not (self.has_state or trains_on):
            self._move(position, shuffled)

    def start(self, reading: Reading) -> Position:
        """Returns where a reading would begin now. A pass that was left is not taken up again."""
        position = self.position
        if reading.rewind:
            return Position()
        return position if self.resuming or not position.batch else reading.next_pass(position)

    def check_order(self, reading: Reading, traits: Traits, settings: Settings) -> None:
        can_shuffle = traits.is_indexed or settings.shuffle_buffer
        differs = can_shuffle and settings.sampler is None and reading.shuffle != self.shuffled
        if differs and self.start(reading).batch:
            raise BadValue(
                f"A pass must go on in the order that it began in, but it was saved with shuffle="
                f"{self.shuffled} and is now read with shuffle={reading.shuffle}. Give the dataset "
                f"shuffle={self.shuffled}."
            )

    def advance(self, position: Position, reading: Reading) -> None:
        if not reading.rewind:
            self.position, self.shuffled, self.resuming = position, reading.shuffle, False
            self.has_state = False

    def was_restored(self, since: int, reading: Reading) -> bool:
        """Whether a reading that began when `restores` was `since` must begin anew."""
        return self.restores != since and not reading.rewind

    def restore(
        self, position: Position, shuffled: bool, traits: Traits, length: PassLength
    ) -> None:
        batches = None if traits.has_hooks else length(position.pass_)
        # A stream can stand at its very end (see `Reading.after`), and a mixture was once one.
        last = batches and batches - (traits.is_indexed and not traits.is_mixed)
        if last is not None and position.batch > last:
            raise BadValue(
                f"This state is at batch {position.batch}, but the pass has only {batches}. "
                "Use the same source and sampler, or start afresh without the state."
            )
        self._move(position, shuffled)
        self.resuming = self.has_state = True

    def _move(self, position: Position, shuffled: bool) -> None:
        self.position, self.shuffled, self.resuming = position, shuffled, position.batch > 0
        self.restores += 1


def position_in(state: Mapping[str, Any], identity: Identity) -> Position:
    """Returns the position of a state, and raises unless that fits the dataset."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise BadValue(f"A state must be a dict from get_state(). Received: {state!r:.200}.")
    if state["version"] != STATE_VERSION:
        raise BadValue(
            f"This release reads states of version {STATE_VERSION}, but this one is of version "
            f"{state['version']!r}. Upgrade keras_sharedfeed."
        )
    position = Position(state.get("pass", -1), state.get("batch", -1))
    complete = state.keys() >= {*identity, "shuffled"} - _OPTIONAL - _ADDED
    if not complete or not all(type(number) is int and number >= 0 for number in position):
        raise BadValue(f"This state is damaged: {dict(state)!r:.200}. Pass it as it was saved.")
    state = dict.fromkeys(sorted(_ADDED)) | dict(state)
    for key in (key for key in state if key in identity or key in _OPTIONAL | _ADDED):
        value = identity.get(key)
        # A whole pass can be cut up in any way.
        if key == "parts" and state[key] != value and position.batch:
            raise BadValue(
                f"This state is in a pass that was divided into {state[key]} parts, one for each "
                f"producer of a stream or each shard, but this dataset has {value}. Use the same "
                "`workers` and number of shards until that pass is over."
            )
        if key != "parts" and state[key] != value:
            raise BadValue(
                f"A state fits only a dataset like the one that saved it, but its {key} is "
                f"{state[key]} and this dataset's is {value}. Use the same source and "
                "arguments (and keras.utils.set_random_seed), or start afresh without it."
            )
    return position


def as_state(position: Position, shuffled: bool, identity: Identity) -> dict[str, Any]:
    place = {"pass": position.pass_, "batch": position.batch, "shuffled": shuffled}
    return {"version": STATE_VERSION, **place, **identity}


class Epochs:
    """The epochs of one call of `fit`, `evaluate` or `predict`, or of a `fit`'s validation."""

    def __init__(self, progress: Progress, reading: Reading, steps: int | None, count: int) -> None:
        """`steps` is the number that the user asked for in each of the `count` epochs."""
        self.steps = steps
        self.runs_on = bool(steps) and not reading.rewind  # Epochs run from one pass into the next.
        self.position = progress.start(reading)  # This is after the last step's batch.
        self.step = 0  # So many were taken in this epoch.
        self.resumed_step: int | None = None  # The coming epoch starts with this step.
        self._progress, self._reading, self._epochs_left = progress, reading, count
        self._first_step = 0
        self._has_stepped = self._is_over = False

    def length(self, pass_length: int | None) -> int | None:
        return self.steps if self.runs_on else pass_length or self.steps

    def begin(self, position: Position) -> None:
        self.position, self._is_over = position, False
        self.step = self._first_step = self.resumed_step or (0 if self.steps else position.batch)
        self.resumed_step = None
        self._epochs_left -= 1

    def steps_left(self, pass_length: int | None) -> int | None:
        """Returns the steps that the epoch has left, or None for the rest of a stream's pass."""
        if self.steps and (self.runs_on or pass_length is None):
            return self.steps - self.step
        return pass_length and pass_length - self.position.batch

    def has_room(self, waiting: int) -> bool:
        """Whether the epoch may take another batch, after those that are waiting for a step."""
        return not self._is_over and not (self.runs_on and self.step + waiting >= (self.steps or 0))

    def fetch(self, batches: Batches, waiting: list[Batch]) -> Batch | None:
        """Returns the epoch's next batch. `waiting` were fetched, and no step has taken them."""
        if not self.has_room(len(waiting)):
            return None
        item = batches.take()
        if isinstance(item, PassEnd) and self._goes_on_to_next_pass(waiting):
            item = batches.take()
        if isinstance(item, Batch):
            return item
        self._is_over = True
        if waiting:
            waiting[-1].after = item.after
        else:
            self.commit(item.after, 0)
        return None

    def _goes_on_to_next_pass(self, waiting: list[Batch]) -> bool:
        """A resumed stream may turn out to have stood at its very end, which makes no epoch."""
        return self.runs_on or not (self._reading.rewind or self._has_stepped or waiting)

    def commit(self, position: Position, steps: int = 1) -> None:
        self.position = position
        self.step += steps
        self._has_stepped |= steps > 0
        self._progress.advance(position, self._reading)

    def is_at_last_step(self, pass_is_over: Callable[[], bool]) -> bool:
        return self.step >= self.steps if self.steps else self._is_over or pass_is_over()

    def saved_position(self, *, epoch_done: bool) -> Position:
        """An epoch that counts as done has used up its pass, even if it was stopped early."""
        left_pass = epoch_done and not self.steps and self.position.batch
        return self._reading.next_pass(self.position) if left_pass else self.position

    def end(self, purpose: str, *, spent: bool) -> bool:
        """Returns whether training must stop. `spent` says that no batch will ever come again."""
        if self.step == self._first_step and not (spent and self._has_stepped):
            raise no_data(purpose, spent=spent)
        short = self.step < (self.steps or 0)
        if self._reading.rewind and not self.step:
            warn(f"The queue is finished and drained: this epoch has no {purpose}, and logs none.")
        elif short and self._reading.rewind:
            asked = f"{self.steps} steps were asked for"
            warn(f"{asked}, but a pass has {self.step}. None is repeated.")
        if stop := spent and not self._reading.rewind and (short or self._epochs_left > 0):
            warn(f"The queue is finished: training ends after {self.step} steps of this epoch.")
        return stop


def warn_if_validation_is_live(traits: Traits, steps: int | None) -> None:
    if not (traits.is_live or traits.has_live_part):
        return
    effect = (
        "each epoch validates on other batches of it, and on none once it is finished and drained"
        if steps
        else "the first validation reads it until it is finished, and later epochs get none of it"
    )
    warn(
        f"validation_data reads a SharedQueue, which gives each batch once: {effect}. To compare "
        "epochs, validate on batches that you keep, such as "
        "sf.SharedQueueDataset([queue.get() for _ in range(n)])."
    )


def no_data(purpose: str, *, spent: bool = False) -> BadValue:
    if spent:
        return BadValue(
            f"A pass must hold a batch, but the queue gave none for {purpose}: it is finished and "
            "drained. A SharedQueue gives each batch once, so make and fill a new one."
        )
    return BadValue(
        f"A pass must hold a batch, but the source gave none for {purpose}. A generator "
        "function must start afresh on each call, and drop_remainder needs one full batch."
    )
