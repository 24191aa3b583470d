"""This folder has `SharedQueue`, which lives in shared memory or on TensorFlow servers."""
