"""What to change, where several findings share the advice. Each list is in order of preference."""

from collections.abc import Callable
from typing import NamedTuple

from keras_sharedfeed.callbacks.diagnosis.case import COPYING, Case
from keras_sharedfeed.checks import supplied
from keras_sharedfeed.sources.source import Division

WORTH_IT = 1.1  # This is the least gain for which advice is given.
NEARLY_ALL = 0.95
_LATER = " after the first pass"


class Remedy(NamedTuple):
    """Something to change, and the seconds from batch to batch that it would bring, if known."""

    text: str
    applies: Callable[[Case], object] = lambda c: True
    period: Callable[[Case], float] | None = None
    given: str = ""  # The estimate depends on this.


def _may_cache(c: Case) -> bool:
    """A cache of whole batches, or of a source with hooks, would freeze what varies by pass."""
    is_plain = c.traits.is_indexed and not (c.traits.has_hooks or c.settings.whole_batches)
    return is_plain and c.part != COPYING


def _is_fixed(c: Case) -> bool:
    """Whether the one transform has neither asked for random numbers nor drawn any."""
    settings = c.settings
    is_alone = settings.transform and not (settings.batch_transform or settings.collate)
    return bool(is_alone and not supplied(settings.transform) and not c.draws)


def at_best(c: Case) -> float:
    return c.period_with(c.needed)


AUGMENT = Remedy(
    "`sf.augment(layers)` does the work of {image_layers} many times as fast. Take those layers "
    "out, and pass it as the transform of a `SharedQueueDataset`.",
    lambda c: c.image_layers,
)
# What to do about our producers' work, if more of them cannot help.
CHEAPER = (
    AUGMENT,
    Remedy("Make samples smaller.", lambda c: c.part == COPYING),
    Remedy(
        "The transform calls the Keras layer `{eager_layer}` eagerly, which is slow. Move it into "
        "the model, where it is compiled and runs on the device.",
        lambda c: c.part == "transform" and c.eager_layer,
    ),
    Remedy(
        "Make samples smaller: they come from a cache already.{or_dask}",
        lambda c: c.part == "source" and (c.hits or 0) >= NEARLY_ALL,
    ),
    Remedy(
        "The cache is full, with {hits:.0%} of the samples. All would need {cache_room}.",
        lambda c: c.part == "source" and c.hits is not None,
        lambda c: c.period_with_cache(c.part_share),
        _LATER,
    ),
    Remedy(
        "If its samples are the same each pass, pass `sf.cache(source)` in place of the source. It "
        "would need {cache_room}.",
        lambda c: _may_cache(c) and c.part == "source" and not c.draws,
        lambda c: c.period_with_cache(c.part_share),
        _LATER,
    ),
    Remedy(
        "If the transform gives the same result each pass, pass `sf.cache(source, transform)` in "
        "place of both. It would need {cache_room}.",
        lambda c: _may_cache(c) and c.part == "transform" and _is_fixed(c),
        lambda c: c.period_with_cache(
            (c.totals.cost.source + c.totals.cost.transform) / c.totals.cost.wall
        ),
        _LATER,
    ),
    Remedy(
        "If {slowest} gives the same result each pass, move it into `sf.cache(source, function)`, "
        "which needs {cache_room}. Keep all that is random in the transform.{or_dask}",
        lambda c: _may_cache(c) and c.spots,
        lambda c: c.period_with_cache(c.spots[0].share),
        _LATER,
    ),
    Remedy("Make {slowest} cheaper.{or_dask}"),
)
MORE_PRODUCERS = (
    AUGMENT,
    Remedy(
        "With a `shard` parameter on the generator, `workers={needed}` would share the work.",
        lambda c: not c.can_grow and c.traits.division is not Division.BY_WORKER and c.needed > 1,
        at_best,
    ),
    Remedy(
        "Pass `{more_workers}`.",
        lambda c: (
            c.can_grow
            and (
                "capacity" in c.more_workers
                or (c.needed > c.workers and (c.settings.workers or not c.traits.is_indexed))
            )
        ),
        at_best,
        " if the source can serve that many",
    ),
    Remedy(
        "Raise `max_bytes`, to make room for a batch of each of {needed} producers.",
        lambda c: c.can_grow and c.needed > c.workers and c.producers.short_of_bytes,
        at_best,
    ),
    # There are enough but they are still starting, or "auto" is still adding them.
    Remedy("", lambda c: c.can_grow and not c.producers.held, at_best),
)
# What to do about a loader that is not ours.
_INDEXED = Remedy(
    "Let processes share the work: put the code for one sample into a function `load`, and pass "
    "`sf.SharedQueueDataset(items, batch_size, transform=load)`.",
    lambda c: not c.loader.indexed and WORTH_IT * at_best(c) < c.period_with(1),
    at_best,
)
WRAP = (
    AUGMENT,
    Remedy(
        "Let processes share the work: pass `sf.SharedQueueDataset({loader.indexed})`.",
        lambda c: c.loader.indexed,
        at_best,
    ),
    _INDEXED,
    Remedy(
        "Load beside the steps: pass `sf.SharedQueueDataset({loader.stream})`.",
        lambda c: c.loader.stream,
        lambda c: c.period_with(1),
    ),
    Remedy("More processes cannot help on these cores ({cores:g}). Make {slowest} cheaper."),
)
TF_DATA = (
    Remedy("", lambda c: not c.stage),
    Remedy(
        "That stage and those before it draw no random numbers: add `.cache()` after it"
        "{stage.cache_note}",
        lambda c: c.stage and c.stage.can_cache,
        lambda c: max(c.load.step, c.load.period * (1 - (c.stage.share_so_far if c.stage else 0))),
        " after the first epoch",
    ),
    AUGMENT,
    _INDEXED._replace(applies=lambda c: c.stage and c.stage.runs_python),
    Remedy(
        "Pass `num_parallel_calls=tf.data.AUTOTUNE` to that `{stage.name}`.",
        lambda c: c.stage and c.stage.is_sequential and not c.stage.runs_python,
        lambda c: max(c.load.step, c.load.period * max(1, c.load.cores_used) / c.cores),
    ),
    Remedy(
        "Move the Keras layers of that stage into the model, where they run on the GPU.",
        lambda c: c.stage and c.stage.has_layers and c.interval.gpus,
    ),
    Remedy(
        "More threads or processes cannot help on these cores ({cores:g}). Make {slowest} cheaper.",
        lambda c: c.cores_are_full,
    ),
    Remedy("Make {slowest} cheaper."),
)
