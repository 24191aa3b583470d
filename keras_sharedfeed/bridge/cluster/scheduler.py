"""Deals an indexed source's batches to workers that run at their own pace. It holds no lock.

Each worker has a hand of batches that it builds ahead. A batch is only ever in one hand or in
play, so it is trained once; one whose worker fails goes back, so none is lost.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from keras_sharedfeed.plan.order import Position
from keras_sharedfeed.plan.plan import ReadOptions


class Assignment(NamedTuple):
    number: int  # counts on through the passes
    position: Position


class Scheduler:
    is_spent = False

    def __init__(self, start: Position, after: Callable[[Position], Position], ahead: bool) -> None:
        self._after, self._ahead = after, ahead
        self._top = Assignment(0, start)  # the first that has not been dealt
        self._limit = 0  # the first number that belongs to a later epoch
        self._hands: dict[int, list[Assignment]] = {}
        self._returned: list[Assignment] = []
        self._unfinished: set[Assignment] = set()

    @property
    def first_unfinished(self) -> Assignment:
        return min(self._unfinished, default=self._top)

    @property
    def position(self) -> Position:
        """Resuming here loses nothing, and repeats the few batches that were finished early."""
        return self.first_unfinished.position

    @property
    def epoch_is_over(self) -> bool:
        return self.first_unfinished.number >= self._limit

    def begin_epoch(self, batches: int | None) -> None:
        assert batches is not None
        self._limit = self.first_unfinished.number + batches

    def play(self, worker: int, room: int) -> list[Assignment]:
        """The batch to train now, then those to build ahead. Empty if there is none to train."""
        hand = self._hands.setdefault(worker, [])
        while self._returned and (len(hand) < room or not self._can_play(hand)):
            hand.append(self._returned.pop())
        while len(hand) < room and (self._ahead or self._top.number < self._limit):
            hand.append(self._top)
            self._unfinished.add(self._top)
            self._top = Assignment(self._top.number + 1, self._after(self._top.position))
        if not self._can_play(hand):
            # Better to build a batch twice than to wait for a slow worker to get to it.
            left = [(c, h) for h in self._hands.values() for c in h if c.number < self._limit]
            if not left:
                return []
            card, holder = max(left)
            holder.remove(card)
            hand.append(card)
        hand.sort()
        return [hand.pop(0), *hand[: room - 1]]

    def finish(self, card: Assignment, *, stepped: bool) -> None:
        self._unfinished.remove(card)

    def fold(self, worker: int, card: Assignment) -> None:
        """The worker has failed while playing `card`."""
        self._returned += [card, *self._hands.pop(worker, [])]
        self._returned.sort(reverse=True)

    def _can_play(self, hand: list[Assignment]) -> bool:
        return any(card.number < self._limit for card in hand)


class StreamScheduler:
    """The same for a stream, of which each worker has its own part. A card is only a turn."""

    def __init__(
        self, start: Position, workers: int, route: ReadOptions, steps: int | None
    ) -> None:
        self.position = Position(start.pass_)
        self.is_spent = False  # no pass will ever give a batch again
        self._workers, self._from_top = workers, route.rewind
        self._runs_on = bool(steps) and not route.rewind
        self._ended: set[int] = set()  # workers that have come to the end of this pass
        self._in_play = 0
        self._left: float = 0  # steps of this epoch that are still to be begun
        self._stepped = False  # in this pass

    @property
    def epoch_is_over(self) -> bool:
        return not self._in_play and (self._left <= 0 or self.is_spent)

    def begin_epoch(self, batches: int | None) -> None:
        self._left = math.inf if batches is None else batches
        if self._from_top:
            self._ended.clear()

    def play(self, worker: int, room: int) -> list[Assignment]:
        if self._left <= 0 or worker in self._ended or self.is_spent:
            return []
        self._left -= 1
        self._in_play += 1
        return [Assignment(worker, self.position)]

    def finish(self, card: Assignment, *, stepped: bool) -> None:
        self._in_play -= 1
        self._stepped |= stepped
        if not stepped:
            self._left += 1
            self._ended.add(card.number)
        if len(self._ended) == self._workers:
            if not (self._runs_on and self._stepped):
                self._left = 0
            self._ended, self._stepped = set(), False
            self.position = Position(self.position.pass_ + (not self._from_top))

    def fold(self, worker: int, card: Assignment) -> None:
        self._in_play -= 1
        self._left += 1
