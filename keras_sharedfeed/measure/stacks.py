"""Reads a thread's stack: whether it is loading data, and which line of the user's it is on."""

import enum
import functools
import itertools
import os
import sys
import sysconfig
from collections.abc import Mapping
from types import CodeType, FrameType
from typing import NamedTuple, TypeAlias

from keras_sharedfeed.plan import ownership

Span: TypeAlias = tuple[int | None, ...]  # These are an expression's two lines and two columns.

# A thread that waits in one of these has left the work to another thread, or to another process.
_HAND_OVERS = ("queue.", "concurrent.futures.", "multiprocessing.")
_WAITS = ("threading.", "selectors.")  # The modules above wait in these.
_AUTOGRAPH = ".autograph."  # Code that TensorFlow has rewritten makes its calls through it.
_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
_NOT_THE_USERS = (
    "<frozen ",
    os.path.join(sysconfig.get_path("stdlib"), ""),
    os.path.join(os.path.dirname(os.path.dirname(__file__)), ""),
)


class Root(enum.Enum):
    """The purpose of all that runs below the frames of some module."""

    LOADING = enum.auto()
    CALLBACKS = enum.auto()
    GRAPH = enum.auto()  # TensorFlow calls this Python, for an input pipeline or for the model.


class Place(NamedTuple):
    """A line that a thread was seen on.

    Attributes:
        span: The expression that it was in.
        callee: The function or the operation that the line had called, if that is known.
        is_waiting: Whether it was off the cores, for a disk, a network or a lock. None if unknown.
    """

    file: str
    line: int
    span: Span = ()
    callee: str = ""
    is_waiting: bool | None = None


class Mark(enum.Enum):
    """The entries of a profile that are not lines."""

    WATCHED = enum.auto()  # These are the seconds for which the sampler ran.
    ELSEWHERE = enum.auto()  # In these, loading waited for other processes.
    DRAWS = enum.auto()  # It is there if the code has drawn from a random generator.


class Profile(dict[Place | Mark, float]):
    """The seconds that threads have spent in each place. Two threads on a line count twice."""

    def __missing__(self, key: Place | Mark) -> float:
        return 0.0

    def add(self, other: Mapping[Place | Mark, float], factor: float = 1.0) -> None:
        for key, seconds in dict(other).items():  # A sampler may be adding to the other.
            self[key] += factor * seconds

    def places(self) -> dict[Place, float]:
        return {key: seconds for key, seconds in dict(self).items() if isinstance(key, Place)}


@functools.lru_cache(1 << 12)
def is_users_file(file: str) -> bool:
    """Tells a script, a notebook's cell or a project's module from what has been installed."""
    return not (file.startswith(_NOT_THE_USERS) or _LIBRARY_FOLDERS & {*file.split(os.sep)})


class _Code(NamedTuple):
    """What is known of all frames of one function.

    Attributes:
        rank: 3 for the user's code, 2 for a package that may be theirs, 1 for a well-known library,
            and 0 for the standard library.
    """

    code: CodeType  # This keeps its `id` in use.
    name: str
    root: Root | None
    rank: int


class Stack(NamedTuple):
    """The frames below a thread's outermost root, or all if it has none. The innermost is first."""

    root: Root | None
    frames: list[tuple[_Code, int]]  # Each has the offset of its instruction.

    @property
    def entry(self) -> CodeType | None:
        """The outermost function of the user's."""
        return next((one.code for one, _ in reversed(self.frames) if one.rank == 3), None)

    @property
    def is_handing_over(self) -> bool:
        names = (one.name for one, _ in self.frames if not one.name.startswith(_WAITS))
        return next(names, "").startswith(_HAND_OVERS)

    def place(self, is_waiting: bool | None) -> Place:
        """Returns the user's innermost line. A library's callback is known by its outermost."""
        ranks, is_callback = [one.rank for one, _ in self.frames], self.root is Root.CALLBACKS
        depth = ranks.index(max(ranks))
        if is_callback and ranks[depth] < 3:
            below = (n for n, (one, _) in enumerate(self.frames) if one.root is not self.root)
            depth = max(below, default=depth)
        function, offset = self.frames[depth]
        span = _span(function.code, offset)
        names = (one.name for one, _ in reversed(self.frames[:depth]))
        inner = [name for name in names if _AUTOGRAPH not in name]
        # A decorator's wrapper, such as Keras has around each layer, tells the user nothing.
        callee = next((name for name in inner if "<locals>" not in name), "".join(inner[:1]))
        line = span[0] or function.code.co_firstlineno
        return Place(function.code.co_filename, line, span, callee, is_waiting)


class StackReader:
    """Reads stacks, and remembers what it has found out about each function."""

    def __init__(self, roots: Mapping[str, Root]) -> None:
        """`roots` is by the start of a function's full name."""
        self._roots = roots
        self._known: dict[int, _Code] = {}

    def read(self, frame: FrameType | None) -> Stack:
        frames, root, end = [], None, None
        while frame is not None:
            code = self._known.get(id(frame.f_code)) or self._learn(frame)
            frames.append((code, frame.f_lasti))
            if code.root:
                root, end = code.root, len(frames)
            frame = frame.f_back
        return Stack(root, frames[:end])

    def _learn(self, frame: FrameType) -> _Code:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        name = f"{module}.{code.co_qualname}"
        root = next((root for start, root in self._roots.items() if name.startswith(start)), None)
        is_library = module.partition(".")[0] not in sys.stdlib_module_names
        # Code that a library generates, as `dataclass` and `namedtuple` do, has no lines to show.
        is_users = is_users_file(code.co_filename) and code.co_filename != "<string>"
        rank = 3 if is_users or module == "__main__" else is_library + ownership.is_users(module)
        known = self._known[id(code)] = _Code(code, name, root, rank)
        return known


@functools.lru_cache(1 << 12)
def _span(code: CodeType, offset: int) -> Span:
    return next(itertools.islice(code.co_positions(), max(0, offset) // 2, None))
