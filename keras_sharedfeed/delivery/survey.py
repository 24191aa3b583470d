"""Asks one question of many samples, such as their length, and has producers answer it."""

import contextlib
import itertools
import pickle
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.batch import Array, on_heap
from keras_sharedfeed.batches.collate import as_objects
from keras_sharedfeed.batches.composite import Foreign
from keras_sharedfeed.delivery.pipeline import Pipeline
from keras_sharedfeed.errors import BadValue, ProducerError
from keras_sharedfeed.plan.order import Rows
from keras_sharedfeed.plan.reading import Reading
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.sources.mixed import Mixed
from keras_sharedfeed.sources.source import Indexed

_BLOCKS, _LARGEST_BLOCK = 64, 256
_QUIET_SECONDS = 2


class Question(NamedTuple):
    """What is to be found out about each sample.

    Attributes:
        method: The name of the call that needs to know, for messages.
        answer: It gets the field, and gives a plain value. A number must be its own answer.
        path: The field, as one of `trees.paths`. None stands for the whole sample.
        function: The user's, whose result takes the place of the field.
    """

    method: str
    answer: Callable[[Foreign], object]
    path: str | None = None
    function: Callable[[Foreign], object] | None = None


class Survey(Indexed):
    """Each of its samples holds the pickled answers for a block of another source's samples."""

    def __init__(self, source: Indexed, indices: Array, question: Question, skips: bool) -> None:
        """With `skips`, a sample that cannot be read gets None, since it will be left out."""
        self.source, self.indices, self.question, self.skips = source, indices, question, skips
        self._size = min(max(1, len(indices) // _BLOCKS), _LARGEST_BLOCK)

    def __len__(self) -> int:
        return -(-len(self.indices) // self._size)

    def given(self) -> object:
        return self.source.given(), self.question.function

    def user_code(self) -> object | None:
        code, function = self.source.user_code(), self.question.function
        return code if function is None else (code, function)

    def name(self, index: int) -> str:
        return f"the {self._size} samples from {self.source.name(self.indices[index * self._size])}"

    def sample(self, index: int) -> Array:
        indices = self.indices[index * self._size : (index + 1) * self._size]
        return np.frombuffer(pickle.dumps(self._answers(indices)), np.uint8)

    def _answers(self, indices: Array) -> Array:
        source, path = self.source, self.question.path
        source.preload(indices)
        with contextlib.suppress(Exception):  # Reading one by one will find the sample at fault.
            if path and (batch := source.gather(indices, on_heap)):
                column = batch.leaves[trees.paths(batch.tree).index(path)]
                if type(column) is np.ndarray and column.ndim == 1 and column.dtype.kind in "biuf":
                    return column
                return as_values([self.question.answer(column[row]) for row in range(batch.rows)])
        return as_values([*map(self._answer, indices.tolist())])

    def _answer(self, index: int) -> object:
        method, answer, path, function = self.question
        try:
            value = self.source.sample(index)
            if path is not None:
                tree, leaves = trees.flatten(value)
                value = dict(zip(trees.paths(tree), leaves, strict=True)).get(path)
            value = value if function is None else function(value)
        except Exception as error:
            if self.skips:
                return None
            raise failure(self.source, index, method, error) from error
        return answer_for(self.source, index, answer, value)


def failure(source: Indexed, index: int, method: str, error: Exception) -> ProducerError:
    remedy = "Mend it" if method == "pack" else f"Mend it, or pass {method} a value for each sample"
    return ProducerError(
        f"source failed on {source.name(index)}, which {method} has to read: "
        f"{type(error).__name__}: {error}\n{remedy}."
    )


def answer_for(
    source: Indexed, index: int, answer: Callable[[Foreign], object], value: object
) -> object:
    """Returns the answer, or raises its error with the sample's name in place of `{}`."""
    try:
        return answer(value)
    except BadValue as error:
        raise BadValue(str(error).replace("{}", source.name(index), 1)) from None


def conduct(surveys: Sequence[Survey], like: Settings) -> list[Array]:
    """Returns each survey's answers. They share producers, which run where `like` has its own."""
    from tqdm.auto import tqdm  # It is imported here, since producers import this module.

    parts = [one if one.skips else one.source.remembered(one) for one in surveys]
    source = Mixed(parts, None, repeat=False)
    # A list's items are at hand, and sending them to producers would take longer than looking.
    is_at_hand = all(type(o.source.given()) is list and not o.question.function for o in surveys)
    workers = 0 if is_at_hand else like.workers
    settings = Settings(seed=0, workers=workers, executor=like.executor, rows=Rows(len(source)))
    total, method = sum(len(one.indices) for one in surveys), surveys[0].question.method
    bar = tqdm(total=total, desc=f"Reading for {method}", unit=" samples", delay=_QUIET_SECONDS)
    blocks = []
    try:
        with bar, contextlib.closing(Pipeline(source, settings)) as pipeline:
            for batch in pipeline.iterate(Reading.for_evaluation(shuffle=False, steps=None)):
                blocks.append(pickle.loads(batch.leaves[0].tobytes()))
                bar.update(len(blocks[-1]))
    except ProducerError as error:
        if isinstance(cause := error.__cause__, ProducerError | BadValue):
            raise cause from cause.__cause__
        raise
    ends = np.cumsum([0, *map(len, surveys)]).tolist()
    return [joined(blocks[start:stop]) for start, stop in itertools.pairwise(ends)]


def as_values(values: list[object]) -> Array:
    """Returns an array with an entry for each value. All but plain numbers stay objects."""
    return np.array(values) if {*map(type, values)} in ({int}, {float}) else as_objects(values)


def joined(parts: Sequence[Array]) -> Array:
    """Lays values end to end. None is cast to fit another."""
    if len({(part.dtype.kind, part.shape[1:]) for part in parts}) == 1:
        return np.concatenate(parts)
    return as_objects([value for part in parts for value in part.tolist()])
