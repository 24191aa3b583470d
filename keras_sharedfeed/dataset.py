"""SharedQueueDataset: the arguments that a user gives, and the ways to read the result."""

import contextlib
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

from keras_sharedfeed import checks
from keras_sharedfeed.batches.batch import Batch
from keras_sharedfeed.bridge.attach import attach, set_state
from keras_sharedfeed.bridge.tf_export import to_tf_dataset
from keras_sharedfeed.delivery import arrangements, parts, preview
from keras_sharedfeed.delivery.pipeline import Pipeline, Seed, pipeline_of
from keras_sharedfeed.errors import BadType, BadValue
from keras_sharedfeed.measure.counters import Stats, stats_of
from keras_sharedfeed.plan.reading import Reading
from keras_sharedfeed.plan.settings import AnySampler, ExecutorArgument, Settings
from keras_sharedfeed.sources.detect import as_source
from keras_sharedfeed.system import process

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike, NDArray

Dataset = TypeVar("Dataset", bound="SharedQueueDataset")

_SHAPE_EXAMPLES = 16


def _flag(name: str, value: object, choices: tuple[bool | None, ...]) -> bool | None:
    """NumPy's booleans, 0 and 1 become plain ones, since a state is saved as JSON."""
    checks.check_choice(name, value, choices)
    return None if value is None else bool(value)


# Each argument, and what checks it before `Settings` does.
_CHECKS: dict[str, Callable[[str, Any], Any] | None] = {
    **dict.fromkeys(["transform", "batch_transform", "sampler"]),
    "shuffle": partial(_flag, choices=(None, True, False)),
    "drop_remainder": partial(_flag, choices=(True, False)),
    **dict.fromkeys(["collate", "pad_value", "executor", "on_error", "name"]),
    **dict.fromkeys(["batch_size", "shuffle_buffer"], partial(checks.optional_number, least=1)),
    **dict.fromkeys(["capacity", "max_bytes"], partial(checks.auto_number, least=1)),
    **dict.fromkeys(["max_age", "timeout"], checks.seconds),
    "seed": partial(checks.optional_number, least=0),
    "pad_to_multiple": partial(checks.whole_number, least=1),
    "workers": partial(checks.auto_number, least=0),
}


