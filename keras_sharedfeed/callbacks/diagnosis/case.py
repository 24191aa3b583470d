"""What was measured about one input, and the quantities that the rules ask for."""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.spec import BatchSpec
from keras_sharedfeed.callbacks.diagnosis.loaders import ARRAYS, Loader
from keras_sharedfeed.callbacks.diagnosis.report import HotSpot, code, hot_spots
from keras_sharedfeed.callbacks.diagnosis.stages import SlowStage
from keras_sharedfeed.callbacks.figures import Interval
from keras_sharedfeed.errors import megabytes
from keras_sharedfeed.measure.policy import ThroughputModel
from keras_sharedfeed.measure.stacks import Mark, Profile, is_users_file
from keras_sharedfeed.measure.timeline import HAND_OVER_SECONDS
from keras_sharedfeed.plan.generators import reachable
from keras_sharedfeed.sources.source import Division

COPYING = "copy into batches"
BUSY = 0.85  # Producers or cores have no room if they are busy for this share of the time.
NOTABLE = 0.1  # A loss below this share of the time is no finding.
_STARVED_BY = 0.15  # A starved worker waits for so much more of its time than the others do.
_ONE_CORE = 0.7, 1.3  # Threads use about so many cores when they take turns at the GIL.
_LEAST_WATCHED = 0.5  # NVML's readings must cover this share of training time.
_HEADROOM = 1.2
# A hit of the cache costs so much, as measured on two cores.
_HIT_SECONDS, _HIT_BYTES_A_SECOND = 15e-6, 6e9
# The trainer receives from a Dask cluster at this rate, and must save twice the CPU that it spends.
_RECEIVED_BYTES_A_SECOND, _WORTH_MOVING = 1.4e9, 2.0
_TEXT_LAYERS = {"TextVectorization", "StringLookup"}  # Only TensorFlow can run these in a model.
_FLOAT_BYTES = {"float16": 2, "float32": 4, "float64": 8}
_LEAST_IMAGE_BYTES = 1 << 20  # Float images get a hint if a batch of them is so large.
_ONCE = "start_up", "compiling"  # These parts of a run do not grow with it.


