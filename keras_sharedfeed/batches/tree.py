"""Nested tuples and dicts, taken apart into leaves and a hashable description of their shape."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

# LEAF, None, ("tuple", children) or ("dict", children, keys)
Tree: TypeAlias = Any
LEAF = "*"

_SCALARS = (int, float, complex, str, bytes, np.generic)


def flatten(value: Any, *, lists_are_leaves: bool = False) -> tuple[Tree, list[Any]]:
    """A list of plain values is one leaf (token ids); a list of arrays is read as a tuple."""
    leaves: list[Any] = []
    return _describe(value, leaves, lists_are_leaves), leaves


def _describe(value: Any, leaves: list[Any], lists_are_leaves: bool) -> Tree:
    if type(value) is not np.ndarray:
        if value is None:
            return None
        is_nest = isinstance(value, list) and not lists_are_leaves and not _is_plain(value)
        if is_nest or isinstance(value, tuple):
            return "tuple", tuple([_describe(v, leaves, lists_are_leaves) for v in value])
        if not isinstance(value, _SCALARS) and isinstance(value, Mapping):
            children = [_describe(v, leaves, lists_are_leaves) for v in value.values()]
            return "dict", tuple(children), tuple(value)
    leaves.append(value)
    return LEAF


def _is_plain(values: list[Any]) -> bool:
    return all(isinstance(v, _SCALARS) or (isinstance(v, list) and _is_plain(v)) for v in values)


def unflatten(tree: Tree, leaves: Sequence[Any]) -> Any:
    return _build(tree, iter(leaves))


def _build(tree: Tree, leaves: Iterator[Any]) -> Any:
    if tree == LEAF:
        return next(leaves)
    if tree is None:
        return None
    children = [_build(child, leaves) for child in tree[1]]
    return tuple(children) if tree[0] == "tuple" else dict(zip(tree[2], children, strict=True))


def paths(tree: Tree, prefix: str = "") -> list[str]:
    """How a user would index each leaf, such as `[0]['image']`."""
    if tree == LEAF:
        return [prefix]
    if tree is None:
        return []
    keys = tree[2] if tree[0] == "dict" else range(len(tree[1]))
    pairs = zip(keys, tree[1], strict=True)
    return [path for key, child in pairs for path in paths(child, f"{prefix}[{key!r}]")]


def field_name(tree: Tree, leaf: int) -> str:
    path = paths(tree)[leaf]
    return f"field {path}" if path else "the value"


def align(tree: Tree, other: Tree, leaves: list[Any]) -> list[Any] | None:
    """The leaves of `other` in the order of `tree`; None if more than key order differs."""
    if tree == other:
        return leaves
    by_path, wanted = dict(zip(paths(other), leaves, strict=True)), paths(tree)
    return [by_path[path] for path in wanted] if by_path.keys() == set(wanted) else None


def sketch(tree: Tree) -> str:
    """The structure as messages show it, such as `({'image': *}, *)`."""
    return repr(unflatten(tree, [LEAF] * len(paths(tree)))).replace(repr(LEAF), LEAF)


def from_json(tree: Any) -> Tree:
    """JSON gives a tree's tuples back as lists."""
    return tuple(map(from_json, tree)) if isinstance(tree, list) else tree
