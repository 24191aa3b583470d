"""Reads one column of "0.jsonl", and prints the most memory that this took."""

import tracemalloc

import pyarrow
from support import columns_of

import keras_sharedfeed as sf

tracemalloc.start()
assert columns_of(sf.read_jsonl("0.jsonl", columns="a"))["a"].tolist() == [*range(20_000)]
print(tracemalloc.get_traced_memory()[1] + pyarrow.default_memory_pool().max_memory())
