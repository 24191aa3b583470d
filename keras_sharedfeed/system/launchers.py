"""Reads what a cluster's launcher, such as torchrun or Slurm, has set in the environment."""

import json
import os
import re

from keras_sharedfeed.errors import BadValue, warn

LOCAL_SIZE = "SHAREDFEED_LOCAL_SIZE"  # `sharedfeed launch` sets it, beside TF_CONFIG.

# Each row names the rank, the number of ranks, and those on this machine. The innermost launcher
# comes first: torchrun or mpirun may itself run under Slurm.
_VARIABLES = (
    ("HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_SIZE"),
    ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
)
_SLURM_LOCAL_SIZE = "SLURM_STEP_TASKS_PER_NODE"
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm numbers a batch script and salloc's shell from here.


def rank() -> tuple[int, int] | None:
    """Returns this process's rank and the number of ranks, or None if no launcher has set them."""
    for index, count, _ in _VARIABLES:
        if index in os.environ and count in os.environ:
            return _checked_rank(index, count)
    return _slurm_rank()


def local_ranks() -> int:
    """Returns how many trainers the launcher has put on this machine."""
    name = local_size_variable()
    if name is None:
        return 1
    # Slurm lists all nodes: "4(x2),3" is two nodes with 4 tasks each, then one with 3.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ[name])
    sizes = [int(size) for size, nodes in runs for _ in range(int(nodes or 1))]
    return max(1, sizes[min(_number("SLURM_NODEID"), len(sizes) - 1)])


def local_size_variable() -> str | None:
    """Names the variable that `local_ranks` reads. The launcher's own environment lacks it."""
    slurm = [_SLURM_LOCAL_SIZE] if _step() < _FIRST_SPECIAL_STEP else []
    names = LOCAL_SIZE, *(local for *_, local in _VARIABLES), *slurm
    return next((name for name in names if os.environ.get(name, "")[:1].isdecimal()), None)


def cluster_addresses() -> set[str]:
    """Returns the addresses of the tasks in TF_CONFIG."""
    jobs = json.loads(os.environ.get("TF_CONFIG") or "{}").get("cluster", {})
    listed = (tasks.values() if isinstance(tasks, dict) else tasks for tasks in jobs.values())
    return {address for addresses in listed for address in addresses}


def _slurm_rank() -> tuple[int, int] | None:
    """Only srun starts tasks. A job's own script sees SLURM_NTASKS too, but runs once."""
    count = next((n for n in ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS") if n in os.environ), None)
    has_step = count == "SLURM_STEP_NUM_TASKS" or _step() >= 0 or _number("SLURM_PROCID") > 0
    if count and has_step and _step() < _FIRST_SPECIAL_STEP and "SLURM_PROCID" in os.environ:
        index, tasks = _checked_rank("SLURM_PROCID", count)
        if "SLURM_PTY_PORT" in os.environ and tasks > 1 and not index:
            raise BadValue(
                f"Under `srun --pty` there is no telling whether the other {tasks - 1} tasks run "
                "this script too. If they do, drop --pty. If it runs alone, pass index=0, count=1."
            )
        return index, tasks
    if not (count or "SLURM_JOB_ID" in os.environ) or len(cluster_addresses()) > 1:
        return None
    if (tasks := _number("SLURM_NTASKS")) > 1:
        warn(
            f"This Slurm job has room for {tasks} tasks, but srun did not start this process, so "
            "it reads all samples. To divide them, start it with srun, or pass index and count."
        )
    return 0, 1


def _step() -> int:
    return _number("SLURM_STEP_ID", _number("SLURM_STEPID", -1))


def _number(name: str, default: int = 0) -> int:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else default


def _checked_rank(index_name: str, count_name: str) -> tuple[int, int]:
    index, count = os.environ[index_name], os.environ[count_name]
    if not (index.isdecimal() and count.isdecimal() and int(index) < int(count)):
        raise BadValue(
            f"A rank must be a number below the count, but {index_name}={index} and "
            f"{count_name}={count}. Mend them, or pass index and count."
        )
    return int(index), int(count)
