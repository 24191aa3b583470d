"""Open files travel as their paths."""

from typing import Any


def open_hdf5(path: str, name: str, kind: type) -> Any:
    import h5py

    # No lock, since the trainer may hold the file open for writing.
    file = h5py.File(path, "r", locking=False)
    return file if kind is h5py.File else file[name]
