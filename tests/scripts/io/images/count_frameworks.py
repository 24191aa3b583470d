"""Reads the images in the working folder, and counts the frameworks that each process loads."""

import sys

import keras_sharedfeed as sf


def frameworks(sample=None):
    return len({"keras", "tensorflow", "jax", "torch"} & sys.modules.keys())


images = sf.cache(sf.read_images(".", image_size=8))
print(*sf.SharedQueueDataset(images, 10, transform=frameworks, workers=1), frameworks())
