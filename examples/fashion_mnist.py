"""Train a CNN on Fashion-MNIST (Zalando Research), with flips and shifts made in the producers."""

import argparse
import gzip
from pathlib import Path

import keras
import numpy as np

import keras_sharedfeed as sf

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")  # apt install dataset-fashion-mnist


def read_idx(folder, name):
    """An IDX file of bytes: its rank is the fourth byte, and its shape follows."""
    path = folder / name
    data = (
        path.read_bytes()
        if path.exists()
        else gzip.decompress((folder / f"{name}.gz").read_bytes())
    )
    shape = np.frombuffer(data, ">u4", count=data[3], offset=4)
    return np.frombuffer(data, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def load(folder):
    if folder is None:
        return keras.datasets.fashion_mnist.load_data()
    return [
        (
            read_idx(folder, f"{part}-images-idx3-ubyte"),
            read_idx(folder, f"{part}-labels-idx1-ubyte"),
        )
        for part in ("train", "t10k")
    ]


def augment(sample, rng):
    image, label = sample
    flip, down, right = rng.integers([2, 3, 3])
    return np.roll(image[:, ::-1] if flip else image, (down - 1, right - 1), (0, 1)), label


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "folder",
    nargs="?",
    type=Path,
    default=DEBIAN_FOLDER if DEBIAN_FOLDER.is_dir() else None,
    help="of the four IDX files; by default Debian's, or else a download by keras.datasets",
)
parser.add_argument("--epochs", type=int, default=3)
args = parser.parse_args()
try:
    train, test = load(args.folder)
except FileNotFoundError as error:
    parser.error(f"the folder must hold the four IDX files, but {error.filename} is missing")

model = keras.Sequential(
    [
        keras.Input((28, 28)),
        keras.layers.Rescaling(1 / 255),
        keras.layers.Reshape((28, 28, 1)),
        keras.layers.Conv2D(16, 3, strides=2, activation="relu"),
        keras.layers.Conv2D(32, 3, strides=2, activation="relu"),
        keras.layers.Flatten(),
        keras.layers.Dense(128, activation="relu"),
        keras.layers.Dense(10, activation="softmax"),
    ]
)
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
history = model.fit(
    sf.SharedQueueDataset(train, batch_size=128, transform=augment, name="fashion"),
    validation_data=sf.SharedQueueDataset(test, batch_size=512, name="fashion"),
    epochs=args.epochs,
    callbacks=[sf.FeedMonitor("logs")],
    verbose=2,
)
print(f"Test accuracy: {history.history['val_accuracy'][-1]:.1%}")
print("See the plots with: tensorboard --logdir logs")
