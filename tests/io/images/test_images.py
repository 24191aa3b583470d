"""`read_images`, against Keras for labels and order, and against Pillow for pixels."""

import io
import os
import struct
import zlib

import cv2
import numpy as np
import pytest
from marks import everywhere, linux, unwarned
from PIL import Image, ImageOps, PngImagePlugin
from support import run_script

import keras_sharedfeed as sf

pytestmark = unwarned
TOLERANCE = 5  # of 255 on average, after resizing, as the manual states


def picture(height=60, width=80, seed=0):
    """Smooth, and unlike itself under any turn or flip."""
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), "uint8")
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def encoded(image, kind="JPEG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def save(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data if isinstance(data, bytes) else encoded(data))
    return path


def read(tmp_path, data, **options):
    return sf.read_images(save(tmp_path / "one.jpg", data), labels=None, **options)[0]


def distance(pixels, image):
    assert (pixels.dtype, pixels.shape) == (np.uint8, np.atleast_3d(image).shape)
    return np.abs(pixels.astype(int) - np.atleast_3d(image)).mean()


@pytest.fixture
def pets(tmp_path):
    names = ["dog/b.jpg", "dog/a.JPG", "dog/10.jpeg", "dog/9.jpg", "Zebra/z.png", "Zebra/y.bmp"]
    names += ["cat/x.jpg", "cat/old/1.jpg", "cat/old-2/1.jpg", "cat/old/er/1.gif"]
    for seed, name in enumerate(names):
        save(tmp_path / "pets" / name, picture(40 + seed, 50, seed))
    save(tmp_path / "pets/cat/notes.txt", b"none")
    return tmp_path / "pets"


@pytest.mark.quick
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"class_names": ["dog", "Zebra"], "color_mode": "grayscale"},
        {"labels": [3, 1, 4, 1, 5, 9, 2, 6, 5, 3], "interpolation": "bicubic"},
        {"crop_to_aspect_ratio": True},
    ],
    ids=str,
)
def test_files_labels_and_pixels_are_those_of_keras(dataset, pets, options):
    import keras

    options = {"image_size": (24, 36), **options}
    theirs = keras.utils.image_dataset_from_directory(pets, shuffle=False, **options)
    ours = sf.read_images(pets, **options)
    assert (ours.class_names, list(ours.file_paths)) == (theirs.class_names, theirs.file_paths)
    ((images, labels),), ((their_images, their_labels),) = dataset(ours, 32, workers=0), theirs
    np.testing.assert_array_equal(labels, their_labels.numpy(), strict=True)
    assert distance(images, their_images.numpy()) < 2


@everywhere
def test_a_batch_is_its_samples_with_or_without_a_transform(dataset, pets, options):
    images = sf.read_images(pets, image_size=16, color_mode="grayscale")
    for transform in (None, lambda sample: sample):
        ((pixels, labels),) = dataset(images, 10, transform=transform, **options)
        np.testing.assert_array_equal(pixels, [image for image, _ in images], strict=True)
        assert labels.tolist() == [0, 0, 1, 1, 1, 1, 2, 2, 2, 2]


def test_globs_and_lists_take_the_class_from_the_folder(pets, monkeypatch):
    monkeypatch.chdir(pets)

    def classes(paths, **options):
        images = sf.read_images(paths, **options)
        return [images.class_names[label] for _, label in images]

    assert classes("*/[xz].*") == ["Zebra", "cat"]
    assert classes(["dog/b.jpg", pets / "cat/x.jpg", "dog/b.jpg"]) == ["dog", "cat", "dog"]
    assert classes(np.array(["dog/b.jpg", "Z*/*"])) == ["dog", "Zebra", "Zebra"]
    assert classes(set(pets.glob("*/[xyb].*"))) == ["Zebra", "cat", "dog"]
    assert classes(["dog", "Zebra"]) == classes("[dZ]*")[::-1]
    assert classes(name for name in ("dog/b.jpg", "cat/x.jpg")) == ["dog", "cat"]
    assert classes([save(pets / "dog/[1].jpg", picture())]) == ["dog"]
    assert classes("Zebra", labels=["b", "a"]) == ["b", "a"]
    assert sf.read_images("Zebra", labels=["b", "a"], class_names=["b", "a"])[0][1] == 0
    assert sf.read_images("Zebra", labels=[[0.5, 1], [2, 3]])[1][1].tolist() == [2, 3]


