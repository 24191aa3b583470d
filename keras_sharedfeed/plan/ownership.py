"""Tells the user's code from a library's, and says what a function refers to."""

import dis
import functools
import itertools
import pathlib
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

# We leave the globals of these libraries alone, wherever they are installed, and those of the
# standard library too. For example, tempfile's generator must not be seeded.
_LIBRARIES = {
    *("PIL", "cv2", "h5py", "jax", "jaxlib", "keras", "keras_sharedfeed", "numpy", "pandas"),
    *("pyarrow", "scipy", "sklearn", "tensorflow", "tf_keras", "torch"),
}
_EMPTY_CELL = types.CellType()  # Comparing a cell with it does not touch the cell's contents.
_STANDARD = sysconfig.get_path("stdlib")
_SITE = sysconfig.get_path("purelib"), sysconfig.get_path("platlib")


def is_users(module: object) -> bool:
    """Returns whether a module's name may be the user's. Most installed packages count."""
    if not isinstance(module, str) or (top := module.partition(".")[0]) in _LIBRARIES:
        return False
    shadows = (file := _file(top)) and not file.startswith(_STANDARD)
    return top not in sys.stdlib_module_names or bool(shadows)


def is_local(module: object) -> bool:
    """Returns whether a module is the user's, and not among the interpreter's own packages."""
    if not is_users(module) or str(module).partition(".")[0] in sys.stdlib_module_names:
        return False
    return module == "__main__" or not _file(str(module)).startswith((_STANDARD, *_SITE))


def is_own(module: object) -> bool:
    """Returns whether a module is local, and not in any folder that packages were installed to."""
    top = str(module).partition(".")[0]
    return is_local(module) and (top == "__main__" or not _is_installed(_file(top)))


@functools.cache
def _is_installed(file: str) -> bool:
    path = pathlib.Path(file)
    return any((path.parent.parent if path.stem == "__init__" else path.parent).glob("*.dist-info"))


def codes(code: types.CodeType) -> list[types.CodeType]:
    """Returns a function's code, and that of everything defined inside it."""
    inner = (codes(one) for one in code.co_consts if isinstance(one, types.CodeType))
    return [code, *itertools.chain.from_iterable(inner)]


@functools.lru_cache(1 << 12)
def names(code: types.CodeType) -> list[str]:
    """Returns the globals and attributes that the code mentions."""
    return [name for one in codes(code) for name in one.co_names]


def mentioned(function: types.FunctionType) -> Iterator[tuple[str, str, Any]]:
    """Yields (module, name, value) for the globals it reads, also in the user's other modules."""
    code, package = function.__code__, function.__globals__.get("__package__")
    imports = operands(code, "IMPORT_NAME")
    imported = (sys.modules.get(name) or sys.modules.get(f"{package}.{name}") for name in imports)
    scopes, seen = [(function.__globals__, operands(code, "LOAD_GLOBAL"))], set()

    def enter(value: Any) -> None:
        if type(value) is types.ModuleType and is_users(value.__name__) and id(value) not in seen:
            seen.add(id(value))
            scopes.append((vars(value), names(code)))

    for value in (*imported, *closure(function).values()):
        enter(value)
    for scope, wanted in scopes:
        for name in filter(scope.__contains__, dict.fromkeys(wanted)):
            enter(scope[name])
            yield scope.get("__name__", ""), name, scope[name]


def closure(function: types.FunctionType) -> dict[str, Any]:
    """Returns by name the closure's variables that have been assigned."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if cell != _EMPTY_CELL}


def attributes(value: object) -> dict[str, Any]:
    """Returns what an object holds in its `__dict__` and its slots. No property is run."""
    kind = type(value)
    found = dict(object.__getattribute__(value, "__dict__")) if kind.__dictoffset__ else {}
    for base in kind.__mro__:
        slots = vars(base).items() if "__slots__" in vars(base) else ()
        for name, slot in slots:
            if type(slot) is types.MemberDescriptorType and hasattr(value, name):
                found[name] = slot.__get__(value)
    return found


@functools.lru_cache(1 << 12)
def operands(code: types.CodeType, operation: str) -> list[str]:
    """Returns the names on which the code, or code inside it, does this bytecode operation."""
    using = (one for one in codes(code) if dis.opmap[operation] in one.co_code[::2])
    steps = itertools.chain.from_iterable(map(dis.get_instructions, using))
    return [step.argval for step in steps if step.opname == operation]


def _file(module: str) -> str:
    return str(getattr(sys.modules.get(module), "__dict__", {}).get("__file__") or "")
