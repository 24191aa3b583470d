"""Profiles an input with no model."""

import contextlib
import dataclasses
import functools
import itertools
import math
import time
from collections.abc import Generator, Iterator

from keras_sharedfeed import checks
from keras_sharedfeed.batches.composite import Foreign
from keras_sharedfeed.callbacks.diagnosis.loaders import FOREIGN, loader_of
from keras_sharedfeed.callbacks.diagnosis.report import Diagnosis
from keras_sharedfeed.callbacks.diagnosis.rules import diagnose
from keras_sharedfeed.callbacks.figures import Interval
from keras_sharedfeed.callbacks.profiling import InputProfiler, new_sampler
from keras_sharedfeed.delivery.pipeline import Pipeline, pipeline_of
from keras_sharedfeed.errors import BadValue, empty_source
from keras_sharedfeed.measure.fetches import FetchTimer
from keras_sharedfeed.measure.timer import StepTimer
from keras_sharedfeed.plan.order import Shard
from keras_sharedfeed.plan.reading import Reading
from keras_sharedfeed.sources.detect import as_source
from keras_sharedfeed.sources.source import FailedSample, Iteration


def profile(data: Foreign, seconds: float = 5) -> Diagnosis:
    """Reads any input as fast as it comes, and returns its rate and its slow lines.

    ```python
    print(sf.profile(loader.dataset))
    ```

    It reads pass after pass. A `SharedQueueDataset` is read by producers like its own, and keeps
    its position. What is read from a generator object or a `SharedQueue` is gone.

    Args:
        data: Anything that `fit` or `SharedQueueDataset` takes, or any iterable.
        seconds: How long to read, after the first item.
    """
    if checks.seconds("seconds", seconds) is None:
        raise BadValue(f"seconds must be a finite number above 0. Received: seconds={seconds}.")
    with contextlib.ExitStack() as stack:
        if pipeline := pipeline_of(data):
            pipeline = stack.enter_context(contextlib.closing(pipeline.derive()))
            timer = pipeline.timer()
            steps = _our_steps(pipeline, timer)
        else:
            timer = FetchTimer()
            steps = _plain_steps(_items(data), timer)
        timer.compiling, timer.is_always_held_up = None, True
        sampler = stack.enter_context(contextlib.closing(new_sampler()))
        profiler = InputProfiler(functools.partial(loader_of, data, pipeline), timer, sampler)
        stack.callback(profiler.close)
        stack.callback(steps.close)
        interval, ends, count = Interval(timer), math.inf, 0
        for count, _ in enumerate(steps, 1):
            if count == 1:
                ends = time.perf_counter() + seconds
                interval.cut()
                interval.resume()
            elif time.perf_counter() > ends:
                break
            profiler.follow(interval.totals)
        if not count:
            raise empty_source()
        profiler.finish_trace()
        case = profiler.case(interval.cut(), count)
        return diagnose(dataclasses.replace(case, has_model=False))


def _our_steps(pipeline: Pipeline, timer: StepTimer) -> Generator[None, None, None]:
    """Yields after each batch, for as long as passes have any."""
    before = None
    while before != (before := pipeline.totals.batches):
        with contextlib.closing(pipeline.iterate(Reading(True), timer)) as batches:
            for _ in batches:
                timer.lap()
                yield


def _plain_steps(items: Iterator[object], timer: FetchTimer) -> Generator[None, None, None]:
    timer.lap()
    while timer.wait_for(next, items, items) is not items:
        timer.note((), 1)
        timer.lap()
        yield


def _items(data: Foreign) -> Iterator[object]:
    """Returns the items of all passes. A loader of another library's is read as its users do."""
    if isinstance(data, Iterator):
        return data
    is_loader = loader_of(data, None).kind in FOREIGN
    source = None if is_loader else as_source(data)

    def passes() -> Iterator[object]:
        for number in itertools.count():
            items = source.items(Iteration(number, True, Shard(), pass_=number)) if source else data
            is_empty = True
            for item in items:
                is_empty = False
                yield item.throw() if type(item) is FailedSample else item
            if is_empty:
                return

    return passes()
