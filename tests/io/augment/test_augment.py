"""What `sf.augment` takes, how it fuses layers, and what it refuses."""

import collections
import pickle
import sys

import cv2
import keras
import numpy as np
import pytest
from keras import layers
from marks import linux, unwarned
from PIL import Image

import keras_sharedfeed as sf

IMAGE = np.random.default_rng(0).integers(0, 256, (40, 50, 3), "uint8")
IMAGE.flags.writeable = False


def moving(**options):
    return [
        layers.Resizing(60, 64, pad_to_aspect_ratio=True, bounding_box_format="xyxy"),
        layers.RandomFlip(),
        layers.RandomRotation(0.2, **options),
        layers.RandomCrop(50, 56),
        layers.RandomShear(0.1, 0.1, **options),
        layers.RandomZoom(0.2, 0.2, **options),
    ]


def rng(seed=0):
    return np.random.default_rng(seed)


@pytest.fixture
def resamplings(monkeypatch):
    calls = []
    for name in ("warpAffine", "resize"):
        stock = getattr(cv2, name)
        monkeypatch.setattr(cv2, name, lambda *a, f=stock: calls.append(f.__name__) or f(*a))
    return calls


@pytest.mark.quick
def test_neighbouring_geometric_layers_resample_once(resamplings):
    sf.augment([layers.Resizing(61, 64), *moving()[1:]])(IMAGE, rng())
    assert resamplings == ["warpAffine"]


def test_crops_and_flips_do_not_resample(resamplings):
    crops = [layers.CenterCrop(30, 30), layers.RandomFlip("horizontal"), layers.RandomCrop(29, 29)]
    seen = {sf.augment(crops)(IMAGE, rng(seed)).tobytes() for seed in range(60)}
    parts = [IMAGE[5 + y : 34 + y, 10 + x : 39 + x] for y in (0, 1) for x in (0, 1)]
    assert seen == {part[:, ::way].tobytes() for part in parts for way in (1, -1)}
    assert not resamplings


def test_layers_with_other_fills_keep_their_own():
    shifts = [
        layers.RandomTranslation((0, 0), (0.1, 0.1), "constant", fill_value=7),
        layers.RandomTranslation((0, 0), (0.1, 0.1), "constant", fill_value=9),
    ]
    row = sf.augment(shifts)(np.ones((2, 20, 1), "uint8"))[0, :, 0]
    assert row.tolist() == [9, 9, 7, 7, *[1] * 16]


def test_wrap_brings_back_on_one_side_what_leaves_on_the_other():
    shift = layers.RandomTranslation((0.1, 0.1), (-0.2, -0.2), "wrap")
    np.testing.assert_array_equal(sf.augment(shift)(IMAGE), np.roll(IMAGE, (4, -10), (0, 1)))


@pytest.mark.parametrize("first", [[], [layers.Resizing(80, 100)]])
def test_what_a_crop_has_cut_off_does_not_come_back_as_fill(first):
    shift = layers.RandomTranslation((0, 0), (0.5, 0.5), "constant")
    image = sf.augment([*first, layers.CenterCrop(20, 20), shift])(IMAGE | 1)
    assert not image[:, :7].any() and image[:, 10:].all()


@pytest.mark.parametrize("seed", range(4))
def test_the_mask_and_the_box_of_an_object_stay_on_it(seed):
    image, mask = np.zeros((40, 50, 3), "uint8"), np.zeros((40, 50), "int64")
    image[14:24, 20:34], mask[14:24, 20:34] = 200, 1 << 40
    boxes = {"boxes": [[20, 14, 34, 24], [-1] * 4], "labels": [5, -1], "ids": [8, 9]}
    sample = {"images": image, "segmentation_masks": mask, "bounding_boxes": boxes, "labels": 3}
    moved = sf.augment(moving(fill_mode="constant", fill_value=30))(sample, rng(seed))
    is_object, found = moved["segmentation_masks"] > 0, moved["bounding_boxes"]
    assert np.unique(moved["segmentation_masks"]).tolist() == [0, 1 << 40]
    assert np.mean(is_object != (moved["images"][..., 0] > 100)) < 0.01
    rows, columns = np.nonzero(is_object)
    around = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    assert found["boxes"][0] == pytest.approx(around, abs=1.5)
    assert found["boxes"][1].tolist() == [-1] * 4 and found["labels"].tolist() == [5, -1]
    assert (found["ids"], moved["labels"]) == ([8, 9], 3)


