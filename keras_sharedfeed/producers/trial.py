"""Finds out whether producer processes give the batches that `workers=0` would, by comparing them.

Two things can go wrong. Reading may change what later samples are, as a cursor or a vocabulary
does, while each producer reads from a copy of its own. Or the script has set something in a
library that a producer does not have. A dataset with no explicit `executor` is checked for both.
"""

import copy
import traceback
from collections.abc import Callable, Iterable
from itertools import islice

import numpy as np

from keras_sharedfeed.errors import ProducerError
from keras_sharedfeed.measure.meter import Meter
from keras_sharedfeed.plan.order import Shard
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.producers.contents import ChangeDetector, Contents
from keras_sharedfeed.producers.jobs import Effect, IndexedJob, Job, Outcome
from keras_sharedfeed.producers.runner import Runner
from keras_sharedfeed.sources.sequence import Samples
from keras_sharedfeed.sources.source import AnySource, Indexed, Iteration
from keras_sharedfeed.system import machine

DEPENDS_ON_ORDER = "Reading a sample changes what the source or a transform gives for later ones"
_SAMPLES, _WHOLE_BATCHES = 16, 4  # So many are read one by one, at most.
_SUSPECTS = 2  # So many of those are read again from a new copy.
_TOLERANCE = 1e-3  # Floats may differ by this share of the largest, as with other thread counts.


def is_on_trial(source: AnySource, settings: Settings) -> bool:
    """A stream itself is not, since it is meant to be read in order."""
    has_code = source.traits.is_indexed and source.user_code() is not None
    return settings.executor is None and (has_code or settings.runs_user_code)


def too_late() -> ProducerError:
    return ProducerError(
        f"{DEPENDS_ON_ORDER}, but each producer has a copy of its own, so batches would be wrong. "
        'Pass executor="threads" with workers=1, or executor="processes" if that does not matter.'
    )


class OrderCheck:
    """Looks at the user's objects in a producer, after the 1st, 2nd, 4th, 8th ... job.

    Most never change. If they do, a memo must be told from a cursor: a memo gives the same sample
    as a new copy of the objects does.
    """

    def __init__(self, runner: Runner, fresh: Callable[[], Runner]) -> None:
        self._runner, self._fresh, self._watch = runner, fresh, _watch(runner)
        self._jobs, self._effect, self._has_tried_samples = 0, Effect.NONE, False
        self._at_start = self._watch.seen.outputs, machine.footprint()

    def after(self, job: Job) -> Effect:
        self._jobs += 1
        if self._jobs.bit_count() > 1 or self._effect is Effect.ORDER:
            return self._effect
        positions = self._watch.seen.positions
        if self._watch.has_changed(large=False) or positions != self._watch.seen.positions:
            self._effect = Effect.ORDER if self._depends_on_order(job) else Effect.HARMLESS
            self._watch = _watch(self._runner)  # New copies have set the globals of modules back.
        elif self._at_start != (self._watch.seen.outputs, machine.footprint()):
            self._effect = Effect.HARMLESS
        return self._effect

    def _depends_on_order(self, job: Job) -> bool:
        if self._watch.seen.outputs > self._at_start[0]:
            # A new copy would open the file again, and might empty it. So any second change counts.
            if isinstance(job, IndexedJob) and self._jobs == 1:
                self._runner.run(_first_batch(job))
            return self._jobs == 1 and self._watch.has_changed(large=False)
        if isinstance(job, IndexedJob) and self._differs_from_new_copy(
            self._runner, [_first_batch(job)]
        ):
            return True
        if self._has_tried_samples:
            return False
        self._has_tried_samples, source, settings = True, self._runner.source, self._runner.settings
        count = _WHOLE_BATCHES if settings.whole_batches else _SAMPLES
        if not isinstance(source, Indexed):  # Its first items stand in for it.
            items = self._fresh().source.items(Iteration(0, False, Shard()))
            source, stock = Samples([*map(copy.deepcopy, islice(items, count))]), self._fresh
            self._fresh = lambda: Runner(source, stock().settings, Meter(), has_copies=True)
        rows = settings.rows or source.rows()
        indices = rows.resolve(np.unique(np.linspace(0, len(rows) - 1, count, dtype=int)))
        # Each shard takes one row of a batch that has a row for every shard.
        batches = ([np.full(settings.shard.count, index)] for index in indices)
        first = IndexedJob(job.reading, job.pass_)
        return self._differs_from_new_copy(
            self._fresh(), (first._replace(indices=b) for b in batches)
        )

    def _differs_from_new_copy(self, used: Runner, jobs: Iterable[IndexedJob]) -> bool:
        """The suspects are the jobs that change the objects again, as a new word does."""
        watch, suspects = _watch(used), []
        for number, job in enumerate(jobs):
            outcome = used.run(job)
            if watch.has_changed(large=False) and number:
                suspects.append((job, outcome))
            if len(suspects) == _SUSPECTS:
                break
        for job, outcome in suspects or [(job, outcome)]:  # noqa: B020
            anew = self._fresh().run(job)
            if not (anew.error or outcome.error or _are_alike(anew, outcome, 0)):
                # Code that draws from entropy cannot be compared, so its changes decide.
                return bool(suspects) or _are_alike(anew, self._fresh().run(job), 0)
        return False


