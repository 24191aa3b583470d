"""From a stretch of steps to the numbers that are logged for it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from keras_sharedfeed.bridge.feed import Gauge, GpuTimes
from keras_sharedfeed.measure.counters import Tally, Workforce


@dataclass
class Stretch:
    """Some consecutive steps of one trainer."""

    tally: Tally = field(default_factory=Tally)
    workforce: Workforce | None = None  # at its end; None if the input is not ours
    busy_fraction: float | None = None
    gpus: GpuTimes = field(default_factory=dict)
    trainer_cpu: float = 0.0
    dropped: int = 0


class Recorder:
    """Cuts what a gauge measures into stretches, leaving out the time between epochs."""

    def __init__(self, gauge: Gauge | None, gpus: Callable[[], GpuTimes]) -> None:
        self._gauge, self._gpus = gauge, gpus
        self.tally = Tally()
        self._gpus_before: GpuTimes = {}
        self._mark: Workforce | None = None
        self._busy = self._alive = self._cpu = 0.0
        self._dropped = 0
        if gauge:
            gauge.meter.watchers.append(self.tally)

    def resume(self) -> None:
        self._mark = self._gauge.workforce() if self._gauge else None

    def pause(self) -> None:
        if self._gauge and self._mark:
            now = self._gauge.workforce()
            self._busy += now.busy - self._mark.busy
            self._alive += now.alive - self._mark.alive
            if self._mark.trainer_cpu:  # a remote worker may not have reported yet
                self._cpu += now.trainer_cpu - self._mark.trainer_cpu
            self._dropped += now.dropped - self._mark.dropped
        self._mark = None

    def cut(self) -> Stretch:
        if self._mark:
            self.pause()
            self.resume()
        stretch = Stretch(self.tally, trainer_cpu=self._cpu, dropped=max(0, self._dropped))
        totals = self._gpus()
        for index, (idle, watched) in totals.items():
            idle_before, watched_before = self._gpus_before.get(index, (0.0, 0.0))
            if watched > watched_before:
                stretch.gpus[index] = idle - idle_before, watched - watched_before
        if self._gauge:
            stretch.workforce = self._gauge.workforce()
            stretch.busy_fraction = Workforce(busy=self._busy, alive=self._alive).busy_fraction
            self.detach()
            self.tally = Tally()
            self._gauge.meter.watchers.append(self.tally)
        self._gpus_before, self._busy, self._alive = totals, 0.0, 0.0
        self._cpu, self._dropped = 0.0, 0
        return stretch

    def detach(self) -> None:
        if self._gauge:
            self._gauge.meter.watchers.remove(self.tally)


def queue(stretch: Stretch) -> dict[str, float]:
    tally = stretch.tally
    if not tally.batches:
        return {}
    return {
        "queue/fill": tally.mean(tally.fill),
        "queue/batches": tally.mean(tally.ready),
        "queue/bytes": tally.mean(tally.ready_bytes),
    }


def age(stretch: Stretch) -> dict[str, float]:
    tally = stretch.tally
    if not tally.batches or not stretch.workforce:
        return {}
    return {
        "data_age/seconds": tally.mean(tally.age),
        "data_age/max_seconds": tally.max_age,
        "data_age/steps": tally.mean(tally.age_steps),
        "data_age/dropped": stretch.workforce.dropped,
    }


def idle(stretch: Stretch) -> dict[str, float]:
    tally, values = stretch.tally, {}
    if tally.timed:
        values["idle/input_wait_seconds"] = tally.timed_wait / tally.timed
        values["idle/input_wait_fraction"] = tally.wait_fraction
    for index, (seconds, watched) in stretch.gpus.items():
        values[f"idle/gpu{index}_seconds"] = seconds
        values[f"idle/gpu{index}_fraction"] = seconds / watched
    return values


def production(stretch: Stretch) -> dict[str, float]:
    tally, workforce = stretch.tally, stretch.workforce
    if not tally.batches or not workforce:
        return {}
    values: dict[str, float] = {
        "producers/count": workforce.size,
        "producers/restarts": workforce.restarts,
        "producers/skipped": workforce.skipped,
    }
    if stretch.busy_fraction is not None:
        values["producers/busy_fraction"] = stretch.busy_fraction
    if tally.seconds:
        values["throughput/samples_per_second"] = tally.timed_samples / tally.seconds
    return values


def epoch_mean(key: str, tallies: list[Tally]) -> float:
    """What enters Keras's `logs`, over all the trainers that this process sees."""

    def total(name: str) -> float:
        return float(sum(getattr(tally, name) for tally in tallies))

    if key != "input_wait":
        return total("fill" if key == "queue_fill" else "age") / total("batches")
    # Every epoch needs a value, even one so short that all of its steps were traced.
    wait, seconds = ("timed_wait", "seconds") if total("seconds") else ("wait", "all_seconds")
    return min(1.0, total(wait) / total(seconds))
