"""Tells what this machine offers: its operating system, cores, memory and clocks.

The figures respect a container's limits, and the other trainers on the machine.
"""

import contextlib
import os
import re
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.system.launchers import local_ranks, local_size_variable

PREFERS_PROCESSES = sys.platform == "linux"
HAS_POSIX = sys.platform != "win32"

ROOT = Path("/")


def require_posix(what: str, remedy: str) -> None:
    """Raises on Windows, where `what` cannot work."""
    if not HAS_POSIX:
        raise BadValue(f"{what} needs Linux, and this is Windows. {remedy}, or use WSL.")


def allowed_cores() -> set[int]:
    """Returns the cores that this process may run on, whoever else uses them."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def cores(root: Path = ROOT) -> float:
    """Returns this trainer's share of the cores. A rank that is pinned has its share already."""
    ranks, own = local_ranks(), allowed_cores()
    limits = [float(len(own))]
    if ranks > 1:
        launcher, siblings = _affinities_of_launch()
        if own != launcher and own in siblings:  # It is pinned, alone or with other ranks.
            limits.append(len(own) / min(ranks, siblings.count(own)))
        else:
            common = [pool for pool in (launcher, *_cpusets(root)) if own <= pool]
            limits.append(min([os.cpu_count() or 1, *map(len, common)]) / ranks)
    for folder in _cgroups(root, "cpu"):
        files = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"  # v2 has the first, v1 the rest.
        quota = [number for name in files for number in _numbers(folder / name)]
        if len(quota) == 2:
            limits.append(quota[0] / quota[1] / ranks)
    return min(limits)


def free_memory(root: Path = ROOT) -> int:
    """Returns the bytes that can still be allocated. The page cache counts as free."""
    import psutil  # It is imported late, since most producers never ask.

    limits: list[int] = [psutil.virtual_memory().available]
    for folder in _cgroups(root, "memory"):
        limit = _numbers(folder / "memory.max") or _numbers(folder / "memory.limit_in_bytes")
        used = _numbers(folder / "memory.current") or _numbers(folder / "memory.usage_in_bytes")
        if limit and used:
            stat = dict(re.findall(r"(\w+) (\d+)", _read(folder / "memory.stat")))
            lists = ("inactive_file", "active_file")
            cache = sum(int(stat.get(f"total_{name}", stat.get(name, 0))) for name in lists)
            limits.append(max(0, limit[0] - used[0] + cache))
    return min(limits)


def private_memory(pid: int) -> int:
    """Returns the bytes that a process holds for itself alone, or 0 if it is gone."""
    import psutil

    try:
        memory = psutil.Process(pid).memory_info()
    except psutil.Error:
        return 0
    return int(memory.rss - getattr(memory, "shared", 0))


def family_memory() -> tuple[int, int]:
    """Returns the bytes of this process, and of all that it has started. No page counts twice."""
    import psutil

    own, sizes = psutil.Process(), []
    for process in [own, *own.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            memory = process.memory_full_info()
            sizes.append(int(getattr(memory, "pss", memory.uss)))
    return sum(sizes[:1]), sum(sizes[1:])


def children_cpu() -> float:
    """Returns the CPU seconds of all processes that this one has started, running or ended."""
    import psutil

    seconds = float(sum((own := psutil.Process()).cpu_times()[2:4]))
    for child in own.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            seconds += sum(child.cpu_times()[:4])
    return seconds


def _affinities_of_launch() -> tuple[set[int], list[set[int]]]:
    """Returns the cores of the launcher and of each of its children, empty where unknown."""
    import psutil

    def affinity(process: psutil.Process) -> set[int]:
        with contextlib.suppress(psutil.Error, AttributeError):  # macOS has no affinity.
            return set(process.cpu_affinity())
        return set()

    name = local_size_variable() or ""
    with contextlib.suppress(psutil.Error):
        for parent in psutil.Process().parents():
            with contextlib.suppress(psutil.AccessDenied):  # Slurm's daemon belongs to root.
                if parent.environ().get(name) == os.environ[name]:
                    continue  # This parent is a wrapper script, and not the launcher.
            return affinity(parent), [*map(affinity, parent.children())]
    return set(), []


def _cpusets(root: Path) -> Iterator[set[int]]:
    for folder in _cgroups(root, "cpuset"):
        listed = _read(folder / "cpuset.cpus.effective") or _read(folder / "cpuset.cpus")
        runs = re.findall(r"(\d+)(?:-(\d+))?", listed)  # An example is "0-7,16".
        yield {core for first, last in runs for core in range(int(first), int(last or first) + 1)}


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yields this process's cgroup and its ancestors, v1 or v2. Any of them may set a limit."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            path = Path(name.lstrip("/"))
            yield from (mount / part for part in (path, *path.parents))


def _numbers(path: Path) -> list[int]:
    """Returns the positive numbers in a file. "max" and -1 mean that there is no limit."""
    return [int(word) for word in _read(path).split() if word.isdecimal()]


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def footprint() -> tuple[object, ...]:
    """Returns a value that changes when this process writes, or starts a thread or a child."""
    fields = _read(ROOT / "proc/self/stat").rpartition(")")[2].split()
    faults_of_children, threads = fields[8:9], fields[17:18]
    children = _read(ROOT / "proc/thread-self/children")
    writes = re.findall(r"syscw.*", _read(ROOT / "proc/self/io"))
    return faults_of_children, children, threads, writes


class Clock:
    """Tells apart a thread's time on a core, waiting for a core, and waiting for anything else.

    It measures the thread that made it.
    """

    def __init__(self, cpu: Callable[[], float]) -> None:
        self._cpu = cpu
        self._schedstat: int | None = None
        with contextlib.suppress(OSError):
            if sys.platform == "linux":
                self._schedstat = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
                weakref.finalize(self, os.close, self._schedstat).atexit = False

    def read(self) -> tuple[float, float, float]:
        """Returns the seconds so far: in all, on a core, and in the queue for one."""
        queued = 0
        if self._schedstat is not None:
            with contextlib.suppress(OSError):  # The measured thread may have ended.
                queued = int(os.pread(self._schedstat, 96, 0).split()[1])
        return time.perf_counter(), self._cpu(), queued / 1e9
