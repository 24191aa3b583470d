"""What the launcher of a cluster has told this process through its environment."""

import json
import os

from keras_sharedfeed.errors import BadValue

LOCAL_SIZE = "SHAREDFEED_LOCAL_SIZE"  # from `sharedfeed launch`, whose ranks are in TF_CONFIG

# The rank, the number of ranks, and the number of them on this machine. The innermost launcher
# comes first: torchrun or mpirun may itself run under Slurm.
_VARIABLES = (
    ("HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_SIZE"),
    ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"),
    ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_STEP_TASKS_PER_NODE"),
)


def rank() -> tuple[int, int] | None:
    """This process's rank, and the number of ranks."""
    for *names, _ in _VARIABLES:
        if all(name in os.environ for name in names):
            index, count = (os.environ[name] for name in names)
            if not (index.isdecimal() and count.isdecimal() and int(index) < int(count)):
                raise BadValue(
                    f"A rank must be a number below the count, but {names[0]}={index} and "
                    f"{names[1]}={count}. Mend them, or pass index and count."
                )
            return int(index), int(count)
    return None


def local_ranks() -> int:
    """How many trainers the launcher put on this machine."""
    for name in (LOCAL_SIZE, *(local for *_, local in _VARIABLES)):
        value = os.environ.get(name, "").replace("(", ",").split(",")[0]  # Slurm writes 4(x2),3
        if value.isdecimal():
            return max(1, int(value))
    return 1


def cluster_addresses() -> set[str]:
    """Those of the tasks in TF_CONFIG."""
    jobs = json.loads(os.environ.get("TF_CONFIG") or "{}").get("cluster", {})
    listed = (tasks.values() if isinstance(tasks, dict) else tasks for tasks in jobs.values())
    return {address for addresses in listed for address in addresses}
