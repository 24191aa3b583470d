"""Files that are open for reading travel as their paths, if those still lead to them."""

import gc
import io
import os
import pickle
import sys
from typing import Any

from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.producers.pickles.destination import Destination, has_identity
from keras_sharedfeed.system import files, machine

_NEWLINES = ("", "\n", "\r", "\r\n")


def reduce_text(file: io.TextIOWrapper, destination: Destination) -> Any:
    """cloudpickle would make it a `StringIO`, whose offsets count characters and not bytes."""
    if file in (sys.stdout, sys.stderr):
        return NotImplemented
    is_plain = type(file.buffer) is io.BufferedReader and isinstance(file.name, str | os.PathLike)
    # Its `newline` has no attribute, but stands after its encoding among what it refers to.
    encoding, newline, *_ = [part for part in gc.get_referents(file) if isinstance(part, str)]
    if not (
        is_plain and files.is_same_file(file.fileno(), file.name) and encoding == file.encoding
    ):
        raise pickle.PicklingError(f"{file.name!r} is open, and cannot be opened again as it is")
    path = os.path.abspath(file.name)
    options = {"encoding": encoding, "errors": file.errors}
    options["newline"] = newline if newline in _NEWLINES else None
    return _open_text, (path, destination.identity(path), file.tell(), options)


def reduce_hdf5(value: Any, destination: Destination) -> Any:
    file, path = value.file, os.path.abspath(value.file.filename)
    if file.driver in ("core", "fileobj"):
        raise pickle.PicklingError(f"the HDF5 file {file.filename!r} has no path to open it by")
    if (
        file.driver == "sec2"
        and machine.HAS_POSIX
        and not files.is_same_file(file.id.get_vfd_handle(), path)
    ):
        raise _replaced(path)
    if file.mode != "r":
        file.flush()
    return _open_hdf5, (path, destination.identity(path), value.name, type(value))


def _open_text(path: str, identity: int | None, position: int, options: dict[str, Any]) -> Any:
    _check(path, identity)
    file = open(path, **options)  # noqa: SIM115 (the user's code keeps it)
    file.seek(position)
    return file


def _open_hdf5(path: str, identity: int | None, name: str, kind: type) -> Any:
    import h5py

    _check(path, identity)
    # No lock, since the trainer may hold the file open for writing.
    file = h5py.File(path, "r", locking=False)
    return file if kind is h5py.File else file[name]


def _check(path: str, identity: int | None) -> None:
    if not has_identity(path, identity):
        raise _replaced(path)


def _replaced(path: str) -> BadValue:
    return BadValue(
        f"A source's file must stay the same, but {path} has been removed or replaced since it "
        "was opened. Open it again, and make a new dataset."
    )
