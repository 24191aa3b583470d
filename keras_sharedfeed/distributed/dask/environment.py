"""What a producer on another machine takes over from the trainer, and checks against it."""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import NamedTuple, Self

import xxhash

from keras_sharedfeed.errors import FileChanged
from keras_sharedfeed.io.cache import places
from keras_sharedfeed.plan import ownership
from keras_sharedfeed.producers.inherited import Inherited
from keras_sharedfeed.system.imports import spec_after

SEND_MODULES = (
    "Install the module on the workers, send it with `client.upload_file(path)`, or define your "
    "code in the main script."
)


class Environment(NamedTuple):
    """The trainer's interpreter, as far as it can be repeated on a Dask worker.

    Attributes:
        folders: Those from which the trainer imports the user's own modules.
        modules: A digest of the source of each such module that it has loaded.
        caches: The worker's caches in memory, which the worker fills in.
    """

    interpreter: Inherited
    cwd: str
    folders: list[str]
    modules: dict[str, int]
    caches: dict[int, places.InMemory]

    @classmethod
    def capture(cls) -> Self:
        interpreter, modules = Inherited.capture()._replace(authkey=None), {}
        folders = [Path(interpreter.script).absolute().parent if interpreter.script else Path.cwd()]
        for name, module in [*sys.modules.items()]:
            file = str(getattr(module, "__dict__", {}).get("__file__"))
            is_script = module is sys.modules["__main__"]
            if file.endswith(".py") and not is_script and ownership.is_own(name):
                with contextlib.suppress(OSError, IndexError, SyntaxError, ValueError):
                    path = Path(file).absolute()
                    folders.append(path.parents[name.count(".") + (path.stem == "__init__")])
                    modules[name] = _digest(importlib.util.decode_source(path.read_bytes()))
        return cls(interpreter, os.getcwd(), [*dict.fromkeys(map(str, folders))], modules, {})

    def adopt(self) -> None:
        """Sets up a new producer, before user code is loaded."""
        self.interpreter.adopt()
        places.stand_ins.update(self.caches)
        sys.path += self.folders  # They exist here if the storage is shared.
        sys.meta_path.insert(0, _SameCode(self.modules))


class _SameCode:
    """Finds no module, but refuses one of the user's that differs from the trainer's."""

    def __init__(self, digests: dict[str, int]) -> None:
        self._digests = digests

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._digests:
            return None
        spec = spec_after(self, name, path, target)
        read = getattr(spec and spec.loader, "get_source", None)
        if spec and read and (text := read(name)) and _digest(text) != self._digests[name]:
            raise FileChanged(
                f"The module {name} has other code on a worker ({spec.origin}) than in the "
                f"trainer. {SEND_MODULES}"
            )
        return None


def _digest(source: str) -> int:
    return xxhash.xxh3_64_intdigest(source.encode())
