"""An image with its masks and boxes, which puts off resampling for as long as it can.

Each geometric layer adds an affine map from its output to its input. The maps are multiplied, and
the pixels move once, when a colour layer or the caller needs them. In these coordinates, the pixel
in column `i` reaches from `i` to `i + 1`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import cv2
import numpy as np

from keras_sharedfeed.batches.batch import Array

Size: TypeAlias = tuple[int, int]  # These are a height and a width.
# (a, b, x, c, d, y) takes the point (u, v) to (a u + b v + x, c u + d v + y).
Matrix: TypeAlias = tuple[float, float, float, float, float, float]

IDENTITY: Matrix = 1, 0, 0, 0, 1, 0
INTERPOLATIONS = {
    "nearest": cv2.INTER_NEAREST,
    "bilinear": cv2.INTER_LINEAR,
    "bicubic": cv2.INTER_CUBIC,
    "area": cv2.INTER_AREA,
}
_BORDERS = {
    "reflect": cv2.BORDER_REFLECT,
    "wrap": cv2.BORDER_WRAP,
    "constant": cv2.BORDER_CONSTANT,
    "nearest": cv2.BORDER_REPLICATE,
}
_FLIPS = {(True, False): 1, (False, True): 0, (True, True): -1}  # By whether x and y are reversed.
_MOST_CHANNELS = 4  # OpenCV takes so many at a time.
_ROUNDING = 1e-6
_REACH = 3  # Interpolation looks so many pixels further, at most.
_WORTH_PADDING = 6  # A padded image may be so many times the size of the result.
_PAST_THE_TIE = 1e-3  # Of two pixels that are as near, Keras takes the later.


class Fill(NamedTuple):
    """What lies outside an image."""

    mode: str
    value: float = 0.0


_EDGE = Fill("nearest")


class Scene:
    """One sample on its way through the layers. It never writes to an array that it was given.

    Attributes:
        image: It is `uint8` or `float32`, with an axis for channels.
        masks: Each has its pixels' bytes as channels, so that masks of any dtype move alike.
        boxes: Each has a row of left, top, right and bottom for a box.
        size: That of the image after the layers so far.
    """

    __slots__ = ("_fill", "_interpolation", "_matrix", "boxes", "image", "masks", "size")

    def __init__(self, image: Array, masks: list[Array], boxes: list[Array]) -> None:
        self.image, self.masks, self.boxes = image, masks, boxes
        self.size: Size = image.shape[:2]
        self._matrix, self._interpolation = IDENTITY, ""
        self._fill: Fill | None = None  # It is None while the view stays upright inside the image.

    def move(
        self, matrix: Matrix, size: Size, interpolation: str = "", fill: Fill | None = None
    ) -> None:
        """Adds a layer's map. One without a `fill` must keep the axes, and look only inside."""
        if interpolation and self._interpolation not in ("", interpolation):
            self.resample()
        if fill and self._fill not in (None, fill):
            self.resample()
        if fill and not self._fill and self._matrix is not IDENTITY:
            self._crop_to_view()  # What a crop has cut off must not come back in place of fill.
        (a, b, x, c, d, y), (e, f, u, g, h, v) = self._matrix, matrix
        upper = a * e + b * g, a * f + b * h, a * u + b * v + x
        self._matrix = *upper, c * e + d * g, c * f + d * h, c * u + d * v + y
        self.size, self._fill = size, fill or self._fill
        self._interpolation = interpolation or self._interpolation

    def resample(self) -> Array:
        """Moves the pixels and the boxes, if that is due, and returns the image."""
        if self._matrix is not IDENTITY:
            if is_plain := not self._interpolation or (not self._fill and self._is_on_pixels()):
                self._crop_to_view()
            move = self._resized if is_plain else self._warped
            self.image = move(self.image, self._interpolation, fill := self._fill or _EDGE)
            if self.masks or self.boxes:
                self.masks = [move(mask, "nearest", Fill(fill.mode)) for mask in self.masks]
                self.boxes = [_moved(boxes, self._matrix, self.size) for boxes in self.boxes]
            self._matrix, self._interpolation, self._fill = IDENTITY, "", None
        return self.image

    def _view(self) -> tuple[float, float, float, float]:
        """Returns the left, right, top and bottom of the part of the image that is in view."""
        (a, _, x, _, d, y), (height, width) = self._matrix, self.size
        u, v = x + a * width, y + d * height
        return (*((x, u) if a > 0 else (u, x)), *((y, v) if d > 0 else (v, y)))

    def _is_on_pixels(self) -> bool:
        return all(abs(edge - round(edge)) < _ROUNDING for edge in self._view())

    def _crop_to_view(self) -> None:
        (left, right, top, bottom), (a, b, x, c, d, y) = self._view(), self._matrix
        rows = slice(top := int(top + _ROUNDING), math.ceil(bottom - _ROUNDING))
        columns = slice(left := int(left + _ROUNDING), math.ceil(right - _ROUNDING))
        self.image, self._matrix = self.image[rows, columns], (a, b, x - left, c, d, y - top)
        if self.masks or self.boxes:
            shift, size = (1, 0, left, 0, 1, top), self.image.shape[:2]
            self.masks = [mask[rows, columns] for mask in self.masks]
            self.boxes = [_moved(boxes, shift, size) for boxes in self.boxes]

    def _resized(self, pixels: Array, interpolation: str, fill: Fill) -> Array:
        if pixels.shape[:2] != self.size:
            if interpolation == "nearest":  # `resize` would pick other pixels than Keras.
                return self._warped(pixels, interpolation, fill)
            flag = INTERPOLATIONS[interpolation]
            pixels = by_channels(cv2.resize, pixels, self.size[::-1], None, 0, 0, flag)
        flip = _FLIPS.get((self._matrix[0] < 0, self._matrix[4] < 0))
        return pixels if flip is None else by_channels(cv2.flip, pixels, flip)

    def _warped(self, pixels: Array, interpolation: str, fill: Fill) -> Array:
        (a, b, x, c, d, y), (height, width) = self._matrix, self.size
        border, value = _BORDERS[fill.mode], (fill.value,) * _MOST_CHANNELS
        # Filling a margin first saves time: a warp is slow at edges, and on cold memory.
        top, bottom = _margins(y, c * width, d * height, pixels.shape[0])
        left, right = _margins(x, a * width, b * height, pixels.shape[1])
        area = (top + pixels.shape[0] + bottom) * (left + pixels.shape[1] + right)
        if area < _WORTH_PADDING * height * width:
            margins = top, bottom, left, right
            pixels = by_channels(cv2.copyMakeBorder, pixels, *margins, border, None, value)
            x, y = x + left, y + top
        back = 0.5 - _PAST_THE_TIE * (interpolation == "nearest")  # OpenCV counts from centres.
        matrix = np.array([[a, b, x + (a + b) / 2 - back], [c, d, y + (c + d) / 2 - back]])
        flags = INTERPOLATIONS[interpolation] | cv2.WARP_INVERSE_MAP
        return by_channels(
            cv2.warpAffine, pixels, matrix, (width, height), None, flags, border, value
        )


