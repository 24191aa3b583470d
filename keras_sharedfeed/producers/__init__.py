"""Building batches: the builders, and a pool for each place where they can run."""
