"""A queue on a TensorFlow server."""
