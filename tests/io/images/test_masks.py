"""`read_images(masks=)`, and labels that must agree between two readers."""

import numpy as np
import pytest
from marks import everywhere, unwarned
from PIL import Image

import keras_sharedfeed as sf

pytestmark = unwarned
CLASSES = np.uint8([[0, 1, 1], [2, 3, 0]]).repeat(4, 0).repeat(4, 1)


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(path, **options)
    return path


def with_palette(classes):
    image = Image.fromarray(classes)
    image.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0, 128, 128, 0])
    return image


def numbered(folder, image, mask, numbers=range(1, 13)):
    """Both files of a pair hold their number in each pixel."""
    for number in numbers:
        for name in (image, mask):
            save(folder / name.format(number), np.full((4, 4), number, "uint8"))


def pairs_of(source):
    return sorted((image.max(), mask.max()) for image, mask in source)


STORED = {
    "palette": (with_palette(CLASSES), CLASSES),
    "grey": (CLASSES, CLASSES),
    "16 bits": (CLASSES.astype("uint16") * 1001, CLASSES.astype(int) * 1001),
    "one bit": (CLASSES > 1, CLASSES > 1),
    "grey as colours": (np.dstack([CLASSES] * 3), CLASSES),
}


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("kind", STORED)
def test_a_mask_keeps_its_class_numbers(tmp_path, kind, suffix):
    stored, expected = STORED[kind]
    save(tmp_path / "images/a.jpg", np.zeros((8, 12, 3), "uint8"))
    save(tmp_path / f"masks/a.{suffix}", stored)
    for options, part in [
        ({}, expected),
        ({"image_size": (2, 3), "interpolation": "bicubic"}, expected[::4, ::4]),
        ({"image_size": 8, "crop_to_aspect_ratio": True}, expected[:, 2:10]),
    ]:
        image, mask = sf.read_images(tmp_path / "images", masks=tmp_path / "masks", **options)[0]
        np.testing.assert_array_equal(mask, part.astype("int32")[..., None], strict=True)
        assert image.shape == (*part.shape, 3)


@pytest.mark.parametrize(
    ("image", "mask", "images", "masks"),
    [
        ("a/f{}.png", "b/f{}_mask.png", "a", "b"),
        ("a/{}.bmp", "b/seg_{}.png", "a", "b"),
        ("a/{}.png", "b/{}.png.png", "a", "b/*"),
        ("f{}.png", "f{}_mask.png", ".", "*_mask.png"),
        ("a/video{}/0.png", "b/video{}/0.png", "a", "b"),
        ("case{}/image/0.png", "case{}/mask/0.png", "*/image/*", "*/mask/*"),
    ],
)
def test_masks_are_paired_by_name(tmp_path, image, mask, images, masks):
    numbered(tmp_path, image, mask)
    source = sf.read_images(tmp_path / images, masks=tmp_path / masks)
    assert pairs_of(source) == [(n, n) for n in range(1, 13)]


@everywhere
def test_batches_of_pairs_are_the_same_through_a_cache(dataset, tmp_path, options):
    numbered(tmp_path, "a/f{}.png", "b/f{}_mask.png")
    source = sf.read_images(tmp_path / "a/f?.png", masks=tmp_path / "b", image_size=2)
    for one in (source, sf.cache(source)):
        ((images, masks),) = dataset(one, 12, **options)
        assert images[:, 0, 0, 0].tolist() == masks[:, 1, 1, 0].tolist() == [*range(1, 10)]


@pytest.mark.parametrize(
    ("images", "masks", "message"),
    [
        (["1", "2"], ["1_m"], r"2\.png has none"),
        (["1", "2"], ["1", "2", "old/2"], r"2\.png has both"),
        (["1", "2"], ["11", "12"], r"1\.png has none"),
    ],
)
def test_an_image_with_no_mask_or_with_two_is_refused(tmp_path, images, masks, message):
    for folder, names in {"a": images, "b": masks}.items():
        for name in names:
            save(tmp_path / folder / f"{name}.png", CLASSES)
    with pytest.raises(sf.FeedError, match=message):
        sf.read_images(tmp_path / "a", masks=tmp_path / "b")


