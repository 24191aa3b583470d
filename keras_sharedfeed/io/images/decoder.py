"""From an image file's bytes to `uint8` pixels of the size and the colours that were asked for.

libjpeg-turbo decodes JPEG files, through simplejpeg. Pillow decodes the rest, and OpenCV resizes.
"""

import functools
import io
import re
import struct
from typing import NamedTuple, TypeAlias

import cv2
import numpy as np
import simplejpeg
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from keras_sharedfeed.batches.batch import Array

Size: TypeAlias = tuple[int, int]  # The height comes first.

MOST_PIXELS = 1 << 27
CHANNELS = {"rgb": 3, "rgba": 4, "grayscale": 1}
INTERPOLATIONS = {
    "bilinear": cv2.INTER_LINEAR,
    "nearest": cv2.INTER_NEAREST_EXACT,
    "bicubic": cv2.INTER_CUBIC,
    "area": cv2.INTER_AREA,
    "lanczos3": cv2.INTER_LANCZOS4,
    "lanczos5": cv2.INTER_LANCZOS4,
}

_FORMATS = "JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "JPEG2000", "AVIF"
_JPEG_SPACES = {"rgb": "RGB", "rgba": "RGBA", "grayscale": "GRAY"}
_PILLOW_MODES = {"rgb": "RGB", "rgba": "RGBA", "grayscale": "L"}
_MASK_MODES = "1", "P", "L", "I", "I;16", "I;16B", "RGB", "RGBA"  # The last two must be grey.
_PNG_DEPTH = 24  # This byte of a PNG file holds its bits for each pixel.
# libjpeg's words for lost pixels. It would paint those grey, and Pillow would let that pass.
_DAMAGE = re.compile("premature end|bad huffman|bad arithmetic|instead of RST", re.IGNORECASE)
_SEGMENT = struct.Struct(">HH")  # This is a JPEG marker, and the length of what follows it.
_APP1, _START_OF_SCAN = 0xFFE1, 0xFFDA
# By EXIF orientation, how OpenCV is to flip the image. From 5 on, it is transposed first.
_FLIPS = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}
_TRANSPOSED = 5, 6, 7, 8
_COARSE = 1.4
_LONGEST_STRIDE = 2.5  # Beyond so many pixels a step, interpolation alone would pass over too many.


class UnreadableImage(ValueError):
    """The bytes are not an image that we can decode."""


