"""A digest of what cached samples are known to follow from: code, its values, and named files.

It is the same in every run of one program, which a pickle is not. The user's own code counts as it
was compiled, and a library's by its name and version. What it misses is left to the cache's check.
"""

import contextlib
import copyreg
import functools
import io
import os
import sys
import types
import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple, Self, TypeAlias

import numpy as np
import xxhash

from keras_sharedfeed.batches.arrays import root_of
from keras_sharedfeed.batches.batch import Array, from_tensor
from keras_sharedfeed.batches.composite import Foreign
from keras_sharedfeed.errors import FeedError, warn
from keras_sharedfeed.io.cache import dependencies
from keras_sharedfeed.io.cache.dependencies import Named
from keras_sharedfeed.plan import ownership
from keras_sharedfeed.plan.generators import controls
from keras_sharedfeed.sources.shared_list import SharedList


class _Found(NamedTuple):
    """What a walk has come across that points to something outside the value."""

    settings: list[str]  # These texts may name files or environment variables.
    data: list[str]  # These texts may name files.
    names: list[str]  # The code uses these names.
    options: list[Foreign]  # These are a script's `argparse.Namespace` objects.


# Each field's digest, holder and findings, by the holder's id and the field's name.
FieldDigests: TypeAlias = dict[tuple[int, object], tuple[bytes, object, Sequence[list[Foreign]]]]

_SCALARS = {type(None), bool, int, float, complex, str, type(...)}
_FEW = 16  # A collection of more items holds data, and not settings.
_BLOCK_BYTES = 1 << 24
_STATELESS = "_thread", "threading", "_multiprocessing", "multiprocessing", "logging", "tqdm"

# The fields that cached code has changed by itself, as a tokenizer or a memo does. They keep the
# digest and the findings that they had before, for as long as their holder lives.
_pinned: FieldDigests = {}


class Fingerprint(NamedTuple):
    """A digest of a source and its function, which changes if their samples may."""

    digest: str
    named: Named  # It does not cover these files, since they may be outputs such as a log.
    fields: FieldDigests

    @classmethod
    def of(cls, value: object, *, is_lasting: bool) -> Self:
        """Takes a value's fingerprint. With `is_lasting`, it must hold in later runs too."""
        walk = _Walk(is_lasting)
        digest = walk.of_whole(value)
        settings = {*walk.found.settings}
        named, data = dependencies.named_files(settings, {*walk.found.data})
        variables = {name: os.environ[name] for name in settings & {*os.environ} - {"_"}}
        outside = repr((sorted(data.items()), sorted(variables.items())))
        return cls(xxhash.xxh3_128_hexdigest(digest + outside.encode()), named, walk.fields)

    def allow_own_changes(self, value: object, *, is_lasting: bool) -> None:
        """The code has run since, and what that has changed in `value` is no change of the code."""
        if self.fields:
            _Walk(is_lasting, before=self.fields).of_whole(value)
            self.fields.clear()


def are_alike(one: object, other: object) -> bool:
    """Whether two samples are equal, apart from the last quarter of each float's bits."""
    walks = [_Walk(False, floats=[]) for _ in range(2)]
    if walks[0].of_whole(one) != walks[1].of_whole(other):
        return False
    return all(map(_are_close, walks[0].floats or (), walks[1].floats or ()))


def _are_close(first: Array, second: Array) -> bool:
    share, sizes = np.finfo(first.dtype).eps ** 0.75, abs(first[np.isfinite(first)])
    return np.allclose(first, second, share, share * np.median(sizes if sizes.size else 0), True)


class _Field(NamedTuple):
    """An attribute, a global or a variable of a closure."""

    holder: object
    name: object
    value: object


