"""CSV files: their layout, their rows and their values."""
