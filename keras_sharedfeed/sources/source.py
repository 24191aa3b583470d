"""What the package asks of a source. It says what it is like in its `Traits`."""

import enum
import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, NoReturn, Self, TypeAlias, cast

from keras_sharedfeed.batches.batch import Allocate, Array, Batch
from keras_sharedfeed.batches.collate import Block
from keras_sharedfeed.batches.composite import Composite
from keras_sharedfeed.batches.tree import Tree
from keras_sharedfeed.errors import BadValue, empty_source
from keras_sharedfeed.measure.counters import ProducerTotals, QueueFill
from keras_sharedfeed.plan.order import RUN, Rows, Shard
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.sources.checkpoint import Checkpoint
from keras_sharedfeed.sources.hooks import EpochHooks


class Division(enum.Enum):
    """How the work of a pass can be divided."""

    BY_INDEX = enum.auto()  # Any producer can read any sample.
    BY_PRODUCER = enum.auto()  # The stream gives each producer its own `Iteration.shard`.
    BY_WORKER = enum.auto()  # It does so too, but for one producer on each worker of a cluster.
    NONE = enum.auto()  # Each worker reads the whole stream, and leaves out the others' rows.


class Location(enum.Enum):
    """Where a source can be read."""

    ANYWHERE = enum.auto()  # It can be pickled.
    TRAINER = enum.auto()
    LOCAL_QUEUE = enum.auto()
    REMOTE_QUEUE = enum.auto()


class Traits(NamedTuple):
    """What a source is like, as far as the rest of the package must know.

    Attributes:
        item: What it gives, unless the user's `batch_size` says otherwise.
        has_hooks: Whether `EpochHooks` change it between epochs.
        is_mutable: Whether a change in the trainer must act, as it does in stock Keras.
        has_live_part: Whether one of the sources that it mixes `is_live`.
        pieces: The most shards that a stream can be divided into.
        is_mixed: Whether it is an indexed source that interleaves others.
        has_order: Whether a stream has an order of its own, which is lost if it is divided.
        gives_copies: Whether it holds no part of a sample, so that user code may change that.
    """

    division: Division
    location: Location = Location.ANYWHERE
    item: Literal["sample", "batch"] = "sample"
    has_hooks: bool = False
    is_mutable: bool = False
    has_live_part: bool = False
    pieces: int | None = None
    is_mixed: bool = False
    has_order: bool = False
    gives_copies: bool = False

    @property
    def is_indexed(self) -> bool:
        return self.division is Division.BY_INDEX

    @property
    def shards_itself(self) -> bool:
        return self.division in (Division.BY_PRODUCER, Division.BY_WORKER)

    @property
    def is_live(self) -> bool:
        """Other programs fill it, and what has been read is gone."""
        return self.location in (Location.LOCAL_QUEUE, Location.REMOTE_QUEUE)


class Iteration(NamedTuple):
    """One producer's way through one pass over a stream.

    Attributes:
        key: The seed of the pass, which is the same for all shards.
        epoch_steps: The steps of an epoch, if that is not the whole pass.
        checkpoint: A stream that may have a state of its own iterates through this.
    """

    key: int
    shuffle: bool
    shard: Shard
    every_sample: bool = False
    pass_: int = 0
    epoch_steps: int = 0
    checkpoint: Checkpoint | None = None


@dataclass(frozen=True)
class FailedSample:
    """Holds a sample's place in a stream. Raising its error there would end the stream."""

    name: str
    error: Exception

    def __deepcopy__(self, memo: object) -> Self:
        return self  # Not every error can be copied.

    def throw(self) -> NoReturn:
        raise self.error


class Layout(NamedTuple):
    """How the user gave a source's arrays. Stock Keras would treat each form in its own way.

    Attributes:
        frames: The `trees.paths` of the data frames.
        series: Those of the pandas series that lie outside any frame.
        lists: Those of the lists of arrays that are read as one column, with their lengths.
        dtypes: The types of the columns that come from pandas.
    """

    tree: Tree
    frames: Sequence[str] = ()
    series: Sequence[str] = ()
    lists: Sequence[tuple[str, int]] = ()
    label_name: str | None = None
    dtypes: Mapping[str, object] = {}