class _Walk:
    """Digests all that can be reached from one value."""

    def __init__(
        self,
        is_lasting: bool,
        before: FieldDigests | None = None,
        floats: list[Array] | None = None,
    ) -> None:
        """With `before`, it pins the fields that differ. With `floats`, it sets those aside."""
        self._is_lasting, self._before, self.floats = is_lasting, before or {}, floats
        self._holders = {holder for holder, _ in self._before}
        self.found = _Found([], [], [], [])
        self.fields: FieldDigests = {}
        self._seen: dict[int, tuple[bytes, object]] = {}

    def of_whole(self, value: object) -> bytes:
        """Digests a value.

        Of a script's options it takes only those that the code names, since the runs of a sweep
        differ in others.
        """
        try:
            digest = self._of(value, False)
            settings, _, names, options = self.found
            for given in map(vars, options):
                is_whole = {"vars", "__dict__"} & {*names}
                named = () if is_whole else sorted(given.keys() & {*names, *settings})
                digest += self._of({name: given[name] for name in named or given}, False)
        except FeedError:
            raise
        except Exception as error:  # What cannot be read to its end may have changed.
            if self._is_lasting and not self._before:
                warn(
                    f"A cache cannot look through what its code holds ({error!r:.200}), so each "
                    "dataset computes the samples anew. Leave that object out in `__getstate__`."
                )
            return os.urandom(16)
        return digest

    def _of(self, value: Foreign, is_data: bool) -> bytes:
        kind = type(value)
        if kind is dict and is_data and {*map(type, value.values())} <= _SCALARS:  # It is a row.
            return self._of_all([*value, *value.values(), "{}"], is_data)
        if kind in _SCALARS or kind is tuple:
            return self._of_all(value if kind is tuple else [value], is_data)
        if kind in (bytes, bytearray):
            return xxhash.xxh3_128_digest(value)
        if kind is _Field:
            return self._of_field(value, is_data)
        if id(value) not in self._seen:
            self._seen[id(value)] = b"itself", value
            if kind in (np.ndarray, np.memmap) or issubclass(kind, np.number):
                digest = self._of_array(np.asanyarray(value), is_data)
            else:
                parts = self._parts(value)
                has_items = kind is not types.CodeType and _Field not in map(type, parts[-1:])
                digest = self._of_all(parts, is_data, is_collection=has_items)
            self._seen[id(value)] = digest + kind.__qualname__.encode(), value
        return self._seen[id(value)][0]

    def _of_all(
        self, values: Collection[object], is_data: bool, is_collection: bool = True
    ) -> bytes:
        is_data = is_data or (is_collection and len(values) > _FEW)
        if not (kinds := set(map(type, values))) <= _SCALARS:
            return xxhash.xxh3_128_digest(b"".join([self._of(one, is_data) for one in values]))
        if str in kinds:
            self.found[is_data].extend(value for value in values if type(value) is str)
        if float in kinds and self.floats is not None:
            self.floats.append(np.array([value for value in values if type(value) is float]))
            values = [float if type(value) is float else value for value in values]
        return xxhash.xxh3_128_digest(repr(values).encode())

    def _of_field(self, field: _Field, is_data: bool) -> bytes:
        if (key := (id(field.holder), field.name)) in _pinned and self.floats is None:
            for found, pinned in zip(self.found, _pinned[key][2], strict=False):
                found.extend(pinned)
            return _pinned[key][0]
        starts = () if is_data else [*map(len, self.found)]
        digest = self._of(field.value, is_data) + repr(field.name).encode()
        before, _, findings = self._before.get(key, (b"", None, ()))
        if key[0] in self._holders and digest != before:
            try:
                holder: object = weakref.ref(field.holder, lambda _: _pinned.pop(key, None))
            except TypeError:
                holder = field.holder
            _pinned[key] = (digest := before), holder, findings
        if not is_data:
            own = [found[start:] for found, start in zip(self.found, starts, strict=True)]
            self.fields[key] = digest, field.holder, own
        return digest

    def _of_array(self, array: Array, is_data: bool) -> bytes:
        state, root = xxhash.xxh3_128(f"{array.dtype!r}{array.shape}".encode()), root_of(array)
        if isinstance(root, np.memmap) and root.filename and root.mode != "c":
            # Its file may be too large to read, and counts by its stamp.
            start = root.offset + array.ctypes.data - root.ctypes.data
            state.update(self._of((os.fspath(root.filename), start, array.strides), is_data))
        elif array.dtype.hasobject or array.dtype.kind in "UT":
            state.update(self._of_all(array.ravel().tolist(), is_data))
        elif self.floats is not None and array.dtype.kind in "fc":
            self.floats.append(array)
        elif array.size:
            rows = np.atleast_1d(array)
            step = max(1, _BLOCK_BYTES * len(rows) // array.nbytes)
            for start in range(0, len(rows), step):
                state.update(np.ascontiguousarray(rows[start : start + step]).view("u1").data)
        return state.digest()

    def _parts(self, value: Foreign) -> list[object]:
        """What stands for a value."""
        kind = type(value)
        library = str(kind.__module__).partition(".")[0]
        if kind in (list, SharedList) or (library == "pandas" and "StringArray" in kind.__name__):
            return list(value)
        if kind in (dict, types.MappingProxyType):
            return [(*value,), (*value.values(),)] if len(value) > _FEW else [*value.items()]
        if kind in (set, frozenset):
            is_flat = set(map(type, value)) <= _SCALARS
            return sorted(value, key=repr if is_flat else _Walk(self._is_lasting).of_whole)
        if kind is np.str_ or (
            isinstance(value, os.PathLike) and library in ("pathlib", "posix", "nt")
        ):
            return [str(os.fspath(value))]
        if kind is types.CodeType:
            self.found.names.extend(value.co_names)
            # As text, these would be taken for the names of files.
            names = "/".join((*value.co_varnames, *value.co_names)).encode()
            return [value.co_code, value.co_exceptiontable, names, *value.co_consts]
        if library == "argparse" and kind.__name__ == "Namespace":
            self.found.options.append(value)
            return []
        if hasattr(kind, "cached_from"):  # It is one of our own sources.
            return [value.cached_from(self._is_lasting)]
        if library in _STATELESS or controls(value):
            return []
        return _code_parts(value) or _library_parts(value, library) or _pickled_parts(value)


def _library_parts(value: Foreign, library: str) -> list[object]:
    """These have no pickle, or another one in each run."""
    kind = type(value)
    if isinstance(value, io.IOBase) and not isinstance(value, io.BytesIO | io.StringIO):
        return [getattr(value, "name", None) if not value.closed and value.readable() else None]
    with contextlib.suppress(Exception):
        if library == "h5py" and hasattr(kind, "file"):
            return [value.file.filename, value.name]
        if library == "torch" and hasattr(kind, "detach"):
            return [str(value.dtype), from_tensor(value)]
        if hasattr(kind, "get_config") and hasattr(kind, "get_weights"):
            return [kind, value.get_config(), _Field(value, "weights", value.get_weights())]
    return []


def _pickled_parts(value: Foreign) -> list[object]:
    """Returns an object's parts as pickle sees them, so that `__getstate__` can leave some out."""
    kind = type(value)
    try:
        by_table = copyreg.dispatch_table.get(kind)
        reduced: Foreign = by_table(value) if by_table else value.__reduce_ex__(4)
    except Exception:
        reduced = None, None, ownership.attributes(value)
    if isinstance(reduced, str):
        home = sys.modules.get(getattr(value, "__module__", None) or "")
        return [reduced, home and _release(home), getattr(value, "__wrapped__", None)]
    make, arguments, state, *items = (*reduced, None, None, None, None)[:6]
    fields = state if type(state) is dict else {} if state is None else {"state": state}
    rest = (list(part) if isinstance(part, Iterator) else part for part in items)
    made = _Field(value, "arguments", (make, arguments, *rest))
    return [kind, made, *(_Field(value, *one) for one in fields.items())]


def _code_parts(value: Foreign) -> list[object]:
    kind = type(value)
    if kind is types.ModuleType:
        return [_release(value)]
    if kind in (types.MethodType, staticmethod, classmethod):
        return [value.__func__, getattr(value, "__self__", None)]
    if kind in (property, functools.cached_property):
        return [value.fget if kind is property else value.func]
    if kind is types.FunctionType:
        homes = value.__module__, value.__globals__.get("__name__")
        if "<" in value.__qualname__ or any(map(ownership.is_own, homes)):
            return _function_parts(value)
    elif not issubclass(kind, type):
        return []
    elif ownership.is_own(value.__module__):
        own = (
            _Field(value, name, member)
            for name, member in vars(value).items()
            if not name.startswith(("__annotate", "_abc_"))
            and (callable(member) or not name.startswith("__"))
        )
        return [value.__bases__, *own]
    home = sys.modules.get(value.__module__)
    return [value.__qualname__.encode(), home and _release(home)]


def _function_parts(function: types.FunctionType) -> list[object]:
    held = {**ownership.closure(function), "=": (function.__defaults__, function.__kwdefaults__)}
    used = (
        _Field(function.__globals__, (module, name), value)
        for module, name, value in ownership.mentioned(function)
        if ownership.is_own(module) or type(value) is types.ModuleType
    )
    own = (_Field(function, *one) for one in (*held.items(), *vars(function).items()))
    return [function.__code__, *own, *used]


def _release(module: types.ModuleType) -> bytes:
    """Anyone's package may change and keep its version, so its file counts too."""
    top = vars(sys.modules.get(module.__name__.partition(".")[0], module))
    text = b""
    if ownership.is_users(module.__name__) and module.__name__ != "__main__":
        with contextlib.suppress(OSError), open(vars(module).get("__file__") or "", "rb") as file:
            text = xxhash.xxh3_128_digest(file.read(_BLOCK_BYTES))
    return f"{module.__name__} {top.get('__version__')}".encode() + text
