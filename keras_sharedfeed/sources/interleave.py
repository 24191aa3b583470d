"""`interleave`, which mixes sources as an indexed source if it can, and else as a stream."""

import math
import numbers
from collections.abc import Iterable, Sequence

from keras_sharedfeed.batches.composite import Foreign
from keras_sharedfeed.checks import check_choice
from keras_sharedfeed.errors import BadType, BadValue
from keras_sharedfeed.sources.detect import as_source
from keras_sharedfeed.sources.interleaved import Interleaved
from keras_sharedfeed.sources.mixed import Mixed
from keras_sharedfeed.sources.source import Indexed, Source, check_same_classes


def interleave(
    sources: Sequence[Foreign], weights: Sequence[float] | None = None, repeat: bool = False
) -> Source:
    """Mixes the items of several sources, until all are spent.

    ```python
    mixed = sf.interleave([(x, y), read_fresh_samples], weights=[3, 1])
    model.fit(sf.SharedQueueDataset(mixed, batch_size=64))
    ```

    If all the sources are indexed, so is the result: every producer reads it, it can be split, and
    it resumes at once. Its indices count through the first source, then the second, and so on.

    Args:
        sources: A list of sources, of any kinds that `SharedQueueDataset` takes.
        weights: Their proportions, kept while they last, even if that means waiting for a slow
            one. With None they take turns, and a stream that has no item ready misses its turn.
        repeat: A source that runs out starts again, until each has been through once. The weights
            then hold throughout, and are equal if there are none.
    """
    if not isinstance(sources, list | tuple):
        raise BadType(f"sources must be a list of sources. Received: {type(sources).__name__}.")
    if not sources:
        raise BadValue("sources must hold at least one source, but the list is empty.")
    check_choice("repeat", repeat, (True, False))
    if weights is not None:
        weights = list(weights) if isinstance(weights, Iterable) else [weights]
        positive = all(isinstance(w, numbers.Real) and 0 < float(w) < math.inf for w in weights)
        if len(weights) != len(sources) or not positive:
            raise BadValue(
                f"weights must be one number above 0 for each of the {len(sources)} sources. "
                f"Received: weights={weights!r}."
            )
    parts, seen = [], set()
    for source in map(as_source, sources):
        parts.append(source.second_reader() if source in seen else source)
        seen.add(source)
    most = max((part.classes() for part in parts), key=len)
    for part in parts:
        check_same_classes(most, part.classes(), "another interleaved source")
    indexed = [part for part in parts if isinstance(part, Indexed) and not part.hooks]
    if len(indexed) == len(parts):
        return Mixed(indexed, weights, bool(repeat))
    return Interleaved(parts, weights, bool(repeat))
