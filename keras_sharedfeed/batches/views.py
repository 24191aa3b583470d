"""What an array is a view of."""

import numpy as np

from keras_sharedfeed.batches.batch import Array


def root_of(array: Array) -> Array:
    """The last array among its bases. `as_strided` puts an object of its own between two."""
    root, base = array, array.base
    while base is not None:
        root = base if type(base) in (np.ndarray, np.memmap) else root
        base = (
            base.base
            if type(base).__module__.startswith("numpy") and hasattr(base, "base")
            else None
        )
    return root
