"""`read_images`, and the source that it returns: its labels, and its files here or at URLs."""

import contextlib
import itertools
import threading
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
import xxhash

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.batch import Allocate, Array, Batch
from keras_sharedfeed.checks import check_choice, whole_number
from keras_sharedfeed.errors import BadType, BadValue
from keras_sharedfeed.io.cache.dependencies import report_file
from keras_sharedfeed.io.images.decoder import (
    CHANNELS,
    INTERPOLATIONS,
    Decoder,
    Size,
    UnreadableImage,
    may_be_mask,
)
from keras_sharedfeed.io.images.listing import ClassFiles, Finder
from keras_sharedfeed.io.images.masks import paired
from keras_sharedfeed.io.storage.paths import Path, StorageOptions, Stores, is_url
from keras_sharedfeed.io.storage.store import in_parallel
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.sources.needs import MachineBound, Needs, spot_checks
from keras_sharedfeed.sources.sequence import label_among
from keras_sharedfeed.sources.shared_list import SharedList, Texts
from keras_sharedfeed.sources.source import Division, Subscriptable, Traits

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

_PAIR, _ = trees.flatten((0, 0))


class Labels(NamedTuple):
    """A label for each file, and the names of the classes if there are any."""

    values: Array
    names: list[str] | None
    are_places: bool = False  # Each value is the place of its class among `names`.


def _checked_names(class_names: Iterable[str]) -> list[str]:
    is_list = isinstance(class_names, Iterable) and not isinstance(class_names, str | set)
    names = list(class_names) if is_list else []
    if not names or not all(isinstance(n, str) for n in names) or len(set(names)) < len(names):
        raise BadValue(
            "class_names must be a list of names, each once, in the order of their labels. "
            f"Received: class_names={class_names!r:.200}."
        )
    return [*map(str, names)]


def _inferred_labels(groups: Sequence[ClassFiles], names: list[str] | None) -> Labels:
    """An empty folder keeps its number, so that the parts of a data set agree on the others."""
    names = names or sorted({group.class_name for group in groups})
    numbers = _numbers([group.class_name for group in groups], names)
    return Labels(
        np.repeat(numbers, [len(group.files) for group in groups]), names, are_places=True
    )


def _given_labels(labels: "ArrayLike", count: int, names: list[str] | None) -> Labels:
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


class Downloads:
    """The files of a list of URLs. Each thread holds those that it is about to decode."""

    def __init__(self, urls: list[str], stores: Stores) -> None:
        self._urls, self._stores, self.size = Texts(urls, str), stores, len(urls)
        self._held = _Held()
        self._versions: str | None = None
        # No producer process could fetch these, so they travel with the source.
        self._carried = dict(self._fetch(n) for n, url in enumerate(urls) if "memory://" in url)

    def item(self, index: int) -> str:
        """Returns the file's name."""
        return self._stores.locate(self._urls.item(index)).name

    def preload(self, indices: list[int]) -> None:
        wanted, held = dict.fromkeys(indices), self._held.files
        for index in held.keys() - wanted:  # These go before the new ones come.
            del held[index]
        held |= in_parallel(
            self._fetch, [n for n in wanted if n not in held and n not in self._carried]
        )

    def read(self, index: int) -> bytes:
        known = self._carried if index in self._carried else self._held.files
        if (data := known[index] if index in known else self._fetch(index)[1]) is None:
            raise FileNotFoundError(f"{self.item(index)} does not exist")
        return data

    def cached_from(self, is_lasting: bool) -> object:
        """For a cache that outlasts the run, it returns the files' versions at the first call."""
        if is_lasting and self._versions is None:
            versions = "".join(in_parallel(self._version, range(self.size)))
            self._versions = xxhash.xxh3_128_hexdigest(versions.encode())
        return self._versions if is_lasting else self._urls

    def _version(self, index: int) -> str:
        store, path = self._stores.split(self._urls.item(index))
        if (stamp := store.listed_stamp(path)) and not stamp.version:
            raise BadValue(
                "A cache with a path must notice when a file changes, but the server of "
                f"{store.name(path)} gives neither an ETag nor a time. Drop path, or download the "
                "files."
            )
        return repr((store.key(path), stamp))

    def _fetch(self, index: int) -> tuple[int, bytes | None]:
        store, path = self._stores.split(self._urls.item(index))
        return index, store.read_whole(path)


class _Held(threading.local):
    """The files that one thread has downloaded ahead."""

    def __init__(self) -> None:
        self.files: dict[int, bytes | None] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Held, ()


