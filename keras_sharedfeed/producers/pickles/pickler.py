"""cloudpickle, with our own ways for what it would copy needlessly or change."""

import io
import os
import pickle
import sys
from typing import Any

import cloudpickle
import numpy as np

from keras_sharedfeed.errors import BadValue, Unpicklable
from keras_sharedfeed.producers.pickles.arrays import reduce_array
from keras_sharedfeed.producers.pickles.files import open_hdf5

_WORTH_SHARING = 512


def dump(value: Any, what: str) -> list[memoryview]:
    """The pickle, then the buffers that it refers to. Those are not copied."""
    stream, buffers = io.BytesIO(), []

    def keep_inline(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _WORTH_SHARING:
            return True
        buffers.append(buffer.raw())
        return False

    pickler = _Pickler(stream, protocol=5, buffer_callback=keep_inline)
    try:
        pickler.dump(value)
    except BadValue:
        raise
    except Exception as error:
        refusal = Unpicklable(
            f"The {what} must be picklable to reach producer processes, but is not: {error}. Open "
            'files and connections where they are first used, or pass executor="threads" (with '
            "workers=1, unless it is safe in several)."
        )
        refusal.what, refusal.reason = what, str(error)
        refusal.is_bound_to_thread = "sqlite3" in {
            base.__module__ for base in pickler.latest.__mro__
        }
        raise refusal from error
    return [stream.getbuffer(), *buffers]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    latest: type = object  # of the values that it has met

    def reducer_override(self, value: Any) -> Any:
        self.latest = type(value)
        if type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            return reduce_array(value)
        if "h5py" in sys.modules and isinstance(value, sys.modules["h5py"].HLObject):
            if value.file.mode != "r":
                value.file.flush()
            return open_hdf5, (os.path.abspath(value.file.filename), value.name, type(value))
        return super().reducer_override(value)
