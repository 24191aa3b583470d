"""Every rule on passes, epochs, position and resume. Nothing here reads data.

A *pass* goes once through a dataset. A *position* names the next batch of a pass. An *epoch* is
Keras's: one pass, or `steps_per_epoch` steps that run on from one pass into the next.

A dataset's position moves only when a step takes a batch, and then to that batch's `after`. So a
batch can be fetched any time before its step, and a saved state is still true.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, Self, TypeAlias

from keras_sharedfeed.batches.batch import Batch, Position
from keras_sharedfeed.errors import BadValue, warn
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.sources.source import Traits

STATE_VERSION = 1
_OPTIONAL = {"split", "interleave"}  # parts of an identity that states of release 0.1.0 lack
Identity: TypeAlias = Mapping[str, object]  # all that gives a position its meaning
PassLength: TypeAlias = Callable[[int], int | None]  # from its number to its batches, if known


class ReadOptions(NamedTuple):
    """How one use of a dataset goes through it. The defaults are those of training."""

    shuffle: bool = False
    every_sample: bool = False  # in the source's order, with none skipped or dropped
    rewind: bool = False  # every pass is pass 0, and the dataset's position stays
    ahead: bool = True  # another pass is likely, so start on it before this one ends
    limit: int | None = None  # end a pass after this many batches
    steps: int | None = None  # of each epoch, if epochs run on through the passes
    role: int = 0  # This keys the draws: 0 in training, 1 in evaluation, and more for `predict`.

    @classmethod
    def for_evaluation(cls, shuffle: bool, steps: int | None, *, again: bool = False) -> Self:
        return cls(shuffle, rewind=True, ahead=again, limit=steps)

    @classmethod
    def for_prediction(cls, steps: int | None) -> Self:
        return cls(every_sample=True, rewind=True, ahead=False, limit=steps)

    @classmethod
    def for_export(cls, shuffle: bool) -> Self:
        """Only a new order each time is worth moving the position for."""
        return cls(shuffle, rewind=not shuffle, ahead=False)

    @property
    def epoch_steps(self) -> int | None:
        """None: an epoch is a whole pass."""
        return self.steps or self.limit

    def limited(self, length: int) -> int:
        """Of a pass that has `length` batches."""
        return min(length, self.limit or length)

    def next_pass(self, position: Position) -> Position:
        return Position(0 if self.rewind else position.pass_ + 1)

    def after(self, position: Position, length: int | None = None, batches: int = 1) -> Position:
        """A stream, which has no `length`, learns of its end only when it is asked for more."""
        if length is None or position.batch + batches < length:
            return Position(position.pass_, position.batch + batches)
        return self.next_pass(position)


def is_replayed(traits: Traits, settings: Settings) -> bool:
    """A stream that cannot seek is read again to resume, unless it is meant to give fresh data."""
    return not (traits.is_indexed or traits.can_seek or traits.is_live or settings.max_age)


def batches_to_pass_over(start: Position, traits: Traits, settings: Settings) -> int:
    if not (start.batch and is_replayed(traits, settings)):
        return 0
    if traits.has_live_part:
        warn(
            "Resuming an interleave with a SharedQueue: nothing is passed over, since the queue's "
            "batches would be lost. Its other sources start this pass again."
        )
        return 0
    warn(f"Resuming a stream: its first {start.batch} batches are read again and passed over.")
    return start.batch


class Progress:
    """Where a dataset stands."""

    def __init__(self, position: Position = Position(), shuffled: bool = False) -> None:  # noqa: B008
        self.position = position
        self.shuffled = shuffled  # whether the pass at `position` is
        self.resuming = False  # it was restored, and no step has been taken since
        self.has_state = False  # It was restored from a state, and not only moved.
        self.restores = 0
        self.model: Callable[[], object] | None = None  # This is a weak reference to the latest.

    def start(self, options: ReadOptions) -> Position:
        """Where a use that began now would. A pass that was left is not taken up again."""
        position = self.position
        if options.rewind:
            return Position()
        return position if self.resuming or not position.batch else options.next_pass(position)

    def check_order(self, options: ReadOptions, traits: Traits, settings: Settings) -> None:
        can_shuffle = traits.is_indexed or traits.can_seek or settings.shuffle_buffer
        differs = can_shuffle and settings.sampler is None and options.shuffle != self.shuffled
        if differs and self.start(options).batch:
            raise BadValue(
                f"A pass must go on in the order that it began in, but it was saved with shuffle="
                f"{self.shuffled} and is now read with shuffle={options.shuffle}. Give the dataset "
                f"shuffle={self.shuffled}."
            )

    def advance(self, position: Position, options: ReadOptions) -> None:
        if not options.rewind:
            self.position, self.shuffled, self.resuming = position, options.shuffle, False
            self.has_state = False

    def was_restored(self, since: int, options: ReadOptions) -> bool:
        """Whether a use that began when `restores` was `since` must begin anew."""
        return self.restores != since and not options.rewind

    def restore(
        self, position: Position, shuffled: bool, traits: Traits, length: PassLength
    ) -> None:
        batches = None if traits.has_hooks else length(position.pass_)
        if batches is not None and position.batch > batches - traits.is_indexed:  # see `after`
            raise BadValue(
                f"This state is at batch {position.batch}, but the pass has only {batches}. "
                "Use the same source and sampler, or start afresh without the state."
            )
        self.move(position, shuffled)
        self.resuming = self.has_state = True

    def move(self, position: Position, shuffled: bool) -> None:
        self.position, self.shuffled, self.resuming = position, shuffled, position.batch > 0
        self.restores += 1


def position_in(state: Mapping[str, Any], identity: Identity) -> Position:
    """That of a state, if it fits the dataset."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise BadValue(f"A state must be a dict from get_state(). Received: {state!r:.200}.")
    if state["version"] != STATE_VERSION:
        raise BadValue(
            f"This release reads states of version {STATE_VERSION}, but this one is of version "
            f"{state['version']!r}. Upgrade keras_sharedfeed."
        )
    position = Position(state.get("pass", -1), state.get("batch", -1))
    complete = state.keys() >= {*identity, "shuffled"} - _OPTIONAL
    if not complete or not all(type(number) is int and number >= 0 for number in position):
        raise BadValue(f"This state is damaged: {dict(state)!r:.200}. Pass it as it was saved.")
    for key in (key for key in state if key in identity or key in _OPTIONAL):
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