class Source(ABC):
    """A new source derives from `Indexed` or `Stream`."""

    traits: Traits

    @abstractmethod
    def check(self, settings: Settings) -> None:
        """Raise if the settings cannot apply to this source."""

    @abstractmethod
    def length(self) -> int | None:
        """Returns the number of items in every pass, if that is known."""

    @abstractmethod
    def items(self, iteration: Iteration) -> Iterator[Any]:
        """Yields one pass, as a stream. An item may be a `FailedSample`."""

    @abstractmethod
    def name(self, index: int) -> str:
        """Returns what messages call an item. This must not load anything."""

    def read_with(self, settings: Settings) -> "AnySource":
        """Returns it as a dataset with these settings reads it."""
        return cast("AnySource", self)

    def second_reader(self) -> Self:
        """Returns the same source, to be read at another place at the same time."""
        return self

    def given(self) -> object:
        """Returns the user's own objects that it reads, by their names in the user's code."""
        return None

    def layout(self) -> Layout | None:
        """Returns None unless it is made of arrays, which stock Keras could take as they are."""
        return None

    def classes(self) -> Sequence[str]:
        """Returns the names that its labels stand for, if it has numbered them itself."""
        return ()

    def identity(self) -> dict[str, object]:
        """Returns what decides its order besides its length, fit for JSON.

        It goes into the state.
        """
        return {}

    def user_code(self) -> object | None:
        """Returns where to look for random generators, or None if it runs no user code."""
        return self


class Indexed(Source):
    """A source that can give any sample at any time.

    It needs `__len__` and `sample`. Its other methods are ways to be quicker, or to say more.
    """

    traits = Traits(Division.BY_INDEX)
    hooks: EpochHooks | None = None  # It has them if its traits say `has_hooks`.
    has_preload = False  # It fetches samples in `preload`.

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def sample(self, index: int) -> Any: ...

    def rows(self) -> Rows:
        return Rows(len(self))

    def in_pass(self, key: int) -> "Indexed":
        """Returns its samples in the shuffled pass with this key, if they differ by pass."""
        return self

    def refresh(self) -> None:
        """The user's object has changed, and perhaps its length."""

    def preload(self, indices: Array) -> None:
        """Takes a hint that these samples are read next."""

    def samples(self, indices: Array) -> Sequence[Any] | None:
        """Returns these samples, if it is quicker to read them at once."""
        return None

    def gather(self, indices: Array, allocate: Allocate) -> Batch | None:
        """Returns these samples as a batch, if that needs no loop over them."""
        return None

    def block(self, indices: Array) -> Block | None:
        """Returns these samples as columns that are yet to be padded, if that needs no loop."""
        return None

    def label(self, index: int) -> str | None:
        """Returns what names this sample to a person, such as its path."""
        return None

    def column(self, path: str) -> "Values | None":
        """Returns the field at one of `trees.paths` of all samples, if it spares reading the rest.

        One that is slow to read is a source itself, so that producers can read it.
        """
        return None

    def tree(self) -> Tree:
        """Returns the structure of its samples, if that is known without reading one."""
        return None

    def untransformed(self) -> "Indexed":
        """Returns the samples before the user's function, where a label is quicker to find."""
        return self

    def remembered(self, derived: "Indexed") -> "Indexed":
        """Returns a source that is computed from this one, kept for later runs if this one is."""
        return derived

    def label_name(self) -> str | None:
        """Returns the name of the column that the second of a sample's fields comes from."""
        return None

    def check(self, settings: Settings) -> None:
        for name in ("shuffle_buffer", "max_age"):
            if getattr(settings, name) is not None:
                raise BadValue(
                    f"{name} is for streams, but this source is indexed: it is shuffled whole, "
                    f"and every sample is delivered. Drop {name}={getattr(settings, name)}."
                )
        if not len(self):
            raise empty_source()

    def length(self) -> int | None:
        return None if self.traits.has_hooks else len(self)

    def items(self, iteration: Iteration) -> Iterator[Any]:
        if self.hooks:
            self.hooks.begin(iteration.key, None, sharded=iteration.shard.count > 1)
            self.refresh()
        key, (first, count) = iteration.key if iteration.shuffle else None, iteration.shard
        source, rows = self if key is None else self.in_pass(key), self.rows()
        order, stride = rows.order(key, RUN), RUN * rows.block_batches(RUN)
        for start in range(0, rows.pass_length, stride):
            indices = rows.resolve(order(start, min(start + stride, rows.pass_length)))
            source.preload(indices := indices[(first - start) % count :: count])
            yield from (_sample_or_failure(source, index) for index in indices.tolist())
        if self.hooks:
            self.hooks.end()

    def name(self, index: int) -> str:
        label = self.label(index)
        return f"sample {index} ({label})" if label else f"sample {index}"


