"""Keras's function for one execution: `train_function`, `test_function` or `predict_function`."""

import contextlib
from collections.abc import Iterator
from typing import Any

KINDS = {"train": "train", "validation": "test", "evaluate": "test", "predict": "predict"}


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of one object for a while, past Keras's tracking."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        if attributes.get(name) is value:  # unless `compile` has been called meanwhile
            del attributes[name]
            attributes.update(before)