def test_hidden_files_are_passed_over_without_a_word(pets):
    before = list(sf.read_images(pets).file_paths)
    for name in ("cat/._x.jpg", "cat/.thumbs/x.jpg", ".ipynb_checkpoints/x.jpg", ".DS_Store"):
        save(pets / name, b"\0")
    assert list(sf.read_images(pets).file_paths) == before
    assert len(sf.read_images(sorted(pets.glob("cat/*.jpg")))) == 1


def test_an_image_that_would_be_left_out_is_refused(pets):
    save(pets / "loose.jpg", picture())
    with pytest.raises(sf.FeedError, match=r"loose\.jpg does not.*class_names=\['Zebra', 'cat'"):
        sf.read_images(pets)
    assert len(sf.read_images(pets, class_names=["Zebra", "cat", "dog"])) == 10
    save(pets / "cat/phone.HEIC", b"")
    with pytest.raises(sf.FeedError, match=r"phone\.HEIC is an image in a format.*Convert it"):
        sf.read_images(pets, labels=None)


@pytest.mark.parametrize(("name", "kind"), [("a.TIF", "TIFF"), ("a.ppm", "PPM")])
def test_other_formats_among_jpeg_files_are_read(pets, name, kind):
    save(pets / "dog" / name, encoded(picture(), kind))
    images = sf.read_images(pets)
    pixels, label = images[images.file_paths.index(str(pets / "dog" / name))]
    assert (len(images), label, distance(pixels, picture())) == (11, 2, 0)


def test_a_tiff_file_of_floats_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"8 or 16 bits.*float32"):
        read(tmp_path, encoded(picture().convert("F"), "TIFF"))


def test_a_png_file_with_a_long_compressed_text_is_read(tmp_path):
    (text := PngImagePlugin.PngInfo()).add_text("XML", "x" * 1_500_000, zip=True)
    assert distance(read(tmp_path, encoded(picture(), "PNG", pnginfo=text)), picture()) == 0


@linux
def test_links_to_folders_are_followed_unless_they_lead_back(pets, tmp_path):
    (pets / "hound").symlink_to(pets / "dog")
    (pets / "cat/loop").symlink_to(pets)
    (pets / "cat/more").symlink_to(save(tmp_path / "more/1.jpg", picture()).parent)
    (tmp_path / "more/back").symlink_to(pets / "cat")
    assert len(sf.read_images(pets)) == 15


@pytest.mark.parametrize("inner", [("old", "old"), ("a", "b"), ("old", "")])
def test_a_glob_whose_classes_may_lie_higher_up_is_refused(tmp_path, inner):
    for name, folder in zip(["cat", "dog"], inner, strict=True):
        save(tmp_path / name / folder / "1.png", picture())
    with pytest.raises(sf.FeedError, match="classes of folders above them"):
        sf.read_images(tmp_path / "**/*.png")
    assert sf.read_images(tmp_path).class_names == ["cat", "dog"]
    assert len(sf.read_images(tmp_path / "**/*.png", labels=None)) == 2


