"""A batch's structure, dtypes and shapes as JSON, for processes that must not trade pickles."""

from typing import Any

import numpy as np

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.batch import Batch
from keras_sharedfeed.batches.dtypes import dtype_name, numpy_dtype


def outline(batch: Batch) -> list[Any]:
    return [batch.tree, [[dtype_name(leaf), list(leaf.shape)] for leaf in batch.leaves]]


def stand_in(described: list[Any], rows: int) -> Batch:
    """A batch of zeros with that outline."""
    tree, fields = described
    leaves = []
    for name, shape in fields:
        shape = [rows, *shape[1:]][: len(shape)]
        blank = {"str": "", "bytes": b""}.get(name)
        leaves.append(
            np.zeros(shape, numpy_dtype(name)) if blank is None else np.full(shape, blank, object)
        )
    return Batch.of(trees.from_json(tree), leaves)
