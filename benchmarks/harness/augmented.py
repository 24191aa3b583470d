"""Each way of feeding `fit` augmented photos. As in photos.py, no framework is imported here."""

import os

import cv2
import numpy as np

from harness import photos
from harness.loaders import CORES
from harness.photos import BATCH, SIDE, STORED_SIDE


def layers_of(kind):
    from keras import layers

    if kind == "crop":
        return [layers.RandomCrop(SIDE, SIDE), layers.RandomFlip("horizontal")]
    if kind == "RandAugment":
        return [layers.RandAugment()]
    return [
        layers.RandomFlip("horizontal"),
        layers.RandomRotation(0.1),
        layers.RandomZoom(0.2),
        layers.RandomTranslation(0.1, 0.1),
        layers.RandomContrast(0.2),
    ]


def by_hand(sample, rng):
    """The five layers as one warp and one sum, with one mean for all channels."""
    image, label = sample
    flip, angle, zoom, x, y, contrast = rng.uniform(-1, 1, 6)
    matrix = cv2.getRotationMatrix2D((SIDE / 2, SIDE / 2), 36 * angle, 1 / (1 + 0.2 * zoom))
    if flip < 0:
        matrix = matrix @ np.array([[-1, 0, SIDE - 1], [0, 1, 0], [0, 0, 1]])
    matrix[:, 2] += 0.1 * SIDE * x, 0.1 * SIDE * y
    image = cv2.warpAffine(image, matrix, (SIDE, SIDE), borderMode=cv2.BORDER_REFLECT)
    gain, mean = 1.1 + 0.1 * contrast, sum(cv2.mean(image)) / 3
    return cv2.addWeighted(image, gain, image, 0, (1 - gain) * mean), label


def ours(folder, kind, cached=False, path=None):
    import keras_sharedfeed as sf

    images = sf.read_images(folder, image_size=STORED_SIDE if kind == "crop" else SIDE)
    transform = by_hand if kind == "by hand" else sf.augment(layers_of(kind))
    source = sf.cache(images, path=path) if cached else images
    return sf.SharedQueueDataset(source, BATCH, transform=transform)


def stock(folder, kind):
    """For RandAugment, a few batches are decoded beforehand."""
    import keras
    import tensorflow as tf

    batches, pipeline = photos.from_directory(folder), keras.layers.Pipeline(layers_of(kind))
    batches = batches.take(2).cache().repeat() if kind == "RandAugment" else batches
    return batches.map(lambda x, y: (pipeline(x), y), tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)


class ByAlbumentations(photos.ByOpenCV):
    def __init__(self, folder):
        os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Or importing it would ask a server.
        import albumentations as a

        super().__init__(folder, 1)
        ranges = {"scale": (0.8, 1.2), "translate_percent": (-0.1, 0.1), "rotate": (-36, 36)}
        self.transform = a.Compose(
            [
                a.HorizontalFlip(),
                a.Affine(**ranges, keep_ratio=True, border_mode=cv2.BORDER_REFLECT, p=1),
                a.RandomBrightnessContrast(0, (0, 0.2), p=1),
            ]
        )

    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return self.transform(image=image)["image"], label


def data_loader(folder, num_workers=CORES):
    return photos.loaded(ByAlbumentations(folder), num_workers)
