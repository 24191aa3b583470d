"""Producers see no GPU, and still run the code of a trainer that uses one."""

import keras
import numpy as np
import pytest
from marks import linux, unwarned
from support import flat

pytestmark = [linux, unwarned]


@pytest.mark.backends("jax", "torch")
def test_variables_that_choose_the_gpu_do_not_reach_producers(dataset, monkeypatch):
    keras.ops.zeros(1)  # The trainer's backend has started before the variables are set.
    monkeypatch.setenv("KERAS_TORCH_DEVICE", "cuda")
    monkeypatch.setenv("JAX_PLATFORMS", "cuda")
    monkeypatch.setenv("JAX_PLATFORM_NAME", "gpu")
    monkeypatch.setenv("JAX_DEFAULT_DEVICE", "gpu")
    data = dataset(np.arange(4), 2, transform=lambda n: keras.ops.add(n, 1), workers=1)
    assert sorted(flat(data)) == [1, 2, 3, 4]


@pytest.mark.backends("torch")
def test_a_transform_may_hold_a_tensor_that_lies_on_a_gpu(dataset, monkeypatch):
    import torch

    # Without a GPU, this gives the tensor the pickle that it would have on one.
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
    offset = keras.ops.convert_to_tensor(10)
    data = dataset(np.arange(4), 2, transform=lambda n: keras.ops.add(n, offset), workers=1)
    assert sorted(flat(data)) == [10, 11, 12, 13]
