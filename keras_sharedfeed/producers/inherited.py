"""What a producer takes over from the trainer's interpreter, besides the user's objects."""

import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple, Self

_KERAS_SETTINGS = ("floatx", "epsilon", "image_data_format", "dtype_policy")


class Inherited(NamedTuple):
    keras: dict[str, Any]  # its settings, if it is loaded
    backend: str | None
    script: str | None  # children that `multiprocessing` spawns run this again
    module: str | None  # or this, after `python -m`
    start_method: str | None

    @classmethod
    def capture(cls) -> Self:
        keras, main = sys.modules.get("keras"), sys.modules["__main__"]
        multiprocessing = sys.modules.get("multiprocessing")
        return cls(
            keras_settings(),
            keras.config.backend() if keras else None,
            getattr(main, "__file__", None),
            getattr(getattr(main, "__spec__", None), "name", None),
            multiprocessing.get_start_method(allow_none=True) if multiprocessing else None,
        )

    def adopt(self) -> None:
        """In a new process, before user code is loaded. It imports no framework."""
        main = sys.modules["__main__"]
        if self.script:
            main.__file__ = self.script
        if self.module:
            main.__spec__ = ModuleSpec(self.module, None)
        if self.start_method:
            when_imported(
                "multiprocessing", lambda module: module.set_start_method(self.start_method)
            )
        if self.backend:
            os.environ["KERAS_BACKEND"] = self.backend
            when_imported("keras", lambda _: set_keras_settings(self.keras))
        when_imported("torch", _load_tensors_on_cpu)


def _load_tensors_on_cpu(torch: ModuleType) -> None:
    """Makes torch unpickle on the CPU what was saved on a GPU, since a producer sees none."""
    torch.serialization.register_package(
        0, lambda _: None, lambda storage, device: None if device == "meta" else storage
    )


def when_imported(name: str, then: Callable[[Any], None]) -> None:
    if name in sys.modules:
        then(sys.modules[name])
    else:
        sys.meta_path.insert(0, _ImportHook(name, then))


class _ImportHook:
    """Puts off the import of wrapt, which brings asyncio, until `name` is asked for."""

    def __init__(self, name: str, then: Callable[[Any], None]) -> None:
        self._name, self._then, self._has_seen = name, then, False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != self._name or self._has_seen:
            return None
        self._has_seen = True
        import wrapt

        wrapt.register_post_import_hook(self._then, name)
        return importlib.util.find_spec(name)


def keras_settings() -> dict[str, Any]:
    if (keras := sys.modules.get("keras")) is None:
        return {}
    settings = {name: getattr(keras.config, name)() for name in _KERAS_SETTINGS}
    policy = settings.pop("dtype_policy")  # by name, or unpickling it would import Keras
    is_plain = type(policy) in (keras.DTypePolicy, keras.FloatDTypePolicy)
    return settings | ({"dtype_policy": policy.name} if is_plain else {})


def set_keras_settings(settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        getattr(sys.modules["keras"].config, f"set_{name}")(value)
