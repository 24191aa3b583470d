"""Converts Keras's bounding boxes to and from left, top, right and bottom in pixels."""

import re

import numpy as np

from keras_sharedfeed.batches.batch import Array
from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.io.augment.scene import Size

_FORMAT = re.compile(r"(rel_)?(xyxy|yxyx|xywh|center_xywh|center_yxhw)")


class BoxFormat:
    """One of Keras's values for `bounding_box_format`."""

    def __init__(self, names: set[str]) -> None:
        """`names` are those that the layers give."""
        if len(names) != 1 or not _FORMAT.fullmatch(name := str(*names).lower()):
            raise BadValue(
                "To move boxes, the layers must name one format of Keras's, but they name "
                f'{sorted(names) or "none"}. Pass bounding_box_format="xyxy", or another, to one.'
            )
        self._order = [1, 0, 3, 2] if "yxyx" in name or "yxhw" in name else [0, 1, 2, 3]
        self._is_relative, self._has_size = name.startswith("rel_"), "w" in name
        self._centre = 0.5 * ("center" in name)

    def corners(self, given: Array, size: Size) -> Array:
        if given.shape[1:] != (4,) and given.shape != (0,):
            raise BadValue(f"Boxes must have the shape (n, 4), but have {given.shape}.")
        boxes: Array = given.astype(float).reshape(-1, 4)[:, self._order] * self._unit(size)
        if self._has_size:
            boxes[:, :2] -= self._centre * boxes[:, 2:]
            boxes[:, 2:] += boxes[:, :2]
        return boxes

    def moved(self, given: Array, labels: Array, corners: Array, size: Size) -> tuple[Array, Array]:
        """As in Keras, a box that has left the image gets the label -1. Padding stays as it is."""
        starts, sides = corners[:, :2], corners[:, 2:] - corners[:, :2]
        boxes = np.hstack([starts + self._centre * sides, sides]) if self._has_size else corners
        boxes = (boxes / self._unit(size))[:, self._order].astype(np.float32)
        labels = labels.astype(np.promote_types(labels.dtype, np.int8))
        is_padding = (labels == -1).all(tuple(range(1, labels.ndim)))
        boxes[is_padding] = given.reshape(-1, 4)[is_padding]
        labels[(sides <= 0).any(1)] = -1
        return boxes, labels

    def _unit(self, size: Size) -> tuple[int, ...]:
        return size[::-1] * 2 if self._is_relative else (1,)
