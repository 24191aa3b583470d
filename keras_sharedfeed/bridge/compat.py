"""Looks up private API, and says so plainly when a release has moved it."""

import importlib
import importlib.metadata
from typing import Any

from keras_sharedfeed.errors import FeedError

TESTED = "Keras 3.12 to 3.16, and TensorFlow 2.22"


def unsupported(what: str) -> FeedError:
    return FeedError(
        f"keras_sharedfeed cannot work with Keras {importlib.metadata.version('keras')} as it is "
        f"installed: {what}. It is tested with {TESTED}. Install one of those, or upgrade "
        "keras_sharedfeed."
    )


def find(module: str, *names: str) -> Any:
    """The first of `names` that `module` has."""
    try:
        home = importlib.import_module(module)
    except ImportError as error:
        raise unsupported(f"{module} is gone") from error
    return member(home, *names)


def member(owner: Any, *names: str) -> Any:
    for name in names:
        if hasattr(owner, name):
            return getattr(owner, name)
    raise unsupported(f"{getattr(owner, '__name__', type(owner).__name__)}.{names[0]} is gone")
