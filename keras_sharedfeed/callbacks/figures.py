"""Turns intervals of steps into the numbers that are logged for them."""

import copy
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

from keras_sharedfeed.callbacks.runs import EventWriter
from keras_sharedfeed.measure.counters import BatchTotals, GpuTimes, ProducerTotals
from keras_sharedfeed.measure.timer import StepTimer


class Interval:
    """Some consecutive steps of one trainer. It counts time only between `resume` and `pause`."""

    def __init__(self, timer: StepTimer, gpus: Callable[[], GpuTimes] = dict) -> None:
        self.producers = ProducerTotals()  # This is how they stood at its end.
        self.gpus: GpuTimes = {}
        self._timer, self._gpu_totals = timer, gpus
        self._gpus_before: GpuTimes = {}
        self._mark: ProducerTotals | None = None
        self._begin()

    def resume(self) -> None:
        self._mark, self._marked_at = self._timer.producers(), time.perf_counter()

    def pause(self) -> None:
        if before := self._mark:
            # It is 0 until a worker has reported.
            cpu = ["trainer_cpu"] if before.trainer_cpu else []
            now = self._timer.producers()
            self.growth_seconds += time.perf_counter() - self._marked_at
            self.growth.add_growth(before, now, "busy", "alive", "dropped", *cpu)
            self.growth.add_growth(before, now, "receiving", "receiving_cpu", "received")
        self._mark = None

    def peek(self) -> "Interval":
        """Returns what has been measured so far."""
        self._timer.tally()
        if self._mark:
            self.pause()
            self.resume()
        seen, self._gpus_seen = copy.copy(self), self._gpu_totals()
        seen.totals, seen.growth = copy.copy(self.totals), copy.copy(self.growth)
        seen.producers, seen.gpus = self._timer.producers(), {}
        for index, (idle, watched) in self._gpus_seen.items():
            idle_before, watched_before = self._gpus_before.get(index, (0.0, 0.0))
            if watched > watched_before:
                seen.gpus[index] = idle - idle_before, watched - watched_before
        return seen

    def cut(self) -> "Interval":
        """Returns what has been measured so far, and starts anew."""
        finished, self._gpus_before = self.peek(), self._gpus_seen
        self.detach()
        self._begin()
        return finished

    def detach(self) -> None:
        self._timer.watchers.remove(self.totals)

    def _begin(self) -> None:
        self.totals, self.growth, self.growth_seconds = BatchTotals(), ProducerTotals(), 0.0
        self._timer.watchers.append(self.totals)


class RunWriter:
    """The figures of one trainer.

    Attributes:
        points: They are those since its last point.
        window: They are those since the last diagnosis that ended an epoch.
        whole: They are those of the whole run.
    """

    def __init__(
        self,
        timer: StepTimer,
        run: EventWriter,
        groups: tuple[str, ...],
        gpus: Callable[[], GpuTimes] = dict,
    ) -> None:
        self.timer, self.run, self.worker, self._groups = timer, run, timer.worker, groups
        self.points, self.window = Interval(timer, gpus), Interval(timer, gpus)
        self.whole, self._before_epoch = BatchTotals(), BatchTotals()
        timer.watchers.append(self.whole)

    def resume(self) -> None:
        """Notes that an epoch begins."""
        self._before_epoch = copy.copy(self.whole)
        self.points.resume()
        self.window.resume()

    def pause(self) -> None:
        self.points.pause()
        self.window.pause()

    def in_epoch(self, name: str) -> float:
        """Returns one of the `BatchTotals` of the latest epoch."""
        return float(getattr(self.whole, name) - getattr(self._before_epoch, name))

    def write(self, step: int, others: Mapping[str, float]) -> None:
        values = {**points(self.points.cut(), has_queue=self.timer.has_queue), **others}
        self.run.scalars(step, {tag: values[tag] for tag in values if tag.startswith(self._groups)})

    def detach(self) -> None:
        self.points.detach()
        self.window.detach()
        self.timer.watchers.remove(self.whole)


def points(interval: Interval, *, has_queue: bool) -> dict[str, float]:
    """Returns all that was measured, by tag."""
    totals, producers, values = interval.totals, interval.producers, {}
    if totals.batches and has_queue:
        values = {
            "queue/fill": totals.mean(totals.fill),
            "queue/batches": totals.mean(totals.ready),
            "queue/bytes": totals.mean(totals.ready_bytes),
            "data_age/seconds": totals.mean(totals.age),
            "data_age/max_seconds": totals.max_age,
            "data_age/steps": totals.mean(totals.age_steps),
            "data_age/dropped": producers.dropped,
            "producers/count": producers.size,
            "producers/restarts": producers.restarts,
            "producers/skipped": producers.skipped,
        }
        if totals.cache_hit_fraction is not None:
            values["cache/hit_fraction"] = totals.cache_hit_fraction
        if interval.growth.busy_fraction is not None:
            values["producers/busy_fraction"] = interval.growth.busy_fraction
    if totals.batches:
        values["idle/compile_seconds"] = totals.compile_seconds
    if totals.seconds and totals.timed_samples:
        values["throughput/samples_per_second"] = totals.timed_samples / totals.seconds
    if totals.timed:
        values["idle/input_wait_seconds"] = totals.timed_wait / totals.timed
        values["idle/input_wait_fraction"] = totals.wait_fraction
    for index, (seconds, watched) in interval.gpus.items():
        values[f"idle/gpu{index}_seconds"] = seconds
        values[f"idle/gpu{index}_fraction"] = seconds / watched
    return values


def epoch_means(keys: Iterable[str], writers: Sequence[RunWriter]) -> dict[str, float]:
    """Returns what enters Keras's `logs`, over all the trainers that this process sees."""

    def total(name: str) -> float:
        return sum(writer.in_epoch(name) for writer in writers)

    if not total("batches"):
        return {}
    # Every epoch needs a value, even one so short that all of its steps were traced.
    wait, seconds = ("timed_wait", "seconds") if total("timed") else ("wait", "all_seconds")
    means = {"input_wait": min(1.0, total(wait) / total(seconds))}
    if writers[0].timer.has_queue:
        means["queue_fill"] = total("fill") / total("batches")
        means["data_age"] = total("age") / total("batches")
    return {key: means[key] for key in keys if key in means}
