"""CSV, Parquet and TFRecord files as indexed sources, read a chunk at a time."""
