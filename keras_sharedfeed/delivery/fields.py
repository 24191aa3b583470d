"""Finds the label or the length of each of a dataset's samples, by the cheapest way there is."""

import contextlib
import numbers
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.batch import Array, as_array, packed, to_numpy
from keras_sharedfeed.batches.collate import as_objects
from keras_sharedfeed.batches.composite import Foreign, is_composite
from keras_sharedfeed.batches.tree import LABELS, Tree
from keras_sharedfeed.delivery.survey import (
    Question,
    Survey,
    answer_for,
    as_values,
    conduct,
    failure,
    joined,
)
from keras_sharedfeed.errors import BadType, BadValue
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.producers.contents import Contents
from keras_sharedfeed.sources import frames
from keras_sharedfeed.sources.mixed import Mixed
from keras_sharedfeed.sources.source import Indexed


class Found(NamedTuple):
    """The labels that producers have read, which the parts of that dataset need not read again."""

    name: str | bool
    contents: Contents  # These were the source's.
    indices: Array
    values: Array


class Fields:
    """Gives a value for each of some samples of a source.

    Attributes:
        indices: Those of the samples in the source.
        found: The labels that have last been read from the samples themselves.
    """

    def __init__(
        self,
        source: Indexed,
        indices: Array,
        settings: Settings,
        method: str,
        found: Found | None = None,
    ) -> None:
        """`method` names the call that needs the values."""
        self._source, self.indices, self._settings = source, indices, settings
        self._method, self._skips, self.found = method, settings.on_error == "skip", found

    def labels(self, argument: str, given: object) -> Array:
        """`given` is a value for each sample, a column's name, or True for the label."""
        if not (given is True or isinstance(given, str)):
            return self._given(argument, given)
        found, (wanted, places) = self.found, np.unique(self.indices, return_inverse=True)
        if found and (found.name, found.contents) == (given, self._contents()):
            values = found.values[np.searchsorted(found.indices, wanted)]
        else:
            values, was_read = self._read(wanted, Question(self._method, _key), argument, given)
            self.found = Found(given, self._contents(), wanted, values) if was_read else None
        labels: Array = values[places]
        return labels

    def lengths(self, argument: str, given: object) -> Array:
        """`given` is a length for each sample, a column's name, or a function of a sample."""
        question = Question(self._method, _length)
        if callable(given):
            return self.answers(question._replace(function=given))
        if isinstance(given, str):
            return self.answers(question, argument, given)
        return self._given(argument, given, ", a function of a sample")

    def answers(self, question: Question, argument: str = "", name: str | None = None) -> Array:
        """Asks about the column of that name, or else about the whole sample."""
        wanted, places = np.unique(self.indices, return_inverse=True)
        answers: Array = self._read(wanted, question, argument, name)[0][places]
        return answers

    def _contents(self) -> Contents:
        return Contents.of(self._source, large=True)

    def _given(self, argument: str, given: Foreign, other_way: str = "") -> Array:
        is_column = hasattr(given, "__len__") and getattr(given, "ndim", 1) != 0
        if isinstance(given, bytes | set | dict) or not is_column:
            raise BadType(
                f"{argument} must be a value for each sample{other_way}, or a column's name. "
                f"Received: {argument}={given!r:.80}."
            )
        values, own, whole = _as_values(given), len(self.indices), len(self._source)
        if len(values) not in (own, whole):
            raise BadValue(
                f"{argument} must have a value for each of this dataset's {own} samples"
                f"{f', or of the {whole} of its source' * (own != whole)}, but has {len(values)}. "
                "Pass those of its samples, in their order."
            )
        return values if len(values) == own else values[self.indices]

    def _read(
        self, wanted: Array, question: Question, argument: str, name: str | bool | None
    ) -> tuple[Array, bool]:
        """Returns the answers for these rising indices, and whether samples had to be read."""
        ways = [self._way(*part, question, argument, name) for part in _parts(self._source, wanted)]
        surveys = [way for way in ways if isinstance(way, Survey)]
        results = iter(conduct(surveys, self._settings) if surveys else ())
        parts = [next(results) if isinstance(way, Survey) else way for way in ways]
        return joined(parts), bool(surveys)

    def _way(
        self,
        source: Indexed,
        indices: Array,
        question: Question,
        argument: str,
        name: str | bool | None,
    ) -> Array | Survey:
        """Returns the answers if the source has them at hand, or else what will find them."""
        if name is None:
            return Survey(source, indices, question, self._skips)
        if question.answer is _key and (plain := source.untransformed()) is not source:
            with contextlib.suppress(BadValue):  # The source's function may make the field.
                return self._way(plain, indices, question, argument, name)
        column = source.column(path := self._path(source, indices, argument, name))
        if column is None:
            return Survey(source, indices, question._replace(path=path), self._skips)
        if isinstance(column, Indexed):
            return Survey(column, indices, question, self._skips)
        is_plain = (
            isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype.kind in "iuf"
        )
        if is_plain or question.answer is _key:
            values: Array = _as_values(column)[indices]
            return values
        answer = question.answer
        return as_values([answer_for(source, n, answer, column[n]) for n in indices.tolist()])

    def _path(self, source: Indexed, indices: Array, argument: str, name: str | bool) -> str:
        samples = (self._sample(source, int(index)) for index in indices)
        readable = (one for one in samples if one is not None)
        tree = source.tree() or trees.flatten(next(readable, None))[0]
        paths = trees.paths(tree)
        if name is True:
            found = _labels(tree)
        else:
            found = [path for path in paths if path.endswith(f"[{name!r}]")]
            found = found or (["[1]"] if name == source.label_name() else [])
        if len(found) != 1:
            what = "label" if name is True else f"column {name!r}"
            raise BadValue(
                f"{argument}={name!r} needs one {what}, but before any transform a sample is "
                f"{trees.sketch(tree):.400}. Name one of its fields, or pass a value for each "
                "sample."
            )
        return found[0]

    def _sample(self, source: Indexed, index: int) -> object:
        try:
            return source.sample(index)
        except Exception as error:
            if self._skips:
                return None
            raise failure(source, index, self._method, error) from error


