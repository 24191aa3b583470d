"""CSV, Parquet, JSON Lines and TFRecord files as indexed sources, read a chunk at a time."""
