"""Runs steps on JAX, where they are asynchronous on every kind of device."""

from typing import cast

import jax
import keras

from keras_sharedfeed.batches.batch import Batch
from keras_sharedfeed.bridge.devices.device import Device
from keras_sharedfeed.bridge.tensors import jax_host
from keras_sharedfeed.measure.timeline import Event

_increment = jax.jit(lambda count: count + 1)


class JaxDevice(Device):
    """JAX's default device, or this process's devices in the current distribution."""

    begins_when_launched = True

    def __init__(self, *, is_jitted: bool = False) -> None:
        super().__init__()
        self._count = jax.device_put(0)
        distribution = keras.distribution.distribution()
        mesh = distribution and distribution.device_mesh.backend_mesh
        devices = mesh.local_devices if mesh else self._count.devices()
        self.gpus = [device.local_hardware_id for device in devices if device.platform == "gpu"]
        self._has_memory = any(device.platform != "cpu" for device in devices)
        keeps_64_bits = getattr(keras.config, "x64_mode", str)() == "explicit_x64"
        self._takes_arrays = is_jitted and not (self._has_memory or mesh or keeps_64_bits)

    def unpack(self, batch: Batch) -> object:
        """On a CPU it leaves arrays, which a jitted function takes faster than `device_put`."""
        return jax_host(batch) if self._takes_arrays else super().unpack(batch)

    def stages(self, batch: Batch) -> bool:
        """It needs no thread: `device_put` returns at once, and holds the arrays while it reads."""
        return self._has_memory

    def record_event(self, outputs: object = None) -> Event:
        # We wait on the first output, since the second is the state, which the next step consumes.
        logs = outputs[0] if isinstance(outputs, tuple) else None
        last = next(reversed(logs.values()), None) if isinstance(logs, dict) else logs
        if not hasattr(last, "is_ready"):
            # A device runs its computations in order, so a new one marks the end.
            last = self._count = _increment(self._count)
        return cast(Event, last)