def compare_with_trainer(
    source: AnySource,
    settings: Settings,
    job: IndexedJob,
    theirs: Outcome,
    in_new_producer: Callable[[IndexedJob], Outcome],
) -> str | None:
    """Builds a producer's first batch again, and says how it differs if both sides repeat theirs.

    Code that has written, started or kept something is left alone: it would do so in the trainer,
    where a second framework could take the GPU's memory. So is code that exits or crashes.
    """
    error = theirs.error
    if theirs.effect or (error and not (isinstance(error, ProducerError) and error.__cause__)):
        return None
    job, here = _first_batch(job), Runner(source, settings, Meter())
    ours = _batches_only(here.run(job))
    if _are_alike(ours, theirs) or not _are_alike(ours, _batches_only(here.run(job))):
        return None
    if not _are_alike(theirs, in_new_producer(job)):
        return None
    if error and not theirs.batches:
        return "This works here, but not in a producer: " + str(error).partition("\n")[0]
    return "A producer's batch differs from this process's, as if it lacked a library's setting"


def _batches_only(outcome: Outcome) -> Outcome:
    """An error's frames refer to it, and would keep the user's objects until a collection."""
    if outcome.error and not isinstance(outcome.error, Exception):  # Ctrl-C must not be lost.
        raise outcome.error
    for error in filter(None, [outcome.error, outcome.error and outcome.error.__cause__]):
        traceback.clear_frames(error.__traceback__)
        error.__traceback__ = None
    return Outcome(outcome.batches)


def _watch(runner: Runner) -> ChangeDetector:
    source = runner.source if runner.source.traits.is_indexed else None
    return ChangeDetector((source, runner.settings.functions), large=False)


def _first_batch(job: IndexedJob) -> IndexedJob:
    return job._replace(batches=1, indices=job.indices and job.indices[:1])


def _are_alike(one: Outcome, other: Outcome, tolerance: float = _TOLERANCE) -> bool:
    """Compares their first batches. Any two failures are alike."""
    if not (one.batches and other.batches):
        return not (one.batches or other.batches)
    first, second = one.batches[0], other.batches[0]
    pairs = zip(first.leaves, second.leaves, strict=True)
    return first.tree == second.tree and all(_is_close(*pair, tolerance) for pair in pairs)


def _is_close(one: object, other: object, tolerance: float) -> bool:
    if not (isinstance(one, np.ndarray) and isinstance(other, np.ndarray)):
        return Contents.of(one, large=True) == Contents.of(other, large=True)
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    is_float = one.dtype.kind in "fc"
    if one.tolist() == other.tolist() if one.dtype.hasobject else one.tobytes() == other.tobytes():
        return True
    largest = np.abs(one[np.isfinite(one)]).max(initial=0) if is_float else 0
    return is_float and np.allclose(one, other, 0, tolerance * largest, equal_nan=True)
