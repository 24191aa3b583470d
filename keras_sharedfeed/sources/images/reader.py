"""`read_images`, and the source that it returns."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.batch import Allocate, Array, Batch
from keras_sharedfeed.checks import check_choice, whole_number
from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.sources.images import labels as labelling
from keras_sharedfeed.sources.images.decoder import CHANNELS, INTERPOLATIONS, Decoder, Size
from keras_sharedfeed.sources.images.downloads import Downloads
from keras_sharedfeed.sources.images.listing import Finder
from keras_sharedfeed.sources.needs import MachineBound, Needs, spot_checks
from keras_sharedfeed.sources.sequence import label_among
from keras_sharedfeed.sources.shared_list import SharedList, Texts
from keras_sharedfeed.sources.source import Division, Subscriptable, Traits
from keras_sharedfeed.sources.storage.paths import Path, StorageOptions, Stores, is_url

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

_PAIR, _ = trees.flatten((0, 0))


def read_images(
    paths: Path | Iterable[Path],
    *,
    image_size: int | Sequence[int] | None = None,
    labels: "Literal['inferred'] | ArrayLike | None" = "inferred",
    class_names: Iterable[str] | None = None,
    color_mode: Literal["rgb", "rgba", "grayscale"] = "rgb",
    interpolation: str = "bilinear",
    crop_to_aspect_ratio: bool = False,
    storage_options: StorageOptions = None,
) -> "Images":
    """JPEG, PNG, BMP, GIF and WebP files, as `(image, label)` samples.

    ```python
    photos = sf.read_images("pets", image_size=(224, 224))  # pets/cat/*.jpg, pets/dog/*.jpg
    model.fit(sf.SharedQueueDataset(photos, batch_size=64))
    ```

    An image is `uint8`, upright, and of shape (height, width, channels). The result has
    `class_names` and `file_paths`, and `photos[0]` is its first sample.

    Args:
        paths: A folder with a folder for each class, a glob, or a list of files, globs or folders.
            They may be URLs.
        image_size: (height, width), or one number for both. None: each image keeps its own, and a
            batch needs a `pad_value` or a transform.
        labels: "inferred": the number of the class's folder, as Keras gives it. None: samples are
            images alone. Or a label for each file: numbers, rows of numbers, or names of classes.
        class_names: The classes in the order of their labels, in place of sorted order. A
            folder's other classes are left out.
        color_mode: "rgb", "rgba" or "grayscale", whatever the files hold.
        interpolation: "bilinear", "nearest" (for masks), "bicubic", "area", "lanczos3" or
            "lanczos5". The last two both use OpenCV's Lanczos-4.
        crop_to_aspect_ratio: Take the largest middle part of that shape, and do not stretch.
        storage_options: For fsspec, if `paths` are URLs: keys, an endpoint, headers.
    """
    check_choice("color_mode", color_mode, tuple(CHANNELS))
    check_choice("interpolation", interpolation := str(interpolation).lower(), (*INTERPOLATIONS,))
    check_choice("crop_to_aspect_ratio", crop_to_aspect_ratio, (True, False))
    if crop_to_aspect_ratio and image_size is None:
        raise BadValue("crop_to_aspect_ratio=True needs an image_size. Pass one, or drop it.")
    if labels is None and class_names is not None:
        raise BadValue("labels=None leaves class_names nothing to name. Drop one of them.")
    decoder = Decoder(_size(image_size), color_mode, interpolation, bool(crop_to_aspect_ratio))
    names = None if class_names is None else labelling.checked_names(class_names)
    infers = isinstance(labels, str) and labels == "inferred"
    is_labelled = not (infers or labels is None)
    stores = Stores(storage_options)
    runs = Finder(stores, infers, names, is_labelled).runs(paths)
    files = [file for run in runs for file in run.files]
    values: Array | None = None
    if infers:
        values, names = labelling.inferred(runs, names)
    elif labels is not None:
        values, names = labelling.given(labels, len(files), names)
    if not is_url(files[0]):
        return Images(Texts(files, str), len(files), decoder, values, names)
    return RemoteImages(Downloads(files, stores), len(files), decoder, values, names)


class Images(Subscriptable, MachineBound):
    traits = Traits(Division.BY_INDEX, gives_copies=True)

    def __init__(
        self,
        files: "Texts | Downloads",
        length: int,
        decoder: Decoder,
        labels: Array | None,
        names: list[str] | None,
    ) -> None:
        self.class_names = names
        self._files, self._length = files, length
        self._decoder, self._labels = decoder, labels

    def __len__(self) -> int:
        return self._length

    @property
    def file_paths(self) -> Sequence[str]:
        """In the order of the samples."""
        return SharedList(self._files, self._length)

    def check(self, settings: Settings) -> None:
        super().check(settings)
        if settings.whole_batches:
            raise BadValue("Image files are single samples. Pass a batch_size.")

    def sample(self, index: int) -> Array | tuple[Array, Array]:
        image = self._decoder.decode(self._read(index))
        return image if self._labels is None else (image, self._labels[index].copy())

    def gather(self, indices: Array, allocate: Allocate) -> Batch | None:
        decoder, labels = self._decoder, self._labels
        if decoder.size is None:
            return None
        shape = len(indices), *decoder.size, CHANNELS[decoder.color_mode]
        leaves = [allocate(shape, np.dtype(np.uint8))]
        for index, row in zip(indices.tolist(), leaves[0], strict=True):
            decoder.decode(self._read(index), row)
        if labels is not None:
            rows = allocate((len(indices), *labels.shape[1:]), labels.dtype)
            leaves.append(labels.take(indices, 0, rows, "clip"))
        return Batch.of(self.tree(), leaves)

    def tree(self) -> trees.Tree:
        return trees.LEAF if self._labels is None else _PAIR

    def column(self, path: str) -> Array | None:
        return self._labels if path == "[1]" else None

    def label(self, index: int) -> str | None:
        return label_among([self._files.item(index)])

    def user_code(self) -> None:
        return None

    def reduce_elsewhere(self, needs: Needs) -> None:
        needs.files |= spot_checks(self._files.item, self._length)

    def _read(self, index: int) -> bytes:
        with open(self._files.item(index), "rb", buffering=0) as file:
            return file.readall()


class RemoteImages(Images):
    _files: "Downloads"

    def preload(self, indices: Array) -> None:
        """A failure here ends the run, where one in `sample` could be skipped as a bad image."""
        self._files.preload(indices.tolist())

    def cached_from(self) -> tuple[object, ...]:
        return self._files.cached_from(True), self._decoder, self._labels

    def _read(self, index: int) -> bytes:
        return self._files.read(index)


def _size(given: int | Sequence[int] | None) -> Size | None:
    if given is None:
        return None
    sides = list(given) if isinstance(given, Iterable) else [given, given]
    if len(sides) != 2:
        raise BadValue(
            f"image_size must be (height, width). Received: image_size={given!r}. The channels "
            "follow from color_mode."
        )
    return whole_number("image_size", sides[0], 1), whole_number("image_size", sides[1], 1)
