"""Marks that several test files use."""

import pytest

linux = pytest.mark.linux
_EVERYWHERE = [{"workers": 0}, {"executor": "threads"}, pytest.param({"workers": 2}, marks=linux)]
everywhere = pytest.mark.parametrize("options", _EVERYWHERE, ids=["inline", "threads", "processes"])
# A fault in these tests shows as a warning that should not be there.
unwarned = pytest.mark.filterwarnings("error::keras_sharedfeed.errors.FeedWarning")

all_backends = pytest.mark.backends("tensorflow", "jax", "torch")
