"""A reading is one use of a dataset: a `fit`, its validation, a `predict`, or a loop."""

from typing import NamedTuple, Self

from keras_sharedfeed.batches.batch import Position
from keras_sharedfeed.plan.order import key_of


class Reading(NamedTuple):
    """How one use of a dataset goes through it. The defaults are those of training.

    It is fixed before the first batch, and every job carries it to its producer. Together with the
    dataset's `Settings` and a position, it decides a batch.

    Attributes:
        shuffle: Whether each pass has an order of its own.
        every_sample: Whether to keep the source's order, and to skip and drop nothing.
        rewind: Whether every pass is pass 0, so that the dataset's position does not move.
        ahead: Whether another pass is likely, so that producers may start on it early.
        limit: The number of batches after which a pass is cut off.
        steps: The steps of an epoch, if epochs run on from one pass into the next.
        role: Keys the random draws: 0 in training, 1 in evaluation, and more for each `predict`.
        burst: The batches that the consumer takes at once and holds together.
        seed: The dataset's seed, which `Pipeline.resolve` fills in.
    """

    shuffle: bool = False
    every_sample: bool = False
    rewind: bool = False
    ahead: bool = True
    limit: int | None = None
    steps: int | None = None
    role: int = 0
    burst: int = 1
    seed: int = 0

    @classmethod
    def for_evaluation(cls, shuffle: bool, steps: int | None, *, again: bool = False) -> Self:
        return cls(shuffle, rewind=True, ahead=again, limit=steps)

    @classmethod
    def for_prediction(cls, steps: int | None) -> Self:
        return cls(every_sample=True, rewind=True, ahead=False, limit=steps)

    @classmethod
    def for_export(cls, shuffle: bool) -> Self:
        """An export moves the dataset's position only if it needs a new order each time."""
        return cls(shuffle, rewind=not shuffle, ahead=False)

    @property
    def draws_seed(self) -> int:
        """The seed of the random numbers that user code is given. The order uses `seed` itself."""
        return key_of(self.seed, "role", self.role) if self.role else self.seed

    @property
    def epoch_steps(self) -> int | None:
        """The steps of an epoch, or None if an epoch is a whole pass."""
        return self.steps or self.limit

    def limited(self, length: int) -> int:
        """Returns how many batches are read of a pass that has `length`."""
        return min(length, self.limit or length)

    def next_pass(self, position: Position) -> Position:
        return Position(0 if self.rewind else position.pass_ + 1)

    def after(self, position: Position, length: int | None = None, batches: int = 1) -> Position:
        """Returns the position so many batches on, in a pass of `length` batches.

        A stream has no `length`: it learns of its end only when it is asked for more.
        """
        if length is None or position.batch + batches < length:
            return Position(position.pass_, position.batch + batches)
        return self.next_pass(position)
