"""Several sources as one stream."""