def _parts(source: Indexed, indices: Array) -> list[tuple[Indexed, Array]]:
    """Each source of a mixture may have a quick way of its own."""
    if not isinstance(source, Mixed):
        return [(source, indices)]
    return [part for one, _, own in source.parts(indices) for part in _parts(one, own)]


def _length(value: Foreign) -> object:
    """A number is a length itself."""
    if isinstance(value, numbers.Real) or getattr(value, "ndim", None) == 0:
        return _key(value)
    if not hasattr(value, "__len__"):
        raise BadValue(f"A length must be a number, but that of {{}} is {value!r:.80}. Mend it.")
    return len(value)


def numbered(values: Array) -> tuple[Array, list[object]]:
    """Returns a number for each value, and what each stands for, in order of first appearance.

    A value may be a row, such as a one-hot label. All missing ones count as one.
    """
    if values.dtype == object or values.ndim > 1:
        known: dict[Hashable, int] = {}
        numbers = [known.setdefault(_key(value), len(known)) for value in values.tolist()]
        return np.array(numbers), list(known)
    distinct, first, places = np.unique(values, return_index=True, return_inverse=True)
    order = np.argsort(first)
    return np.argsort(order)[places], [*map(_key, distinct[order].tolist())]


def _key(value: object) -> Hashable:
    if isinstance(value, list | tuple):
        return tuple(map(_key, value))
    if isinstance(value, np.generic):
        return None if value != value else value.item()
    if hasattr(value, "shape") and (array := as_array(value)) is not None:
        return _key(array.tolist())
    if isinstance(value, float) and np.isnan(value):
        return None
    return value if isinstance(value, Hashable) else repr(value)


def _labels(tree: Tree) -> list[str]:
    if tree in (None, trees.LEAF):
        return []
    if tree[0] == "tuple":
        return [path for child in trees.children(tree)[1:2] for path in trees.paths(*child)]
    return [f"[{key!r}]" for key in LABELS if key in tree[2]][:1]


def _as_values(column: Any) -> Array:
    if frames.is_frame(column):
        parts = [_as_values(part).tolist() for part in frames.columns_of(column).values()]
        return as_objects(list(zip(*parts, strict=True)))
    if frames.is_series(column):
        return frames.values_of(column, "the column")
    if is_composite(column):
        return np.asarray(to_numpy(packed(column)))
    return np.asarray(column) if hasattr(column, "__array__") else as_objects(list(column))
