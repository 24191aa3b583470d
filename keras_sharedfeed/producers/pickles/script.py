"""What the user's script or notebook defines. It travels by value: no producer runs the script."""

import linecache
import os
import types
from typing import Any


class CodeReducer:
    """Puts back the file name that cloudpickle takes out, so that tracebacks show the lines."""

    def __init__(self) -> None:
        self._lines: dict[str, list[str] | None] = {}  # so that each file's are pickled once

    def reduce(self, code: types.CodeType, reduced: Any) -> Any:
        name = code.co_filename
        if name not in self._lines:  # a notebook's cell is in no file
            self._lines[name] = None if os.path.isfile(name) else linecache.getlines(name)
        return _code, (reduced[1], name, self._lines[name])


def _code(fields: tuple[Any, ...], name: str, lines: list[str] | None) -> types.CodeType:
    if lines:
        linecache.cache[name] = sum(map(len, lines)), None, lines, name
    return types.CodeType(*fields).replace(co_filename=name)
