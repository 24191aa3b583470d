"""The rules of the diagnosis, as one table.

The first `Rule` that holds gives the finding. Its advice is the first of its remedies that applies
and would gain enough. Texts are templates over the attributes of a `Case`, in which the format `s`
stands for a duration and `b` for a size. No remedy changes what the model is trained on.
"""

import dataclasses
import string
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from keras_sharedfeed.callbacks.diagnosis.case import BUSY, NOTABLE, Case
from keras_sharedfeed.callbacks.diagnosis.remedies import (
    AUGMENT,
    CHEAPER,
    MORE_PRODUCERS,
    NEARLY_ALL,
    TF_DATA,
    WORTH_IT,
    WRAP,
    Remedy,
    at_best,
)
from keras_sharedfeed.callbacks.diagnosis.report import Diagnosis, HotSpot, duration, hot_spots
from keras_sharedfeed.errors import megabytes
from keras_sharedfeed.measure.timeline import HAND_OVER_SECONDS
from keras_sharedfeed.sources.source import Location
from keras_sharedfeed.system import machine

LEAST_STEPS, LEAST_SECONDS = 5, 10.0  # Either is enough to judge by.


class Rule(NamedTuple):
    """One finding.

    Attributes:
        spots: The lines to show.
        cause: Another case, whose finding explains this one and gives the advice.
        is_about_bytes: Whether smaller batches would help.
    """

    bottleneck: str
    holds: Callable[[Case], object]
    evidence: str
    remedies: Sequence[Remedy] = ()
    spots: Callable[[Case], tuple[HotSpot, ...]] = lambda c: c.spots
    cause: Callable[[Case], Case | None] = lambda c: None
    is_about_bytes: bool = False


def _no_spots(c: Case) -> tuple[HotSpot, ...]:
    return ()


def _is_largest(c: Case, loss: str) -> bool:
    """A loss of a few milliseconds in all is no more than Keras's own bookkeeping."""
    lost = c.losses[loss] * sum(c.seconds.get(part, 0.0) for part in c.run)
    return c.largest_loss == loss and c.losses[loss] >= NOTABLE and lost > 0.25


def _gpu_is_idle(c: Case) -> bool:
    return c.is_fed and c.gpu["idle"] - c.share >= 0.25


def _is_idle(c: Case) -> bool:
    """Steps wait although the producers and the cores have time to spare."""
    return c.busy < BUSY and not c.cores_are_full


def _is_arriving(c: Case) -> bool:
    return c.executor.is_remote and c.dask["arriving"] >= 0.6


_WAITED = "steps wait for data {share:.0%} of the time"
_NO_WAIT = " With no wait, training would be {gain_without_wait:.1f}x faster."
_LOADING = (
    f"{_WAITED}. Loading takes {{load.build:s}} a batch, {{load.cpu:s}} of it computing, and a "
    "step {load.step:s}."
)
_PRODUCERS = (
    f"{_WAITED}. With {{workers}} at work, a producer takes {{load.build:s}} a batch, "
    "{load.cpu:s} of it on a core, and a step takes {load.step:s}. The {part} takes "
    "{part_share:.0%} of their time."
)
_IDLE = f"{_WAITED}, yet the producers are only {{busy:.0%}} busy."
_ARRIVING = (
    f"{_IDLE} Finished batches are on their way {{dask[arriving]:.0%}} of the time, and come at "
    "{dask[rate]:b} a second."
)
_GPU = (
    "it runs nothing for {gpu[idle]:.0%} of the time: {share:.0%} for want of data, "
    "{gpu[callbacks]:.0%} during callbacks, {gpu[transfer]:.0%} during the transfer, and "
    "{gpu[launch]:.0%} while Python prepares or launches its work."
)
_HELD = f"{_WAITED}, although the queue holds batches."
_FULL = "More producers cannot help: this trainer's cores ({cores:g}) are full."
_OPEN_LATE = "Open files, locks and connections where they are first used"
_SMALLER = "More workers cannot help. Make batches smaller (uint8, cast in the model)"

