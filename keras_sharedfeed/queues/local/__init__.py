"""A queue on this machine: a Unix socket for messages, and shared memory for batches."""
