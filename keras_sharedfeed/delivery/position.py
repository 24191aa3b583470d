"""A dataset's position as JSON, with all that gives the position its meaning."""

from collections.abc import Mapping
from typing import Any

from keras_sharedfeed.delivery.pipeline import Pipeline
from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.plan.order import Position
from keras_sharedfeed.plan.plan import ReadOptions

VERSION = 1


def save_state(pipeline: Pipeline[Any], position: Position, shuffled: bool) -> dict[str, Any]:
    return {
        "version": VERSION,
        "pass": position.pass_,
        "batch": position.batch,
        "shuffled": shuffled,
        **identity(pipeline),
    }


def identity(pipeline: Pipeline[Any]) -> dict[str, Any]:
    """Datasets that agree on this have the same batch at the same position."""
    settings = pipeline.settings
    return {
        "length": pipeline.samples(),
        "batch_size": settings.batch_size,
        "seed": settings.key,
        "drop_remainder": bool(settings.drop_remainder),
        "sampler": settings.sampler is not None,
        "shuffle_buffer": settings.shuffle_buffer,
        "parts": pipeline.parts(),
    }


def restore_state(pipeline: Pipeline[Any], state: Mapping[str, Any]) -> None:
    expected = identity(pipeline)
    if not isinstance(state, Mapping) or "version" not in state:
        raise BadValue(f"A state must be a dict from get_state(). Received: {state!r:.200}.")
    if state["version"] != VERSION:
        raise BadValue(
            f"This release reads states of version {VERSION}, but this one is of version "
            f"{state['version']!r}. Upgrade keras_sharedfeed."
        )
    position = Position(state.get("pass", -1), state.get("batch", -1))
    complete = state.keys() >= {*expected, "shuffled"}
    if not complete or not all(type(number) is int and number >= 0 for number in position):
        raise BadValue(f"This state is damaged: {dict(state)!r:.200}. Pass it as it was saved.")
    if position.batch == 0:
        del expected["parts"]  # a whole pass can be cut up in any way
    for key, value in expected.items():
        if state[key] != value:
            raise BadValue(
                f"A state fits only a dataset like the one that saved it, but its {key} is "
                f"{state[key]} and this dataset's is {value}. Use the same source and arguments "
                "(and keras.utils.set_random_seed), or start afresh without the state."
            )
    length = (
        None if pipeline.source.traits.has_hooks else pipeline.length(ReadOptions(), position.pass_)
    )
    # A stream may stand at its end: it learns that only when it is asked for more.
    if length is not None and position.batch > length - pipeline.source.traits.is_indexed:
        raise BadValue(
            f"This state is at batch {position.batch}, but the pass has only {length}. "
            "Use the same source and sampler, or start afresh without the state."
        )
    pipeline.restore(position, bool(state["shuffled"]))
