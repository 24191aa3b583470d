"""A dataset's arguments, checked once and then shared with its producers."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np

from keras_sharedfeed.checks import check_choice, check_function
from keras_sharedfeed.errors import BadType, BadValue, megabytes
from keras_sharedfeed.plan.balance import Balance
from keras_sharedfeed.plan.buckets import Buckets
from keras_sharedfeed.plan.order import Rows, Shard

if TYPE_CHECKING:
    from distributed import Client

ExecutorArgument: TypeAlias = "Literal['processes', 'threads'] | Client | None"
AnySampler: TypeAlias = Callable[..., Iterable[Sequence[int]]] | Iterable[int | Sequence[int]]


@dataclass(frozen=True)
class Settings:
    """The arguments of `SharedQueueDataset`, in which None stands for "auto", and a few more.

    Attributes:
        rows: The samples of a subset, or of one side of a split.
        split: Says in words which part `rows` is, for saved states.
        balance: The classes of the samples and their shares, if a pass is balanced.
        buckets: The lengths of the samples, if a batch is to hold like ones.
        shard: This worker's part of each batch.
    """

    batch_size: int | None = None
    transform: Callable[..., Any] | None = None
    batch_transform: Callable[..., Any] | None = None
    collate: Callable[..., Any] | None = None
    shuffle: bool | None = None
    shuffle_buffer: int | None = None
    sampler: AnySampler | None = None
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
    name: str | None = None
    executor: ExecutorArgument = None
    rows: Rows | None = None
    split: str | None = None
    balance: Balance | None = None
    buckets: Buckets | None = None
    shard: Shard = Shard()  # noqa: RUF009 (immutable)

    def __post_init__(self) -> None:
        if (name := self.name) is not None and not (isinstance(name, str) and name.strip()):
            kind = BadValue if isinstance(name, str) else BadType
            raise kind(f"name must be text that is not blank, or None. Received: name={name!r}.")
        check_choice("on_error", self.on_error, ("raise", "skip"))
        _check_executor(self.executor)
        check_function("transform", self.transform, "sample")
        check_function("batch_transform", self.batch_transform, "batch")
        check_function("collate", self.collate, "list")
        if self.collate is not None and self.pad_value is not None:
            raise BadValue("collate takes the place of padding. Drop pad_value, and pad in it.")
        if self.collate is not None and self.whole_batches:
            raise BadValue(
                "collate puts samples together, but with batch_size=None the source's items are "
                "whole batches. Pass a batch_size, or use batch_transform."
            )
        if not (self.sampler is None or callable(self.sampler) or _is_sampler(self.sampler)):
            raise BadType(
                "sampler must be one of torch's, or a function from a NumPy Generator to one "
                f"pass's batches of indices. Received: {self.sampler!r:.80}. Wrap it: "
                "`lambda rng: batches`."
            )
        if self.sampler is not None and self.shuffle:
            raise BadValue("A sampler decides the order. Drop shuffle=True, and shuffle in it.")
        if (self.balance or self.buckets) and (self.sampler is not None or not self.batch_size):
            raise BadValue(
                "balance and bucket make the batches themselves, so they need a batch_size and no "
                "sampler. Pass those to the dataset from before that call."
            )
        if self.max_tokens and self.drop_remainder:
            raise BadValue(
                "With max_tokens batches have no one size, so there is no remainder. Drop "
                "drop_remainder=True."
            )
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
    def whole_batches(self) -> bool:
        return self.batch_size is None and self.sampler is None

    @property
    def max_tokens(self) -> int | None:
        return self.buckets.max_tokens if self.buckets else None

    @property
    def functions(self) -> dict[str, Callable[..., Any] | None]:
        """The user's code that producers run on samples and batches."""
        return {name: getattr(self, name) for name in ("transform", "batch_transform", "collate")}

    @property
    def runs_user_code(self) -> bool:
        return any(function is not None for function in self.functions.values())

    @property
    def works_on_samples(self) -> bool:
        return any(one is not None for one in (self.transform, self.collate, self.pad_value))

    def batches_in(self, samples: int, size: int, every_sample: bool) -> int:
        return samples // size if self.drop_remainder and not every_sample else -(-samples // size)

    def age_limit(self, every_sample: bool) -> float | None:
        return None if every_sample else self.max_age

    def for_producers(self) -> "Settings":
        """Returns a copy without the Dask client, and without what lists a pass in the trainer."""
        sampler = None if self.sampler is None else _in_the_trainer
        sent = replace(self, sampler=sampler, balance=None, buckets=None)
        return replace(sent, executor="processes") if _is_client(self.executor) else sent

    def check_size(self, nbytes: int) -> None:
        if self.max_bytes is not None and nbytes > self.max_bytes:
            raise BadValue(
                f"A batch must fit in max_bytes, but one takes {megabytes(nbytes)} and max_bytes "
                f"is {megabytes(self.max_bytes)}. Raise max_bytes, or lower batch_size."
            )


def _is_client(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("distributed"), "Client", ()))


def _check_executor(value: object) -> None:
    if not (value is None or isinstance(value, str) or _is_client(value)):
        is_cluster = hasattr(type(value), "get_client")
        raise BadType(
            'executor must be "processes", "threads", a dask.distributed.Client or None. '
            f"Received: a {type(value).__name__}.{' Pass its `get_client()`.' * is_cluster}"
        )
    if isinstance(value, str):
        check_choice("executor", value, (None, "processes", "threads"))


def _is_sampler(value: object) -> bool:
    """A list would give every pass the same order, and an iterator only the first."""
    return isinstance(value, Iterable) and not isinstance(value, Sequence | Iterator | np.ndarray)


def _in_the_trainer(rng: np.random.Generator) -> Iterable[Sequence[int]]:
    raise AssertionError("a producer is sent a sampler's indices")
