"""An error on its way to another process, and its cause on the way out of Keras."""

import builtins
import contextlib
import pickle
import traceback
from typing import NamedTuple

import cloudpickle

from keras_sharedfeed import errors
from keras_sharedfeed.errors import FeedError, ProducerError


class Failure(NamedTuple):
    """An error as data, which travels even if its cause does not pickle. The rest is JSON."""

    kind: str  # With "" the cause itself is raised, as `SystemExit` is.
    message: str
    cause_kind: str = ""
    cause_message: str = ""
    trace: str = ""
    pickled: bytes | None = None

    @classmethod
    def of(cls, error: BaseException, *, over_network: bool = False) -> "Failure":
        """No pickle crosses a network, so there only a built-in cause keeps its type."""
        kind = next(
            (c.__name__ for c in type(error).__mro__ if c.__module__ == errors.__name__), ""
        )
        if (cause := error.__cause__ if kind else error) is None:
            return cls(kind, str(error))
        pickled = None
        if not over_network:
            with contextlib.suppress(Exception):
                whole = cloudpickle.dumps(cause)
                pickled = cloudpickle.dumps((type(cause), cause.args, vars(cause), whole))
        heading = "\nIn the producer:\n" if cause.__traceback__ else ""
        trace = heading + _trace(cause)
        return cls(kind, str(error), type(cause).__name__, str(cause), trace, pickled)

    def rebuild(self) -> BaseException:
        if not self.kind:
            return self._cause()
        error: FeedError = getattr(errors, self.kind)(self.message)
        if self.cause_kind:
            cause = self._cause()
            cause.add_note(self.trace)
            error.__cause__ = cause
        return error

    def _cause(self) -> BaseException:
        try:
            kind, args, attributes, whole = pickle.loads(self.pickled or b"")
        except Exception:
            return self._substitute()
        try:
            cause: BaseException = pickle.loads(whole)
        except Exception:  # Its constructor takes other arguments than it passes on.
            cause = kind.__new__(kind)
            vars(cause).update(attributes)
        cause.args = args
        return cause

    def _substitute(self) -> Exception:
        kind = getattr(builtins, self.cause_kind, None)
        if isinstance(kind, type) and issubclass(kind, Exception):
            with contextlib.suppress(TypeError):  # It takes more than a message.
                return kind(self.cause_message)
        return RuntimeError(f"{self.cause_kind}: {self.cause_message}")


def own_error(raised: BaseException, doing: str) -> FeedError:
    """Returns the error for what has gone wrong in a producer, outside the user's code."""
    if isinstance(raised, FeedError):
        return raised
    error = ProducerError(
        f"A producer could not {doing}: {type(raised).__name__}: {raised}\n"
        "Pass workers=0 to debug in this process."
    )
    error.__cause__ = raised
    return error


def show_cause(error: BaseException) -> None:
    """Keras keeps the cause of what leaves `fit` from being printed, so it goes into a note."""
    if (cause := error.__cause__) is not None:
        error.add_note(_trace(cause))


def _trace(cause: BaseException) -> str:
    """Returns an error's traceback. One that has travelled has only its text, as a note."""
    notes = getattr(cause, "__notes__", [])
    return "".join(traceback.format_exception(cause) if cause.__traceback__ else notes).rstrip()
