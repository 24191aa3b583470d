"""The work that the loaders race on. Each workload is a source whose label is the sample's index.

Nothing here imports a framework at the top, since every loader's workers import this module.
"""

import io
import time
from pathlib import Path

import numpy as np
from PIL import Image


def compute(seconds):
    """Holds the GIL for that much CPU time, however fast the machine is."""
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        sum(number * number for number in range(100))


class Workload:
    batch_size = 32
    batches = 20_000  # in an epoch: more than a race gets through
    step_seconds = 0.0  # for which each step sleeps, as if a GPU were at work
    stored = 512  # distinct samples
    dtype = "float32"

    def __len__(self):
        return self.batches * self.batch_size

    def __getitem__(self, index):
        return self.load(index % self.stored), np.int64(index)

    def tf_batches(self, tf, indices):
        """The same work in tf.data's own ops, from a dataset of indices."""
        table = tf.constant(self.table)
        gather = lambda ids: (tf.gather(table, ids % self.stored), ids)  # noqa: E731
        return indices.batch(self.batch_size).map(gather, tf.data.AUTOTUNE)


class Small(Workload):
    """32x100 floats, trivial model"""

    shape = (100,)

    def __init__(self):
        self.table = np.random.default_rng(0).random((self.stored, *self.shape), "float32")

    def load(self, index):
        return self.table[index]


class Images(Small):
    """64x224x224x3 floats from memory, trivial model"""

    batch_size, batches, shape = 64, 4000, (224, 224, 3)


class Epochs(Small):
    """epochs of 10 batches, 5 ms step"""

    batches, step_seconds = 10, 0.005


class Python(Small):
    """1 ms of pure Python a sample, 10 ms step"""

    batches, step_seconds = 2000, 0.010

    def load(self, index):
        compute(0.001)
        return self.table[index]

    tf_batches = None  # the point of it is that it has no form in ops


class Waiting(Small):
    """2 ms of waiting a sample, 10 ms step"""

    batches, step_seconds = 2000, 0.010

    def load(self, index):
        time.sleep(0.002)
        return self.table[index]


class Jumping(Python):
    """2 ms of waiting a sample after a cheap start, 10 ms step"""

    def __init__(self):
        super().__init__()
        self.jump_at = None  # on time.monotonic()

    def load(self, index):
        if self.jump_at is None or time.monotonic() > self.jump_at:
            time.sleep(0.002)
        return self.table[index]


class Bursty(Waiting):
    """one batch in 20 waits 100 ms, 10 ms step"""

    def __getitem__(self, index):
        if index % (20 * self.batch_size) == 0:
            time.sleep(0.1)
        return self.table[index % self.stored], np.int64(index)


class Jpeg(Workload):
    """JPEG decode, crop, flip and scale, batches of 32"""

    batches, stored, shape = 2000, 128, (224, 224, 3)

    def __init__(self):
        rng, self.files = np.random.default_rng(0), []
        for _ in range(self.stored):
            coarse = Image.fromarray(rng.integers(0, 256, (32, 40, 3), "uint8"))
            file = io.BytesIO()
            coarse.resize((320, 256), Image.Resampling.BICUBIC).save(file, "JPEG", quality=90)
            self.files.append(file.getvalue())

    def load(self, index):
        top, left = index % 32, index % 96
        image = Image.open(io.BytesIO(self.files[index])).crop((left, top, left + 224, top + 224))
        if index % 2:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return np.asarray(image, "float32") / 255

    def tf_batches(self, tf, indices):
        files = tf.constant(self.files)

        def load(label):
            index = tf.cast(label % self.stored, tf.int32)
            image = tf.io.decode_jpeg(files[index], 3, dct_method="INTEGER_ACCURATE")
            image = tf.slice(image, [index % 32, index % 96, 0], self.shape)
            image = tf.cond(index % 2 == 1, lambda: image[:, ::-1], lambda: image)
            return tf.cast(image, tf.float32) / 255, label

        return indices.map(load, tf.data.AUTOTUNE).batch(self.batch_size)


class Photos(Workload):
    """640x427 photos: decode, crop and flip, as bytes"""

    batches, stored, shape, dtype = 2000, 2, (224, 224, 3), "uint8"

    def __init__(self):
        from sklearn.datasets import load_sample_images

        self.files = [Path(path).read_bytes() for path in load_sample_images().filenames]

    def __getitem__(self, index):
        top, left = index % 203, index % 415
        image = Image.open(io.BytesIO(self.files[index % self.stored]))
        image = image.crop((left, top, left + 224, top + 224))
        if index % 4 > 1:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return np.asarray(image), np.int64(index)

    tf_batches = None


RACED = {
    "images": Images,
    "jpeg": Jpeg,
    "photos": Photos,
    "python": Python,
    "small": Small,
    "epochs": Epochs,
}
