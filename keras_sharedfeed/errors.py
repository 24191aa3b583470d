"""Defines the package's errors and its warning. Every error is a `FeedError`."""

import contextlib
import errno
import os
import sys
import warnings
from collections.abc import Iterator
from types import FrameType

_PRINTED_CAUSE = vars(BaseException)["__cause__"]


class FeedError(Exception):
    """The base of every error that this package raises. Each names the cause and a remedy."""


class BadValue(FeedError, ValueError):
    """An argument or a file holds a value that cannot be used."""


class FileChanged(BadValue):
    """A file is no longer what was indexed, or differs between the trainer and a Dask worker."""


class NotRepeatable(BadValue):
    """A cached source or function does not give a sample again."""


class AlreadySplit(BadValue):
    """A source or a sampler that gives each rank its part is to be sharded again."""


class BadType(FeedError, TypeError):
    """An argument is of a kind that cannot be used."""


class Unpicklable(BadType):
    """A source or a transform cannot travel to a producer process."""

    what, reason = "source", ""
    is_bound_to_thread = False  # If it is, no other thread may use it either.


class OutOfMemory(FeedError, MemoryError):
    """The machine has no room for a batch or for the source's shared copy."""


class CannotWrite(FeedError, OSError):
    """A disk is full, or takes no writes."""


class FeedTimeout(FeedError, TimeoutError):
    """No batch came within the dataset's `timeout`. It names the sample, and shows the stack."""


class QueueFinished(FeedError):
    """A `SharedQueue` has been finished: it takes no more batches, and has none left to give."""


class HostUnreachable(FeedError, ConnectionError):
    """A `SharedQueue`'s host, a URL's server or a Dask scheduler cannot be reached."""


class ProducerError(FeedError):
    """A source or a transform failed, or producers keep dying. It names the sample.

    The original exception is `__cause__`, with the producer's traceback as a note.
    """

    original: BaseException | None = None

    # Keras re-raises whatever leaves `fit` with `from None`, which erases an ordinary cause.
    @property
    def __cause__(self) -> BaseException | None:
        return self.original or _PRINTED_CAUSE.__get__(self)  # `raise ... from` sets the latter.

    @__cause__.setter
    def __cause__(self, cause: BaseException | None) -> None:
        self.original = cause
        _PRINTED_CAUSE.__set__(self, cause)


class CannotLoad(ProducerError):
    """A producer process cannot unpickle the source or a transform."""


class BadBatch(ProducerError, ValueError):
    """Samples cannot be put together, or a batch is unlike those before it."""


class FeedWarning(UserWarning):
    """Something was left out, is slow or runs another way, and the work goes on.

    `warnings.simplefilter("error", sf.FeedWarning)` makes each of them an error.
    """


def empty_source(finding: str = "is empty. Check where it came from") -> BadValue:
    return BadValue(f"The source must hold a sample, but {finding}.")


def warn(message: str) -> None:
    """Issues a `FeedWarning` at the nearest line outside this package and Keras."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").startswith(("keras.", __package__)):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, FeedWarning, stacklevel=level)


@contextlib.contextmanager
def writing(what: str, path: str | os.PathLike[str], remedy: str) -> Iterator[None]:
    """Names the place when a disk refuses a write. The system's own error does not."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS):
            raise
        message = f"{what} cannot be written to {path}: {error.strerror}. Make room, or {remedy}."
        raise CannotWrite(error.errno, message) from error


def megabytes(nbytes: float) -> str:
    """Formats a size for a message."""
    return f"{nbytes / 1e6:,.1f} MB" if nbytes >= 1e6 else f"{nbytes:,.0f} bytes"