def read_images(
    paths: Path | Iterable[Path],
    *,
    image_size: int | Sequence[int] | None = None,
    labels: "Literal['inferred'] | ArrayLike | None" = "inferred",
    class_names: Iterable[str] | None = None,
    color_mode: Literal["rgb", "rgba", "grayscale"] = "rgb",
    interpolation: str = "bilinear",
    crop_to_aspect_ratio: bool = False,
    masks: Path | Iterable[Path] | None = None,
    storage_options: StorageOptions = None,
) -> "Images":
    """Reads image files, such as JPEG and PNG, as `(image, label)` or `(image, mask)` samples.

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
        interpolation: "bilinear", "nearest", "bicubic", "area", "lanczos3" or
            "lanczos5". The last two both use OpenCV's Lanczos-4.
        crop_to_aspect_ratio: Take the largest middle part of that shape, and do not stretch.
        masks: A folder, a glob or a list of masks, which take the place of labels. Each has its
            image's name, apart from a prefix or a suffix that all share. A mask is `int32`, of
            shape (height, width, 1), and keeps the class numbers that its file stores.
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
    names = None if class_names is None else _checked_names(class_names)
    infers = isinstance(labels, str) and labels == "inferred"
    is_labelled, stores = not (infers or labels is None), Stores(storage_options)
    if masks is not None:
        if is_labelled or names:
            raise BadValue("masks take the place of labels. Drop labels and class_names.")
        return Images([_files(some, stores) for some in _pairs(paths, masks, stores)], decoder)
    groups = Finder(stores, infers, names, is_labelled).groups(paths)
    files = _files([file for group in groups for file in group.files], stores)
    if labels is None:
        if (color_mode, interpolation) == ("grayscale", "nearest"):
            _check_are_no_masks(files)
        return Images([files], decoder)
    if infers:
        return Images([files], decoder, _inferred_labels(groups, names))
    return Images([files], decoder, _given_labels(labels, files.size, names))


class LocalFiles(Texts):
    """The paths of image files on a disk."""

    def read(self, index: int) -> bytes:
        report_file(path := self.item(index))
        with open(path, "rb", buffering=0) as file:
            return file.readall()


class Images(Subscriptable, MachineBound):
    """The source that `read_images` returns."""

    traits = Traits(Division.BY_INDEX, gives_copies=True)

    def __init__(
        self, files: list[LocalFiles | Downloads], decoder: Decoder, labels: Labels | None = None
    ) -> None:
        """`files` are those of the images, and then those of their masks, if they have any."""
        self._files, self._decoder, self._labels = files, decoder, labels
        self.class_names = labels.names if labels else None
        self.has_preload = Downloads in map(type, files)

    def __len__(self) -> int:
        return self._files[0].size

    @property
    def file_paths(self) -> Sequence[str]:
        """In the order of the samples."""
        return SharedList(self._files[0], len(self))

    def classes(self) -> Sequence[str]:
        return self.class_names or () if self._labels and self._labels.are_places else ()

    def check(self, settings: Settings) -> None:
        super().check(settings)
        if settings.whole_batches:
            raise BadValue("Image files are single samples. Pass a batch_size.")

    def preload(self, indices: Array) -> None:
        """A failure here ends the run, where one in `sample` could be skipped as a bad image."""
        for files in self._files:
            if isinstance(files, Downloads):
                files.preload(indices.tolist())

    def sample(self, index: int) -> Array | tuple[Array, Array]:
        data, *masks = (files.read(index) for files in self._files)
        image = self._decoder.decode(data)
        if masks:
            try:
                return image, self._decoder.decode_mask(masks[0], data)
            except UnreadableImage as error:
                raise UnreadableImage(f"{self._files[1].item(index)}: {error}") from None
        return (image, self._labels.values[index].copy()) if self._labels else image

    def gather(self, indices: Array, allocate: Allocate) -> Batch | None:
        decoder, (files, *masks) = self._decoder, self._files
        if decoder.size is None or masks:
            return None
        shape = len(indices), *decoder.size, CHANNELS[decoder.color_mode]
        leaves = [allocate(shape, np.dtype(np.uint8))]
        for index, row in zip(indices.tolist(), leaves[0], strict=True):
            decoder.decode(files.read(index), row)
        if (labels := self.column("[1]")) is not None:
            rows = allocate((len(indices), *labels.shape[1:]), labels.dtype)
            leaves.append(labels.take(indices, 0, rows, "clip"))
        return Batch.of(self.tree(), leaves)

    def tree(self) -> trees.Tree:
        return _PAIR if self._labels or self._files[1:] else trees.LEAF

    def column(self, path: str) -> Array | None:
        return self._labels.values if self._labels and path == "[1]" else None

    def label(self, index: int) -> str | None:
        return label_among([self._files[0].item(index)])

    def user_code(self) -> None:
        return None

    def reduce_elsewhere(self, needs: Needs) -> None:
        for files in self._files:
            needs.files |= spot_checks(files.item, files.size)


def _files(paths: list[str], stores: Stores) -> LocalFiles | Downloads:
    return Downloads(paths, stores) if is_url(paths[0]) else LocalFiles(paths, str)


def _check_are_no_masks(files: LocalFiles | Downloads) -> None:
    """Raises if the files are masks. The first that can be read decides."""
    for index in range(files.size):
        with contextlib.suppress(FileNotFoundError, PermissionError, UnreadableImage):
            if not may_be_mask(files.read(index)):
                return
            raise BadValue(
                'color_mode="grayscale" would turn the class numbers of a palette or 16-bit '
                "mask into brightness. Pass read_images(images, masks=...), or another "
                "interpolation if these files are pictures."
            )


def _pairs(
    paths: Path | Iterable[Path], masks: Path | Iterable[Path], stores: Stores
) -> tuple[list[str], list[str]]:
    """Returns the images, and the mask of each. Masks that lie among the images are no images."""
    finder = Finder(stores)
    images, found = (
        [f for group in finder.groups(some) for f in group.files] for some in (paths, masks)
    )
    if not (images := [*itertools.filterfalse({*found}.__contains__, images)]):
        raise BadValue('masks leads to all of the images. Pass a glob such as "data/*_mask.png".')
    places = paired(*([*map(finder.bare_name, some)] for some in (images, found)))
    return images, [found[place] for place in places]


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
