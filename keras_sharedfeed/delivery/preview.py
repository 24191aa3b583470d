"""Looks at a dataset, and leaves its position, its producers and all random generators alone."""

import contextlib
import copy
import functools

import numpy as np

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.batch import Batch, as_arrays
from keras_sharedfeed.batches.spec import BatchSpec, FieldSpec
from keras_sharedfeed.delivery.pipeline import Pipeline
from keras_sharedfeed.delivery.position import no_data
from keras_sharedfeed.errors import BadValue, ProducerError
from keras_sharedfeed.measure.timer import StepTimer
from keras_sharedfeed.plan.randomness import Randomness
from keras_sharedfeed.plan.reading import Reading
from keras_sharedfeed.producers.processes.pool import Processes
from keras_sharedfeed.sources.source import Indexed


def peek(pipeline: Pipeline) -> Batch:
    """A twin builds the batch. A queue cannot give one twice, so its own dataset holds that one."""
    settings, traits = pipeline.settings, pipeline.traits
    if traits.has_live_part:
        raise BadValue(
            "peek would take batches from the SharedQueue in this interleave, and they would be "
            "lost. Peek into a dataset of each source."
        )
    if traits.is_live:
        return copy.deepcopy(_first_batch(pipeline, pipeline))
    workers = 1 if traits.is_indexed and settings.workers != 0 else settings.workers
    twin = functools.partial(pipeline.derive, workers=workers, seed=pipeline.known_seed)
    with Randomness.of(
        pipeline.source.user_code(), settings.functions, settings.sampler
    ).preserved():
        if settings.executor is None and pipeline.executor is Processes:
            # The default executor would run some code on the user's own objects, to compare.
            with (
                contextlib.suppress(ProducerError),
                contextlib.closing(twin(executor="processes")) as one,
            ):
                return _first_batch(one, pipeline)
        with contextlib.closing(twin()) as one:
            return _first_batch(one, pipeline)


def _first_batch(reader: Pipeline, pipeline: Pipeline) -> Batch:
    reading = Reading.for_evaluation(bool(reader.settings.shuffle), None)
    with contextlib.closing(reader.open(reading, StepTimer())) as batches:
        if (batch := batches.peek()) is None:
            raise no_data("peek", spent=reader.traits.is_live)
    pipeline.peeked = BatchSpec.of(batch)
    return batch


def describe(pipeline: Pipeline) -> str:
    """Returns its length, fields and shapes, as far as those show without the user's code."""
    settings, samples = pipeline.settings, pipeline.samples
    if settings.whole_batches:
        parts = ["a stream of batches" if samples is None else f"{samples:,} batches"]
    else:
        size = f"{settings.max_tokens:,} tokens" if settings.max_tokens else settings.batch_size
        batches = "a sampler's batches" if settings.sampler is not None else f"batches of {size}"
        if samples and settings.batch_size and settings.sampler is None and not settings.max_tokens:
            batches = f"{settings.batches_in(samples, settings.batch_size, False):,} {batches}"
        parts = [f"{'a stream' if samples is None else f'{samples:,} samples'} in {batches}"]
    shard = settings.shard
    parts += ["balanced"] * bool(settings.balance) + ["bucketed"] * bool(settings.buckets)
    parts += [f"shard {shard.index} of {shard.count}"] * (shard.count > 1)
    if (spec := pipeline.peeked or pipeline.passes.spec).fields:
        return f"{', '.join(parts)}; first batch: {spec}"
    return f"{', '.join(parts)}; {_first_sample(pipeline) or 'peek() shows its fields'}"


def _first_sample(pipeline: Pipeline) -> str | None:
    source, settings = pipeline.source, pipeline.settings
    if not isinstance(source, Indexed):
        return None
    with contextlib.suppress(Exception):  # A pass will raise it, or skip that sample.
        if source.user_code() is None or type(source.given()) is list:
            index = int(settings.rows.resolve(np.zeros(1, int))[0]) if settings.rows else 0
            tree, leaves = trees.flatten(source.sample(index))
            what = "batch" if settings.whole_batches else "sample"
            before = " before any transform" * settings.runs_user_code
            fields = [*map(FieldSpec.of, as_arrays(tree, leaves, what))]
            return f"first {what}{before}: {BatchSpec(tree, fields)}"
    return None
