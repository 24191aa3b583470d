"""What to do about the producers' work when more of them cannot help: cache it, or move it."""

import sys
from typing import NamedTuple

from keras_sharedfeed.callbacks.findings import estimated_gain
from keras_sharedfeed.checks import supplied
from keras_sharedfeed.errors import megabytes
from keras_sharedfeed.measure.counters import BatchTotals, ProducerTotals
from keras_sharedfeed.measure.policy import ThroughputModel
from keras_sharedfeed.plan.generators import reachable
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.sources.source import Traits

_COPYING = "copy into batches"
_WORTH_CACHING = 1.2  # This is the least gain for which a cache is advised.
_NEARLY_ALL = 0.95
# What a hit costs, as measured on two cores.
_HIT_SECONDS, _HIT_BYTES_A_SECOND = 15e-6, 6e9
# The trainer's CPU for what comes from a Dask cluster, likewise, and the least that it must save.
_RECEIVED_BYTES_A_SECOND, _WORTH_MOVING = 1.4e9, 2.0
_TEXT_LAYERS = {"TextVectorization", "StringLookup"}  # Only TensorFlow can run these in a model.


class Work(NamedTuple):
    """Says where the producers' time goes, and how to make that work cheaper."""

    totals: BatchTotals
    producers: ProducerTotals
    load: ThroughputModel
    traits: Traits
    settings: Settings

    def cache_is_filling(self) -> bool:
        cost = self.totals.cost
        return cost.cache_hits + cost.cache_refusals < _NEARLY_ALL * cost.cache_reads

    def where(self) -> str:
        name, share = self._largest_part()
        return f"The {name} took {share:.0%} of the producers' time."

    def cheaper(self) -> str:
        name, _ = self._largest_part()
        if name == _COPYING:
            return "Make samples smaller."
        if name == "transform" and (layer := self._eager_layer()):
            return (
                f"The transform calls the Keras layer {layer} eagerly, which is slow. Move it into "
                "the model, where it is compiled and runs on the device."
            )
        if not self.traits.is_indexed or self.traits.has_hooks:
            return f"Make the {name} cheaper, or store its results with sf.write_shards."
        advice = self._cache_source() if name == "source" else self._cache_transform()
        return advice or f"Make the {name} cheaper."

    def elsewhere(self) -> str:
        """Returns advice to use other machines, if they could do work that no cache spares."""
        name, _ = self._largest_part()
        receiving = self.totals.mean(self.totals.nbytes) / _RECEIVED_BYTES_A_SECOND
        if not self.traits.is_indexed or self.load.cpu < _WORTH_MOVING * receiving:
            return ""
        if name == _COPYING or (name == "transform" and self._eager_layer()):
            return ""
        if not self.traits.has_hooks and self._can_cache(name):
            return ""
        return " Or build batches on other machines: pass a dask.distributed.Client as executor."

    def _can_cache(self, name: str) -> bool:
        """Whether `cheaper` has a cache to offer that takes all of that part."""
        if name == "source":
            is_cached = (self.totals.cache_hit_fraction or 0.0) >= _NEARLY_ALL
            return not is_cached and bool(self._cache_source())
        return not supplied(self.settings.transform) and bool(self._cache_transform())

    def _largest_part(self) -> tuple[str, float]:
        """Returns the name of the part that takes longest, and its share."""
        cost = self.totals.cost
        rest = cost.wall - cost.source - cost.transform
        parts = {"source": cost.source, "transform": cost.transform, _COPYING: rest}
        name = max(parts, key=parts.__getitem__)
        return name, min(1.0, parts[name] / max(cost.wall, 1e-9))

    def _eager_layer(self) -> str | None:
        if (keras := sys.modules.get("keras")) is None:
            return None
        kinds = (type(value) for value in reachable(self.settings.functions.values()))
        layers = (kind.__name__ for kind in kinds if issubclass(kind, keras.layers.Layer))
        return None if (first := next(layers, None)) in _TEXT_LAYERS else first

    def _cache_source(self) -> str:
        cost, hits = self.totals.cost, self.totals.cache_hit_fraction
        if hits is None:
            outcome = self._with_cache(cost.source, cost.source_bytes or self.totals.nbytes)
            return outcome and f"If its samples are the same each pass, sf.cache(source) {outcome}"
        if hits >= _NEARLY_ALL:
            return "Make samples smaller: they come from a cache already."
        outcome = self._with_cache(cost.source, cost.source_bytes)
        return outcome and f"The cache is full, with {hits:.0%} of the samples. All {outcome}"

    def _cache_transform(self) -> str:
        settings, cost = self.settings, self.totals.cost
        if settings.transform is None or settings.batch_transform or settings.collate:
            return ""
        if supplied(settings.transform):
            return (
                "If a part of the transform is the same each pass, such as decoding, move that "
                "into sf.cache(source, function). Make the rest cheaper."
            )
        outcome = self._with_cache(cost.source + cost.transform, self.totals.nbytes)
        return outcome and (
            f"If it draws no random numbers, sf.cache(source, transform) in its place {outcome}"
        )

    def _with_cache(self, seconds: float, nbytes: float) -> str:
        """Describes a cache that spares those seconds and holds those bytes, if it gains enough."""
        totals, load, producers = self.totals, self.load, self.producers
        left = max(0.0, 1 - seconds / max(totals.cost.wall, 1e-9))
        hits = totals.mean(totals.samples * _HIT_SECONDS + nbytes / _HIT_BYTES_A_SECOND)
        cpu = left * load.cpu + hits
        cached = load._replace(build=cpu + left * load.blocked, cpu=cpu, queued=0.0)
        gain = load.period / cached.period_with(max(1, producers.size), producers.cores)
        if gain < _WORTH_CACHING:
            return ""
        size = nbytes / max(1, totals.samples) * producers.source_length
        place = ", so give it a path" if size > producers.free_memory / 2 > 0 else ""
        given = " after the first pass"
        return f"would need about {megabytes(size)}{place}. {estimated_gain(gain, given)}"
