"""From a folder with a folder for each class to a trained model: image_classifier.py FOLDER"""

import sys

import keras
from keras import layers

import keras_sharedfeed as sf

photos = sf.cache(sf.read_images(sys.argv[1], image_size=(32, 32)))  # decoded once
train, held = sf.SharedQueueDataset(photos, batch_size=32).split(0.8, stratify=True)
convolutions = [layers.Conv2D(n, 3, strides=2, activation="relu") for n in (32, 64)]
head = [layers.Flatten(), layers.Dense(len(photos.class_names))]
model = keras.Sequential([layers.Rescaling(1 / 255), *convolutions, *head])
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(True), metrics=["accuracy"])
model.fit(train, validation_data=held, epochs=5, callbacks=[sf.FeedMonitor("logs")], verbose=2)
print(f"Accuracy: {model.evaluate(held, verbose=0)[1]:.1%}")
