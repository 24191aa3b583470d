"""A digest of all that cached samples follow from: code, the values that it uses, and named files.

It is the same in every run of one program, which a pickle is not. The user's own code counts by its
bytecode, and a library's by its name and version.
"""

import contextlib
import copyreg
import dis
import functools
import io
import os
import sys
import types
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import xxhash

from keras_sharedfeed.batches.batch import Array, from_tensor
from keras_sharedfeed.batches.views import root_of
from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.plan import ownership
from keras_sharedfeed.sources.cache import dependencies
from keras_sharedfeed.sources.cache.dependencies import Named
from keras_sharedfeed.sources.shared_list import SharedList

_SCALARS = {type(None), bool, int, float, complex, str, type(...)}
_FEW = 16  # items. A longer collection holds data, and not settings
_MOST_NAMED = 64
_BLOCK_BYTES = 1 << 24
_STATELESS = "_thread", "threading", "_multiprocessing", "multiprocessing", "logging", "tqdm"


class Fingerprint(NamedTuple):
    digest: str
    named: Named  # files that it does not cover, since they may be outputs such as a log

    @classmethod
    def of(cls, *values: object) -> "Fingerprint":
        walk = _Walk()
        try:
            walk.add(values, False)
        except RecursionError:
            raise _opaque("values that are nested so deeply") from None
        named, data = dependencies.named_files(*walk.texts)
        if len(named.files) > _MOST_NAMED:
            named, data = named._replace(files={}), data | named.files
        walk.hash.update(repr(sorted(data.items())).encode())
        return cls(walk.hash.hexdigest(), named)


