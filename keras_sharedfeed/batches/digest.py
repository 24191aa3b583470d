"""Numbers by which processes can tell that they hold different data, without sending it."""

from collections.abc import Iterable

import numpy as np
import xxhash

from keras_sharedfeed.batches.batch import as_array
from keras_sharedfeed.batches.composite import is_composite

_MOST = 1021  # values of an array that are looked at. A prime, so as not to fall on one column


def digest(leaves: Iterable[object]) -> int:
    """Exact as a float64, and not 0. A leaf that is no array counts for nothing."""
    state = xxhash.xxh3_64()
    for leaf in leaves:
        if not is_composite(leaf) and (array := as_array(leaf)) is not None:
            values = array.flat[np.linspace(0, array.size - 1, min(array.size, _MOST), dtype=int)]
            state.update(
                repr(values.tolist()).encode() if values.dtype == object else values.tobytes()
            )
    return (state.intdigest() >> 12) + 1