class SharedQueueDataset:
    """Batches that producers build ahead in shared memory, for `fit`, `evaluate` and `predict`.

    ```python
    train = sf.SharedQueueDataset((paths, labels), batch_size=64, transform=load_and_augment)
    model.fit(train, epochs=10)
    ```

    With an indexed source, each sample comes once a pass, and the batches depend on the seed, the
    pass and the position alone. Producers start on first use. They live until `close()`, the end
    of a `with` block, or the dataset's collection.

    Args:
        source: Arrays or data frames of any library, alone or in a tuple or dict; anything with
            `__len__` and `__getitem__`; a `PyDataset`; a generator function; any iterable, such
            as a `tf.data.Dataset` or a `DataLoader`; a `SharedQueue`; or what `cache`,
            `interleave`, `pack` or a file reader returns.
        batch_size: Samples in a batch. None: the source's items are whole batches, and
            `transform` gets each item.
        transform: Sample to sample, run in the producers. If it has a parameter `rng`, it gets a
            `numpy.random.Generator` keyed to the sample and the pass. If it has a parameter
            `epoch`, it gets the number of the pass, from 0.
        batch_transform: Batch to batch. It may take `rng` and `epoch` too.
        collate: A list of samples to a batch, in place of stacking and padding: torch's
            `collate_fn`, or a collator of Hugging Face's. It runs between the two transforms, and
            may take `rng` and `epoch` too.
        shuffle: None: as the Keras call says. `fit` shuffles; `evaluate` and `iter` do not.
            `predict` never does.
        shuffle_buffer: Streams only: how many items to mix.
        sampler: A function from `rng` to one pass's batches, as lists of indices. It may take
            `epoch` too. Or a sampler or batch sampler of torch's. It runs in the trainer.
        seed: None: that of `keras.utils.set_random_seed`, or else one drawn from `numpy.random`.
            After `shard` it is 0. A state brings its own, unless you have chosen one.
        drop_remainder: Leave out a last batch that is short, except in `predict`.
        pad_value: Pad unequal samples with this: a scalar, or a tuple or dict with one for each
            field (None or absent: do not pad it). Without it, unequal samples are an error.
        pad_to_multiple: Round up each padded axis whose size varies from sample to sample. Fewer
            shapes mean fewer compilations.
        workers: How many producers. 0: build batches in the caller, for debugging. With a Dask
            client, the most that work at once; "auto" is one for each thread of the cluster.
        executor: Where they run: "processes", on copies of your objects, or "threads" of the
            trainer, on the objects themselves. None: processes on Linux and threads elsewhere,
            or one thread for code that those would get wrong, such as a cursor. Or a
            `dask.distributed.Client`, for an indexed source: processes on its workers.
        capacity: Batches that may be ready or being built, not counting those handed out.
        max_bytes: The memory that those batches may take. One batch above it is an error.
        max_age: Streams only: drop and count batches older than this many seconds.
        timeout: Seconds to wait for one batch. None: warn, and keep waiting.
        on_error: "raise", or "skip" to leave out a sample that fails, warn and count it.
        name: Names the TensorBoard run. None: "train" or "validation".

    Raises:
        ProducerError: While it is read, if the source or a transform fails.
        FeedTimeout: While it is read, if a batch takes longer than `timeout`.
    """

    def __init__(
        self,
        source: Any,
        batch_size: int | None = None,
        *,
        transform: Callable[..., Any] | None = None,
        batch_transform: Callable[..., Any] | None = None,
        collate: Callable[..., Any] | None = None,
        shuffle: bool | None = None,
        shuffle_buffer: int | None = None,
        sampler: AnySampler | None = None,
        seed: int | None = None,
        drop_remainder: bool = False,
        pad_value: Any = None,
        pad_to_multiple: int = 1,
        workers: int | Literal["auto"] = "auto",
        executor: ExecutorArgument = None,
        capacity: int | Literal["auto"] = "auto",
        max_bytes: int | Literal["auto"] = "auto",
        max_age: float | None = None,
        timeout: float | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        name: str | None = None,
    ) -> None:
        arguments = {key: value for key, value in locals().items() if key in _CHECKS}
        if isinstance(source, SharedQueueDataset):
            raise BadType("The source is a SharedQueueDataset already. Use it as it is.")
        settings, fallback = Settings(**_checked(arguments)), Seed(_meet_keras(), _meet_keras)
        self._adopt(Pipeline(as_source(source), settings, fallback))

    def __len__(self) -> int:
        """Counts the batches of the coming pass. A stream of unknown length raises `TypeError`."""
        pipeline = self._pipeline
        reading = Reading(bool(pipeline.settings.shuffle))
        length = pipeline.length(reading, pipeline.progress.start(reading).pass_)
        settings = pipeline.settings
        if (
            length is None
            and pipeline.traits.has_order
            and pipeline.samples
            and not settings.max_age
        ):
            # As a DataLoader's is, this is nominal: each producer may end with a short batch.
            rows = settings.batch_size or settings.shard.count
            length = settings.batches_in(pipeline.samples, rows, every_sample=False)
        if length is None:
            raise BadType("This dataset has no len(): its source is a stream of unknown length.")
        return length

    def __repr__(self) -> str:
        """Shows its length, fields and shapes.

        It runs none of your code, so it may need a `peek()`.
        """
        if "_pipeline" not in vars(self):  # Its arguments were refused.
            return super().__repr__()
        return f"<{type(self).__name__}: {preview.describe(self._pipeline)}>"

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        """Yields one pass of NumPy batches, each valid for as long as it is referenced."""
        return self._values(Reading(bool(self._pipeline.settings.shuffle)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise BadType(
            "A SharedQueueDataset cannot be pickled or copied, since it owns processes. Make a "
            "new one, and carry the position over with get_state() and set_state()."
        )

    def __setattr__(self, name: str, value: object) -> None:
        if name in _CHECKS and type(self) is SharedQueueDataset:  # A subclass may have its own.
            raise BadValue(
                f"A dataset's arguments are fixed, so assigning to `{name}` would do nothing. "
                f"Use `dataset = dataset.replace({name}=...)`."
            )
        super().__setattr__(name, value)

    @property
    def indices(self) -> "NDArray[np.int64]":
        """The source's index of each of this dataset's samples.

        ```python
        train, held = dataset.split(0.9)
        accuracy = (model.predict(held).argmax(axis=1) == labels[held.indices]).mean()
        ```

        Balancing, buckets, a sampler and a shard change how a pass goes through these samples, and
        leave the indices as they are.
        """
        return parts.indices_of(self._pipeline)

    def peek(self) -> Any:
        """Returns the first batch of the first pass, with no effect on training.

        A producer of its own builds it. The batch of a `SharedQueue` is kept for the next step.
        """
        return preview.peek(self._pipeline).value()

    def stats(self) -> Stats:
        """Returns the figures that the callbacks log, over this dataset's whole life."""
        return stats_of(self._pipeline.totals, self._pipeline.producer_totals())

    def get_state(self) -> dict[str, Any]:
        """Returns the position after the last batch that was trained on or yielded, for JSON."""
        return self._pipeline.get_state()

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Makes the next `fit` or iteration go on from a position.

        Args:
            state: What `get_state` gave. One from a dataset with other batches is a `ValueError`.
        """
        set_state(self._pipeline, state)

    def replace(self, **arguments: Any) -> Self:
        """Returns a new dataset on the same samples, with other arguments and its own producers.

        ```python
        train, validation = sf.SharedQueueDataset(photos, 64).split(0.9)
        model.fit(train.replace(transform=augment), validation_data=validation)
        ```

        It keeps the split, balance, buckets and shard, and starts at the first pass. Assigning to
        `dataset.transform` and its like is an error.

        Args:
            **arguments: Any of `SharedQueueDataset`'s, except `source`.
        """
        if unknown := arguments.keys() - _CHECKS.keys():
            raise BadType(
                f"replace takes the arguments of SharedQueueDataset, except source. Received: "
                f"{min(unknown)}. For other samples, make a new dataset."
            )
        changes = _checked(arguments)
        if self._pipeline.settings.max_tokens and "batch_size" in changes:
            raise BadValue("max_tokens has taken the place of batch_size. Call `bucket` again.")
        if self._pipeline.placement and changes.get("seed", 0) is None:
            changes["seed"] = 0  # `sf.shard` does the same.
        return wrap(self._pipeline.derive(**changes), type(self))

    def subset(self, indices: "ArrayLike | slice") -> Self:
        """Returns a new dataset of these samples, in this order unless it is shuffled.

        ```python
        for train, held in KFold(5).split(x):
            model.fit(dataset.subset(train), validation_data=dataset.subset(held))
        ```

        Args:
            indices: Among this dataset's own samples, from 0. They may repeat. Or a slice, or a
                boolean for each sample.
        """
        return wrap(parts.subset(self._pipeline, indices), type(self))

    def split(
        self,
        fraction: float,
        *,
        stratify: "ArrayLike | None" = None,
        groups: "ArrayLike | None" = None,
    ) -> tuple[Self, Self]:
        """Returns two disjoint datasets: this fraction of the samples, and the rest.

        ```python
        train, validation = dataset.split(0.9, stratify=True)
        ```

        The samples are drawn by `seed` alone (0 if it is None), so that every run and every worker
        splits alike. With `shuffle=False` the first dataset has the first samples.

        Args:
            fraction: The first dataset's share of the samples.
            stratify: Classes, of which each side gets its share: a value for each sample, a
                column's name, or True for the label.
            groups: Groups, of which each stays on one side: a value for each sample, or a
                column's name. The share is then as near as the groups allow.
        """
        first, second = parts.split(self._pipeline, fraction, stratify, groups)
        return wrap(first, type(self)), wrap(second, type(self))

    def balance(
        self, by: "ArrayLike" = True, *, weights: Mapping[Any, float] | None = None
    ) -> Self:
        """Returns a new dataset whose passes, of the same length, hold the classes equally.

        ```python
        train, validation = dataset.split(0.9, stratify=True)
        model.fit(train.balance(), validation_data=validation)
        ```

        No sample comes again before the rest of its class has come, and each time it gets new
        random draws. `predict` still gives every sample once.

        Args:
            by: The classes: True for the label, a column's name, or a value for each sample of
                this dataset or of its source.
            weights: The proportions of the classes, as a dict that names each. 0 leaves one out.
        """
        return wrap(arrangements.balance(self._pipeline, by, weights), type(self))

    def bucket(
        self, by: "ArrayLike | Callable[[Any], float]", *, max_tokens: int | None = None
    ) -> Self:
        """Returns a new dataset whose batches hold samples of about one length, to pad less.

        ```python
        texts = sf.SharedQueueDataset({"tokens": tokens, "label": labels}, 32, pad_value=0)
        model.fit(texts.bucket("tokens", max_tokens=8192))
        ```

        `predict` still gives the samples in the source's order.

        Args:
            by: The lengths: the name of a column of sequences or of numbers, a function of a
                sample as the source gives it, or a number for each sample of this dataset or of its
                source.
            max_tokens: It takes the place of `batch_size`. A batch's rows times its padded length
                are at most this, so short samples come in larger batches.
        """
        return wrap(arrangements.bucket(self._pipeline, by, max_tokens), type(self))

    def as_tf_dataset(self) -> Any:
        """Returns these batches as a `tf.data.Dataset`, for `layer.adapt` and the like.

        Sizes on which the first 16 batches agree are taken as fixed. Reading it moves this
        dataset's position only if `shuffle=True`, for a new order each time.
        """
        pipeline, settings = self._pipeline, self._pipeline.settings
        reading = Reading.for_export(bool(settings.shuffle))
        exact = (
            settings.on_error == "raise"
            and settings.sampler is None
            and not settings.max_tokens
            and not pipeline.traits.has_hooks
        )
        return to_tf_dataset(
            lambda: self._batches(reading),
            pipeline.examples(reading.shuffle, _SHAPE_EXAMPLES),
            pipeline.length(reading, 0) if exact else None,
            padded=settings.pad_value is not None or settings.collate is not None,
        )

    def close(self) -> None:
        """Stops the producers for good, and frees the queue. Batches that you hold stay valid."""
        self._pipeline.close()

    def _adopt(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        weakref.finalize(self, pipeline.close)

    def _values(self, reading: Reading) -> Iterator[Any]:
        with contextlib.closing(self._batches(reading)) as batches:
            yield from map(Batch.value, batches)

    def _batches(self, reading: Reading) -> Generator[Batch, None, None]:
        """This is a method, so that the dataset lives for as long as it is being read."""
        yield from self._pipeline.iterate(reading)


@pipeline_of.register
def _(dataset: SharedQueueDataset) -> Pipeline:
    return dataset._pipeline


def wrap(pipeline: Pipeline, kind: type[Dataset]) -> Dataset:
    """Returns a dataset that owns a derived pipeline."""
    dataset = object.__new__(kind)
    dataset._adopt(pipeline)
    return dataset


def _checked(arguments: Mapping[str, Any]) -> dict[str, Any]:
    pairs = ((name, value, _CHECKS[name]) for name, value in arguments.items())
    return {name: check(name, value) if check else value for name, value, check in pairs}


def _meet_keras() -> int | None:
    """Teach Keras to take our datasets, now or when it is imported, and ask for its seed."""
    return None if process.is_child else attach()