class _Walk:
    def __init__(self) -> None:
        self.hash = xxhash.xxh3_128()
        self.texts: tuple[set[str], set[str]] = set(), set()  # in settings, and in data
        self._seen: dict[int, tuple[int, object]] = {}

    def add(self, value: Any, is_data: bool) -> None:
        kind = type(value)
        if kind in _SCALARS:
            self._add_all([value], is_data)
        elif kind is tuple:  # whether equal ones are one object is up to the interpreter
            self._add_all(value, is_data)
        elif kind in (bytes, bytearray):
            self.hash.update(b"b%d:" % len(value))
            self.hash.update(value)
        elif id(value) in self._seen:
            self.hash.update(b"@%d" % self._seen[id(value)][0])
        else:
            if kind is not frozenset:
                self._seen[id(value)] = len(self._seen), value
            self.hash.update(kind.__qualname__.encode())
            if kind in (np.ndarray, np.memmap):
                self._add_array(value, is_data)
            else:
                self._add_all(_parts(value), is_data, is_collection=isinstance(value, Collection))

    def _add_all(self, values: Collection[Any], is_data: bool, is_collection: bool = True) -> None:
        is_data = is_data or (is_collection and len(values) > _FEW)
        if (kinds := set(map(type, values))) <= _SCALARS:
            self.hash.update(repr(values).encode())
            if str in kinds:
                self.texts[is_data].update(value for value in values if type(value) is str)
            return
        self.hash.update(b"(%d" % len(values))
        for value in values:
            self.add(value, is_data)

    def _add_array(self, array: Array, is_data: bool) -> None:
        self.hash.update(f"{array.dtype!r}{array.shape}".encode())
        if mapped := _mapped(array):
            self._add_all(mapped, is_data)
        elif array.dtype.hasobject or array.dtype.kind in "UT":
            self._add_all(array.ravel().tolist(), is_data)
        elif array.size:
            rows = np.atleast_1d(array)
            step = max(1, _BLOCK_BYTES * len(rows) // array.nbytes)
            for start in range(0, len(rows), step):
                self.hash.update(np.ascontiguousarray(rows[start : start + step]).view("u1").data)


def _parts(value: Any) -> list[Any]:
    """What stands for a value."""
    kind = type(value)
    library = str(kind.__module__).partition(".")[0]
    if kind in (list, SharedList) or (library == "pandas" and "StringArray" in kind.__name__):
        return list(value)
    if kind in (dict, types.MappingProxyType):
        return [(*value,), (*value.values(),)] if len(value) > _FEW else [*value.items()]
    if kind in (set, frozenset):
        is_flat = set(map(type, value)) <= _SCALARS
        return sorted(value, key=repr if is_flat else lambda item: Fingerprint.of(item).digest)
    if kind is np.str_:
        return [str(value)]
    if isinstance(value, os.PathLike) and library in ("pathlib", "posix", "nt"):
        return [os.fspath(value)]
    if (parts := _code_parts(value)) is not None:
        return parts
    if hasattr(kind, "cached_from"):  # a cache inside this one
        return [value.cached_from()]
    if isinstance(value, io.IOBase) and not isinstance(value, io.BytesIO | io.StringIO):
        return [getattr(value, "name", None) if value.readable() else None]
    if library == "h5py" and hasattr(kind, "file"):
        return [value.file.filename, value.name]
    if library == "torch" and hasattr(kind, "detach"):  # its pickle holds an address
        return [str(value.dtype), from_tensor(value)]
    if hasattr(kind, "get_config") and hasattr(kind, "get_weights"):  # a pickle holds the time
        return [kind, value.get_config(), value.get_weights()]
    return [kind] if library in _STATELESS else _reduced(value)


def _reduced(value: Any) -> list[Any]:
    """As pickle sees it, so that a `__getstate__` can leave things out."""
    kind = type(value)
    try:
        by_table = copyreg.dispatch_table.get(kind)
        reduced: Any = by_table(value) if by_table else value.__reduce_ex__(4)
    except Exception:
        if not (attributes := ownership.attributes(value)):
            raise _opaque(f"a {kind.__module__}.{kind.__qualname__}") from None
        return [kind, attributes]
    if isinstance(reduced, str):
        home = sys.modules.get(getattr(value, "__module__", None) or "")
        return [reduced, home and _release(home), getattr(value, "__wrapped__", None)]
    return [kind, *(list(part) if isinstance(part, Iterator) else part for part in reduced)]


def _code_parts(value: Any) -> list[Any] | None:
    kind = type(value)
    if kind is types.CodeType:
        arguments = value.co_varnames[: value.co_argcount + value.co_kwonlyargcount]
        names = "/".join((*arguments, *value.co_names)).encode()  # not as text, which names files
        return [value.co_code, value.co_exceptiontable, names, *value.co_consts]
    if kind is types.ModuleType:
        return [_release(value)]
    if kind is types.MethodType:
        return [value.__func__, value.__self__]
    if kind in (staticmethod, classmethod):
        return [value.__func__]
    if kind in (property, functools.cached_property):
        return [value.fget if kind is property else value.func]
    if kind is types.FunctionType:
        homes = value.__module__, value.__globals__.get("__name__")
        if "<" in value.__qualname__ or any(map(ownership.is_own, homes)):
            return _function_parts(value)
    elif not issubclass(kind, type):
        return None
    elif ownership.is_own(value.__module__):
        members = vars(value).items()
        own = (m for m in members if callable(m[1]) or not m[0].startswith(("__", "_abc_")))
        return [value.__bases__, *((name.encode(), member) for name, member in own)]
    home = sys.modules.get(value.__module__)
    return [value.__qualname__.encode(), home and _release(home)]


def _function_parts(function: types.FunctionType) -> list[Any]:
    code = function.__code__
    used = [(n, v) for module, n, v in ownership.mentioned(function) if _is_followed(module, v)]
    values = (_narrowed(code, *one) for one in (*ownership.closure(function).items(), *used))
    return [code, function.__defaults__, function.__kwdefaults__, vars(function), *values]


def _is_followed(module: str, value: object) -> bool:
    return ownership.is_own(module) or type(value) is types.ModuleType


def _narrowed(code: types.CodeType, name: str, value: Any) -> Any:
    """Of the script's options, only those that it reads. A sweep's jobs differ in the others."""
    is_dict = type(value) is dict
    if isinstance(value, type | types.ModuleType) or callable(value):
        return value
    fields, chosen = value if is_dict else ownership.attributes(value), []
    for one in ownership.codes(code) if fields else ():
        steps = [*dis.get_instructions(one)]
        for number, step in enumerate(steps):
            if step.opname == "LOAD_CLOSURE" or not _mentions(step, name):
                continue
            following = [later.opname for later in steps[number + 1 : number + 3]]
            takes = ["LOAD_CONST", "BINARY_SUBSCR"] if is_dict else ["LOAD_ATTR"]
            if following[: len(takes)] != takes or (key := steps[number + 1].argval) not in fields:
                return value
            chosen.append(fields[key])
    return tuple(chosen) if chosen else value


def _mentions(step: dis.Instruction, name: str) -> bool:
    return (
        step.opname.startswith(("LOAD", "IMPORT"))
        and step.opname != "LOAD_CONST"
        and step.argval == name
    )


def _release(module: types.ModuleType) -> bytes:
    """Anyone's package may change and keep its version, so its file counts too."""
    top = vars(sys.modules.get(module.__name__.partition(".")[0], module))
    text = b""
    if ownership.is_users(module.__name__) and module.__name__ != "__main__":
        with contextlib.suppress(OSError), open(vars(module).get("__file__") or "", "rb") as file:
            text = xxhash.xxh3_128_digest(file.read(_BLOCK_BYTES))
    return f"{module.__name__} {top.get('__version__')}".encode() + text


def _mapped(array: Array) -> tuple[object, ...] | None:
    """Where a view of a memmap lies. Its file may be too large to read."""
    root = root_of(array)
    if not (isinstance(root, np.memmap) and root.filename and root.mode != "c"):
        return None
    start = root.offset + array.ctypes.data - root.ctypes.data
    return os.fspath(root.filename), start, *array.strides


def _opaque(what: str) -> BadValue:
    return BadValue(
        f"A cache with a path must notice when its source or transform changes, but cannot look "
        f"into {what}, which one of them holds. Make that inside the function, leave it out in "
        "`__getstate__`, or drop path."
    )