class Batches(Protocol):
    """What epochs are cut from."""

    @property
    def position(self) -> Position:
        """After all that `take` has given."""

    def take(self) -> Batch | None:
        """The next batch, or None at the end of a pass. The call after that starts the next."""


class Epochs:
    """The epochs of one call of `fit`, `evaluate` or `predict`, or of a `fit`'s validation."""

    def __init__(
        self, progress: Progress, options: ReadOptions, steps: int | None, count: int
    ) -> None:
        """`steps` is the number that the user asked for in each of the `count` epochs."""
        self.steps = steps
        self.runs_on = bool(steps) and not options.rewind  # from one pass into the next
        self.position = progress.start(options)  # after the last batch that a step took
        self.step = 0  # steps taken in this epoch
        self.resumed_step: int | None = None  # where the coming epoch starts
        self._progress, self._options, self._epochs_left = progress, options, count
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
        """None: all that is left of a stream's pass."""
        if self.steps and (self.runs_on or pass_length is None):
            return self.steps - self.step
        return pass_length and pass_length - self.position.batch

    def has_room(self, waiting: int) -> bool:
        """Whether the epoch may take another batch, after those that are waiting for a step."""
        return not self._is_over and not (self.runs_on and self.step + waiting >= (self.steps or 0))

    def fetch(self, batches: Batches, waiting: list[Batch]) -> Batch | None:
        """The epoch's next batch. `waiting` have been fetched, and no step has taken them yet."""
        if not self.has_room(len(waiting)):
            return None
        batch = batches.take()
        # A resumed stream may turn out to have stood at its very end.
        at_start = not (self._options.rewind or self._has_stepped or waiting)
        if batch is None and (self.runs_on or at_start):
            batch = batches.take()
        if batch is None:
            self._is_over = True
            if waiting:
                waiting[-1].after = batches.position
            else:
                self.commit(batches.position, 0)
        return batch

    def commit(self, position: Position, steps: int = 1) -> None:
        self.position = position
        self.step += steps
        self._has_stepped |= steps > 0
        self._progress.advance(position, self._options)

    def is_at_last_step(self, pass_is_over: Callable[[], bool]) -> bool:
        return self.step >= self.steps if self.steps else self._is_over or pass_is_over()

    def saved_position(self, *, epoch_done: bool) -> Position:
        """An epoch that counts as done has used up its pass, even if it was stopped early."""
        left_pass = epoch_done and not self.steps and self.position.batch
        return self._options.next_pass(self.position) if left_pass else self.position

    def end(self, purpose: str, *, spent: bool) -> bool:
        """`spent`: no batch will ever come again. The result is whether training must stop."""
        if self.step == self._first_step and not (spent and self._has_stepped):
            raise no_data(purpose, spent=spent)
        short = self.step < (self.steps or 0)
        if self._options.rewind and not self.step:
            warn(f"The queue is finished and drained: this epoch has no {purpose}, and logs none.")
        elif short and self._options.rewind:
            asked = f"{self.steps} steps were asked for"
            warn(f"{asked}, but a pass has {self.step}. None is repeated.")
        if stop := spent and not self._options.rewind and (short or self._epochs_left > 0):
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
