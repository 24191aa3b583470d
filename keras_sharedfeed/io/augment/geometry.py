"""The layers that move pixels. After `scene` and `rng`, parameters are as in a layer's config."""

import math
from typing import TypeAlias

from numpy.random import Generator

from keras_sharedfeed.io.augment.scene import Fill, Matrix, Scene, Size

Factor: TypeAlias = float | tuple[float, float]


def uniform(rng: Generator, factor: Factor) -> float:
    """Draws from between two bounds. One number is a bound in both directions."""
    low, high = factor if isinstance(factor, tuple) else (-factor, factor)
    return low + (high - low) * rng.random()


def random_sign(rng: Generator) -> int:
    return -1 if rng.random() > 0.5 else 1


def flip(scene: Scene, rng: Generator, mode: str) -> None:
    """As in Keras, one draw decides for both axes."""
    if rng.random() <= 0.5:
        (height, width), x, y = scene.size, "horizontal" in mode, "vertical" in mode
        scene.move((1 - 2 * x, 0, x * width, 0, 1 - 2 * y, y * height), scene.size)


def rotation(
    scene: Scene,
    rng: Generator,
    factor: Factor,
    interpolation: str,
    fill_mode: str,
    fill_value: float,
) -> None:
    angle = uniform(rng, factor) * math.tau
    cos, sin = math.cos(angle), math.sin(angle)
    matrix = _around(cos, -sin, sin, cos, scene.size)
    scene.move(matrix, scene.size, interpolation, Fill(fill_mode, fill_value))


def zoom(
    scene: Scene,
    rng: Generator,
    height_factor: Factor,
    width_factor: Factor | None,
    interpolation: str,
    fill_mode: str,
    fill_value: float,
) -> None:
    y = 1 + uniform(rng, height_factor)
    x = y if width_factor is None else 1 + uniform(rng, width_factor)
    matrix = _around(x, 0, 0, y, scene.size)
    scene.move(matrix, scene.size, interpolation, Fill(fill_mode, fill_value))


def translation(
    scene: Scene,
    rng: Generator,
    height_factor: Factor,
    width_factor: Factor,
    interpolation: str,
    fill_mode: str,
    fill_value: float,
) -> None:
    height, width = scene.size
    y, x = uniform(rng, height_factor) * height, uniform(rng, width_factor) * width
    scene.move((1, 0, -x, 0, 1, -y), scene.size, interpolation, Fill(fill_mode, fill_value))


def shear(
    scene: Scene,
    rng: Generator,
    x_factor: Factor,
    y_factor: Factor,
    interpolation: str,
    fill_mode: str,
    fill_value: float,
) -> None:
    """As in Keras, it is the first pixel that stays in place."""
    sign, y, x = random_sign(rng), uniform(rng, y_factor), uniform(rng, x_factor)
    matrix = _around(1, sign * x, sign * y, 1, (1, 1))
    scene.move(matrix, scene.size, interpolation, Fill(fill_mode, fill_value))


def random_crop(scene: Scene, rng: Generator, height: int, width: int) -> None:
    """As in Keras, nothing is drawn unless the image is larger than the crop on both sides."""
    (rows, columns), size = scene.size, (height, width)
    if rows > height and columns > width:
        top, left = rng.random() * (rows - height + 1), rng.random() * (columns - width + 1)
        return _crop(scene, int(top), int(left), size)
    top, left, _ = _largest_middle(scene.size, size)
    _crop(scene, top, left, (min(height, rows - top), min(width, columns - left)))
    return _resize(scene, size, "bilinear")


def center_crop(scene: Scene, rng: Generator, height: int, width: int) -> None:
    rows, columns = scene.size
    if rows >= height and columns >= width:
        _crop(scene, (rows - height) // 2, (columns - width) // 2, (height, width))
    else:
        resizing(scene, rng, height, width, "bilinear", True, False, 0)


def resizing(
    scene: Scene,
    rng: Generator,
    height: int,
    width: int,
    interpolation: str,
    crop_to_aspect_ratio: bool,
    pad_to_aspect_ratio: bool,
    fill_value: float,
) -> None:
    rows, columns = scene.size
    if crop_to_aspect_ratio:
        _crop(scene, *_largest_middle(scene.size, (height, width)))
    elif pad_to_aspect_ratio:
        y = max(0, columns * height // width - rows) // 2
        x = max(0, rows * width // height - columns) // 2
        scene.resample()  # The padding is a copy of whole pixels, around the image as it is now.
        padded = rows + 2 * y, columns + 2 * x
        scene.move((1, 0, -x, 0, 1, -y), padded, "nearest", Fill("constant", fill_value))
        scene.resample()
    _resize(scene, (height, width), interpolation)


def _around(a: float, b: float, c: float, d: float, size: Size) -> Matrix:
    """Returns the linear map that keeps the centre of an image of that size in its place."""
    y, x = size[0] / 2, size[1] / 2
    return a, b, x - a * x - b * y, c, d, y - c * x - d * y


def _crop(scene: Scene, top: int, left: int, size: Size) -> None:
    scene.move((1, 0, left, 0, 1, top), size)


def _resize(scene: Scene, size: Size, interpolation: str) -> None:
    if size != scene.size:
        y, x = scene.size[0] / size[0], scene.size[1] / size[1]
        scene.move((x, 0, 0, 0, y, 0), size, interpolation)
        if interpolation == "area":  # No warp can take averages.
            scene.resample()


def _largest_middle(size: Size, proportions: Size) -> tuple[int, int, Size]:
    """Returns the top, the left and the size of the largest middle part with these proportions."""
    (rows, columns), (height, width) = size, proportions
    part = (
        max(1, min(rows, columns * height // width)),
        max(1, min(columns, rows * width // height)),
    )
    return (rows - part[0]) // 2, (columns - part[1]) // 2, part
