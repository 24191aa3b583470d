"""`augment`, and the transform that it returns: it finds a sample's image, masks and boxes."""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.batch import Array
from keras_sharedfeed.batches.composite import Foreign
from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.io.augment.boxes import BoxFormat
from keras_sharedfeed.io.augment.layers import Operation, operations
from keras_sharedfeed.io.augment.scene import Scene

_FIXED = {"Resizing", "CenterCrop"}  # These layers draw no random numbers.
_BYTE_RANGE = 0, 255
_UNUSED = np.random.default_rng(0)
_NUMBERS = {int, float, np.int32, np.int64, np.float32}
_IMAGE_PATHS = "", "[0]", "['images']", "[0]['images']"
_MUST_MOVE = "['segmentation_masks']", "['bounding_boxes']"  # Keras leaves other keys alone.


def augment(layers: Foreign) -> "Augment":
    """Returns a `transform` that does what these Keras image layers do in training, but faster.

    ```python
    augment = sf.augment([layers.RandomFlip("horizontal"), layers.RandomRotation(0.1)])
    model.fit(sf.SharedQueueDataset(photos, 64, transform=augment))
    ```

    It takes an image with its channels last, a tuple that begins with one, or Keras's dict with
    `"images"`. Masks and bounding boxes move with the image. `uint8` stays `uint8`, and any other
    image becomes `float32`. It draws from the dataset's `rng`, and not from the layers' seeds.

    Args:
        layers: A list, a `Pipeline` or a `Sequential` of `RandomFlip`, `RandomRotation`,
            `RandomZoom`, `RandomTranslation`, `RandomShear`, `RandomCrop`, `CenterCrop`,
            `Resizing`, `RandomBrightness`, `RandomContrast`, `RandomSaturation`, `RandomHue`,
            `RandomGrayscale`, `RandomColorJitter`, `RandomErasing` and `RandAugment`.
    """
    found = [*operations(layers)]
    return Fixed(found) if {one.name for one in found} <= _FIXED else Augment(found)


class Augment:
    """Runs the operations on a sample, or on each row of a batch."""

    sharedfeed_only_reads = True  # So it needs no copy of the sample.

    def __init__(self, found: Sequence[Operation]) -> None:
        self._operations, self._moves = found, any(one.moves for one in found)
        self._box_formats = {one.box_format for one in found if one.box_format}
        others = (one for one in found if one.value_range not in (None, _BYTE_RANGE))
        self._not_for_bytes = next(others, None)

    def __repr__(self) -> str:
        return f"sf.augment([{', '.join(one.name for one in self._operations)}])"

    def __call__(self, sample: Foreign, rng: Generator | None = None) -> Foreign:
        # A dataset seeds `np.random` too, so a function that does not pass `rng` on stays exact.
        rng = rng or np.random.default_rng(np.random.randint(1 << 62, dtype=np.int64))
        if type(sample) is tuple and len(sample) == 2 and type(sample[1]) in _NUMBERS:
            image = self._pixels(sample[0])
            # This is the usual sample. Taking it apart would cost as much as a crop.
            if image.ndim == 3:
                return self._applied(Scene(image, [], []), rng), sample[1]
        has_fields = type(sample) is list and sample and not isinstance(sample[0], list)
        tree, leaves = trees.flatten(tuple(sample) if has_fields else sample, lists_are_leaves=True)
        paths, first = _paths(tree)
        image = self._pixels(leaves[first])
        is_batch = image.ndim == 4
        masks, boxes = _followers(paths, leaves, first, image) if self._moves else ([], [])
        places = first, *masks, *boxes
        fields = [image, *(np.asarray(leaves[place]) for place in places[1:])]
        if is_batch:
            rows = [self._run(row, len(masks), rng) for row in zip(*fields, strict=True)]
            fields = [*map(np.stack, zip(*rows, strict=True))]
        else:
            fields = self._run(fields, len(masks), rng)
        for place, field in zip(places, fields, strict=True):
            leaves[place] = field
        return trees.unflatten(tree, leaves)

    def _pixels(self, given: Foreign) -> Array:
        image = np.asarray(given)
        if not (2 <= image.ndim <= 4 and image.size and image.dtype.kind not in "OSUT"):
            raise BadValue(
                "An image must be an array of shape (height, width, channels), but this is "
                f"{image.dtype} of shape {image.shape}. Decode it first, as sf.read_images does."
            )
        if image.ndim > 2 and image.shape[-1] > 4 and image.shape[-3] in (1, 3):
            raise BadValue(
                f"An image must have its channels last, but this one has shape {image.shape}. "
                "Move them with np.moveaxis(image, -3, -1)."
            )
        if image.dtype != np.uint8:
            return image.astype(np.float32, copy=False)
        if unfit := self._not_for_bytes:
            raise BadValue(
                f"A uint8 image needs value_range=(0, 255), but {unfit.name} has "
                f"{unfit.value_range}. Pass that range, and rescale in the model."
            )
        return image

    def _run(self, fields: Sequence[Array], count: int, rng: Generator) -> list[Array]:
        """The fields are an image, `count` masks, and then boxes and their labels by turns."""
        image, masks, rest = fields[0], fields[1 : count + 1], fields[count + 1 :]
        scene = Scene(image if image.ndim == 3 else image[..., None], [*map(_as_bytes, masks)], [])
        if rest:
            form = BoxFormat(self._box_formats)
            scene.boxes = [form.corners(boxes, scene.size) for boxes in rest[::2]]
        results = [self._applied(scene, rng).reshape(*scene.size, *image.shape[2:])]
        for mask, moved in zip(masks, scene.masks, strict=True):
            results.append(moved.view(mask.dtype).reshape(*scene.size, *mask.shape[2:]))
        for corners, boxes, labels in zip(scene.boxes, rest[::2], rest[1::2], strict=True):
            results += form.moved(boxes, labels, corners, scene.size)
        return results

    def _applied(self, scene: Scene, rng: Generator) -> Array:
        for operation in self._operations:
            operation.apply(scene, rng)
        return scene.resample()


