"""The first steps of a script that runs as one rank. Importing this loads no framework."""

import functools
import os


def stay_on_loopback():
    """Under JAX, Gloo would listen on the address of the machine's name."""
    if os.environ["KERAS_BACKEND"] == "jax":
        from jax._src.lib import _jax

        gloo = _jax.make_gloo_tcp_collectives
        _jax.make_gloo_tcp_collectives = functools.partial(gloo, hostname="127.0.0.1")


def join_before_keras():
    """Returns this process's rank. Under JAX it joins the job, which comes before Keras loads."""
    stay_on_loopback()
    rank, count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if os.environ["KERAS_BACKEND"] == "jax":
        import jax

        address = os.environ["JAX_COORDINATOR_ADDRESS"]
        jax.distributed.initialize(address, count, rank, cluster_detection_method="deactivate")
    return rank


def set_up_keras():
    """Joins the job under torch, and seeds Keras: JAX demands the same first weights everywhere."""
    import keras

    if keras.backend.backend() == "torch":
        keras.distribution.initialize()
    keras.utils.set_random_seed(0)
