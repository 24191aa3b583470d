"""Shows some samples of a batch in TensorBoard: its images, their masks, and its text."""

import io
from collections.abc import Iterator

import numpy as np
from PIL import Image

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.batch import Array, as_array
from keras_sharedfeed.callbacks.diagnosis.report import code, table
from keras_sharedfeed.callbacks.runs import EventWriter, folder_name

_CHANNELS = 1, 3, 4
_LEAST_SIDE, _SHOWN_SIDE = 8, 512  # A larger image is shown with only some of its pixels.
_MOST_VALUES = 8  # The table shows a sample's field if it has no more numbers than this.
_DARKEST = 16  # An image of bytes has a brighter pixel than this, and a scaled one has none.
_LONGEST_TEXT = 1000
# These are the colours of a mask's classes. Class 0 has none.
_COLOURS = np.random.default_rng(5).integers(40, 256, (256, 3)) * (np.arange(256) > 0)[:, None]


def write_samples(run: EventWriter, step: int, batch: object, count: int) -> None:
    """Writes a table of the first samples, and a picture of each that has an image."""
    tree, leaves = trees.flatten(trees.with_lists(batch))
    named = zip(map(_name, trees.paths(tree)), leaves, strict=True)
    arrays = {name: as_array(_first_rows(leaf, count)) for name, leaf in named}
    fields = {name: array for name, array in arrays.items() if array is not None and array.size}
    images = {name: one for name, array in fields.items() if (one := _image(array)) is not None}
    pictured: set[str] = set()
    for name, image in images.items():
        if name not in pictured:
            others = {key: one for key, one in fields.items() if key not in {name, *pictured}}
            masks = dict(_masks(others, image.shape[:3]))
            pictured |= {name, *masks}
            pictures = [_png(row, *more) for row, *more in zip(_bytes(image), *masks.values())]  # noqa: B905
            run.images(step, f"samples/{folder_name(name)}", pictures)
    heads = ["sample", *(f"{code(name)} {_about(array)}" for name, array in fields.items())]
    rows = range(max(map(len, fields.values()), default=0))
    cells = [[str(row), *(_cell(array, row) for array in fields.values())] for row in rows]
    run.text(step, "samples", table(heads, cells))


def _name(path: str) -> str:
    """Calls the first two parts of a batch what Keras does."""
    return {"": "x", "[0]": "x", "[1]": "y"}.get(path[:3], path[:3]) + path[3:]


def _first_rows(leaf: object, count: int) -> object:
    """A sparse tensor cannot be sliced, and is left out."""
    try:
        return leaf[:count]  # type: ignore[index]
    except (TypeError, IndexError, ValueError, NotImplementedError, RuntimeError):
        return None


def _image(array: Array) -> Array | None:
    """Returns a batch of images with its channels last, or None if the shape is no image's."""
    if array.dtype.kind not in "uifbV" or array.ndim not in (3, 4):
        return None
    if array.ndim == 3:
        array = array[..., None]
    elif array.shape[3] not in _CHANNELS:
        array = np.moveaxis(array, 1, 3)
    is_image = array.shape[3] in _CHANNELS and min(array.shape[1:3]) >= _LEAST_SIDE
    return array if is_image else None


def _masks(fields: dict[str, Array], shape: tuple[int, ...]) -> Iterator[tuple[str, Array]]:
    """Yields the fields that give each pixel a class: as a whole number, or one-hot."""
    for name, array in fields.items():
        if array.dtype.kind not in "uifb" or not np.array_equal(array, np.round(array * 1.0)):
            continue
        layouts = [array[..., None]] if array.ndim == 3 else []
        layouts += [array, np.moveaxis(array, 1, 3)] if array.ndim == 4 else []
        for mask in [one for one in layouts if one.shape[:3] == shape][:1]:
            if mask.shape[3] == 1:
                yield name, mask[..., 0].astype(int)
            elif (mask.sum(3) <= 1).all():
                yield name, mask.argmax(3)


def _bytes(images: Array) -> Array:
    """Values from 0 to 1 or to 255 keep their brightness, and all others are stretched."""
    values = np.nan_to_num(images[..., :3].astype("float32"), posinf=0, neginf=0)
    low, high = min(0, values.min()), max(1, values.max())
    high = 255 if _DARKEST < high < 255 else high
    grey = np.round((values - low) * (255 / (high - low)))
    return np.broadcast_to(grey, (*grey.shape[:3], 3)).astype("uint8")


def _png(image: Array, *masks: Array) -> bytes:
    """Returns the image, and beside it a copy with each mask laid over it."""
    panels = [image]
    for mask in masks:
        panels.append(np.where(mask[..., None] != 0, (image + _COLOURS[mask % 256]) // 2, image))
    stride = -(-max(image.shape[:2]) // _SHOWN_SIDE)
    picture = np.hstack(panels)[::stride, ::stride].astype("uint8")
    Image.fromarray(picture).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _about(array: Array) -> str:
    return "text" if array.dtype.hasobject else f"{array.dtype} {array.shape[1:] or ''}"


def _cell(array: Array, row: int) -> str:
    values = np.ravel(array[row : row + 1])
    if array.dtype.hasobject:
        texts = (v.decode(errors="replace") if isinstance(v, bytes) else v for v in values[:200])
        return code(" ".join(texts), _LONGEST_TEXT)
    numbers = values.real.astype("float64")
    if len(numbers) <= _MOST_VALUES:
        return ", ".join(
            f"{number:.8g}" if number == int(np.nan_to_num(number)) else f"{number:.4g}"
            for number in numbers
        )
    return f"from {numbers.min():.4g} to {numbers.max():.4g}"