@dataclass
class Case:
    """The latest steps of one trainer on one input. Times are seconds for each batch.

    Attributes:
        stage: The slowest stage, if the input is a `tf.data` pipeline that has been traced.
        steps: The number of steps that the run has taken on this input.
        children_cpu: The CPU time of all processes that the trainer has started.
        closing: The seconds that it took to free Keras's iterator of the epoch before.
        callbacks: The profile of the run's callbacks.
        seconds: The parts of the run's wall time.
        parts: Those that these steps belong to.
        validation: The case of the run's validation, if it has had one.
        waits: The share of the epoch for which each worker of a cluster waited, if known.
    """

    interval: Interval
    loader: Loader
    profile: Profile = field(default_factory=Profile)
    stage: SlowStage | None = None
    steps: int = 0
    children_cpu: float = 0.0
    closing: float = 0.0
    callbacks: Profile = field(default_factory=Profile)
    seconds: Mapping[str, float] = field(default_factory=dict)
    parts: tuple[str, str] = "steps", "input_wait"
    validation: "Case | None" = None
    worker: int | None = None
    waits: Sequence[float] = ()
    has_model: bool = True

    def __post_init__(self) -> None:
        self.totals = totals = self.interval.totals
        self.growth, self.producers = self.interval.growth, self.interval.producers
        cost = totals.cost
        rest = cost.wall - cost.source - cost.transform
        parts = {"source": cost.source, "transform": cost.transform, COPYING: rest}
        self.part = max(parts, key=parts.__getitem__)  # Our producers spend longest on it.
        self.part_share = min(1.0, parts[self.part] / max(cost.wall, 1e-9))
        if self.loader.is_wrapped and self.part != "source":
            self.loader = self.loader._replace(kind="", tf_data=None)
        self.traits, self.settings = self.loader.traits, self.loader.settings
        self.executor, self.cores = self.loader.executor, self.producers.cores
        self.share, self.hits = totals.wait_fraction, totals.cache_hit_fraction
        self.empty, self.ready, self.ready_bytes, self.age, self.nbytes = map(
            totals.mean, (totals.empty, totals.ready, totals.ready_bytes, totals.age, totals.nbytes)
        )
        self.workers = max(1, self.producers.size)
        self.can_grow = self.traits.division in (Division.BY_INDEX, Division.BY_PRODUCER)
        self.waits_at_start = totals.batches > 1 and totals.first_wait > totals.wait / 2
        self.draws = Mark.DRAWS in self.profile
        # These are shares of the run without its start-up and compiling.
        steady = {part: time for part, time in self.seconds.items() if part not in _ONCE}
        total = sum(steady.values())
        self.run = {part: time / total for part, time in steady.items()} if total else {}
        self.weight = sum(self.run[part] for part in self.parts) if total else 1.0

    # How fast it goes, and how fast it could.

    @cached_property
    def load(self) -> ThroughputModel:
        totals, timed = self.totals, max(1, self.totals.timed)
        wait, period = totals.timed_wait / timed, totals.seconds / timed
        used = max(0.0, self.growth.trainer_cpu - (totals.all_seconds - totals.seconds)) / timed
        build, cpu, queued = map(totals.mean, totals.cost[:3])
        if self.is_elsewhere:
            cpu, queued = self.children_cpu, 0.0
            build = max(cpu, self.loader.workers * period)
        elif self.loader.is_wrapped:
            used -= cpu * self.executor.shares_gil
        else:
            places, watched = self.profile.places(), self.profile[Mark.WATCHED] or math.inf
            computing = sum(time for place, time in places.items() if not place.is_waiting)
            blocked = (sum(places.values()) - computing) * period / watched
            cpu = min(used, computing * period / watched)
            build, used = max(wait, cpu + blocked), used - cpu
        step = max(0.0, period - wait)
        return ThroughputModel(step, wait, max(0.0, used), build, cpu, queued, totals.max_build)

    @property
    def unhindered(self) -> ThroughputModel:
        """The load if the loading code ran in processes, and so took no turns at the GIL."""
        load, step = self.load, self.totals.quickest if self.is_slowed else self.load.step
        load = load._replace(step=step, wait=load.period - step)
        if self.loader.is_wrapped and self.executor.max_producers == 0:
            return load._replace(trainer_cpu=max(0.0, load.trainer_cpu - load.cpu))
        is_queued = self.loader.is_wrapped and self.executor.shares_gil and self.fills_one_core
        return load._replace(build=load.cpu, queued=0.0) if is_queued else load

    @cached_property
    def needed(self) -> int:
        """The producers that keep up with the step, or else fill the cores."""
        return self.unhindered.workers_needed(self.cores)

    def period_with(self, workers: int) -> float:
        return self.unhindered.period_with(workers, self.cores)

    @property
    def start_of_worker(self) -> float:
        """The time that another loader takes to start a worker, spread over a pass's batches."""
        starting = max(0.0, self.totals.first_wait - self.load.build)
        return self.totals.mean(starting) / max(1, self.loader.workers)

    def period_without(self, share_of_run: float) -> float:
        """Returns the period that would save as much as that share of the run."""
        return self.load.period * (1 - share_of_run / max(self.weight, 1e-9))

    def gain(self, period: float) -> float:
        """Returns how many times as fast the run would be if these steps came at that period."""
        return 1 / max(0.001, 1 - self.weight * (1 - period / self.load.period))

    # Where the run's time goes.

    @cached_property
    def is_fed(self) -> bool:
        """Whether steps hardly wait, or only for as long as it takes to hand any batch over."""
        load, most = self.load, HAND_OVER_SECONDS
        if self.loader.is_wrapped:
            is_ready = not self.traits.is_live and (
                self.empty < NOTABLE or load.build < load.wait / 2
            )
        else:  # Keras converts the batch too.
            own = sum(time for k, time in self.profile.places().items() if is_users_file(k.file))
            is_ready, most = own <= self.share * self.profile[Mark.WATCHED] / 2, 2 * most
        return self.share < NOTABLE or (is_ready and load.wait < most)

    @cached_property
    def losses(self) -> dict[str, float]:
        """The shares of the run that training's wait, validation's wait and callbacks take."""
        held = self.validation
        return {
            "input": self.weight * self.share,
            "validation": held.weight * held.share if held else 0.0,
            "callbacks": self.run.get("callbacks", 0.0) if "steps" in self.parts else 0.0,
        }

    @property
    def largest_loss(self) -> str:
        return max(self.losses, key=self.losses.__getitem__)

    @property
    def gain_without_wait(self) -> float:
        return 1 / max(0.001, 1 - self.losses["input"] - self.losses["validation"])

    @cached_property
    def starved(self) -> int | None:
        """The worker of a cluster that waits much longer than all others, if one does."""
        if self.worker is None or len(self.waits) < 2:
            return None
        self.others_wait, self.worst_wait = sorted(self.waits)[-2:]
        is_alone = self.worst_wait >= self.others_wait + _STARVED_BY
        return self.waits.index(self.worst_wait) if is_alone else None

    @cached_property
    def gpu(self) -> dict[str, float]:
        """The shares of time in which the busiest GPU was idle: in all, and by cause."""
        totals, times = self.totals, self.interval.gpus.values()
        enough, seconds = _LEAST_WATCHED * totals.seconds, totals.seconds or math.inf
        idle = min((idle / watched for idle, watched in times if watched > enough), default=0.0)
        causes = {"callbacks": totals.callbacks / seconds, "transfer": totals.transfer / seconds}
        launch = max(0.0, idle - self.share - sum(causes.values()))
        return {"idle": idle, **causes, "launch": launch}

    @property
    def multiple(self) -> int:
        """A `pad_to_multiple` that leaves about three shapes."""
        return int(self.settings.pad_to_multiple << math.ceil(math.log2(self.totals.compiles / 2)))

    # The loading code.

    @cached_property
    def spots(self) -> tuple[HotSpot, ...]:
        if self.loader.tf_data is not None:
            lines = {k: v for k, v in self.profile.places().items() if is_users_file(k.file)}
            return hot_spots(self.stage.places if self.stage else lines)
        is_seen = self.loader.kind != ARRAYS and not (self.is_elsewhere and self.loader.workers)
        return hot_spots(self.profile.places()) if is_seen else ()

    @property
    def slowest(self) -> str:
        """Names the slowest line, or else the slowest part."""
        if self.stage and not self.stage.where:
            return "that stage"
        part = self.loader.kind or self.part
        return f"the line {code(self.spots[0].where)}" if self.spots else f"the {part}"

    @property
    def whereabouts(self) -> str:
        """A sentence on where the loading is done, if the lines alone do not show that."""
        if stage := self.stage:
            function = f" of the function at {code(stage.where)}" * bool(stage.where)
            share = f"with {stage.share:.0%} of the work"
            return f" The slowest stage is the `{stage.name}`{function}, {share}."
        if self.loader.tf_data is not None and self.has_model:
            return " Its slowest stage is not known yet. `sf.profile(dataset)` finds that."
        if self.is_elsewhere:
            return (
                " Its own worker processes do the loading. For their lines, run "
                f"`sf.profile({self.loader.inner})` on what they read."
            )
        return ""

    @cached_property
    def is_elsewhere(self) -> bool:
        """Whether the processes of another library do the loading."""
        waited, places = self.profile[Mark.ELSEWHERE], self.profile.places()
        is_foreign = bool(self.loader.kind)
        return is_foreign and (self.loader.workers > 0 or waited > sum(places.values()) / 2)

    @property
    def fills_one_core(self) -> bool:
        """Whether the loading threads and the trainer use just one core, though there are more."""
        load, (least, most) = self.load, _ONE_CORE
        return least < load.cpu / load.period and load.cores_used < most <= BUSY * self.cores

    @property
    def is_slowed(self) -> bool:
        """A step that waits for the GIL leaves the queue full, and is quick only when they rest."""
        is_beside = self.is_fed and self.executor.shares_gil and not self.is_elsewhere
        return is_beside and self.totals.quickest < self.load.step / 2 and self.fills_one_core

    @property
    def cores_are_full(self) -> bool:
        return self.load.cores_used > BUSY * self.cores

    @cached_property
    def eager_layer(self) -> str | None:
        """The Keras layer that a transform holds, if it could run in the model instead."""
        layer = getattr(sys.modules.get("keras"), "Layer", ())
        kinds = (type(value) for value in reachable(self.settings.functions.values()))
        first = next((kind.__name__ for kind in kinds if issubclass(kind, layer)), None)
        return None if first in _TEXT_LAYERS else first

    @property
    def image_layers(self) -> str:
        """Names the layers whose work `sf.augment` can do, if much of the time goes into Keras."""
        places = self.profile.places()
        own = (at for at in places if is_users_file(at.file) and not at.callee.startswith("keras."))
        is_in_keras = sum(places[at] for at in own) <= sum(places.values()) * 2 / 3
        names = self.loader.image_layers if is_in_keras else ()
        return ", ".join(f"`{name}`" for name in (self.stage.image_layers if self.stage else names))

    # The producers and their queue.

    @property
    def busy(self) -> float:
        """The measured share counts compiling, through which even too few producers rest."""
        busy = self.load.build / (self.workers * self.load.period)
        return max(busy, self.growth.busy_fraction or 0.0)

    @property
    def depth(self) -> int:
        """The capacity that keeps all producers at work. Other programs get some slack."""
        return max(self.load.depth_needed(self.workers), 8 * self.traits.is_live)

    @property
    def fresh_depth(self) -> int:
        """The capacity with which no batch outlives `max_age`."""
        return max(1, math.floor((self.settings.max_age or 0.0) / self.load.period) - 1)

    @property
    def on_queue(self) -> str:
        return " on the SharedQueue" * self.traits.is_live

    @property
    def more_workers(self) -> str:
        """The arguments for `needed` producers."""
        is_short = (self.settings.capacity or math.inf) <= self.needed
        return f"workers={self.needed}" + f", capacity={2 * self.needed}" * is_short

    @property
    def rate(self) -> float:
        return 1 / self.load.period

    @property
    def shortfall(self) -> float:
        return self.load.period / max(self.load.step, 1e-6)

    # What a cache would do.

    @property
    def cached_bytes(self) -> float:
        """The size of all samples: as the source gives them, or as the transform does."""
        nbytes = (self.part == "source" and self.totals.cost.source_bytes) or self.totals.nbytes
        return nbytes / max(1, self.totals.samples) * self.producers.source_length

    @property
    def cache_room(self) -> str:
        is_large = self.cached_bytes > self.producers.free_memory / 2 > 0
        return f"about {megabytes(self.cached_bytes)}" + ", so give it a path" * is_large

    def period_with_cache(self, share: float) -> float:
        """Returns the period if a cache spared that share of the producers' work."""
        load, left = self.load, max(0.0, 1 - share)
        each = self.cached_bytes / max(1, self.producers.source_length) / _HIT_BYTES_A_SECOND
        cpu = left * load.cpu + self.totals.mean(self.totals.samples) * (_HIT_SECONDS + each)
        cached = load._replace(build=cpu + left * load.blocked, cpu=cpu, queued=0.0)
        return cached.period_with(self.workers, self.cores)

    # Dask.

    @property
    def or_dask(self) -> str:
        """Advice to use other machines, if receiving a batch costs less than building it."""
        is_dear = self.load.cpu >= _WORTH_MOVING * self.nbytes / _RECEIVED_BYTES_A_SECOND
        advice = (
            " Or build batches on other machines: pass a `dask.distributed.Client` as executor."
        )
        return advice * (self.traits.is_indexed and is_dear)

    @cached_property
    def dask(self) -> dict[str, float]:
        """However many workers there are, one thread of the trainer receives every batch."""
        growth, receiving = self.growth, self.growth.receiving or math.inf
        period = max(self.load.step, self.totals.mean(growth.receiving_cpu), 1e-6)
        return {
            "period": period,
            "threads": max(self.workers + 1, round(_HEADROOM * self.load.build / period)),
            "needed_rate": self.nbytes / period,
            "rate": growth.received / receiving,
            "arriving": min(1.0, growth.receiving / (self.interval.growth_seconds or math.inf)),
            "own": min(1.0, growth.receiving_cpu / receiving),
        }

    @property
    def or_direct(self) -> str:
        advice = " Or pass `direct_to_workers=True` to the Client, so that they skip the scheduler."
        return advice * (not getattr(self.settings.executor, "direct_to_workers", False))

    @property
    def smaller_images(self) -> str:
        """A hint, if the batches hold large floats in the shape of images."""
        spec = BatchSpec.of(self.loader.example) if self.loader.example else BatchSpec()
        for number, (dtype, shape) in enumerate(spec.fields):
            is_image = len(shape) == 4 and {1, 3, 4} & {shape[1], shape[3]} and all(shape[1:])
            values = self.totals.mean(self.totals.samples) * math.prod(shape[1:]) * bool(is_image)
            if (nbytes := values * _FLOAT_BYTES.get(dtype, 0)) >= _LEAST_IMAGE_BYTES:
                return (
                    f" If {code(trees.field_name(spec.tree, number))} holds 8-bit images, send "
                    f"them as uint8 and rescale in the model: {megabytes(values)} a batch, for "
                    f"{megabytes(nbytes)} as {dtype}."
                )
        return ""
