"""Dtypes by name, as they travel between processes. Text is "str" or "bytes", held as objects."""

from typing import Any

import numpy as np

TEXT = ("str", "bytes")


def dtype_name(leaf: Any) -> str:
    """Of an array, a `Composite` or a tensor."""
    leaf = getattr(leaf, "values", leaf)
    if isinstance(leaf, np.ndarray) and leaf.dtype == object:
        return "bytes" if leaf.size and isinstance(leaf.flat[0], bytes) else "str"
    return str(leaf.dtype.name)


def numpy_dtype(name: str) -> np.dtype[Any]:
    try:
        return np.dtype(object if name in TEXT else name)
    except TypeError:
        import ml_dtypes  # noqa: F401 (registers bfloat16 and the 8-bit floats)

        return np.dtype(name)


def tensorflow_dtype(name: str) -> str:
    """What `tf.as_dtype` takes."""
    return "string" if name in TEXT else name
