"""Made-up numbers for the diagnosis, and its text for them. Times are seconds for each batch."""

import re

from keras_sharedfeed.batches.batch import Cost
from keras_sharedfeed.callbacks.diagnosis import diagnose
from keras_sharedfeed.callbacks.figures import Interval
from keras_sharedfeed.measure.counters import BatchRecord, ProducerTotals, QueueFill
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.producers.executor import Inline
from keras_sharedfeed.producers.processes.pool import Processes
from keras_sharedfeed.sources.source import Division, Location, Traits

INDEXED, GENERATOR = Traits(Division.BY_INDEX), Traits(Division.NONE)
TF_DATA = Traits(Division.NONE, Location.TRAINER)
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
    interval, fill = Interval(), QueueFill(ready, 1000 * ready, room)
    for wait, cost in zip(waits, costs, strict=True):
        record = BatchRecord(1, wait, fill, ready * step, ready, cost)
        interval.totals.add(record)
        interval.totals.add_time([record], step + wait, traced=False)
    interval.totals.add_time([], tracing, traced=True)
    alive = size * interval.totals.all_seconds
    interval.growth = ProducerTotals(interval.totals.cost.wall, alive, dropped=dropped)
    interval.producers = ProducerTotals(size=size, cores=cores)
    return interval


def text_of(interval, traits=INDEXED, worker=None, waits=(), runs_in=Processes, **settings):
    runs_in = Inline if settings.get("workers") == 0 else runs_in
    return diagnose(interval, traits, Settings(1, **settings), runs_in, worker, waits).text()


def number(pattern, text):
    return float(re.search(pattern.replace("#", r"(\d+\.?\d*)"), text)[1])