class Fixed(Augment):
    """It asks for no `rng`, so `sf.cache` takes it."""

    def __call__(self, sample: Foreign, *_: object, **__: object) -> Foreign:
        return super().__call__(sample, _UNUSED)


@functools.lru_cache(64)
def _paths(tree: trees.Tree) -> tuple[list[str], int]:
    """Returns the paths of the leaves, and which leaf is the image."""
    paths = trees.paths(tree)
    if not (found := [paths.index(path) for path in _IMAGE_PATHS if path in paths]):
        raise BadValue(
            'A sample must be an image, a tuple that begins with one, or a dict with "images", but '
            f"is {trees.sketch(tree)}. Call augment on its image, in a transform of your own."
        )
    return paths, found[0]


def _followers(
    paths: list[str], leaves: list[Foreign], first: int, image: Array
) -> tuple[list[int], list[int]]:
    """Returns which leaves are masks, and which are boxes and their labels, by turns."""
    masks, boxes, size = list[int](), list[int](), image.shape[: 2 + (image.ndim == 4)]
    for place, (path, leaf) in enumerate(zip(paths, leaves, strict=True)):
        if "['boxes']" in path:
            if (labels := path.removesuffix("['boxes']") + "['labels']") not in paths:
                raise BadValue(f'Bounding boxes need arrays "boxes" and "labels". Mend {path}.')
            boxes += place, paths.index(labels)
        elif place != first and len(shape := _shape(leaf)) >= len(size):
            if shape[: len(size)] == size:
                masks.append(place)
            elif "'" not in path or path.endswith(_MUST_MOVE):
                raise BadValue(
                    f"Field {path} has shape {shape}, so it cannot move with an image of shape "
                    f'{image.shape}. Give a mask its image\'s size, and boxes as a dict of "boxes" '
                    'and "labels". If it is a label, call augment on the image alone.'
                )
    return masks, boxes


def _shape(leaf: Foreign) -> tuple[int, ...]:
    return tuple(np.shape(np.array(leaf, object) if isinstance(leaf, list) else leaf))


def _as_bytes(mask: Array) -> Array:
    return np.ascontiguousarray(mask).reshape(*mask.shape[:2], -1).view(np.uint8)
