"""An array that lies elsewhere and is read in parts, as HDF5's and zarr's are."""

from typing import Any

import numpy as np

from keras_sharedfeed.batches.batch import Array


class Sliced:
    """It needs only a `shape` and slices of rows."""

    def __init__(self, array: Any) -> None:
        self.array = array
        dtype = getattr(array, "dtype", None)
        self.dtype = dtype if isinstance(dtype, np.dtype) else self._between(0, 1).dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape)

    def __len__(self) -> int:
        return int(self.shape[0])

    def __getitem__(self, index: int) -> object:
        return self._between(index, index + 1)[0]

    def read(self, indices: Array) -> tuple[Array, Array]:
        """Some rows, and where those at `indices` are among them."""
        wanted, places = np.unique(indices, return_inverse=True)
        first, last = wanted[[0, -1]].tolist()
        if last - first < 2 * len(wanted):
            return self._between(first, last + 1), indices - first
        if hasattr(self.array, "oindex"):  # which decodes each chunk once
            return np.asarray(self.array.oindex[wanted]), places
        if hasattr(self.array, "read_direct"):  # HDF5 takes indices if they rise
            return self.array[wanted], places
        runs = np.split(wanted, np.flatnonzero(np.diff(wanted) > 1) + 1)
        return np.concatenate([self._between(int(r[0]), int(r[-1]) + 1) for r in runs]), places

    def _between(self, start: int, stop: int) -> Array:
        return np.asarray(self.array[start:stop])
