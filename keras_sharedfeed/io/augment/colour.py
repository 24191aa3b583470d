"""The layers that change pixels where they are. Their parameters are as in a layer's config.

Each is one matrix or one table. Neighbours are not merged: Keras clips between them, and a table
for each channel takes as long as eight matrices.
"""

import math
from collections.abc import Callable
from typing import TypeAlias

import cv2
import numpy as np
from numpy.random import Generator

from keras_sharedfeed.batches.batch import Array
from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.io.augment.geometry import Factor, random_sign, uniform
from keras_sharedfeed.io.augment.scene import Scene, by_channels

Range: TypeAlias = tuple[float, float]

_LUMA = np.array([[0.2989, 0.587, 0.114]] * 3)
_SMOOTHING = np.array([[1, 1, 1], [1, -8, 1], [1, 1, 1]]) / 13  # This is what it adds to a pixel.
_LEVELS = np.arange(256, dtype=np.float32)
_EPSILON = 1e-7


def brightness(scene: Scene, rng: Generator, factor: Factor, value_range: Range) -> None:
    offset = uniform(rng, factor) * (value_range[1] - value_range[0])
    _each_channel(scene, value_range, lambda part: _linear(part, 1, offset))


def contrast(scene: Scene, rng: Generator, factor: Range, value_range: Range) -> None:
    gain = uniform(rng, (1 - factor[0], 1 + factor[1]))

    def adjusted(part: Array) -> Array:
        return _linear(part, gain, np.multiply(cv2.mean(part)[: part.shape[2]], 1 - gain))

    _each_channel(scene, value_range, adjusted)


def saturation(scene: Scene, rng: Generator, factor: Factor, value_range: Range) -> None:
    drawn, image, (low, high) = uniform(rng, factor), _rgb(scene), value_range
    gain = max(0.0, drawn / (1 - drawn + _EPSILON))
    if image.dtype == np.uint8:  # Each channel moves away from the pixel's brightest.
        red, green, blue = cv2.split(image)
        brightest, gain = cv2.merge([cv2.max(cv2.max(red, green), blue)] * 3), min(gain, 255)
        scene.image = cv2.addWeighted(image, gain, brightest, 1 - gain, 0)
    else:
        hsv = cv2.cvtColor(image - np.float32(low), cv2.COLOR_RGB2HSV)
        hsv[..., 1] = np.minimum(hsv[..., 1] * gain, high)
        scene.image = cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB) + np.float32(low)


def hue(scene: Scene, rng: Generator, factor: Factor, value_range: Range) -> None:
    turn, image, (low, high) = random_sign(rng) * uniform(rng, factor) / 2, _rgb(scene), value_range
    if image.dtype == np.uint8:  # OpenCV then counts a circle as 180.
        hues, *rest = cv2.split(cv2.cvtColor(image, cv2.COLOR_RGB2HSV))
        table = ((_LEVELS + round(180 * turn)) % 180).astype(np.uint8)
        scene.image = cv2.cvtColor(cv2.merge([cv2.LUT(hues, table), *rest]), cv2.COLOR_HSV2RGB)
    else:
        hsv = cv2.cvtColor(image - np.float32(low), cv2.COLOR_RGB2HSV)
        hsv[..., 0] = (hsv[..., 0] + 360 * turn) % 360
        scene.image = (cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB) + np.float32(low)).clip(low, high)


def grayscale(scene: Scene, rng: Generator, factor: float) -> None:
    if scene.image.shape[2] != 1:
        image = _rgb(scene)
        scene.image = cv2.transform(image, _LUMA) if rng.random() < factor else image


def erasing(
    scene: Scene,
    rng: Generator,
    factor: Range,
    scale: Range,
    fill_value: float | tuple[float, ...] | None,
    value_range: Range,
) -> None:
    spans = []
    for length in scene.size:
        side = math.sqrt(uniform(rng, scale)) * length
        start = rng.random() * (length - side)
        spans.append(slice(math.ceil(start), math.ceil(start + side)))
    if uniform(rng, factor) > rng.random():
        scene.image = image = scene.resample().copy()
        patch = image[*spans]
        fill: object = fill_value
        if fill is None:
            fill = rng.standard_normal(patch.shape, np.float32) * value_range[1]
        values = np.asarray(fill).clip(*value_range)
        patch[...] = values.round() if image.dtype == np.uint8 else values