@pytest.mark.parametrize("color_mode", ["rgb", "rgba", "grayscale"])
@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        *(("JPEG", mode, {}) for mode in ("RGB", "L", "CMYK")),
        ("JPEG", "RGB", {"progressive": True, "subsampling": 1}),
        *(("PNG", mode, {}) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")),
        ("PNG", "P", {"transparency": bytes(range(200))}),
        ("GIF", "P", {"save_all": True, "append_images": [picture(seed=1)]}),
        *(("BMP", mode, {}) for mode in ("RGB", "P")),
        *(("WEBP", mode, {}) for mode in ("RGB", "RGBA")),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_each_kind_of_file_reads_as_in_pillow(tmp_path, kind, mode, options, color_mode):
    image = picture().convert(mode)
    if "A" in mode:
        image.putalpha(picture(seed=2).convert("L"))
    data = encoded(image, kind, **options)
    wanted = {"rgb": "RGB", "rgba": "RGBA", "grayscale": "L"}[color_mode]
    expected = Image.open(io.BytesIO(data)).convert("RGBA").convert(wanted)
    pixels = read(tmp_path, data, color_mode=color_mode)
    assert distance(pixels, expected) <= (0.5 if kind == "JPEG" else 0)
    assert pixels.flags.writeable


@pytest.mark.parametrize("channels", [1, 3])
def test_sixteen_bits_are_scaled_and_not_clipped(tmp_path, channels):
    grey = np.asarray(picture().convert("L"))
    _, data = cv2.imencode(".png", np.dstack([grey.astype("uint16") * 257] * channels))
    assert distance(read(tmp_path, data.tobytes()), np.dstack([grey] * 3)) == 0


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_exif_rotation_comes_before_the_crop(tmp_path, kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encoded(picture(160, 320), kind, exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert distance(read(tmp_path, data), upright) < 0.5
    small = read(tmp_path, data, image_size=(30, 40), crop_to_aspect_ratio=True)
    assert distance(small, ImageOps.fit(upright, (40, 30), Image.Resampling.BILINEAR)) < TOLERANCE


@pytest.mark.parametrize(("kind", "mode"), [("JPEG", "RGB"), ("JPEG", "CMYK"), ("BMP", "RGB")])
@pytest.mark.parametrize("size", [(100, 75), (500, 375), (1001, 667), (2000, 1500), (3000, 300)])
def test_a_resized_photo_is_within_the_stated_tolerance_of_pillow(tmp_path, kind, mode, size):
    from sklearn.datasets import load_sample_image

    photo = Image.fromarray(load_sample_image("china.jpg")).resize(size).convert(mode)
    data = encoded(photo, kind, quality=90)
    expected = Image.open(io.BytesIO(data)).convert("RGB").resize((224, 224), Image.BILINEAR)
    assert distance(read(tmp_path, data, image_size=224), expected) < TOLERANCE


def test_nearest_makes_up_no_value_of_a_mask(tmp_path):
    mask = Image.fromarray(np.random.default_rng(0).choice(np.uint8([0, 7, 200]), (301, 403)))
    options = {"image_size": (43, 31), "interpolation": "nearest", "color_mode": "grayscale"}
    pixels = read(tmp_path, encoded(mask, "PNG"), **options)
    assert distance(pixels, mask.resize((31, 43), Image.Resampling.NEAREST)) == 0


def test_harmless_flaws_of_a_jpeg_file_are_borne(tmp_path):
    data = encoded(picture())
    table = data.index(b"\xff\xdb")
    flawed = [data + b"trailer", data[:table] + b"\0\0\0" + data[table:]]
    flawed.append(encoded(picture(), exif=b"Exif\0\0not a table"))
    for one in flawed:
        assert distance(read(tmp_path, one), read(tmp_path, data)) < 0.5


def huge_png():
    header = b"IHDR" + struct.pack(">IIBBBBB", 20_000, 20_000, 8, 2, 0, 0, 0)
    data = encoded(picture(), "PNG")
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def huge_jpeg():
    size = (data := encoded(picture())).index(b"\xff\xc0") + 5
    return data[:size] + struct.pack(">HH", 12_000, 12_000) + data[size + 4 :]


def halved(kind, mode="RGB"):
    data = encoded(picture(200, 200).convert(mode), kind)
    return data[: len(data) // 2]


BROKEN = {
    **{kind: (halved(kind), "truncated") for kind in ("JPEG", "PNG", "BMP", "GIF", "WEBP")},
    "CMYK": (halved("JPEG", "CMYK"), "truncated"),
    "cut, but with an end": (halved("JPEG") + b"\xff\xd9", "truncated"),
    "header only": (halved("JPEG")[:100], "truncated"),
    "empty": (b"", "is empty"),
    "a web page": (b"<html>Not found", "starts with b'<html>"),
    "huge PNG": (huge_png(), "134,217,728 pixels at most"),
    "huge JPEG": (huge_jpeg(), "134,217,728 pixels at most"),
}


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("kind", BROKEN)
def test_a_broken_file_is_named_or_skipped_and_counted(dataset, pets, kind):
    data, cause = BROKEN[kind]
    save(pets / "dog/broken.jpg", data)
    images = sf.read_images(pets, image_size=8)
    with pytest.raises(sf.ProducerError, match=rf"broken\.jpg.*{cause}"):
        list(dataset(images, 4, workers=0))
    skipping = dataset(images, 4, workers=0, on_error="skip")
    with pytest.warns(sf.FeedWarning, match=r"broken\.jpg"):
        assert sum(len(labels) for _, labels in skipping) == 10
    assert skipping.stats().skipped == 1


def test_images_of_their_own_sizes_can_be_padded(dataset, pets):
    images = sf.read_images(pets, labels=None)
    with pytest.raises(sf.ProducerError, match=r"must agree in shape.*\.bmp"):
        list(dataset(images, 10, workers=0))
    assert [batch.shape for batch in dataset(images, 10, workers=0, pad_value=0)] == [
        (10, 49, 50, 3)
    ]


@pytest.mark.parametrize("wrap", [lambda images: images, sf.cache, lambda i: sf.cache(i, tuple)])
def test_a_stratified_split_opens_no_file(dataset, pets, wrap):
    whole = dataset(wrap(sf.read_images(pets, image_size=8)), 10, workers=0)
    os.rename(pets, away := pets.with_name("away"))
    sides = whole.split(0.5, stratify=True)
    os.rename(away, pets)
    assert [sorted(next(iter(side))[1]) for side in sides] == [[0, 1, 1, 2, 2]] * 2


@pytest.mark.parametrize(
    ("paths", "options", "message"),
    [
        ("nowhere", {}, "No local file matches 'nowhere'"),
        (["nowhere.jpg"], {}, "No local file matches 'nowhere.jpg'"),
        ("cat/*.txt", {}, "there is none in"),
        ([], {}, "there is none in"),
        (["dog", "dog/b.jpg"], {}, "leads to .*b.jpg twice"),
        ([3], {}, "a list of paths. Received: 3"),
        ("dog", {}, "needs a folder for each class.*labels=None"),
        (".", {"image_size": (8, 8, 3)}, r"must be \(height, width\)"),
        (".", {"image_size": (8, 0)}, "image_size=0"),
        (".", {"color_mode": "RGB"}, "color_mode must be 'rgb' or"),
        (".", {"interpolation": "gaussian"}, "interpolation must be 'bilinear' or"),
        (".", {"crop_to_aspect_ratio": True}, "needs an image_size"),
        (".", {"class_names": ["cat", "cow"]}, "none called 'cow'"),
        (".", {"class_names": "cat"}, "must be a list of names"),
        (".", {"class_names": ["cat"], "labels": None}, "nothing to name"),
        ("*/*.jpg", {"class_names": ["cat"]}, "lacks 'dog'"),
        (".", {"labels": [0, 1]}, "each of the 10 files.*2 labels"),
        (".", {"labels": "infered"}, "labels='infered'"),
        ("Zebra", {"labels": ["a", np.nan]}, "but one is nan"),
    ],
)
def test_bad_arguments_are_refused(pets, monkeypatch, paths, options, message):
    monkeypatch.chdir(pets)
    with pytest.raises(sf.FeedError, match=message):
        sf.read_images(paths, **options)


@linux
def test_no_framework_is_imported(pets):
    assert run_script(pets, "io/images/count_frameworks.py") == "[0 0 0 0 0 0 0 0 0 0] 0\n"
