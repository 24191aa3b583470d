"""SharedQueue, and its transports: a Unix socket with shared memory, and a TensorFlow server."""
