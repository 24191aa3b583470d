"""`read_images`: which files there are, and how each becomes pixels."""
