"""Starts the ranks of a job on JAX or torch, with torchrun's variables, on loopback."""

import contextlib
import json
import os

from support import environment, eventually, python, write_script

from keras_sharedfeed.system.sockets import free_ports

# Gloo would listen on the address of the machine's name.
ON_LOOPBACK = """
    import functools, os, sys, time, warnings
    if os.environ["KERAS_BACKEND"] == "jax":
        from jax._src.lib import _jax

        gloo = _jax.make_gloo_tcp_collectives
        _jax.make_gloo_tcp_collectives = functools.partial(gloo, hostname="127.0.0.1")
"""
JOIN = (
    ON_LOOPBACK
    + """
    me, count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if os.environ["KERAS_BACKEND"] == "jax":
        import jax

        address = os.environ["JAX_COORDINATOR_ADDRESS"]
        jax.distributed.initialize(address, count, me, cluster_detection_method="deactivate")
    import keras, numpy as np
    import keras_sharedfeed as sf
    from clusters import error_of, report
    from models import classification, classifier, outcome, weights_of

    if keras.backend.backend() == "torch":
        keras.distribution.initialize()
    keras.utils.set_random_seed(0)  # JAX demands the same first weights everywhere
"""
)


@contextlib.contextmanager
def started(folder, code, *args, count=2, devices=1):
    """`devices` are those of each JAX process."""
    script, (port,) = write_script(folder, code), free_ports(1)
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


def run_ranks(folder, code, *args, **options):
    """All must end with status 0. The result is what each gave to `report(f"{me}.json", ...)`."""
    with started(folder, code, *args, **options) as ranks:
        eventually(lambda: any(r.poll() for r in ranks) or all(r.poll() == 0 for r in ranks), 280)
        assert {rank.poll() for rank in ranks} == {0}
    paths = (folder / f"{rank}.json" for rank in range(len(ranks)))
    return [json.loads(path.read_text()) for path in paths if os.path.exists(path)]


def output(folder, rank):
    return (folder / f"rank{rank}.log").read_text()
