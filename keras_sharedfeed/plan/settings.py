"""A dataset's arguments, checked once and then shared with its producers."""

import inspect
import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from keras_sharedfeed.errors import BadType, BadValue, megabytes
from keras_sharedfeed.plan.order import Rows, Shard


@dataclass(frozen=True)
class Settings:
    """`SharedQueueDataset` documents the fields, but for the last three. None means "auto"."""

    batch_size: int | None = None
    transform: Callable[..., Any] | None = None
    batch_transform: Callable[..., Any] | None = None
    shuffle: bool | None = None
    shuffle_buffer: int | None = None
    sampler: Callable[[np.random.Generator], Iterable[Sequence[int]]] | None = None
    seed: int | None = None
    drop_remainder: bool = False
    pad_value: Any = None
    pad_to_multiple: int = 1
    workers: int | None = None
    capacity: int | None = None
    max_bytes: int | None = None
    max_age: float | None = None
    timeout: float | None = None
    on_error: Literal["raise", "skip"] = "raise"
    keras_seed: int | None = None
    rows: Rows | None = None  # one side of a split
    shard: Shard = Shard()  # noqa: RUF009 (immutable)

    def __post_init__(self) -> None:
        check_choice("on_error", self.on_error, ("raise", "skip"))
        check_choice("shuffle", self.shuffle, (None, True, False))
        check_choice("drop_remainder", self.drop_remainder, (True, False))
        _check_function("transform", self.transform, "sample")
        _check_function("batch_transform", self.batch_transform, "batch")
        if self.sampler is not None and not callable(self.sampler):
            raise BadType(
                "sampler must be a function from a NumPy Generator to one pass's batches of "
                f"indices. Received: {self.sampler!r:.80}. Wrap it: `lambda rng: batches`."
            )
        if self.sampler is not None and self.shuffle:
            raise BadValue("A sampler decides the order. Drop shuffle=True, and shuffle in it.")
        if self.pad_to_multiple > 1 and self.pad_value is None:
            raise BadValue(f"pad_to_multiple={self.pad_to_multiple} needs a pad_value. Pass one.")
        if self.drop_remainder and self.batch_size is None:
            raise BadValue("drop_remainder=True needs a batch_size. Pass one, or drop it.")
        if self.whole_batches and self.pad_value is not None:
            raise BadValue(
                "pad_value pads samples, but with batch_size=None the source's items are whole "
                "batches. Pass a batch_size, or pad in batch_transform."
            )

    @property
    def key(self) -> int:
        """The seed in force."""
        return (self.keras_seed or 0) if self.seed is None else self.seed

    @property
    def whole_batches(self) -> bool:
        return self.batch_size is None and self.sampler is None

    def for_producers(self) -> "Settings":
        """The sampler stays behind: producers only need to know that there is one."""
        return replace(self, sampler=_in_the_trainer) if self.sampler else self

    def check_size(self, nbytes: int) -> None:
        if self.max_bytes is not None and nbytes > self.max_bytes:
            raise BadValue(
                f"A batch must fit in max_bytes, but one takes {megabytes(nbytes)} and max_bytes "
                f"is {megabytes(self.max_bytes)}. Raise max_bytes, or lower batch_size."
            )


def _in_the_trainer(rng: np.random.Generator) -> Iterable[Sequence[int]]:
    raise AssertionError("a producer is sent a sampler's indices")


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
    except (TypeError, ValueError):  # a built-in
        return {}


def required(function: Callable[..., Any], but: str) -> list[str]:
    """The parameters that a call must fill, except the one called `but`."""
    return [
        name
        for name, p in parameters(function).items()
        if name != but and p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]


def _check_function(name: str, function: Any, item: str) -> None:
    if function is None:
        return
    if not callable(function):
        raise BadType(f"{name} must be a function of one {item}. Received: {function!r:.80}.")
    if len(names := required(function, but="rng")) > 1:
        listed = ", ".join(names)
        raise BadType(
            f"{name} gets the whole {item} as one argument, unlike tf.data's map, but this one "
            f"takes ({listed}). Write `def {name}({item}):` and start with `{listed} = {item}`."
        )
