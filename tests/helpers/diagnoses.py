"""Made-up numbers for the diagnosis, and its text for them. Times are seconds for each batch."""

import re

from keras_sharedfeed.batches.batch import Cost
from keras_sharedfeed.callbacks.diagnosis import rules
from keras_sharedfeed.callbacks.diagnosis.case import Case
from keras_sharedfeed.callbacks.diagnosis.loaders import Loader
from keras_sharedfeed.callbacks.figures import Interval
from keras_sharedfeed.measure.counters import BatchRecord, ProducerTotals, QueueFill
from keras_sharedfeed.measure.timer import StepTimer
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.producers.executor import Inline
from keras_sharedfeed.producers.processes.pool import Processes
from keras_sharedfeed.sources.source import Division, Location, Traits

INDEXED, GENERATOR = Traits(Division.BY_INDEX), Traits(Division.NONE)
LOCAL, REMOTE = (
    Traits(Division.BY_WORKER, at) for at in (Location.LOCAL_QUEUE, Location.REMOTE_QUEUE)
)


def waiting(seconds, stage="transform"):
    return Cost(seconds, **{stage: seconds})


def computing(seconds, sharing=1):
    """On a core that so many producers share."""
    return Cost(seconds * sharing, seconds, seconds * (sharing - 1), transform=seconds * sharing)


def epoch(step, waits, costs, *, ready=0, room=4, size=1, cores=2, tracing=0.0, dropped=0):
    """`waits` and `costs` are one for all of 40 steps, or a list with one for each."""
    waits = waits if isinstance(waits, list) else [waits] * 40
    costs = costs if isinstance(costs, list) else [costs] * len(waits)
    interval, fill = Interval(StepTimer()), QueueFill(ready, 1000 * ready, room)
    for wait, cost in zip(waits, costs, strict=True):
        record = BatchRecord(1, wait, fill, ready * step, ready, cost)
        interval.totals.add(record)
        interval.totals.add_time([record], step + wait, traced=False)
    interval.totals.add_time([], tracing, traced=True)
    interval.growth_seconds = interval.totals.all_seconds
    alive = size * interval.growth_seconds
    interval.growth = ProducerTotals(interval.totals.cost.wall, alive, dropped=dropped)
    interval.producers = ProducerTotals(size=size, cores=cores)
    return interval


def diagnose(interval, traits=INDEXED, runs_in=Processes, example=None, facts=(), **settings):
    """`facts` are further fields of the `Case`."""
    runs_in = Inline if settings.get("workers") == 0 else runs_in
    ours = {"traits": traits, "settings": Settings(1, **settings), "executor": runs_in}
    loader = Loader(is_wrapped=True, example=example, **ours)
    return rules.diagnose(Case(interval, loader, steps=interval.totals.batches, **dict(facts)))


def text_of(interval, traits=INDEXED, worker=None, waits=(), **options):
    return str(diagnose(interval, traits, facts={"worker": worker, "waits": waits}, **options))


def number(pattern, text):
    return float(re.search(pattern.replace("#", r"(\d+\.?\d*)"), text)[1])
