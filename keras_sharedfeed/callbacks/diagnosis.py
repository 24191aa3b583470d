"""Says in plain words what limited an epoch, and what to change."""

import math

from keras_sharedfeed.batches.batch import Batch
from keras_sharedfeed.callbacks.dask_diagnosis import OnDask
from keras_sharedfeed.callbacks.figures import Interval
from keras_sharedfeed.callbacks.findings import Diagnosis, duration, estimated_gain
from keras_sharedfeed.callbacks.step_diagnosis import (
    idle_gpu,
    recompiling,
    slow_preprocessor,
    with_smaller_images,
)
from keras_sharedfeed.callbacks.work_diagnosis import Work
from keras_sharedfeed.errors import megabytes
from keras_sharedfeed.measure.policy import ThroughputModel
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.producers.executor import Executor
from keras_sharedfeed.sources.source import Division, Location, Traits
from keras_sharedfeed.system import machine

_LEAST_STEPS = 5
_WORTH_IT = 1.1  # This is the least gain for which advice is given.
_FED = 0.1  # If steps wait for less than this share of the time, no change could gain much.
_HAND_OVER_SECONDS = 0.0005  # A wait below this is the cost of taking any batch.
_BUSY = 0.85
_STARVED_BY = 0.15  # A starved worker waits for so much more of its time than the others do.
_SPARE_PLACES = 8
_ONE_CORE = 0.7, 1.3  # Threads use about so many cores when they take turns at the GIL.
_OPEN_LATE = "Open files, locks and connections where they are first used"


def diagnose(
    epoch: Interval,
    traits: Traits,
    settings: Settings,
    executor: type[Executor],
    worker: int | None,
    waits: list[float],
    example: Batch | None = None,
) -> Diagnosis:
    """`waits` is the share of the epoch for which each worker of a cluster waited, if known."""
    if found := recompiling(epoch.totals, settings):
        return found
    if epoch.totals.timed < _LEAST_STEPS:
        return Diagnosis("Too short to judge", f"an epoch needs {_LEAST_STEPS} timed steps.")
    own = _Analysis(epoch, traits, settings, executor).diagnose()
    own = with_smaller_images(own, epoch.totals, example)
    if worker is None or len(waits) < 2:
        return own
    worst = max(range(len(waits)), key=waits.__getitem__)
    others = max(wait for index, wait in enumerate(waits) if index != worst)
    if waits[worst] < others + _STARVED_BY:
        return own
    evidence = f"it waited {waits[worst]:.0%} of the time, and no other worker over {others:.0%}."
    if worker == worst:
        detail = f"{own.bottleneck}: {own.evidence}"
        return Diagnosis(f"Worker {worst} is starved", f"{evidence} {detail}", own.advice)
    return Diagnosis(f"Worker {worst} is starved", f"{evidence} Its run says why.")


