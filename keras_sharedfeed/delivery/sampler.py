"""Calls the user's sampler, so that a pass gets the same batches whenever it is asked for."""

import contextlib
import itertools
from collections.abc import Iterable

import numpy as np

from keras_sharedfeed.batches.batch import Array
from keras_sharedfeed.checks import asks_for
from keras_sharedfeed.errors import BadValue, warn
from keras_sharedfeed.plan.order import key_of
from keras_sharedfeed.plan.plan import listed
from keras_sharedfeed.plan.randomness import NOT_RESTORED, PassStarts, Randomness
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.producers.contents import ChangeDetector
from keras_sharedfeed.sources import iterables

# A sampler with no length is taken for endless beyond both so many passes' worth and so many items.
_MOST_TURNS, _MOST_DRAWS = 10, 1 << 20


class Sampler:
    """The user's sampler, with the states that its own generators had as each pass began."""

    def __init__(self, settings: Settings) -> None:
        assert settings.sampler is not None
        self._settings, self._function = settings, settings.sampler
        if settings.shard.count > 1:
            iterables.refuse_second_split(settings.sampler)
        self._watch: ChangeDetector | None = None
        self._starts = PassStarts()
        self._drawn: set[int] = set()  # Its own generators have run past these passes.

    def draw(self, seed: int, pass_: int, length: int) -> list[Array]:
        key, own = key_of(seed, "sampler", pass_), Randomness.held_by(self._function)
        with Randomness.of().seeded(key), contextlib.ExitStack() as stack:
            if pass_ in self._drawn and (start := self._starts.get(pass_)):
                stack.enter_context(own.preserved())
                own.load(start)
            self._starts.note(pass_, own.save())
            self._drawn.add(pass_)
            if self._settings.shard.count > 1:
                stack.enter_context(own.unseeded().seeded(key + 1))
            batches = listed(self._call(key, pass_, length), length)
        self._watch = ChangeDetector(self._function, large=True)
        return batches

    def _call(self, key: int, pass_: int, length: int) -> Iterable[object]:
        sampler, size = self._function, self._settings.batch_size
        if callable(sampler):
            epoch = {"epoch": pass_} if asks_for(sampler, "epoch", after=1) else {}
            return sampler(np.random.default_rng(key), **epoch)
        iterables.set_epoch(sampler, pass_)
        most = max(iterables.length_of(sampler) or 0, _MOST_TURNS * length, _MOST_DRAWS)
        drawn = list(itertools.islice(sampler, most + 1))
        if len(drawn) > most:
            raise BadValue(
                f"A sampler must end each pass, but this one has given over {most:,} items. Let it "
                "end: with steps_per_epoch, training runs on from pass to pass."
            )
        if not drawn or np.ndim(drawn[0]):
            return drawn
        if size is None:
            raise BadValue(
                f"This {type(sampler).__name__} gives single indices, and not batches of them. "
                "Pass a batch_size."
            )
        return [drawn[start : start + size] for start in range(0, len(drawn), size)]

    def has_changed(self, *, large: bool) -> bool:
        """Whether it has changed since its last draw, which is often before a pass's callbacks."""
        return self._watch is not None and self._watch.has_changed(large=large)

    def save(self, pass_: int) -> str | None:
        if pass_ in self._drawn:
            return self._starts.get(pass_)
        return Randomness.held_by(self._function).save()

    def restore(self, seed: int, pass_: int, saved: str | None) -> None:
        own = Randomness.held_by(self._function)
        self._drawn = {earlier for earlier in self._drawn if earlier < pass_}
        if (saved or pass_) and not own.load(saved):
            own.seed(key_of(seed, "sampler", pass_, "own"))  # These differ from pass 0's draws.
            warn(NOT_RESTORED.format("sampler"))
