"""Keeps Keras out of producers whose code needs only the class `PyDataset` of it."""

import functools
import sys
import types
from collections.abc import Iterable

from keras_sharedfeed.plan import ownership
from keras_sharedfeed.producers.pickles import modules


def reduce_py_dataset(value: object) -> tuple[object, ...] | None:
    """Sends Keras's base class by value. It has a few properties, and calls nothing of Keras's."""
    keras = sys.modules.get("keras")
    return (_py_dataset, (_twin(value),)) if keras and value is keras.utils.PyDataset else None


def needs_keras(code: Iterable[object]) -> bool:
    """Tells whether loading these functions, classes and modules is likely to import Keras."""
    owners = set[str]()
    for one in code:
        if isinstance(one, types.FunctionType) and ownership.is_users(one.__module__):
            owners.update(ownership.operands(one.__code__, "IMPORT_NAME"))
        if (home := modules.home(one)) and not reduce_py_dataset(one):
            owners.add(home[0])
    imported = (sys.modules.get(name) for name in owners - {"__main__"} if ownership.is_users(name))
    held = (value for module in imported for value in [*getattr(module, "__dict__", {}).values()])
    return any(map(_is_keras, {*owners, *map(_origin, held)}))


def _is_keras(module: object) -> bool:
    return str(module).partition(".")[0] == "keras"


def _origin(value: object) -> str:
    """Returns the module that a value comes from, and runs none of its code."""
    if issubclass(type(value), types.ModuleType):
        return str(object.__getattribute__(value, "__dict__").get("__name__"))
    return (value if issubclass(type(value), type | types.FunctionType) else type(value)).__module__


@functools.cache
def _twin(kind: type) -> type:
    """Returns a copy of a class that no import leads to, so that cloudpickle sends all of it."""

    def copy(member: object) -> object:
        if isinstance(member, property):
            return property(copy(member.fget), copy(member.fset))  # type: ignore[arg-type]
        if not isinstance(member, types.FunctionType):
            return member
        return types.FunctionType(member.__code__, member.__globals__, None, member.__defaults__)

    members = {name: copy(one) for name, one in vars(kind).items() if name not in vars(_Empty)}
    return type(kind.__name__, (), members)


class _Empty:
    """It has only the attributes that Python gives every class."""


def _py_dataset(twin: type) -> type:
    keras = sys.modules.get("keras")
    kind: type = keras.utils.PyDataset if keras else twin
    return kind
