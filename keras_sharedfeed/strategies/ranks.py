"""This process's place among the ranks that a launcher started."""

import os

from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.plan.order import Shard

# The innermost launcher first: torchrun or mpirun may itself run under Slurm.
_VARIABLES = (
    ("HOROVOD_RANK", "HOROVOD_SIZE"),
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)


def from_launcher() -> Shard:
    for names in _VARIABLES:
        if all(name in os.environ for name in names):
            rank, size = (os.environ[name] for name in names)
            if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
                raise BadValue(
                    f"A rank must be a number below the count, but {names[0]}={rank} and "
                    f"{names[1]}={size}. Mend them, or pass index and count."
                )
            return Shard(int(rank), int(size))
    raise BadValue(
        "sf.shard found no rank from Horovod, MPI, Slurm or torchrun. Pass the strategy, or index "
        "and count (index=0, count=1 to run alone)."
    )