@pytest.mark.parametrize(
    ("mask", "message"),
    [(with_palette(CLASSES).convert("RGB"), "holds colours"), (CLASSES.T, "image's proportions")],
)
def test_a_mask_that_cannot_be_right_is_named(dataset, tmp_path, mask, message):
    paths = save(tmp_path / "a/1.png", CLASSES), save(tmp_path / "b/1_m.png", mask)
    source = sf.read_images(paths[0], masks=paths[1], image_size=4)
    with pytest.raises(sf.FeedError, match=rf"1_m\.png: .*{message}"):
        list(dataset(source, 1, workers=0))


def test_a_mask_fits_its_image_as_that_is_shown(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    image = save(tmp_path / "a/1.jpg", np.rot90(CLASSES * 80), exif=exif, quality=100)
    pixels, mask = sf.read_images(image, masks=save(tmp_path / "b/1.png", CLASSES))[0]
    np.testing.assert_allclose(pixels[..., :1], mask * 80, atol=5)


@pytest.mark.parametrize("kind", ["palette", "16 bits"])
def test_a_mask_that_would_be_read_as_brightness_is_refused(tmp_path, kind):
    path = save(tmp_path / "a.png", STORED[kind][0])
    with pytest.raises(sf.FeedError, match="masks="):
        sf.read_images(path, labels=None, color_mode="grayscale", interpolation="nearest")


def test_a_missing_first_file_may_be_skipped_and_hides_no_mask(dataset, tmp_path):
    paths = [tmp_path / "gone.png", save(tmp_path / "a.png", STORED["palette"][0])]
    source = sf.read_images(paths, labels=None, interpolation="nearest")
    with pytest.warns(sf.FeedWarning, match="Skipped"):
        assert [*map(len, dataset(source, 2, on_error="skip", workers=0))] == [1]
    with pytest.raises(sf.FeedError, match="masks="):
        sf.read_images(paths, labels=None, color_mode="grayscale", interpolation="nearest")


def test_a_tuple_of_readers_whose_names_pair_otherwise_is_refused(dataset, tmp_path):
    def tuple_of_readers():
        return tuple(sf.read_images(tmp_path / name, labels=None) for name in "ab")

    numbered(tmp_path, "a/f{}.png", "b/f{}_mask.png", range(1, 10))
    ((images, masks),) = dataset(tuple_of_readers(), 12, workers=0)
    np.testing.assert_array_equal(images, masks)
    numbered(tmp_path, "a/f{}.png", "b/f{}_mask.png")
    with pytest.raises(sf.FeedError, match=r"f1\.png would get .*f10_mask\.png.*masks="):
        dataset(tuple_of_readers(), 12)


def test_a_folder_that_lacks_a_class_cannot_validate_until_it_has_the_names(dataset, tmp_path):
    import keras

    for name in ("train/cat", "train/dog", "train/fox", "held/cat", "held/fox"):
        save(tmp_path / name / "1.png", CLASSES)
    train, held = (sf.read_images(tmp_path / name) for name in ("train", "held"))
    model = keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(3, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy")

    def fit(held):
        pair = [dataset(one, 3, workers=0) for one in (train, held)]
        model.fit(pair[0], validation_data=pair[1], verbose=0)

    for use in (
        lambda: fit(sf.cache(held)),
        lambda: model.evaluate(dataset(held, 3)),
        lambda: sf.interleave([held, train]),
    ):
        with pytest.raises(sf.FeedError, match=r"'fox' has 1 here and 2.*train\.class_names"):
            use()
    assert model.optimizer.iterations == 0
    fit(named := sf.read_images(tmp_path / "held", class_names=train.class_names))
    assert [label for _, label in named] == [0, 2]
