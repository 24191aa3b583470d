"""TensorFlow takes every GPU that it sees when it starts. Another backend must keep them."""

import pytest
from queue_hosts import Server
from support import run_script


@pytest.mark.linux
@pytest.mark.slow
def test_a_queues_client_does_not_start_tensorflow_and_an_export_hides_the_gpus(tmp_path):
    script = "bridge/tensorflow_beside_jax.py"
    with Server() as server:
        run_script(tmp_path, script, server.address, env={"KERAS_BACKEND": "jax"})
