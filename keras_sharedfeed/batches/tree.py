"""Takes nested tuples and dicts apart into leaves and a hashable description, the tree.

Keras treats named tuples, `OrderedDict` and `defaultdict` specially, so a tree records those types.
It does so by name, which can travel as JSON. A class of the user's script would come back from a
producer as a copy.
"""

import builtins
import collections
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

# A tree is LEAF, None, ("tuple", children) or ("dict", children, keys). A `Kind` may follow.
Tree: TypeAlias = Any
LEAF = "*"
LABELS = "labels", "label", "target", "targets", "y"  # A dict may hold its label under these.

_SCALARS = (int, float, complex, str, bytes, np.generic)

# A kind is ("OrderedDict",), ("defaultdict", factory) or ("namedtuple", module, name, *fields).
Kind: TypeAlias = tuple[str, ...]

_seen: "weakref.WeakValueDictionary[Kind, type]" = weakref.WeakValueDictionary()


def flatten(value: Any, *, lists_are_leaves: bool = False) -> tuple[Tree, list[Any]]:
    """Returns the tree and the leaves of a value.

    A list of plain values, such as token ids, is one leaf. A list of arrays is read as a tuple.
    """
    leaves: list[Any] = []
    return _describe(value, leaves, lists_are_leaves), leaves


def _describe(value: Any, leaves: list[Any], lists_are_leaves: bool) -> Tree:
    if type(value) is not np.ndarray:
        if value is None:
            return None
        is_nest = isinstance(value, list) and not lists_are_leaves and not _is_plain(value)
        if is_nest or isinstance(value, tuple):
            node: Tree = "tuple", tuple([_describe(v, leaves, lists_are_leaves) for v in value])
            return node if type(value) is tuple else _with_kind(node, value)
        if type(value) is dict or (not isinstance(value, _SCALARS) and is_mapping(value)):
            children = [_describe(v, leaves, lists_are_leaves) for v in value.values()]
            node = "dict", tuple(children), tuple(value)
            return node if type(value) is dict else _with_kind(node, value)
    leaves.append(value)
    return LEAF


def is_mapping(value: object) -> bool:
    """Returns whether it is a mapping. SciPy's `dok_matrix` is a dict, but does not count."""
    return isinstance(value, Mapping) and not hasattr(value, "tocsr")


def _with_kind(node: Tree, container: object) -> Tree:
    return (*node, kind) if (kind := kind_of(container)) else node


def _is_plain(values: list[Any]) -> bool:
    return all(isinstance(v, _SCALARS) or (isinstance(v, list) and _is_plain(v)) for v in values)


def with_lists(batch: Any) -> Any:
    """Turns tuples of plain values into lists, so that each counts as one leaf.

    torch's collator gives a field of text as a tuple, which would be read as a field for each row.
    """
    if is_mapping(batch):
        parts = {key: with_lists(part) for key, part in batch.items()}
        kind = kind_of(batch)
        return make_dict(kind, parts.items()) if kind else parts
    if not isinstance(batch, tuple | list) or not batch:
        return batch
    if all(isinstance(part, _SCALARS) for part in batch):
        return list(batch)
    fields, kind = [*map(with_lists, batch)], kind_of(batch)
    return make_tuple(kind, fields) if kind else type(batch)(fields)


def unflatten(tree: Tree, leaves: Sequence[Any]) -> Any:
    return _build(tree, iter(leaves))


def _build(tree: Tree, leaves: Iterator[Any]) -> Any:
    if tree == LEAF:
        return next(leaves)
    if tree is None:
        return None
    children = [_build(child, leaves) for child in tree[1]]
    if tree[0] == "tuple":
        return tuple(children) if len(tree) == 2 else make_tuple(tree[2], children)
    items = zip(tree[2], children, strict=True)
    return dict(items) if len(tree) == 3 else make_dict(tree[3], items)


def paths(tree: Tree, prefix: str = "") -> list[str]:
    """Returns how a user would index each leaf, such as `[0]['image']`."""
    if tree == LEAF:
        return [prefix]
    if tree is None:
        return []
    return [path for child in children(tree, prefix) for path in paths(*child)]


def children(tree: Tree, prefix: str = "") -> list[tuple[Tree, str]]:
    """Returns the subtrees of a tuple or a dict, each with its path."""
    keys = tree[2] if tree[0] == "dict" else range(len(tree[1]))
    return [(child, f"{prefix}[{key!r}]") for key, child in zip(keys, tree[1], strict=True)]


def field_name(tree: Tree, leaf: int) -> str:
    path = paths(tree)[leaf]
    return f"field {path}" if path else "the value"


def align(tree: Tree, other: Tree, leaves: list[Any]) -> list[Any] | None:
    """Returns the leaves of `other` in the order of `tree`, or None if their paths differ."""
    if tree == other:
        return leaves
    by_path, wanted = dict(zip(paths(other), leaves, strict=True)), paths(tree)
    return [by_path[path] for path in wanted] if by_path.keys() == set(wanted) else None


def sketch(tree: Tree) -> str:
    """Returns the structure as messages show it, such as `({'image': *}, *)`."""
    return repr(unflatten(tree, [LEAF] * len(paths(tree)))).replace(repr(LEAF), LEAF)


def from_json(tree: Any) -> Tree:
    """Restores a tree that has been through JSON, which turns its tuples into lists."""
    return tuple(map(from_json, tree)) if isinstance(tree, list) else tree


def kind_of(container: object) -> Kind | None:
    """Names a special tuple or dict. The result is None for one that is read as a plain one."""
    if isinstance(container, collections.OrderedDict):  # Keras sorts any other dict by its keys.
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
    """Makes a named tuple of this process's class by that name, or of a new class like it."""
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
    """Yields all subclasses, the newest last."""
    subclasses: list[type] = type.__subclasses__(cls)
    for subclass in subclasses:
        yield subclass
        yield from _subclasses(subclass)
