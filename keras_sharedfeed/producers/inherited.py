"""What a producer takes over from the trainer's interpreter, besides the user's objects."""

import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple, Self

from keras_sharedfeed.measure.cache_usage import start
from keras_sharedfeed.system.imports import when_imported

_KERAS_SETTINGS = ("floatx", "epsilon", "image_data_format", "dtype_policy")


class Inherited(NamedTuple):
    """The settings of the trainer's interpreter and libraries that a producer repeats.

    Attributes:
        keras: Keras's settings, if it is loaded.
        script: The file that children of `multiprocessing` run again when they are spawned.
        module: The module that they run instead, after `python -m`.
        torch_dtype: The default of torch, if that is loaded.
        authkey: What a `multiprocessing.Manager` asks of its clients.
    """

    keras: dict[str, Any]
    backend: str | None
    script: str | None
    module: str | None
    start_method: str | None
    torch_dtype: str | None
    jax_has_64_bits: bool
    authkey: bytes | None
    cache_token: int

    @classmethod
    def capture(cls) -> Self:
        keras, main = sys.modules.get("keras"), sys.modules["__main__"]
        multiprocessing, torch, jax = map(sys.modules.get, ("multiprocessing", "torch", "jax"))
        return cls(
            keras_settings(),
            keras.config.backend() if keras else None,
            getattr(main, "__file__", None),
            getattr(getattr(main, "__spec__", None), "name", None),
            multiprocessing.get_start_method(allow_none=True) if multiprocessing else None,
            str(torch.get_default_dtype()).removeprefix("torch.") if torch else None,
            bool(jax and jax.config.jax_enable_x64),
            bytes(multiprocessing.current_process().authkey) if multiprocessing else None,
            start.token,
        )

    def variables(self) -> dict[str, str]:
        """Returns the environment variables that the frameworks read as they are imported."""
        values = {"KERAS_BACKEND": self.backend, "JAX_ENABLE_X64": "1" * self.jax_has_64_bits}
        return {name: value for name, value in values.items() if value}

    def adopt(self) -> None:
        """Sets up a new process, before user code is loaded. It imports no framework."""
        main, start.token = sys.modules["__main__"], self.cache_token
        if self.script:
            main.__file__ = self.script
        if self.module:
            main.__spec__ = ModuleSpec(self.module, None)
        when_imported("multiprocessing", self._set_up_multiprocessing)
        os.environ.update(self.variables())
        if self.backend:
            when_imported("keras", lambda _: set_keras_settings(self.keras))
        when_imported("torch", self._set_up_torch)

    def _set_up_multiprocessing(self, multiprocessing: ModuleType) -> None:
        if self.start_method:
            multiprocessing.set_start_method(self.start_method, force=True)
        if self.authkey:
            multiprocessing.current_process().authkey = self.authkey

    def _set_up_torch(self, torch: ModuleType) -> None:
        torch.set_default_dtype(getattr(torch, self.torch_dtype or "float32"))
        # What was saved on a GPU is unpickled on the CPU, since a producer sees no GPU.
        torch.serialization.register_package(
            0, lambda _: None, lambda storage, device: None if device == "meta" else storage
        )


def keras_settings() -> dict[str, Any]:
    if (keras := sys.modules.get("keras")) is None:
        return {}
    settings = {name: getattr(keras.config, name)() for name in _KERAS_SETTINGS}
    policy = settings.pop("dtype_policy")  # It goes by name, or unpickling it would import Keras.
    is_plain = type(policy) in (keras.DTypePolicy, keras.FloatDTypePolicy)
    return settings | ({"dtype_policy": policy.name} if is_plain else {})


def set_keras_settings(settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        getattr(sys.modules["keras"].config, f"set_{name}")(value)