RULES = (
    # The run as a whole.
    Rule(
        "Too short to judge",
        lambda c: not c.has_model and c.steps < 2,
        "the input gave one item, and a rate takes two.",
        spots=_no_spots,
    ),
    Rule(
        "With no model",
        lambda c: not c.has_model,
        "the input gives {rate:,.1f} items a second, or one every {load.period:s}.{whereabouts}",
    ),
    Rule(
        "Input wait was not measured",
        lambda c: not c.steps,
        "the step function fetches its batches inside a graph, as one of your own may, or Keras's "
        "under a strategy. `sf.profile(dataset)` shows the input's rate.",
        spots=_no_spots,
    ),
    Rule(
        "Recompiling for new shapes",
        lambda c: c.totals.compiles > 2 and c.totals.compile_seconds > 0.2 * c.totals.all_seconds,
        "{totals.compiles} steps brought a new shape, and compiling for them took "
        "{totals.compile_seconds:s} of {totals.all_seconds:s}.",
        [
            Remedy(
                "`pad_to_multiple={multiple}` would leave fewer shapes to compile for.",
                lambda c: c.settings.pad_value is not None,
            ),
            Remedy(
                "Pad batches to a few fixed shapes, and mask the padding. `sf.SharedQueueDataset` "
                "pads with `pad_value` and `pad_to_multiple`."
            ),
        ],
        _no_spots,
    ),
    Rule(
        "Too short to judge",
        lambda c: (
            c.totals.timed < LEAST_STEPS
            and c.totals.seconds < LEAST_SECONDS
            and not _is_largest(c, "validation")
            and "steps" in c.parts
        ),
        f"it takes {LEAST_STEPS} steps that do not compile.",
        spots=_no_spots,
    ),
    Rule(
        "Worker {starved} is starved",
        lambda c: c.starved is not None,
        "it waits {worst_wait:.0%} of the time, and no other worker over {others_wait:.0%}.",
        spots=_no_spots,
        cause=lambda c: dataclasses.replace(c, waits=()) if c.worker == c.starved else None,
    ),
    Rule(
        "Validation waits for data",
        lambda c: _is_largest(c, "validation"),
        f"that takes {{losses[validation]:.0%}} of the run.{_NO_WAIT}",
        cause=lambda c: c.validation,
    ),
    Rule(
        "Callbacks hold up the steps",
        lambda c: (
            _is_largest(c, "callbacks") and c.seconds["callbacks"] > 2 * HAND_OVER_SECONDS * c.steps
        ),
        "they take {losses[callbacks]:.0%} of the run.",
        [
            Remedy(
                "Do that work less often, or in a thread.",
                period=lambda c: c.period_without(c.losses["callbacks"]),
                given=" without it",
            )
        ],
        lambda c: hot_spots(c.callbacks.places()),
    ),
    Rule(
        "Validation takes most of the time",
        lambda c: c.validation and c.run["validation"] > 0.5 and c.seconds["validation"] > 1,
        "its steps take {run[validation]:.0%} of the run.",
        [
            Remedy(
                "Validate a quarter as often, with `validation_freq`.",
                period=lambda c: c.period_without(0.75 * (1 - c.weight - c.losses["callbacks"])),
            )
        ],
        _no_spots,
    ),
    Rule(
        "Stale data",
        lambda c: c.growth.dropped,
        "{growth.dropped} batches were built and then dropped for being older than "
        f"`max_age={{settings.max_age:g}}`, and {_WAITED}.",
        [
            Remedy(
                "With `capacity={fresh_depth}`{on_queue}, none should grow that old.",
                lambda c: c.fresh_depth < c.totals.capacity,
            ),
            Remedy("Raise `max_age`: batches outlive it however short the queue is."),
        ],
        _no_spots,
    ),
    # Batches come on time.
    Rule(
        "Steps wait for the GIL",
        lambda c: c.is_slowed and c.loader.tf_data is None,
        "a step takes {load.step:s} while the loading threads work, and {totals.quickest:s} at "
        "best. They use {load.cpu:s} of CPU a batch.",
        [
            Remedy(
                'Pass `executor="processes"`.',
                lambda c: (
                    c.loader.is_wrapped
                    and machine.PREFERS_PROCESSES
                    and c.executor.max_producers is None
                ),
                at_best,
            ),
            Remedy(
                "Python runs in one thread at a time. Make {slowest} cheaper.",
                lambda c: c.loader.is_wrapped,
            ),
            *WRAP,
        ],
    ),
    Rule(
        "The GPU is idle though input is on time",
        lambda c: _gpu_is_idle(c) and c.gpu["transfer"] >= c.gpu["launch"],
        _GPU,
        [
            Remedy(
                "The transfer holds it up: send fewer bytes.",
                period=lambda c: c.load.period * (1 - c.gpu["transfer"]),
                given=" without it",
            )
        ],
        _no_spots,
        is_about_bytes=True,
    ),
    Rule(
        "The GPU is idle though input is on time",
        _gpu_is_idle,
        _GPU,
        [
            Remedy(
                "Python launches work more slowly than the GPU does it: compile with "
                "`jit_compile=True`, or with a higher `steps_per_execution`."
            )
        ],
        _no_spots,
    ),
    Rule(
        "Queue deeper than needed",
        # A cluster's queue must also hold the batches of long tasks.
        lambda c: (
            c.share < NOTABLE
            and (c.settings.capacity or c.traits.is_live)
            and not c.executor.is_remote
            and c.ready >= 2 * c.depth + 8
        ),
        f"{_WAITED}, but {{ready:.0f}} batches ({{ready_bytes:b}}) lie ready, and are {{age:s}} "
        "old when trained on.",
        [Remedy("`capacity={depth}`{on_queue} would feed the step as well, with fresher data.")],
        _no_spots,
    ),
    Rule(
        "Healthy",
        lambda c: c.share < NOTABLE,
        f"{_WAITED}. Input is not the problem.",
        spots=_no_spots,
    ),
    Rule(
        "Healthy",
        lambda c: c.is_fed and c.empty < NOTABLE,
        "batches are ready on time. A step takes {load.step:s}, and handing it its batch "
        "{load.wait:s}.",
        spots=_no_spots,
    ),
    Rule(
        "Steps are quicker than the hand-over",
        lambda c: c.is_fed,
        f"{_WAITED}. A step takes {{load.step:s}}, and its wait {{load.wait:s}}. "
        "`steps_per_execution` would spread that cost.",
        spots=_no_spots,
    ),
    # The work is not our producers'.
    Rule(
        "Input-bound in the model's preprocessor",
        lambda c: c.totals.preprocessing > c.totals.timed_wait / 2,
        f"{_WAITED}. The preprocessor runs in one thread of the trainer.",
        [
            Remedy(
                "Let producers do its work in a `transform` or a `batch_transform`, and set "
                "`model.preprocessor = None`.",
                period=lambda c: c.load.period - c.totals.preprocessing / c.totals.timed,
                given=" at best",
            )
        ],
        _no_spots,
    ),
    Rule(
        "Waiting at the start of each pass",
        lambda c: c.loader.kind and c.waits_at_start,
        f"{_WAITED}, mostly between passes: the first batch takes {{totals.first_wait:s}}.",
        [
            Remedy(
                "Its workers start anew for each pass. The producers of "
                "`sf.SharedQueueDataset({loader.indexed})` stay.",
                lambda c: c.loader.workers and c.loader.indexed,
            ),
            Remedy(
                "After each pass, `tf.data` may wait for its autotuner, and fills its buffers "
                "anew. Pass `dataset.repeat()`, with `steps_per_epoch`.",
                lambda c: c.loader.tf_data is not None and not c.loader.is_wrapped,
            ),
            Remedy(
                "Most of that goes into closing the iterator of the pass before, which under "
                "TensorFlow may wait for the autotuner of `tf.data`. "
                "`sf.SharedQueueDataset({loader.indexed})` has no such wait.",
                lambda c: c.loader.indexed and c.closing > c.totals.first_wait / 2,
            ),
            Remedy("Make passes longer, or do less between them."),
        ],
    ),
    Rule(
        "Input-bound in the {loader.kind}",
        lambda c: c.loader.tf_data is not None,
        f"{_WAITED}. A batch comes every {{load.period:s}}, and a step takes "
        "{load.step:s}.{whereabouts}",
        TF_DATA,
    ),
    Rule(
        "Input-bound in the {loader.kind}",
        lambda c: c.is_elsewhere,
        f"{_WAITED}. A batch takes {{load.cpu:s}} of CPU, and a step "
        "{load.step:s}.{whereabouts}",
        [
            Remedy(
                "Pass `{loader.option}={needed}`.",
                lambda c: c.loader.option and c.needed > c.loader.workers,
                # Each pass waits for its workers, which start one after the other.
                lambda c: at_best(c) + c.start_of_worker * c.needed,
            ),
            Remedy(
                "More workers cannot help on these cores ({cores:g}). Make the slowest line "
                "cheaper.",
                lambda c: c.cores_are_full,
            ),
            Remedy("Make the slowest line cheaper."),
        ],
    ),
    Rule("Input-bound in the {loader.kind}", lambda c: c.loader.kind, _LOADING, WRAP),
    # A SharedQueue.
    Rule(
        "The queue is filled too slowly",
        lambda c: c.traits.is_live and c.empty > 0.5,
        f"{_WAITED}, and the queue is empty on {{empty:.0%}} of them.",
        [
            Remedy(
                "Run {shortfall:.1f} times as many of the programs that put.",
                period=lambda c: c.load.step,
            )
        ],
        _no_spots,
    ),
    Rule(
        "Input-bound in the trainer",
        lambda c: c.traits.is_live and c.load.build > c.load.wait / 2,
        f"{_HELD} Transforms and re-batching take {{load.build:s}} a batch.",
        [
            Remedy(
                "Do that work in the programs that put.",
                period=lambda c: max(c.load.step, c.load.period - c.load.build),
            )
        ],
    ),
    Rule(
        "Batches are slow to fetch",
        lambda c: c.traits.location is Location.LOCAL_QUEUE,
        f"{_HELD} Fetching one takes {{load.wait:s}}.",
        [Remedy("Put fewer, larger batches, and give the dataset a `batch_size`.")],
        _no_spots,
    ),
    Rule(
        "Slow remote queue",
        lambda c: c.traits.is_live,
        f"{_HELD} Fetching one takes {{load.wait:s}}.",
        [
            Remedy(
                "Put smaller batches (uint8, cast in the model), or host the queue on this "
                "machine.",
                period=lambda c: c.load.step + c.load.wait / 2,
                given=" at half the size",
            )
        ],
        _no_spots,
    ),
    # Producers on Dask. One rests while it is handed its next task, so 75% counts as busy.
    Rule(
        "The Dask workers are short of CPU",
        lambda c: (
            c.executor.is_remote
            and c.busy >= 0.75
            and c.load.queued > c.load.cpu / 2 > c.load.blocked / 2
        ),
        f"{_PRODUCERS} They wait {{load.queued:s}} a batch for a core.",
        [Remedy("Add machines: more workers or threads on these would share the same cores.")],
    ),
    Rule(
        "Too few Dask workers",
        lambda c: c.executor.is_remote and c.busy >= 0.75,
        _PRODUCERS,
        [
            Remedy(
                "Raise `workers`, and the cluster's threads, to {dask[threads]}.",
                lambda c: c.settings.workers == c.workers,
                lambda c: c.dask["period"],
                " if the network carries {dask[needed_rate]:b} a second",
            ),
            Remedy(
                "Scale the cluster to {dask[threads]} threads.",
                period=lambda c: c.dask["period"],
                given=" if the network carries {dask[needed_rate]:b} a second",
            ),
        ],
    ),
    Rule(
        "Slow network",
        lambda c: _is_arriving(c) and c.dask["own"] < 0.6,
        _ARRIVING,
        [Remedy(f"{_SMALLER}, or use a faster network.{{or_direct}}")],
        _no_spots,
        is_about_bytes=True,
    ),
    Rule(
        "The trainer is busy receiving",
        _is_arriving,
        f"{_ARRIVING} The client's thread runs, or waits for a core, for {{dask[own]:.0%}} of "
        "that.",
        [Remedy(f"{_SMALLER}, or leave the trainer a free core.{{or_direct}}")],
        _no_spots,
        is_about_bytes=True,
    ),
    Rule(
        "Waiting at the start of each pass",
        lambda c: c.executor.is_remote and c.traits.has_hooks and c.waits_at_start,
        f"{_IDLE} A source with hooks is sent to the workers again for each pass, whose first "
        "batch takes {totals.first_wait:s}.",
        [Remedy("Make passes longer. If the hooks only shuffle, drop them: `fit` does that.")],
        _no_spots,
    ),
    Rule(
        "Tasks wait in the Dask cluster",
        lambda c: c.executor.is_remote,
        f"{_IDLE} There is room for {{totals.capacity}} batches in the queue.",
        [
            Remedy(
                "Raise `max_bytes`: the queue is too short to keep the workers busy.",
                lambda c: c.producers.short_of_bytes,
            ),
            Remedy(
                'Pass `capacity="auto"`: the queue is too short to keep the workers busy.',
                lambda c: c.settings.capacity,
            ),
            Remedy("See Dask's dashboard for other jobs, and for workers that are slow or paused."),
        ],
        _no_spots,
    ),
    # Producers on this machine.
    Rule(
        "The cache is filling",
        lambda c: (
            c.totals.cost.cache_hits + c.totals.cost.cache_refusals
            < NEARLY_ALL * c.totals.cost.cache_reads
        ),
        f"it had {{hits:.0%}} of the samples, and {_WAITED}.",
        spots=_no_spots,
    ),
    Rule(
        "Input-bound in the trainer",
        lambda c: c.executor.max_producers == 0,
        f"{_WAITED}, since batches are built between steps. The {{part}} takes {{part_share:.0%}} "
        "of that.",
        [
            AUGMENT,
            Remedy(
                '`workers="auto"` would build them meanwhile.',
                lambda c: c.settings.workers == 0,
                lambda c: c.period_with(c.needed if c.can_grow else 1),
            ),
            Remedy(
                f"{_OPEN_LATE}: producers would build them meanwhile.",
                period=lambda c: c.period_with(c.needed if c.can_grow else 1),
            ),
            *CHEAPER,
        ],
        is_about_bytes=True,
    ),
    Rule(
        "Waiting at the start of each pass",
        lambda c: (
            _is_idle(c)
            and c.waits_at_start
            and not (c.executor.has_copies and c.traits.is_indexed and not c.traits.has_hooks)
        ),
        f"{_IDLE} This source is not read ahead of a pass, whose first batch takes "
        "{totals.first_wait:s}.",
        [Remedy("Make passes longer, or read an indexed source without hooks in processes.")],
    ),
    Rule(
        "Bursts that a deeper queue would absorb",
        lambda c: (
            _is_idle(c)
            and c.depth > c.totals.capacity
            and c.load.period >= WORTH_IT * c.period_with(c.workers)
        ),
        f"{_IDLE} A batch takes {{load.build:s}} on average and {{load.slowest:s}} at worst, with "
        "room for {totals.capacity} in the queue.",
        [
            Remedy(
                "`capacity={depth}` would absorb that.",
                lambda c: (c.settings.capacity or c.depth) < c.depth,
                lambda c: c.period_with(c.workers),
            ),
            Remedy(
                "Raise `max_bytes` to make room for {depth} batches.",
                lambda c: c.producers.short_of_bytes,
                lambda c: c.period_with(c.workers),
            ),
        ],
    ),
    Rule(
        "Steps are quicker than the hand-over",
        _is_idle,
        f"{_IDLE} A step takes {{load.step:s}}, and its wait {{load.wait:s}}.",
        spots=_no_spots,
    ),
    Rule(
        "Input-bound in one thread",
        lambda c: c.executor.max_producers == 1,
        _LOADING,
        [
            Remedy(
                f"{_OPEN_LATE}, and keep no cursor, so that processes can share the work. Or pass "
                '`executor="threads"` if it is safe in several.',
                lambda c: c.can_grow,
                at_best,
            ),
            *CHEAPER,
        ],
    ),
    Rule(
        "Threads wait for the GIL",
        lambda c: c.executor.shares_gil and c.workers > 1 and c.fills_one_core,
        _PRODUCERS,
        [
            Remedy('Pass `executor="processes"`.', lambda c: machine.PREFERS_PROCESSES, at_best),
            *CHEAPER,
        ],
    ),
    Rule(
        "Producers wait on I/O",
        lambda c: c.load.blocked > c.load.cpu,
        _PRODUCERS,
        (*MORE_PRODUCERS, *CHEAPER),
    ),
    Rule(
        "Producers are short of CPU",
        lambda c: c.load.period < WORTH_IT * at_best(c) or c.needed <= c.workers,
        f"{_PRODUCERS} {_FULL}",
        CHEAPER,
        is_about_bytes=True,
    ),
    Rule(
        "Producers are short of CPU",
        lambda c: True,
        _PRODUCERS,
        (*MORE_PRODUCERS, *CHEAPER),
        is_about_bytes=True,
    ),
)


