"""Training or building batches on several machines. A `fit` on one device loads none of it."""
