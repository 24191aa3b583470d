"""Each layer under `sf.augment` against Keras's own: its pixels, and the spread of its draws."""

import cv2
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from sklearn.datasets import load_sample_image

import keras_sharedfeed as sf

PHOTO = cv2.resize(load_sample_image("flower.jpg"), (64, 48), interpolation=cv2.INTER_AREA)
MASK = (PHOTO[..., :1] // 64).astype("int32")
FILLS = "reflect", "wrap", "constant", "nearest"

# Each has the mean and the largest difference that it may have, in levels of 255.
EXACT, ROUNDED, SAMPLED = (0, 0), (0.5, 1), (0.6, 6)
GEOMETRY = [
    *((layers.RandomFlip, {"mode": m}, EXACT) for m in ("horizontal", "vertical")),
    (layers.RandomFlip, {}, EXACT),
    *((layers.RandomRotation, {"factor": 0.1, "fill_mode": m}, SAMPLED) for m in FILLS[::2]),
    (layers.RandomRotation, {"factor": (0.1, 0.3), "interpolation": "nearest"}, (0.2, 255)),
    (layers.RandomZoom, {"height_factor": 0.4}, SAMPLED),
    (layers.RandomZoom, {"height_factor": (0.1, 0.5), "width_factor": (-0.5, 0)}, SAMPLED),
    *(
        (
            layers.RandomTranslation,
            {"height_factor": 0.2, "width_factor": (0.1, 0.4), "fill_mode": m, "fill_value": 9},
            (1.5, 255) if m == "wrap" else SAMPLED,  # TensorFlow wraps a pixel early.
        )
        for m in FILLS
    ),
    (layers.RandomShear, {"x_factor": 0.3, "y_factor": (0.1, 0.2)}, SAMPLED),
    (layers.RandomCrop, {"height": 30, "width": 20}, EXACT),
    (layers.RandomCrop, {"height": 48, "width": 20}, EXACT),
    (layers.RandomCrop, {"height": 70, "width": 70}, ROUNDED),
    (layers.CenterCrop, {"height": 31, "width": 20}, EXACT),
    (layers.CenterCrop, {"height": 60, "width": 40}, ROUNDED),
    (layers.Resizing, {"height": 20, "width": 90}, ROUNDED),
    (layers.Resizing, {"height": 24, "width": 90, "interpolation": "nearest"}, EXACT),
    (layers.Resizing, {"height": 20, "width": 30, "interpolation": "area"}, ROUNDED),
    (layers.Resizing, {"height": 70, "width": 90, "interpolation": "bicubic"}, (1, 16)),
    (layers.Resizing, {"height": 30, "width": 20, "crop_to_aspect_ratio": True}, ROUNDED),
    (layers.Resizing, {"height": 30, "width": 90, "pad_to_aspect_ratio": True}, ROUNDED),
    (
        layers.Resizing,
        {"height": 80, "width": 70, "pad_to_aspect_ratio": True, "fill_value": 99},
        ROUNDED,
    ),
]
JITTER = dict.fromkeys(("brightness_factor", "contrast_factor", "hue_factor"), 0.2)
COLOUR = [
    (layers.RandomBrightness, {"factor": 0.3}, ROUNDED),
    (layers.RandomContrast, {"factor": 0.6}, ROUNDED),
    (layers.RandomContrast, {"factor": (0.2, 0.5)}, ROUNDED),
    (layers.RandomSaturation, {"factor": (0.2, 0.7)}, ROUNDED),
    (layers.RandomSaturation, {"factor": 0.3}, ROUNDED),
    (layers.RandomHue, {"factor": 0.4}, (1, 8)),
    (layers.RandomGrayscale, {"factor": 0.3}, ROUNDED),
    (layers.RandomColorJitter, {**JITTER, "saturation_factor": (0.3, 0.5)}, (1, 8)),
    (layers.RandomErasing, {"factor": (1, 1), "fill_value": (1, 2, 300)}, EXACT),
]


def name_of(case):
    return "-".join([case[0].__name__, *map(str, case[1].values())])


def cases(some):
    return pytest.mark.parametrize(("kind", "options", "tolerance"), some, ids=map(name_of, some))


class Fixed:
    """A generator whose draws all lie at one place of their range."""

    def __init__(self, place):
        self.random = lambda: place


@pytest.fixture
def drawing_at(monkeypatch):
    """Makes Keras draw at one place of each range, and gives a generator that does so too."""

    def fix(place):
        def uniform(shape, seed, minval=0, maxval=None, dtype="float32", **_):
            value = float(minval) + place * (float(maxval) - float(minval))
            return tf.cast(tf.fill(shape, value), dtype)

        monkeypatch.setattr(tf.random, "stateless_uniform", uniform)
        return Fixed(place)

    return fix


def assert_close(ours, theirs, tolerance, level=1):
    assert ours.shape == theirs.shape
    differences = np.abs(ours - np.asarray(theirs, "float64")) / level
    assert differences.mean() <= tolerance[0] + 1e-3 and differences.max() <= tolerance[1] + 1e-3


def by_keras(layer, image):
    return keras.ops.convert_to_numpy(layer(image[None].astype("float32"), training=True))[0]


@cases(GEOMETRY + COLOUR)
def test_a_layer_gives_the_pixels_of_keras(drawing_at, kind, options, tolerance):
    for place in (0.13, 0.83):
        rng, layer = drawing_at(place), kind(**options)
        theirs, augment = by_keras(layer, PHOTO), sf.augment([layer])
        as_bytes, as_floats = augment(PHOTO, rng), augment(PHOTO.astype("float64"), rng)
        assert (as_bytes.dtype, as_floats.dtype) == ("uint8", "float32")
        assert_close(as_bytes, theirs.clip(0, 255), tolerance)
        assert_close(as_floats, theirs, tolerance)


@cases([case for case in COLOUR if case[0] is not layers.RandomGrayscale])
def test_a_layer_keeps_to_a_value_range_of_one(drawing_at, kind, options, tolerance):
    rng, layer, image = drawing_at(0.83), kind(**options, value_range=(0, 1)), PHOTO / 255
    assert_close(sf.augment([layer])(image, rng), by_keras(layer, image), (0.01, 0.1), 1 / 255)


@cases([case for case in GEOMETRY if not case[1].get("fill_value")])
def test_a_mask_moves_as_in_keras(drawing_at, kind, options, tolerance):
    rng, layer = drawing_at(0.13), kind(**options)
    _, ours = sf.augment([layer])((PHOTO, MASK), rng)
    theirs = layer({"images": PHOTO[None], "segmentation_masks": MASK[None]})["segmentation_masks"]
    assert ours.dtype == "int32" and np.mean(ours != theirs.numpy()[0]) < 0.005


@pytest.mark.parametrize("choice", range(11))
def test_each_choice_of_rand_augment_gives_the_pixels_of_keras(drawing_at, choice):
    rng = drawing_at((choice + 0.5) / 11)
    for image, high in [(PHOTO // 2 + 9, 255), (((PHOTO + 0.5) / 256).astype("f"), 1)]:
        layer = layers.RandAugment((0, high), num_ops=1, factor=0.8)
        assert len(layer._AUGMENT_LAYERS) == 11
        theirs = by_keras(getattr(layer, layer._AUGMENT_LAYERS[choice]), image)
        assert_close(sf.augment([layer])(image, rng), theirs, SAMPLED, high / 255)


def test_rand_augment_makes_as_many_choices_as_it_is_told(drawing_at):
    rng, layer = drawing_at(3.5 / 11), layers.RandAugment(num_ops=3)  # That is its brightness.
    assert sf.augment([layer])(np.zeros((2, 2, 3), "f"), rng) == pytest.approx(3 * 255 * 1.75 / 11)


RANDOM = [case for case in GEOMETRY + COLOUR if case[0].__name__.startswith("Random")]
NOISE = layers.RandomErasing, {"factor": 0.9, "scale": (0.1, 0.6)}, None


@cases([*{case[0]: case for case in reversed(RANDOM)}.values(), RANDOM[2], RANDOM[7], NOISE])
def test_a_layer_draws_as_keras_does(kind, options, tolerance):
    """Kolmogorov and Smirnov's test, on a few weighted sums of the pixels."""
    count, rng, layer = 500, np.random.default_rng(0), kind(**options, seed=1)
    image = PHOTO[8:44, 16:40].astype("float32")
    batches = [1] * count if kind is layers.RandomCrop else [count]  # It draws once for a batch.
    theirs = np.concatenate([layer(np.stack([image] * n), training=True) for n in batches])
    ours = sf.augment([layer])(np.stack([image] * count), rng)
    weights = cv2.resize(rng.normal(size=(3, 3, 12)), ours.shape[2:0:-1]).reshape(-1, 4)
    sums = np.concatenate([ours, theirs]).reshape(2 * count, -1) @ weights
    sums += rng.normal(size=sums.shape) * sums.std(0) / 20  # It hides differences of rounding.
    gaps = np.cumsum(np.where(sums.argsort(0) < count, 1, -1), 0) / count
    assert sums.std() > 0 and np.abs(gaps).max() < 0.13


@pytest.mark.parametrize(
    "form",
    [
        *("xyxy", "yxyx", "xywh", "center_xywh", "center_yxhw"),
        *("rel_xyxy", "rel_yxyx", "rel_xywh", "rel_center_xywh"),
    ],
)
def test_boxes_move_as_in_keras_in_each_format(drawing_at, form):
    rng, size = drawing_at(0.83), {"height": 48, "width": 64}
    corners = np.array([[4, 6, 30, 20], [40, 30, 62, 47], [60, 1, 63, 5]], "float32")
    boxes = keras.utils.bounding_boxes.convert_format(corners, "xyxy", form, **size).numpy()
    layer = layers.RandomTranslation(0.1, 0.2, bounding_box_format=form)
    given = {"boxes": boxes, "labels": np.array([1, 2, 3])}
    ours = sf.augment([layer])({"images": PHOTO, "bounding_boxes": given}, rng)["bounding_boxes"]
    batch = {"images": PHOTO[None], "bounding_boxes": {k: v[None] for k, v in given.items()}}
    theirs = layer(batch, training=True)["bounding_boxes"]
    assert ours["boxes"] == pytest.approx(np.asarray(theirs["boxes"])[0], abs=1e-4)
    assert ours["labels"].tolist() == np.asarray(theirs["labels"])[0].tolist() == [1, 2, -1]


def test_fused_layers_differ_from_keras_only_in_sharpness_and_near_the_edges(drawing_at):
    rng, smooth = drawing_at(0.3), cv2.GaussianBlur(cv2.resize(PHOTO, (128, 96)), (0, 0), 3)
    chain = layers.Pipeline(
        [
            layers.Resizing(80, 100),
            layers.RandomCrop(64, 64),
            layers.RandomFlip("horizontal"),
            layers.RandomRotation(0.1),
            layers.RandomZoom(0.2),
            layers.RandomTranslation(0.1, 0.1),
            layers.RandomContrast(0.2),
        ]
    )
    ours, theirs = sf.augment(chain)(smooth, rng), by_keras(chain, smooth)
    assert_close(ours[8:-8, 8:-8], theirs[8:-8, 8:-8], (1, 4))
