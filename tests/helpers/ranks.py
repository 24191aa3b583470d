"""Starts the ranks of a job on JAX or torch, with torchrun's variables, on loopback."""

import contextlib
import json
import os

from support import environment, eventually, python, write_script

from keras_sharedfeed.system.sockets import free_ports


@contextlib.contextmanager
def started(folder, script, *args, count=2, devices=1):
    """`devices` are those of each JAX process."""
    script, (port,) = write_script(folder, script), free_ports(1)
    env = environment(
        WORLD_SIZE=str(count),
        LOCAL_WORLD_SIZE=str(count),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        GLOO_SOCKET_IFNAME="lo",
        OMP_NUM_THREADS="1",
        JAX_COORDINATOR_ADDRESS=f"127.0.0.1:{port}",
        JAX_COORDINATOR_BIND_ADDRESS=f"127.0.0.1:{port}",
        JAX_NUM_CPU_DEVICES=str(devices),
    )
    ranks = []
    try:
        for rank in range(count):
            with open(folder / f"rank{rank}.log", "w") as log:
                own = {**env, "RANK": str(rank), "PYTHONHASHSEED": str(rank + 2)}
                ranks.append(python([script, *args], cwd=folder, env=own, stdout=log, stderr=log))
        yield ranks
    finally:
        for rank, process in enumerate(ranks):
            process.kill()
            process.wait()
            print(rank, output(folder, rank)[-5000:])


def run_ranks(folder, script, *args, **options):
    """All must end with status 0. The result is what each gave to `report(f"{me}.json", ...)`."""
    with started(folder, script, *args, **options) as ranks:
        eventually(lambda: any(r.poll() for r in ranks) or all(r.poll() == 0 for r in ranks), 280)
        assert {rank.poll() for rank in ranks} == {0}
    paths = (folder / f"{rank}.json" for rank in range(len(ranks)))
    return [json.loads(path.read_text()) for path in paths if os.path.exists(path)]


def output(folder, rank):
    return (folder / f"rank{rank}.log").read_text()
