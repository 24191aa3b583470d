"""Turns data frames and series into NumPy arrays. Missing values become what file readers give."""

import decimal
import numbers
from collections import Counter
from collections.abc import Hashable

import numpy as np

from keras_sharedfeed.batches.batch import Array
from keras_sharedfeed.batches.collate import as_objects
from keras_sharedfeed.batches.composite import Foreign
from keras_sharedfeed.errors import BadValue

_ARROW = "__arrow_c_stream__", "__arrow_c_array__"


def is_frame(value: object) -> bool:
    kind = type(value)
    is_tabular = any(hasattr(kind, name) for name in (*_ARROW, "__dataframe__"))
    # One with `__getitems__` reads its own rows, and may decode or transform them.
    return is_tabular and hasattr(kind, "columns") and not hasattr(kind, "__getitems__")


def is_series(value: object) -> bool:
    kind = type(value)
    is_typed = is_pandas(value) or any(hasattr(kind, name) for name in _ARROW)
    return is_typed and hasattr(kind, "__array__") and not hasattr(kind, "columns")


def is_unread(value: object) -> bool:
    """Returns whether only Arrow's C interface leads to its values, as for a query's result."""
    kind = type(value)
    has_other_ways = hasattr(kind, "__array__") or hasattr(kind, "__getitems__")
    return any(hasattr(kind, name) for name in _ARROW) and not has_other_ways


def read(value: Foreign) -> Foreign:
    """Reads such a value whole, into an Arrow table or column."""
    import pyarrow as pa

    column = pa.chunked_array(value if hasattr(value, _ARROW[0]) else [pa.array(value)])
    return pa.Table.from_struct_array(column) if pa.types.is_struct(column.type) else column


def columns_of(frame: Foreign) -> dict[Hashable, Foreign]:
    names = list(frame.column_names if hasattr(type(frame), "column_names") else frame.columns)
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise BadValue(f"A frame's columns need names of their own. Rename {repeated[0]!r}.")
    return {name: frame[name] for name in names}


def values_of(series: Foreign, name: str) -> Array:
    """Returns a series as an array.

    Missing numbers are NaN, which makes their column float. Missing text and lists are empty.
    """
    kind = str(series.dtype if hasattr(type(series), "dtype") else series.type).lower()
    values: Array
    if is_pandas(series):
        values = series.to_numpy()
    elif kind.startswith("dictionary"):  # Arrow would give a missing value that of another row.
        return values_of(series.cast(series.type.value_type), name)
    else:
        values = np.asarray(series, object if kind.startswith("str") else None)
    if values.dtype == object and values.ndim == 1:
        values = _filled(values, series)
    has_become_float = values.dtype.kind == "f" and not ("float" in kind or "double" in kind)
    if has_become_float and (np.isfinite(values) & (abs(values) >= 2**53)).any():
        raise BadValue(
            f"Missing values or decimals make {name} float, which cannot tell whole numbers above "
            "2**53 apart. Fill the missing ones, make it text, or make it float yourself."
        )
    return values


def holds_pandas_values(dtype: Foreign) -> bool:
    """Returns whether it is of intervals, periods or zoned times, which NumPy holds as objects."""
    dtype = dtype.categories.dtype if hasattr(dtype, "categories") else dtype
    return type(dtype).__name__ in ("IntervalDtype", "PeriodDtype", "DatetimeTZDtype")


def as_text(values: Array) -> Array:
    return as_objects([str(value) if value == value else "" for value in values])


def is_pandas(value: object) -> bool:
    return hasattr(type(value), "isna") and hasattr(type(value), "to_numpy")


def _filled(values: Array, series: Foreign) -> Array:
    if is_pandas(series):
        missing = np.asarray(series.isna())
        if not missing.any():
            return values
    else:
        missing = np.array([value is None for value in values], bool)
    present = values[~missing]
    kinds = set(map(type, present))
    if all(issubclass(kind, numbers.Real | decimal.Decimal | np.bool_) for kind in kinds):
        floats = np.full(len(values), np.nan)
        floats[~missing] = present
        return floats
    if not all(issubclass(kind, str | bytes | list | np.ndarray) for kind in kinds):
        return values
    return np.where(missing, as_objects([present[0][:0]]), values)
