"""The way into the bridge. It imports Keras only if the program has."""

import functools
import sys
from collections.abc import Mapping
from typing import Any

from keras_sharedfeed.bridge.compat import find
from keras_sharedfeed.delivery.pipeline import Pipeline
from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.system.imports import when_imported


def attach() -> int | None:
    """Make Keras accept our datasets, and return its global seed.

    A program that only iterates never pays for importing Keras, and one that sets KERAS_BACKEND
    later still can: if Keras is not loaded, the hook goes in when it is.
    """
    if "keras" not in sys.modules:
        _await_keras()
        return None
    from keras_sharedfeed.bridge import hook

    hook.install()
    seed: int | None = find("get_random_seed")()
    return seed


def set_state(pipeline: Pipeline, state: Mapping[str, Any]) -> None:
    """Sets a state. One that ranks have saved may fit only the shard that `fit` will make."""
    try:
        pipeline.set_state(state)
    except BadValue:
        if "keras" not in sys.modules or sys.modules["keras"].distribution.distribution() is None:
            raise
        from keras_sharedfeed.distributed.ranks import feed

        if not feed.set_state(pipeline, state):
            raise


@functools.cache
def _await_keras() -> None:
    when_imported("keras", lambda keras: attach())