def _sample_or_failure(source: Indexed, index: int) -> object:
    try:
        return source.sample(index)
    except Exception as error:
        return FailedSample(source.name(index), error)


class Subscriptable(Indexed):
    """An indexed source that users hold, and may look into."""

    def __getitem__(self, index: int) -> Any:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"There are {len(self)} samples. Received: index {index}.")
        return self.sample(operator.index(index) % len(self))


class Stream(Source):
    """A source that gives its items only in order. It needs `items`."""

    traits = Traits(Division.NONE)

    def batches(self, iteration: Iteration, settings: Settings) -> Iterator[Batch] | None:
        """Returns collated batches, if it can meet `settings` without a loop over its items."""
        return None

    def placed(self, settings: Settings, *, in_processes: bool) -> "Stream":
        """Returns it as it is to be read, now that it is known where its producers run."""
        return self

    def backlog(self, settings: Settings, counts: ProducerTotals) -> "Backlog | None":
        """If it `is_live`: a new one, for a dataset to read in its place."""
        return None

    def check(self, settings: Settings) -> None:
        if settings.sampler is not None:
            raise BadValue("A sampler needs an indexed source, but this one is a stream. Drop it.")
        if settings.shuffle and not settings.shuffle_buffer:
            raise BadValue(
                "A stream can only be shuffled in a buffer. Pass shuffle_buffer= as well."
            )
        if settings.shuffle is False and settings.shuffle_buffer:
            raise BadValue("shuffle=False leaves shuffle_buffer nothing to do. Drop one of them.")

    def length(self) -> int | None:
        return None

    def name(self, index: int) -> str:
        return f"item {index} of the stream"


class Backlog(Stream):
    """What one dataset has taken from a live stream. Its items are those that `wait` set aside."""

    fill = QueueFill()  # This is as of when the latest batch was first asked for.

    @abstractmethod
    def wait(self, every_sample: bool) -> float:
        """Set the next batch's items aside, and say when the oldest of them was made."""

    @abstractmethod
    def is_spent(self) -> bool:
        """Whether no item will ever come again."""

    @abstractmethod
    def close(self, *, peeked: bool) -> None:
        """Gives back what no step has used. If it was only `peeked` at, the latest batch too."""


def check_same_classes(first: Sequence[str], other: Sequence[str], whose: str) -> None:
    """Raises if folders differ in their classes, since a missing one shifts the later labels."""
    numbers = {name: number for number, name in enumerate(first)}
    for number, name in enumerate(other):
        if numbers.get(name, number) != number:
            raise BadValue(
                f"A class must keep its label, but {name!r} has {number} here and {numbers[name]} "
                f"in {whose}. Give both readers the same classes, as in "
                "`read_images(..., class_names=train.class_names)`."
            )


AnySource: TypeAlias = Indexed | Stream
Values: TypeAlias = Array | list[object] | Composite | Indexed
