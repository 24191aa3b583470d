"""Finds the device on which the backend would run a step now."""

import sys

import keras

from keras_sharedfeed.bridge.devices.device import Device


def current_device(
    strategy: object = None, *, may_loop: bool = False, is_jitted: bool = False
) -> Device:
    """Returns the device for a model with this tf.distribute strategy and this way to run steps."""
    backend = keras.backend.backend()
    if backend == "tensorflow":
        from keras_sharedfeed.bridge.devices.on_tensorflow import TensorFlowDevice

        return TensorFlowDevice(strategy, may_loop=may_loop)
    if backend == "jax":
        from keras_sharedfeed.bridge.devices.on_jax import JaxDevice

        return JaxDevice(is_jitted=is_jitted)
    if backend == "torch" and (device := keras.ops.zeros(()).device).type == "cuda":
        from keras_sharedfeed.bridge.devices.on_torch import TorchGpu

        return TorchGpu(device)
    return Device()


def device_of_own_loop() -> Device:
    """Returns the device of a user's loop, which may use torch under any backend of Keras."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        from keras_sharedfeed.bridge.devices.on_torch import TorchGpu

        return TorchGpu(torch.device("cuda", torch.cuda.current_device()))
    return current_device()