class _Analysis:
    """Diagnoses one trainer's epoch. Each of its methods stands for one kind of bottleneck."""

    def __init__(
        self, epoch: Interval, traits: Traits, settings: Settings, executor: type[Executor]
    ) -> None:
        assert epoch.producers is not None
        self.epoch, self.traits, self.settings, self.executor = epoch, traits, settings, executor
        self.producers = epoch.producers
        self.totals = totals = epoch.totals
        self.workers = max(1, self.producers.size)
        wait = totals.timed_wait / totals.timed
        traced = totals.all_seconds - totals.seconds
        step = max(0.0, totals.seconds / totals.timed - wait)
        others = traced + totals.cost.cpu * executor.shares_gil
        trainer_cpu = max(0.0, self.epoch.growth.trainer_cpu - others) / totals.timed
        build, cpu, queued = map(totals.mean, totals.cost[:3])
        self.load = ThroughputModel(step, wait, trainer_cpu, build, cpu, queued, totals.max_build)
        self.work = Work(totals, self.producers, self.load, traits, settings)
        self.waited = f"steps waited for data {totals.wait_fraction:.0%} of the time"
        self.empty = f"the queue was empty on {totals.mean(totals.empty):.0%} of them"

    def diagnose(self) -> Diagnosis:
        if self.epoch.growth.dropped:
            return self._stale()
        if self.totals.wait_fraction < _FED:
            return self._fed()
        if found := slow_preprocessor(self.totals):
            return found
        if self.traits.is_live:
            return self._shared_queue()
        # On a cluster each worker fills a cache of its own, which takes many passes.
        if self.work.cache_is_filling() and not self.executor.is_remote:
            hits = f"it had {self.totals.cache_hit_fraction:.0%} of the samples"
            return Diagnosis("The cache is filling", f"{hits}, and {self.waited}.")
        wait, is_ready = self.load.wait, self.totals.mean(self.totals.empty) < _FED
        if wait < _HAND_OVER_SECONDS and (is_ready or self.load.build < wait / 2):
            return idle_gpu(self.epoch) or self._quick_steps()
        if self.executor.max_producers == 0:
            return self._inline()
        if self.executor.is_remote:
            return OnDask(self.work, self.epoch.growth, self.waited).diagnose()
        # The measured share counts tracing, through which even too few producers rest.
        busy = self.load.build / (self.workers * self.load.period)
        busy = max(busy, self.epoch.growth.busy_fraction or 0.0)
        return self._producers() if busy >= _BUSY else self._idle_producers(busy)

    def _fed(self) -> Diagnosis:
        if found := self._slowed_by_threads() or idle_gpu(self.epoch):
            return found
        totals, needed = self.totals, self.load.depth_needed(self.workers)
        is_set = self.settings.capacity is not None or self.traits.is_live
        ready = totals.mean(totals.ready)
        # Other programs' batches have no known cost, so allow them some slack.
        needed = max(needed, _SPARE_PLACES) if self.traits.is_live else needed
        # A cluster's queue must also hold the batches of long tasks.
        if not is_set or self.executor.is_remote or ready < 2 * needed + _SPARE_PLACES:
            evidence = f"{self.waited}. Input is not the problem."
            return Diagnosis("Healthy", evidence)
        age, size = totals.mean(totals.age), totals.mean(totals.ready_bytes)
        where = " on the SharedQueue" if self.traits.is_live else ""
        return Diagnosis(
            "Queue deeper than needed",
            f"{self.waited}, but {ready:.0f} batches ({megabytes(size)}) lay ready, and were "
            f"{duration(age)} old when trained on.",
            f"capacity={needed}{where} would feed the step as well, with data about "
            f"{duration(min(age, needed * self.load.period))} old (an estimate).",
        )

    def _slowed_by_threads(self) -> Diagnosis | None:
        """A step that waits for the GIL leaves the queue full, and is quick only when they rest."""
        load, cores, quickest = self.load, self.producers.cores, self.totals.quickest
        is_slowed = quickest < load.step / 2
        if not (is_slowed and self.executor.shares_gil and self._fill_one_core(cores)):
            return None
        evidence = (
            f"the queue is well filled, but a step takes {duration(load.step)} while the threads "
            f"work, and {duration(quickest)} at best. They use {duration(load.cpu)} of CPU a batch."
        )
        advice = self._beyond_the_gil(cores, load._replace(step=quickest))
        return Diagnosis("Steps wait for the GIL", evidence, advice)

    def _quick_steps(self) -> Diagnosis:
        """No setting of the dataset's would help, so there is nothing to print."""
        load, empty = self.load, self.totals.mean(self.totals.empty)
        times = f"A step took {duration(load.step)} and its wait {duration(load.wait)}."
        if empty < _FED and load.wait < _HAND_OVER_SECONDS:
            return Diagnosis("Healthy", f"a batch was ready for {1 - empty:.0%} of steps. {times}")
        evidence = f"{self.waited}. {times} A larger batch_size would spread that cost."
        return Diagnosis("Steps are quicker than the hand-over", evidence)

    def _stale(self) -> Diagnosis:
        max_age = self.settings.max_age or 0.0
        fitting = max(1, math.floor(max_age / self.load.period) - 1)
        advice = "Raise max_age: batches outlive it however short the queue is."
        if fitting < self.totals.capacity:
            where = " on the SharedQueue" if self.traits.is_live else ""
            advice = f"With capacity={fitting}{where}, none should grow that old (an estimate)."
        dropped = f"{self.epoch.growth.dropped} batches were built and then dropped"
        evidence = f"{dropped} for being older than max_age={max_age:g}; {self.waited}."
        return Diagnosis("Stale data", evidence, advice)

    def _shared_queue(self) -> Diagnosis:
        load, fed = self.load, self._gain(self.load.step)
        if self.totals.mean(self.totals.empty) > 0.5:
            times = load.period / max(load.step, 1e-6)
            advice = f"Run {times:.1f} times as many of the programs that put. {fed}"
            evidence = f"{self.waited} and {self.empty}."
            return Diagnosis("The queue is filled too slowly", evidence, advice)
        had = f"{self.waited}, although the queue held batches."
        if load.build > load.wait / 2:
            evidence = f"{had} Transforms and re-batching took {duration(load.build)} a batch."
            gain = self._gain(max(load.step, load.period - load.build))
            advice = f"Do that work in the programs that put. {gain}"
            return Diagnosis("Input-bound in the trainer", evidence, advice)
        evidence = f"{had} Fetching one took {duration(load.wait)}."
        if self.traits.location is Location.LOCAL_QUEUE:
            return Diagnosis("Batches are slow to fetch", evidence, "Put fewer, larger batches.")
        gain = self._gain(load.step + load.wait / 2, " at half the size")
        advice = "Put smaller batches (uint8, cast in the model), or host the queue on this machine"
        return Diagnosis("Slow remote queue", evidence, f"{advice}. {gain}")

    def _inline(self) -> Diagnosis:
        load, cores = self.load, self.producers.cores
        load = load._replace(trainer_cpu=max(0.0, load.trainer_cpu - load.cpu))
        workers = load.workers_needed(cores) if self._can_grow() else 1
        period = load.period_with(workers, cores)
        evidence = f"{self.waited}, since batches are built between steps. {self.work.where()}"
        if load.period < _WORTH_IT * period:
            advice = self.work.cheaper() if load.wait > _HAND_OVER_SECONDS else ""
            return Diagnosis("Input-bound in the trainer", evidence, advice, is_about_bytes=True)
        change = 'workers="auto"' if self.settings.workers == 0 else f"{_OPEN_LATE}: producers"
        advice = f"{change} would build them meanwhile. {self._gain(period)}"
        return Diagnosis("Input-bound in the trainer", evidence, advice)

    def _idle_producers(self, busy: float) -> Diagnosis:
        load, totals, settings = self.load, self.totals, self.settings
        evidence = f"{self.waited}, yet the producers were only {busy:.0%} busy."
        needed = load.depth_needed(self.workers)
        period = load.period_with(self.workers, self.producers.cores)
        if load.cores_used > _BUSY * self.producers.cores:
            return self._producers()
        reads_ahead = (
            self.executor.has_copies and self.traits.is_indexed and not self.traits.has_hooks
        )
        if not reads_ahead and totals.first_wait > totals.wait / 2:
            first = f"whose first batch took {duration(totals.first_wait)}"
            evidence += f" This source is not read ahead of a pass, {first}."
            advice = "Make passes longer, or read an indexed source without hooks in processes."
            return Diagnosis("Waiting at the start of each pass", evidence, advice)
        if needed <= totals.capacity or load.period < _WORTH_IT * period:
            return self._quick_steps()
        evidence += (
            f" A batch took {duration(load.build)} on average and {duration(load.slowest)} at "
            f"worst, with room for {totals.capacity} in the queue."
        )
        if settings.capacity is not None and settings.capacity < needed:
            advice = f"capacity={needed} would absorb that. {self._gain(period)}"
        elif self.producers.short_of_bytes:
            advice = f"Raise max_bytes to make room for {needed} batches. {self._gain(period)}"
        else:
            advice = ""
            evidence += ' capacity="auto" follows that.'
        return Diagnosis("Bursts that a deeper queue would absorb", evidence, advice)

    def _producers(self) -> Diagnosis:
        load, cores, workers = self.load, self.producers.cores, self.workers
        evidence = f"{self.waited} and {self.empty}."
        if self.traits.location is Location.TRAINER:
            return Diagnosis(
                "Input-bound in the tf.data pipeline",
                f"{evidence} It took {duration(load.build)} a batch; the step, "
                f"{duration(load.step)}.",
                "Give its slow stages num_parallel_calls, or move Python code to an indexed "
                "source and a transform.",
            )
        on_io = load.blocked > load.cpu
        bottleneck = "Producers wait on I/O" if on_io else "Producers are short of CPU"
        evidence += (
            f" {workers} {'producer' if workers == 1 else 'producers'} took {duration(load.build)} "
            f"a batch, {duration(load.cpu)} of it on a core, and a step took "
            f"{duration(load.step)}. {self.work.where()}"
        )
        if self.executor.max_producers == 1:
            return Diagnosis("Input-bound in one thread", evidence, self._beyond_one_thread(cores))
        if self.executor.shares_gil and workers > 1 and self._fill_one_core(cores):
            return Diagnosis(
                "Threads wait for the GIL", evidence, self._beyond_the_gil(cores, load)
            )
        return Diagnosis(bottleneck, evidence, self._more_producers(cores, on_io), not on_io)

    def _beyond_one_thread(self, cores: float) -> str:
        load = self.load
        period = load.period_with(load.workers_needed(cores), cores)
        if not self._can_grow() or load.period < _WORTH_IT * period:
            return self.work.cheaper()
        return (
            f"{_OPEN_LATE}, and keep no cursor, so that processes can share the work. Or pass "
            f'executor="threads" if it is safe in several. {self._gain(period)}'
        )

    def _fill_one_core(self, cores: float) -> bool:
        """The cores have room, and yet the threads and the trainer together use just one."""
        load, (least, most) = self.load, _ONE_CORE
        return least < load.cpu / load.period and load.cores_used < most <= _BUSY * cores

    def _beyond_the_gil(self, cores: float, load: ThroughputModel) -> str:
        if not (machine.PREFERS_PROCESSES and self.executor.max_producers is None):
            return f"Python code runs in one thread at a time. {self.work.cheaper()}"
        freed = load._replace(build=load.cpu, queued=0.0)
        period = freed.period_with(freed.workers_needed(cores), cores)
        return f'executor="processes" would use all {cores:g} cores. {self._gain(period)}'

    def _more_producers(self, cores: float, on_io: bool) -> str:
        load, settings, workers = self.load, self.settings, self.workers
        needed = load.workers_needed(cores)
        period = load.period_with(needed, cores)
        have = f"{cores:g} {'core' if cores == 1 else 'cores'}"
        if load.period < _WORTH_IT * period or (needed <= workers and not on_io):
            return (
                f"More producers cannot help: this trainer's {have} are full. "
                f"{self.work.cheaper()}{self.work.elsewhere()}"
            )
        proviso = ", if the source can serve that many" if on_io else f" on {have}"
        outcome = "keep up with the step" if period < _WORTH_IT * load.step else "do better"
        gain = f"would {outcome}{proviso}. {self._gain(period)}"
        if not self._can_grow():
            if self.traits.division is Division.BY_WORKER:
                return f"This stream is read by one producer. {self.work.cheaper()}"
            return f"With a `shard` parameter on the generator, workers={needed} {gain}"
        too_small = settings.capacity is not None and settings.capacity <= needed
        room = f" and capacity={2 * needed}" if too_small else ""
        if needed <= workers and not too_small:
            return ""  # There are enough, but they are still starting or wait for a core.
        if settings.workers is not None or too_small or not self.traits.is_indexed:
            return f"workers={needed}{room} {gain}"
        if self.producers.short_of_bytes:
            return f"With max_bytes large enough for {needed + 1} batches, more producers {gain}"
        if self.producers.held:
            return f"More producers did not help, or memory is short. {self.work.cheaper()}"
        return ""  # The autotuner is still adding them.

    def _can_grow(self) -> bool:
        return self.traits.division in (Division.BY_INDEX, Division.BY_PRODUCER)

    def _gain(self, period: float, given: str = "") -> str:
        return estimated_gain(self.load.period / max(period, 1e-6), given)