def by_channels(function: Callable[..., Array], pixels: Array, *arguments: object) -> Array:
    """Calls a function of OpenCV's, which treats each channel apart, on any number of channels."""
    if (count := pixels.shape[2]) > _MOST_CHANNELS:
        parts = np.split(pixels, range(_MOST_CHANNELS, count, _MOST_CHANNELS), 2)
        return np.dstack([function(part, *arguments) for part in parts])
    result = function(pixels, *arguments)
    return result if result.ndim == 3 else result[..., None]


def _margins(start: float, one: float, other: float, length: int) -> tuple[int, int]:
    """Returns how far a parallelogram with these sides reaches past both ends of one axis."""
    least, most = start + min(0, one) + min(0, other), start + max(0, one) + max(0, other)
    return max(0, int(_REACH - least)), max(0, int(_REACH + most - length))


def _moved(boxes: Array, matrix: Matrix, size: Size) -> Array:
    """Returns the boxes around the moved corners, cut off at the image's edges."""
    forward = cv2.invertAffineTransform(np.array(matrix, float).reshape(2, 3))
    corners = boxes[:, [[0, 1], [0, 3], [2, 1], [2, 3]]] @ forward[:, :2].T + forward[:, 2]
    moved: Array = np.hstack([corners.min(1), corners.max(1)]).clip(0, size[::-1] * 2)
    return moved
