"""Turns an interval of steps into the numbers that are logged for it."""

import copy
from collections.abc import Callable

from keras_sharedfeed.measure.counters import BatchTotals, GpuTimes, ProducerTotals
from keras_sharedfeed.measure.timer import StepTimer


class Interval:
    """Some consecutive steps of one trainer. It counts time only between `resume` and `pause`."""

    def __init__(self, timer: StepTimer | None = None, gpus: Callable[[], GpuTimes] = dict) -> None:
        """`timer` is None if the input is not ours."""
        self.producers: ProducerTotals | None = None  # This is how they stood at its end.
        self.gpus: GpuTimes = {}
        self._timer, self._gpu_totals = timer, gpus
        self._gpus_before: GpuTimes = {}
        self._mark: ProducerTotals | None = None
        self._begin()

    def resume(self) -> None:
        self._mark = self._timer.producers() if self._timer else None

    def pause(self) -> None:
        if self._timer and (before := self._mark):
            # It is 0 until a worker has reported.
            cpu = ["trainer_cpu"] if before.trainer_cpu else []
            now = self._timer.producers()
            self.growth.add_growth(before, now, "busy", "alive", "dropped", *cpu)
            self.growth.add_growth(before, now, "receiving", "receiving_cpu", "received")
        self._mark = None

    def cut(self) -> "Interval":
        """What has been measured so far. This one starts anew."""
        if self._mark:
            self.pause()
            self.resume()
        self.detach()
        finished, totals = copy.copy(self), self._gpu_totals()
        finished.producers = self._timer.producers() if self._timer else None
        finished.gpus = {}
        for index, (idle, watched) in totals.items():
            idle_before, watched_before = self._gpus_before.get(index, (0.0, 0.0))
            if watched > watched_before:
                finished.gpus[index] = idle - idle_before, watched - watched_before
        self._gpus_before = totals
        self._begin()
        return finished

    def detach(self) -> None:
        if self._timer:
            self._timer.watchers.remove(self.totals)

    def _begin(self) -> None:
        self.totals, self.growth = BatchTotals(), ProducerTotals()
        if self._timer:
            self._timer.watchers.append(self.totals)


def points(interval: Interval) -> dict[str, float]:
    """Returns all that was measured, by tag."""
    totals, producers, values = interval.totals, interval.producers, {}
    if totals.batches and producers:
        values = {
            "queue/fill": totals.mean(totals.fill),
            "queue/batches": totals.mean(totals.ready),
            "queue/bytes": totals.mean(totals.ready_bytes),
            "data_age/seconds": totals.mean(totals.age),
            "data_age/max_seconds": totals.max_age,
            "data_age/steps": totals.mean(totals.age_steps),
            "data_age/dropped": producers.dropped,
            "idle/compile_seconds": totals.compile_seconds,
            "producers/count": producers.size,
            "producers/restarts": producers.restarts,
            "producers/skipped": producers.skipped,
        }
        if totals.cache_hit_fraction is not None:
            values["cache/hit_fraction"] = totals.cache_hit_fraction
        if interval.growth.busy_fraction is not None:
            values["producers/busy_fraction"] = interval.growth.busy_fraction
    if totals.seconds:
        values["throughput/samples_per_second"] = totals.timed_samples / totals.seconds
    if totals.timed:
        values["idle/input_wait_seconds"] = totals.timed_wait / totals.timed
        values["idle/input_wait_fraction"] = totals.wait_fraction
    for index, (seconds, watched) in interval.gpus.items():
        values[f"idle/gpu{index}_seconds"] = seconds
        values[f"idle/gpu{index}_fraction"] = seconds / watched
    return values


def epoch_mean(key: str, all_totals: list[BatchTotals]) -> float:
    """What enters Keras's `logs`, over all the trainers that this process sees."""

    def total(name: str) -> float:
        return float(sum(getattr(totals, name) for totals in all_totals))

    if key != "input_wait":
        return total("fill" if key == "queue_fill" else "age") / total("batches")
    # Every epoch needs a value, even one so short that all of its steps were traced.
    wait, seconds = ("timed_wait", "seconds") if total("seconds") else ("wait", "all_seconds")
    return min(1.0, total(wait) / total(seconds))
