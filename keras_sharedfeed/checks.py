"""Checks the arguments that users give. An error names the rule and the value."""

import functools
import inspect
import math
import numbers
from collections.abc import Callable
from typing import Any

from keras_sharedfeed.errors import BadType, BadValue


class Default(str):
    """An argument's default value, which can be told from the same text as the user gives it."""


def whole_number(name: str, value: Any, least: int, alternative: str = "") -> int:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not least <= value < math.inf or value != int(value):
        raise (BadValue if is_number else BadType)(
            f"{name} must be a whole number, {least} or more{alternative}. "
            f"Received: {name}={value!r}."
        )
    return int(value)


def optional_number(name: str, value: Any, least: int) -> int | None:
    return None if value is None else whole_number(name, value, least, ", or None")


def auto_number(name: str, value: Any, least: int) -> int | None:
    return None if value == "auto" else whole_number(name, value, least, ', or "auto"')


def seconds(name: str, value: Any, *, allow_zero: bool = False) -> float | None:
    if value is None:
        return None
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not (value > 0 or (allow_zero and value == 0)):
        least = "0 or more" if allow_zero else "above 0"
        raise (BadValue if is_number else BadType)(
            f"{name} must be a number of seconds, {least}, or None. Received: {name}={value!r}."
        )
    return None if value == math.inf else float(value)


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        listed = " or ".join(map(repr, choices))
        raise BadValue(f"{name} must be {listed}. Received: {name}={value!r}.")


def parameters(function: Callable[..., Any] | None) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(function).parameters) if function is not None else {}
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return {}


def asks_for(function: Callable[..., Any] | None, name: str, after: int = 0) -> bool:
    """Returns whether it has that parameter after its first `after`, not bound by a `partial`."""
    later = [*parameters(function).values()][after:]
    is_bound = isinstance(function, functools.partial) and name in function.keywords
    takes = (p.name == name and p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in later)
    return any(takes) and not is_bound


def supplied(function: Callable[..., Any] | None) -> list[str]:
    """Returns which of `rng` and `epoch` a transform gets after its sample or batch."""
    return [name for name in ("rng", "epoch") if asks_for(function, name, after=1)]


def required(function: Callable[..., Any], *but: str) -> list[str]:
    """Returns the parameters that a call must fill, except those named in `but`."""
    named = (p for p in parameters(function).values() if not str(p).startswith("*"))
    return [p.name for p in named if p.name not in but and p.default is p.empty]


def check_function(name: str, function: Any, item: str) -> None:
    if function is None:
        return
    if not callable(function):
        raise BadType(f"{name} must be a function of one {item}. Received: {function!r:.80}.")
    if len(names := required(function, *supplied(function))) > 1:
        listed = ", ".join(names)
        raise BadType(
            f"{name} gets the whole {item} as one argument, unlike tf.data's map, but this one "
            f"takes ({listed}). Write `def {name}({item}):` and start with `{listed} = {item}`."
        )
