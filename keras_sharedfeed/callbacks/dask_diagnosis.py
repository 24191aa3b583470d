"""What limits producers on a Dask cluster: their number, the network, or the trainer itself."""

from typing import NamedTuple

from keras_sharedfeed.callbacks.findings import Diagnosis, duration, estimated_gain
from keras_sharedfeed.callbacks.work_diagnosis import Work
from keras_sharedfeed.errors import megabytes
from keras_sharedfeed.measure.counters import ProducerTotals

# It is lower than on one machine, since a producer rests while Dask hands it the next task.
_BUSY = 0.75
_MOSTLY = 0.6
_HEADROOM = 1.2
_SMALLER = "Make batches smaller (uint8, cast in the model)"


class OnDask(NamedTuple):
    """Diagnoses an epoch whose steps waited for producers on a Dask cluster."""

    work: Work
    growth: ProducerTotals  # This is what the producers did in that epoch.
    waited: str

    def diagnose(self) -> Diagnosis:
        totals, load, size = self.work.totals, self.work.load, max(1, self.work.producers.size)
        busy = max(load.build / (size * load.period), self.growth.busy_fraction or 0.0)
        if busy >= _BUSY:
            return self._too_few(size)
        evidence = f"{self.waited}, yet the producers were only {busy:.0%} busy."
        if self.growth.receiving >= _MOSTLY * totals.seconds:
            return self._slow_to_arrive(evidence)
        if self.work.traits.has_hooks and totals.first_wait > totals.wait / 2:
            evidence += (
                " A source with hooks is sent to the workers again for each pass, whose first "
                f"batch took {duration(totals.first_wait)}."
            )
            advice = "Make passes longer, or drop the hooks: fit shuffles."
            return Diagnosis("Waiting at the start of each pass", evidence, advice)
        evidence += f" There was room for {totals.capacity} batches in the queue."
        if self.work.producers.short_of_bytes:
            advice = "Raise max_bytes: the queue is too short to keep the workers busy."
        elif self.work.settings.capacity is not None:
            advice = 'Pass capacity="auto": the queue is too short to keep the workers busy.'
        else:
            advice = "See Dask's dashboard for other jobs, and for workers that are slow or paused."
        return Diagnosis("Tasks wait in the Dask cluster", evidence, advice)

    def _too_few(self, size: int) -> Diagnosis:
        totals, load = self.work.totals, self.work.load
        evidence = (
            f"{self.waited}. {size} {'producer' if size == 1 else 'producers'} took "
            f"{duration(load.build)} a batch, and a step took {duration(load.step)}. "
            f"{self.work.where()}"
        )
        if load.queued > load.cpu / 2 > load.blocked / 2:
            evidence += f" They waited {duration(load.queued)} of that for a core."
            advice = "Add machines: more workers or threads on these would share the same cores."
            return Diagnosis("The Dask workers are short of CPU", evidence, advice)
        # However many workers there are, one thread of the trainer receives every batch.
        period = max(load.step, totals.mean(self.growth.receiving_cpu), 1e-6)
        needed = max(size + 1, round(_HEADROOM * load.build / period))
        is_capped = self.work.settings.workers == size
        change = f"Raise workers, and the cluster's threads, to {needed}" if is_capped else ""
        rate = megabytes(totals.mean(totals.nbytes) / period)
        gain = estimated_gain(load.period / period, f" if the network carries {rate} a second")
        advice = f"{change or f'Scale the cluster to {needed} threads'}. {gain}"
        return Diagnosis("Too few Dask workers", evidence, advice)

    def _slow_to_arrive(self, evidence: str) -> Diagnosis:
        totals, growth = self.work.totals, self.growth
        share = min(1.0, growth.receiving / totals.all_seconds)
        evidence += (
            f" Finished batches were on their way {share:.0%} of the time, and came at "
            f"{megabytes(growth.received / growth.receiving)} a second."
        )
        route = (
            ""
            if getattr(self.work.settings.executor, "direct_to_workers", False)
            else ", or pass direct_to_workers=True to the Client, so that they skip the scheduler"
        )
        if (own := growth.receiving_cpu / growth.receiving) < _MOSTLY:
            advice = f"More workers cannot help. {_SMALLER}, use a faster network{route}."
            return Diagnosis("Slow network", evidence, advice, is_about_bytes=True)
        evidence += (
            f" The client's thread ran, or waited for a core, for {min(1.0, own):.0%} of that."
        )
        advice = f"More workers cannot help. {_SMALLER}, leave the trainer a free core{route}."
        return Diagnosis("The trainer is busy receiving", evidence, advice, is_about_bytes=True)