def diagnose(case: Case) -> Diagnosis:
    rule = next(rule for rule in RULES if rule.holds(case))
    fill, spots = _Template(case).format, rule.spots(case)
    evidence, (advice, gain) = fill(rule.evidence), _advice(case, rule.remedies)
    is_judged = case.totals.timed > 0 and case.has_model
    if cause := rule.cause(case):
        inner = diagnose(cause)
        evidence += f" {inner.bottleneck}: {inner.evidence}"
        advice, gain, spots = inner.advice, inner.advice_gain, inner.hot_spots
    else:
        is_waiting = rule.evidence.startswith(_WAITED) and not case.is_fed
        evidence += fill(_NO_WAIT) if is_waiting and "steps" in case.parts and case.run else ""
        is_advice = rule.is_about_bytes and bool(advice)
        advice += case.smaller_images * is_advice
        evidence += case.smaller_images * (not is_advice)
    return Diagnosis(
        fill(rule.bottleneck),
        evidence,
        advice,
        gain,
        input_wait=case.share if is_judged else None,
        estimated_gain=case.gain_without_wait if is_judged else None,
        hot_spots=spots,
        seconds=case.seconds,
        rate=case.rate if case.totals.timed and case.steps > 1 else None,
    )


def _advice(case: Case, remedies: Sequence[Remedy]) -> tuple[str, float | None]:
    """Returns the text of the first remedy that is worth it, and its gain."""
    fill = _Template(case).format
    for text, applies, period, given in remedies:
        if applies(case) and not (period and case.load.period < WORTH_IT * period(case)):
            if not (text and period):
                return fill(text), None
            gain = case.gain(period(case))
            return f"{fill(text)} Estimated gain{fill(given)}: {gain:.1f}x.", gain
    return "", None


class _Template(string.Formatter):
    """Fills the texts of the table in."""

    def __init__(self, case: Case) -> None:
        self._case = case

    def get_value(self, key: int | str, args: Sequence[object], _: Mapping[str, object]) -> object:
        return getattr(self._case, str(key))

    def format_field(self, value: float, spec: str) -> str:
        return {"s": duration, "b": megabytes}.get(spec, lambda one: format(one, spec))(value)
