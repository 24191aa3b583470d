"""Tells what the threads of this process are doing, and lets a sampler interrupt them promptly."""

import ctypes
import enum
import functools
import gc
import itertools
import operator
import os
import sys
import time
from collections.abc import Callable, Iterable
from types import FrameType
from typing import TypeVar, cast

T = TypeVar("T")

_RUNTIME_BYTES = 1 << 17  # The GIL lies within so many bytes of the start of `_PyRuntime`.
_PR_SET_TIMERSLACK = 29

_usual_seconds = sys.getswitchinterval()
_ours: set[int] = set()  # These are the intervals that `switch_within` has set.


class State(enum.Enum):
    """What a thread is doing at one moment."""

    RUNNING = enum.auto()  # It is in native code, on a core or in the queue for one.
    WANTS_GIL = enum.auto()  # It would be running Python, if the observer did not hold the GIL.
    BLOCKED = enum.auto()
    UNKNOWN = enum.auto()


def frames() -> dict[int, FrameType]:
    """Returns the innermost frame of each thread."""
    return _without_collection(sys._current_frames)


def _without_collection(work: Callable[[], T]) -> T:
    """Python 3.11 deadlocks if it collects garbage while it lists the threads' frames.

    No bytecode runs between these steps, so no other thread ever finds the collector turned off.
    """
    was_on: list[bool] = []
    look = functools.partial(was_on.extend, itertools.starmap(gc.isenabled, [()]))
    steps: list[Callable[[], object]] = [look, gc.disable, work]
    undo = itertools.compress([gc.enable], was_on)
    try:
        return cast(T, [*map(operator.call, itertools.chain(steps, undo))][2])
    finally:
        for enable in undo:  # It is left only if the work has failed.
            enable()


def states(idents: Iterable[int]) -> dict[int, State]:
    """Returns the state of each of these threads. Only Linux tells."""
    if sys.platform != "linux":
        return dict.fromkeys(idents, State.UNKNOWN)
    # Asking for the clock of a thread that has ended can crash. No bytecode runs between listing
    # the threads and asking here, so none can end meanwhile.
    listed = itertools.chain.from_iterable(itertools.starmap(sys._current_frames, [()]))
    keys, threads = itertools.tee(listed)
    pairs = zip(keys, map(time.pthread_getcpuclockid, threads), strict=True)
    clocks: dict[int, int] = _without_collection(functools.partial(dict, pairs))
    # A clock's number holds the kernel's number of its thread, which Python may not know.
    return {one: _state(~(clocks[one] >> 3)) if one in clocks else State.UNKNOWN for one in idents}


def _state(thread: int) -> State:
    libc, runtime = _native()
    text = ctypes.create_string_buffer(64)
    if (file := libc.open(b"/proc/self/task/%d/syscall" % thread, os.O_CLOEXEC)) >= 0:
        libc.read(file, text, len(text) - 1)
        libc.close(file)
    # The file says "running", or has the number of a system call and then its arguments.
    if len(words := text.value.split()) < 2:
        return State.RUNNING if words else State.UNKNOWN
    return State.WANTS_GIL if 0 <= int(words[1], 16) - runtime < _RUNTIME_BYTES else State.BLOCKED


@functools.cache
def _native() -> tuple[ctypes.CDLL, int]:
    """Returns libc with calls that keep the GIL, so that no thread moves on, and `_PyRuntime`."""
    libc = ctypes.PyDLL(None)
    return libc, ctypes.addressof(ctypes.c_char.in_dll(ctypes.pythonapi, "_PyRuntime"))


def switch_within(microseconds: int) -> None:
    """Makes a thread that wants the GIL ask its holder for it after so long, in place of 5 ms."""
    global _usual_seconds
    if _microseconds() not in _ours:
        _usual_seconds = (_microseconds() + 0.5) / 1e6  # Python rounds down.
    _ours.add(microseconds)
    sys.setswitchinterval((microseconds + 0.5) / 1e6)


def switch_as_usual() -> None:
    """Undoes `switch_within`, unless the program has set an interval of its own since."""
    if _microseconds() in _ours:
        sys.setswitchinterval(_usual_seconds)


def _microseconds() -> int:
    return round(sys.getswitchinterval() * 1e6)


def wake_on_time() -> None:
    """Tells Linux not to let this thread's timers be 50 microseconds late, as it does otherwise."""
    if sys.platform == "linux":
        _native()[0].prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(1))


if sys.platform != "win32":
    os.register_at_fork(after_in_child=switch_as_usual)  # A forked child has no sampler.
