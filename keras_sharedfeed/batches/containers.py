"""The tuples and dicts whose type means something to Keras, by names that can travel as JSON.

A class itself cannot travel: one of the script's would come back from a producer as a copy.
"""

import builtins
import collections
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

# ("OrderedDict",), ("defaultdict", factory) or ("namedtuple", module, name, *fields)
Kind: TypeAlias = tuple[str, ...]

_seen: "weakref.WeakValueDictionary[Kind, type]" = weakref.WeakValueDictionary()


def kind_of(container: object) -> Kind | None:
    """None for one that is read as a plain tuple or dict."""
    if isinstance(container, collections.OrderedDict):  # Keras sorts any other by its keys
        return ("OrderedDict",)
    if isinstance(container, collections.defaultdict):
        return "defaultdict", getattr(container.default_factory, "__name__", "")
    if isinstance(container, tuple) and (kind := _name(type(container))):
        _seen[kind] = type(container)
        return kind
    return None


def make_dict(kind: Kind, items: Iterable[tuple[object, object]]) -> dict[object, object]:
    if kind[0] == "OrderedDict":
        return collections.OrderedDict(items)
    return collections.defaultdict(getattr(builtins, kind[1], None), items)


def make_tuple(kind: Kind, values: Sequence[object]) -> tuple[object, ...]:
    """Of this process's class by that name. Another program may have none, and gets a like one."""
    if (found := _seen.get(kind)) is None:
        known = [one for one in _subclasses(tuple) if _name(one) == kind]
        _, module, name, *fields = kind
        if not known:
            known = [collections.namedtuple(name, fields, rename=True, module=module)]
        found = _seen[kind] = known[-1]
    made: tuple[object, ...] = tuple.__new__(found, values)
    return made


def _name(cls: type) -> Kind | None:
    fields = getattr(cls, "_fields", None)
    is_named = isinstance(fields, tuple) and hasattr(cls, "_make")
    return ("namedtuple", cls.__module__, cls.__name__, *(fields or ())) if is_named else None


def _subclasses(cls: type) -> Iterator[type]:
    """The newest come last."""
    subclasses: list[type] = type.__subclasses__(cls)
    for subclass in subclasses:
        yield subclass
        yield from _subclasses(subclass)
