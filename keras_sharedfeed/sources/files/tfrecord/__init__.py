"""TFRecord files: their index, and their features as declared."""
