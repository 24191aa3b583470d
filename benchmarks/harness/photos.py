"""Folders of JPEG files, and each way of feeding `fit` from one.

Nothing here imports a framework at the top, since every loader's workers import this module.
"""

import functools
import os
from pathlib import Path

import cv2
import numpy as np

from harness.loaders import CORES

BATCH, SIDE, STORED_SIDE = 64, 224, 256
CLASSES, DISTINCT = 8, 128


def write_folder(folder, size, count, quality):
    """Parts of scikit-learn's two photos, with a sensor's grain. Most of the files are links."""
    from sklearn.datasets import load_sample_images

    rng, photos = np.random.default_rng(0), load_sample_images().images
    paths = [Path(folder, f"class_{n % CLASSES}", f"{n:06}.jpg") for n in range(count)]
    for number, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        if number >= DISTINCT:
            os.link(paths[number % DISTINCT], path)
            continue
        top, left = rng.integers(7), rng.integers(80)
        part = photos[number % 2][top : top + 420, left : left + 560, ::-1]
        image = cv2.resize(part, size, interpolation=cv2.INTER_CUBIC)
        grainy = image + rng.normal(0, 2, (*image.shape[:2], 1))
        cv2.imwrite(
            str(path), grainy.clip(0, 255).astype("uint8"), [cv2.IMWRITE_JPEG_QUALITY, quality]
        )


def listed(folder):
    paths = sorted(map(str, Path(folder).glob("*/*.jpg")))
    return paths, np.array([int(Path(path).parent.name[6:]) for path in paths], "int32")


def crop_and_flip(sample, rng):
    image, label = sample
    top, left = rng.integers(STORED_SIDE - SIDE + 1), rng.integers(STORED_SIDE - SIDE + 1)
    image = image[top : top + SIDE, left : left + SIDE]
    return cv2.flip(image, 1) if rng.random() < 0.5 else image, label


@functools.cache
def _memory():
    return os.memfd_create("images")


def write_and_crop(sample, rng):
    """The least that any cache in memory must add: the machine's price for fresh pages."""
    os.write(_memory(), sample[0])
    return crop_and_flip(sample, rng)


def ours(folder, augments=False, cached=False, path=None, writes=False, **settings):
    import keras_sharedfeed as sf

    images = sf.read_images(folder, image_size=STORED_SIDE if augments else SIDE)
    source = sf.cache(images, path=path) if cached else images
    transform = write_and_crop if writes else crop_and_flip if augments else None
    return sf.SharedQueueDataset(source, BATCH, transform=transform, **settings)


def from_directory(folder):
    import keras

    return keras.utils.image_dataset_from_directory(
        folder, batch_size=BATCH, image_size=(SIDE, SIDE), verbose=False
    )


def tf_data(folder, dtype="uint8", ratio=1, cached=False):
    import tensorflow as tf

    def load(path, label):
        image = tf.io.decode_jpeg(tf.io.read_file(path), 3, ratio=ratio)
        side = STORED_SIDE if cached else SIDE
        return tf.cast(tf.image.resize(image, (side, side)), dtype), label

    def augment(image, label):
        image = tf.image.random_crop(image, (SIDE, SIDE, 3))
        return tf.image.random_flip_left_right(image), label

    parallel = {"num_parallel_calls": tf.data.AUTOTUNE, "deterministic": False}
    files = tf.data.Dataset.from_tensor_slices(listed(folder))
    if cached:
        samples = files.map(load, **parallel).cache().shuffle(len(files)).map(augment, **parallel)
    else:
        samples = files.shuffle(len(files)).map(load, **parallel)
    return samples.batch(BATCH).prefetch(tf.data.AUTOTUNE)


class ByOpenCV:
    def __init__(self, folder, ratio):
        self.paths, self.labels = listed(folder)
        self.flags = (
            cv2.IMREAD_COLOR if ratio == 1 else getattr(cv2, f"IMREAD_REDUCED_COLOR_{ratio}")
        )

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = cv2.resize(cv2.imread(self.paths[index], self.flags), (SIDE, SIDE))
        return cv2.cvtColor(image, cv2.COLOR_BGR2RGB), self.labels[index]


def data_loader(folder, num_workers=CORES, ratio=1):
    return loaded(ByOpenCV(folder, ratio), num_workers)


def loaded(samples, num_workers):
    from torch.utils.data import DataLoader

    cv2.setNumThreads(0)
    options = {"shuffle": True, "num_workers": num_workers, "persistent_workers": True}
    return DataLoader(samples, BATCH, **options)
