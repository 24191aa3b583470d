"""Names the dtypes of arrays for other processes, and finds the array that a view points into.

Text is held in arrays of objects, and its dtype is named "str" or "bytes".
"""

from typing import Any

import numpy as np

from keras_sharedfeed.batches.composite import Array

TEXT = ("str", "bytes")


def dtype_name(leaf: Any) -> str:
    """Names the dtype of an array, a `Composite` or a tensor."""
    leaf = getattr(leaf, "values", leaf)
    if isinstance(leaf, np.ndarray) and leaf.dtype == object:
        return "bytes" if leaf.size and isinstance(leaf.flat[0], bytes) else "str"
    return str(leaf.dtype.name)


def numpy_dtype(name: str) -> np.dtype[Any]:
    try:
        return np.dtype(object if name in TEXT else name)
    except TypeError:
        import ml_dtypes  # noqa: F401 (It registers bfloat16 and the 8-bit floats.)

        return np.dtype(name)


def tensorflow_dtype(name: str) -> str:
    """Returns the name that `tf.as_dtype` takes."""
    return "string" if name in TEXT else name


def root_of(array: Array) -> Array:
    """Returns the last array among the bases. `as_strided` puts another object between two."""
    root, base = array, array.base
    while base is not None:
        root = base if type(base) in (np.ndarray, np.memmap) else root
        base = (
            base.base
            if type(base).__module__.startswith("numpy") and hasattr(base, "base")
            else None
        )
    return root
