"""Parquet files: their footers, their row groups, and large ones cut up."""