def test_a_box_that_is_cropped_away_loses_its_label_and_no_boxes_stay_none():
    crop = sf.augment(layers.CenterCrop(20, 20, bounding_box_format="xywh"))
    given = {"boxes": np.array([[0, 0, 9, 9], [10, 10, 10, 10]]), "labels": np.uint8([200, 201])}
    _, boxes = crop((IMAGE, given))
    assert boxes["labels"].tolist() == [-1, 201] and boxes["boxes"][1].tolist() == [0, 0, 5, 10]
    assert crop((IMAGE, {"boxes": [], "labels": []}))[1]["boxes"].shape == (0, 4)


Pair = collections.namedtuple("Pair", "image target")


def test_a_sample_keeps_its_structure():
    augment, one_hot = (
        sf.augment(keras.Sequential(moving())),
        np.eye(5, dtype=bool)[IMAGE[..., 0] % 5],
    )
    image = augment(IMAGE, rng())
    np.testing.assert_array_equal(augment(Image.fromarray(IMAGE), rng()), image)
    np.testing.assert_array_equal(augment(IMAGE[..., 0], rng()), image[..., 0])
    assert augment([IMAGE, "cat"], rng())[1] == "cat"
    assert augment((IMAGE, np.eye(3)[1], 0.5), rng())[1].tolist() == [0, 1, 0]
    pair = augment(Pair(IMAGE, one_hot), rng())
    assert pair.target.shape == (50, 56, 5) and pair.target.dtype == bool
    np.testing.assert_array_equal(pair.image, image)
    others = augment({"images": IMAGE, "text": np.eye(3), "words": [[1], [2, 3]]}, rng())
    assert others["text"].shape == (3, 3) and others["words"] == [[1], [2, 3]]


@pytest.mark.parametrize("channels", [1, 2, 4, 5, 13])
def test_any_number_of_channels_gets_what_one_gets(channels):
    jitter = layers.RandomColorJitter(brightness_factor=0.2, contrast_factor=0.3)
    augment = sf.augment([*moving(), jitter, layers.RandomErasing((1, 1), fill_value=3)])
    for dtype in ("uint8", "float32"):
        grey = IMAGE[..., :1].astype(dtype)
        many, one = augment(grey.repeat(channels, 2), rng()), augment(grey, rng())
        assert many.shape == (50, 56, channels) and np.abs(many - one.astype(float)).mean() < 1.5


def test_rand_augment_takes_grey_images_and_leaves_its_input_alone():
    augment = sf.augment([layers.RandAugment(num_ops=40), layers.RandomErasing((1, 1))])
    for image in (IMAGE, IMAGE[..., :1], np.broadcast_to(np.float32(7), (9, 9, 3))):
        result = augment(image, rng())
        assert result.shape == image.shape and np.isfinite(result).all()


def test_each_row_of_a_batch_has_draws_of_its_own():
    images, masks = np.stack([IMAGE] * 8), np.stack([IMAGE[..., 0]] * 8)
    x, y, weights = sf.augment(layers.RandomCrop(9, 9))((images, masks, np.eye(8)), rng())
    assert x.shape == (8, 9, 9, 3) and len({row.tobytes() for row in x}) > 4
    np.testing.assert_array_equal(x[..., 0], y)
    np.testing.assert_array_equal(weights, np.eye(8))