class Decoder(NamedTuple):
    """Turns a file's bytes into an image of one size and colour mode."""

    size: Size | None
    color_mode: str
    interpolation: str
    crops: bool

    def decode(self, data: bytes, out: Array | None = None) -> Array:
        """Returns the upright image, with its channels last. With a `size`, it can fill `out`."""
        return self.fitted(*(self._by_turbo(data) or self._by_pillow(data)), out)

    def decode_mask(self, data: bytes, of_image: bytes) -> Array:
        """Returns the class numbers as they are stored, of shape (height, width, 1)."""
        mask = _loaded(_open(data))
        classes = np.atleast_3d(np.asarray(mask)).astype(np.int32)
        if mask.mode not in _MASK_MODES or (classes[..., 1:3] != classes[..., :1]).any():
            raise UnreadableImage(
                "a mask must hold class numbers, in a palette, grey or 16-bit file, but this one "
                f"holds colours or fractions ({mask.mode}). Convert it."
            )
        if mask.mode == "L" and mask.format == "PNG":  # Pillow stretches two or four bits to eight.
            classes //= 255 // (2 ** data[_PNG_DEPTH] - 1)
        (width, height), (wide, high) = sizes = [*map(_upright_size, (mask, _open(of_image)))]
        if abs(width * high - height * wide) > max(width + height, wide + high):
            raise UnreadableImage(
                f"a mask must have its image's proportions, but is {sizes[0]} beside {sizes[1]}, "
                "once both are turned as their EXIF data says. Turn or crop it."
            )
        exact = self._replace(interpolation="nearest")
        return exact.fitted(np.ascontiguousarray(classes[..., 0]), _orientation(mask))

    def fitted(self, pixels: Array, orientation: int, out: Array | None = None) -> Array:
        """Turns the pixels upright, and gives them the size that was asked for."""
        if orientation in _TRANSPOSED:
            pixels = cv2.transpose(pixels)
        if orientation in _FLIPS:
            pixels = cv2.flip(pixels, _FLIPS[orientation])
        if self.size is not None:
            pixels = self._resized(pixels, self.size, out)
        return pixels if pixels.ndim == 3 else pixels[..., None]

    def _by_turbo(self, data: bytes) -> tuple[Array, int] | None:
        """Decodes a plain JPEG file, and returns None for any other."""
        if not data.startswith(b"\xff\xd8"):
            return None
        try:
            height, width, space, _ = simplejpeg.decode_jpeg_header(data)
            if space in ("CMYK", "YCCK") or height * width > MOST_PIXELS:
                return None
            orientation = _orientation(_open(data)) if _has_metadata(data) else 1
            scale = self._reduction((height, width), orientation)
            # It takes the smallest scale that gives this size, and 0 for the full one.
            high, wide = (-(-side // scale) if scale > 1 else 0 for side in (height, width))
            # Smoothing the colours takes a tenth of the time, and is lost in a smaller image.
            is_coarse = self._room((height, width), orientation) >= _COARSE
            options = {"min_height": high, "min_width": wide, "fastupsample": is_coarse}
            pixels = simplejpeg.decode_jpeg(data, _JPEG_SPACES[self.color_mode], **options)
            return pixels, orientation
        except ValueError as error:
            if _DAMAGE.search(str(error)):
                raise _damaged(error) from error
            return None  # It has a harmless flaw, or is a rare kind of JPEG.

    def _by_pillow(self, data: bytes) -> tuple[Array, int]:
        image = _open(data)
        if image.format in ("JPEG", "MPO"):
            scale = self._reduction((image.height, image.width), _orientation(image))
            image.draft(None, (image.width // scale, image.height // scale))
        orientation, mode = _orientation(_loaded(image)), _PILLOW_MODES[self.color_mode]
        if image.mode.startswith(("I", "F")):  # `convert` would clip these.
            wide = np.asarray(image)
            if image.mode == "F" or not np.array_equal(wide, wide.astype(np.uint16)):
                raise UnreadableImage(
                    "an image must have 8 or 16 bits with no sign, but this one holds "
                    f"{wide.dtype}. Read such files in a transform."
                )
            image = Image.fromarray((wide >> 8).astype(np.uint8))
        if image.mode == "P" and "transparency" in image.info:
            image = image.convert("RGBA")
        return np.array(image if image.mode == mode else image.convert(mode)), orientation

    def _reduction(self, stored: Size, orientation: int) -> int:
        """By how much a JPEG file can be scaled down as it is decoded, and stay large enough."""
        return 1 << min(3, max(0, int(self._room(stored, orientation)).bit_length() - 1))

    def _room(self, stored: Size, orientation: int) -> float:
        """How many pixels make one, along the side where they are fewest."""
        if self.size is None or self.interpolation == "nearest":
            return 1
        height, width = self._kept(stored[::-1] if orientation in _TRANSPOSED else stored)
        return min(height / self.size[0], width / self.size[1])

    def _kept(self, whole: Size) -> Size:
        """Returns the size of the part that is left after cropping."""
        if self.size is None or not self.crops:
            return whole
        (height, width), (high, wide) = whole, self.size
        return max(1, min(height, width * high // wide)), max(1, min(width, height * wide // high))

    def _resized(self, pixels: Array, size: Size, out: Array | None) -> Array:
        if self.crops:
            height, width = self._kept(pixels.shape[:2])
            top, left = (pixels.shape[0] - height) // 2, (pixels.shape[1] - width) // 2
            pixels = pixels[top : top + height, left : left + width]
        while self.interpolation not in ("nearest", "area") and (
            max(pixels.shape[0] / size[0], pixels.shape[1] / size[1]) > _LONGEST_STRIDE
        ):
            sides = zip(pixels.shape, size, strict=False)
            halved = [(side + 1) // 2 if side >= 2 * wanted else side for side, wanted in sides]
            pixels = cv2.resize(pixels, halved[::-1])
        return cv2.resize(pixels, size[::-1], out, interpolation=INTERPOLATIONS[self.interpolation])


def may_be_mask(data: bytes) -> bool:
    """Whether it is a palette or 16-bit file, whose numbers would change as brightness."""
    return _open(data).mode.startswith(("P", "I"))


def _open(data: bytes) -> Image.Image:
    """It reads the header alone."""
    rule = f"an image may have {MOST_PIXELS:,} pixels at most"
    try:
        image = Image.open(io.BytesIO(data), formats=_known_formats())
    except UnidentifiedImageError:
        found = f"starts with {data[:16]!r}" if data else "is empty"
        raise UnreadableImage(
            f"the file must be an image, such as JPEG or PNG, but {found}"
        ) from None
    except OSError as error:
        raise _damaged(error) from error
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise UnreadableImage(f"{rule}. {error} Scale the file down.") from None
    if image.height * image.width > MOST_PIXELS:
        raise UnreadableImage(
            f"{rule}, but this one is {image.width:,} x {image.height:,}. Scale the file down."
        )
    return image


def _loaded(image: Image.Image) -> Image.Image:
    try:
        image.load()
    except (OSError, SyntaxError) as error:
        raise _damaged(error) from error
    return image


def _upright_size(image: Image.Image) -> Size:
    """Returns the width and the height. Pillow has turned those of a TIFF file already."""
    is_turned = image.format != "TIFF" and _orientation(image) in _TRANSPOSED
    return image.size[::-1] if is_turned else image.size


@functools.cache
def _known_formats() -> list[str]:
    """Returns those of our formats that this release of Pillow has."""
    # One text of a PNG file may now take what all of them together may.
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY
    return [name for name in _FORMATS if name in Image.registered_extensions().values()]


def _damaged(error: Exception) -> UnreadableImage:
    return UnreadableImage(f"the file is truncated or damaged ({error})")


def _has_metadata(jpeg: bytes) -> bool:
    """Most files have no orientation to ask Pillow for, which would cost a few percent."""
    at = 2
    while at + _SEGMENT.size <= len(jpeg):
        marker, length = _SEGMENT.unpack_from(jpeg, at)
        if marker in (_APP1, _START_OF_SCAN) or not 0xFFC0 <= marker < 0xFFFF:
            return bool(marker != _START_OF_SCAN)
        at += 2 + length
    return False


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    # Viewers show an image with a broken EXIF table as it is stored.
    except (SyntaxError, ValueError, TypeError, struct.error):
        return 1
