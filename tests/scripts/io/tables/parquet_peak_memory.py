"""Reads a shuffled batch of the Parquet file "a", and prints the most memory that this took."""

import tracemalloc

import pyarrow

import keras_sharedfeed as sf

tracemalloc.start()
rows = next(iter(sf.SharedQueueDataset(sf.read_parquet("a"), 64, shuffle=True, workers=0)))
assert [*map(len, rows["text"])] == [1 if n % 2 else 4000 for n in rows["id"]]
print(tracemalloc.get_traced_memory()[1] + pyarrow.default_memory_pool().max_memory())