# The rest are the further choices of RandAugment.


def color_degeneration(scene: Scene, rng: Generator, factor: Factor, value_range: Range) -> None:
    share = uniform(rng, factor)
    if scene.image.shape[2] != 1:
        scene.image = cv2.transform(_rgb(scene), share * _LUMA + (1 - share) * np.eye(3))
    _each_channel(scene, value_range, lambda part: part)


def sharpness(scene: Scene, rng: Generator, factor: Factor, value_range: Range) -> None:
    kernel = _SMOOTHING * (1 - 2 * uniform(rng, factor))
    kernel[1, 1] += 1
    border = cv2.BORDER_CONSTANT
    _each_channel(
        scene, value_range, lambda part: cv2.filter2D(part, -1, kernel, borderType=border)
    )


def posterization(
    scene: Scene, rng: Generator, factor: tuple[int, int], value_range: Range
) -> None:
    step = 1 << 8 - int(uniform(rng, factor))
    _apply_curve(scene, value_range, lambda levels: np.floor(levels / step) * step)


def solarization(
    scene: Scene,
    rng: Generator,
    addition_factor: Range,
    threshold_factor: Range,
    value_range: Range,
) -> None:
    addition, threshold = (
        uniform(rng, (low, 255 * high)) for low, high in (addition_factor, threshold_factor)
    )

    def curve(levels: Array) -> Array:
        raised = (levels + addition).clip(0, 255)
        return np.where(raised < threshold, raised, 255 - raised)

    _apply_curve(scene, value_range, curve)


def auto_contrast(scene: Scene, rng: Generator, value_range: Range) -> None:
    low, high = value_range

    def stretched(part: Array) -> Array:
        bounds = [cv2.minMaxLoc(channel)[:2] for channel in cv2.split(part)]
        least, most = np.transpose([one if one[0] < one[1] else value_range for one in bounds])
        return _linear(part, gain := (high - low) / (most - least), low - least * gain)

    _each_channel(scene, value_range, stretched)


def equalization(scene: Scene, rng: Generator, value_range: Range) -> None:
    def equalized(levels: Array) -> Array:
        channels = cv2.split(levels.clip(0, 255).astype(np.uint8, copy=False))
        return cv2.merge([*map(cv2.equalizeHist, channels)])

    _each_channel(scene, value_range, lambda part: _in_levels(part, value_range, equalized))


def _rgb(scene: Scene) -> Array:
    if scene.image.shape[2] != 3:
        raise BadValue(
            f"Layers that work on hue, saturation or grey need 3 channels, but the image has "
            f"{scene.image.shape[2]}. Drop those layers, or read the images as RGB."
        )
    return scene.resample()


def _each_channel(scene: Scene, value_range: Range, function: Callable[[Array], Array]) -> None:
    """OpenCV itself keeps `uint8` within its range."""
    image = by_channels(function, scene.resample())
    scene.image = image if image.dtype == np.uint8 else image.clip(*value_range)


def _linear(part: Array, gain: float | Array, offset: float | Array) -> Array:
    matrix = np.eye(channels := part.shape[2], channels + 1) * np.reshape(gain, (-1, 1))
    matrix[:, -1] = offset
    return cv2.transform(part, matrix)


def _apply_curve(scene: Scene, value_range: Range, curve: Callable[[Array], Array]) -> None:
    image = scene.resample()
    if image.dtype == np.uint8:
        scene.image = by_channels(cv2.LUT, image, curve(_LEVELS).round().astype(np.uint8))
    else:
        scene.image = _in_levels(image, value_range, curve)


def _in_levels(image: Array, value_range: Range, function: Callable[[Array], Array]) -> Array:
    """Calls a function that works on values from 0 to 255."""
    if image.dtype == np.uint8:
        return function(image)
    low, level = np.float32(value_range[0]), np.float32((value_range[1] - value_range[0]) / 255)
    return function((image - low) / level).astype(np.float32) * level + low