@linux
@unwarned
def test_producers_need_no_framework_and_give_what_the_trainer_would(dataset):
    augment = sf.augment([*moving(), layers.RandAugment(), layers.RandomBrightness(0.1, [0, 255])])
    assert b"keras.src" not in pickle.dumps(augment)

    def transform(sample):
        return *augment(sample), {"keras", "tensorflow", "jax", "torch"} & {*sys.modules} != set()

    source = sf.cache([(IMAGE, n) for n in range(8)])
    inline, apart = (
        next(iter(dataset(source, 8, transform=transform, seed=1, workers=n))) for n in (0, 2)
    )
    np.testing.assert_array_equal(inline[0], apart[0])
    assert not apart[2].any() and len({row.tobytes() for row in apart[0]}) == 8


def test_a_cache_takes_layers_that_draw_nothing(dataset):
    small = sf.cache([IMAGE] * 2, sf.augment([layers.Resizing(8, 8), layers.CenterCrop(4, 6)]))
    assert next(iter(dataset(small, 2, workers=0))).shape == (2, 4, 6, 3)
    with pytest.raises(ValueError, match="same result in every pass"):
        sf.cache([IMAGE], sf.augment([layers.RandomFlip()]))


class MyFlip(layers.RandomFlip):
    pass


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (lambda: layers.Rescaling(2), "the layer Rescaling. Put it at the start of the model"),
        (lambda: keras.Sequential([layers.MixUp()]), "MixUp.*batch_transform"),
        (MyFlip, "your layer MyFlip"),
        (lambda: np.sqrt, "Keras's image layers.*sqrt"),
        (lambda: layers.RandomFlip, "Keras's image layers.*class"),
        (lambda: layers.Resizing(4, 4, antialias=True), 'antialias=True.*"area"'),
        (lambda: layers.Resizing(4, 4, "gaussian"), "interpolation='gaussian'"),
        (lambda: layers.Resizing(4, 4, "nearest", True, True), "Drop one"),
        (lambda: layers.RandomFlip("both"), "mode must be"),
        (lambda: layers.RandomFlip(data_format="channels_first"), "channels last"),
    ],
)
def test_another_layer_or_option_is_refused_by_name(given, message):
    with pytest.raises(sf.FeedError, match=message):
        sf.augment([given()])


BOXES = {"boxes": np.zeros((2, 4)), "labels": [1, 2]}


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        (("cat.jpg", 1), "Decode it first"),
        (IMAGE.transpose(2, 0, 1), "channels last"),
        ({"image": IMAGE}, r"dict with \"images\", but is \{'image'"),
        ((IMAGE, IMAGE[::2]), r"Field \[1\] has shape \(20, 50, 3\)"),
        ((IMAGE, [[1, 2, 3, 4]]), "boxes as a dict"),
        ({"images": IMAGE, "bounding_boxes": np.zeros((2, 4))}, "boxes as a dict"),
        ({"images": IMAGE, "segmentation_masks": IMAGE[1:]}, "its image's size"),
        ((IMAGE, {"boxes": np.zeros((2, 4))}), '"boxes" and "labels"'),
        ((IMAGE, BOXES), "they name none"),
        (IMAGE[..., :1], "need 3 channels, but the image has 1"),
    ],
)
def test_a_sample_that_cannot_be_done_right_is_refused(sample, message):
    with pytest.raises(sf.FeedError, match=message):
        sf.augment([layers.RandomFlip(), layers.RandomHue(0.1)])(sample)


def test_a_value_range_for_floats_is_refused_for_bytes():
    with pytest.raises(ValueError, match=r"RandomBrightness has \(0, 1\)"):
        sf.augment([layers.RandomBrightness(0.1, (0, 1))])(IMAGE)


def test_the_source_is_safe_from_code_that_follows_a_crop(dataset):
    def collate(images):
        images[0][...] = 0
        return np.stack(images)

    source, crop = [IMAGE.copy()], sf.augment(layers.CenterCrop(8, 8))
    assert not next(iter(dataset(source, 1, transform=crop, collate=collate, workers=0))).any()
    np.testing.assert_array_equal(source[0], IMAGE)
