"""The labels of image files and the names of their classes, numbered as Keras numbers them."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from keras_sharedfeed.batches.batch import Array
from keras_sharedfeed.errors import BadType, BadValue
from keras_sharedfeed.sources.images.listing import ClassFiles

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


class Labels(NamedTuple):
    values: Array
    names: list[str] | None
    are_places: bool = False  # Each value is the place of its class among `names`.


def checked_names(class_names: Iterable[str]) -> list[str]:
    is_list = isinstance(class_names, Iterable) and not isinstance(class_names, str | set)
    names = list(class_names) if is_list else []
    if not names or not all(isinstance(n, str) for n in names) or len(set(names)) < len(names):
        raise BadValue(
            "class_names must be a list of names, each once, in the order of their labels. "
            f"Received: class_names={class_names!r:.200}."
        )
    return [*map(str, names)]


def inferred_labels(groups: Sequence[ClassFiles], names: list[str] | None) -> Labels:
    """An empty folder keeps its number, so that the parts of a data set agree on the others."""
    names = names or sorted({group.class_name for group in groups})
    numbers = _numbers([group.class_name for group in groups], names)
    return Labels(
        np.repeat(numbers, [len(group.files) for group in groups]), names, are_places=True
    )


def given_labels(labels: "ArrayLike", count: int, names: list[str] | None) -> Labels:
    """Text is numbered by its place in `names`, or else in sorted order."""
    try:
        values = np.asarray(labels, object if isinstance(labels, list | tuple) else None)
    except ValueError:
        values = np.array(None)
    if not values.ndim or len(values) != count:
        found = f"{len(values):,} labels" if values.ndim else f"labels={labels!r:.80}"
        raise BadValue(
            f'labels must be "inferred", None, or a label for each of the {count:,} files, in the '
            f"order of their paths. Received: {found}."
        )
    if values.dtype.kind in "OUT":
        listed = values.tolist()
        if all(isinstance(value, str) for value in listed):
            names = names or sorted(set(map(str, listed)))
            return Labels(_numbers(listed, names), names, are_places=True)
        values = _as_numbers(listed)
    if values.dtype.kind not in "iu" or values.ndim > 1:
        return Labels(
            values.astype(np.float32 if values.dtype.kind == "f" else values.dtype), names
        )
    fits = np.array_equal(narrow := values.astype(np.int32), values)
    return Labels(
        narrow if fits else values.copy(), names or [*map(str, np.unique(values).tolist())]
    )


def _as_numbers(labels: list[object]) -> Array:
    with contextlib.suppress(ValueError):
        if (values := np.array(labels)).dtype.kind in "fiub":
            return values
    odd = next((one for one in labels if type(one) is not type(labels[0])), labels[0])
    raise BadType(
        f"labels must be all names, or all numbers of one shape, but one is {odd!r:.80}. Fill it "
        "in, or leave its file out."
    )


def _numbers(classes: Sequence[str], names: list[str]) -> Array:
    number = {name: place for place, name in enumerate(names)}
    if unknown := [name for name in classes if name not in number]:
        raise BadValue(
            f"class_names must hold the class of each file that is listed, but lacks "
            f"{unknown[0]!r}. Add it, or leave those files out."
        )
    return np.array([number[name] for name in classes], np.int32)
