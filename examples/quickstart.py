"""Train a small CNN on 8x8 digits twice, once starved and once well fed, and compare the plots."""

import time

import keras
import numpy as np
from sklearn.datasets import load_digits

import keras_sharedfeed as sf


def load_and_augment(sample, rng):
    image, label = sample
    time.sleep(0.0005)  # stands in for reading a file from a slow disk
    if rng.random() < 0.3:
        image = np.roll(image, rng.choice([-1, 1]), axis=rng.integers(2))
    return image + rng.normal(0, 0.05, image.shape).astype("float32"), label


def build_model():
    model = keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            keras.layers.Conv2D(32, 3, padding="same", activation="relu"),
            keras.layers.Conv2D(32, 3, activation="relu"),
            keras.layers.Flatten(),
            keras.layers.Dense(10, activation="softmax"),
        ]
    )
    model.compile(
        keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
    return model


digits = load_digits()
order = np.random.default_rng(0).permutation(len(digits.target))
images = (digits.images[order, ..., None] / 16).astype("float32")
labels = digits.target[order]

for name, workers in [("starved", 1), ("well_fed", 10)]:
    keras.utils.set_random_seed(0)
    model = build_model()
    with sf.SharedQueueDataset(
        (images[:1440], labels[:1440]),
        batch_size=32,
        transform=load_and_augment,
        workers=workers,
        name=name,
    ) as train:
        history = model.fit(train, epochs=10, callbacks=[sf.FeedMonitor("logs")], verbose=0)
    _, accuracy = model.evaluate(images[1440:], labels[1440:], verbose=0)
    waited = np.mean(history.history["input_wait"])
    print(f"{name}: accuracy {accuracy:.1%}; steps waited for data {waited:.0%} of the time")

print("See the plots with: tensorboard --logdir logs")
