"""A TensorFlow server that does nothing but hold queues."""

import signal
import sys

from keras_sharedfeed.system.memory import keep_freed_buffers


def serve_queues(port: int) -> int:
    """Runs until SIGINT or SIGTERM. The result is the exit status."""
    stops = {signal.SIGINT, signal.SIGTERM}
    signal.pthread_sigmask(signal.SIG_BLOCK, stops)  # before TensorFlow starts its threads
    import tensorflow as tf

    print(
        f"Warning: port {port} is open to the network on every interface, with no authentication, "
        "and runs any TensorFlow graph that it is sent. Keep it behind a firewall.",
        file=sys.stderr,
    )
    keep_freed_buffers()
    config = tf.compat.v1.ConfigProto(device_count={"GPU": 0})
    try:
        server = tf.distribute.Server({"queue": [f"localhost:{port}"]}, config=config)
    except tf.errors.OpError:
        print(f"sharedfeed: cannot listen on port {port}. Is it in use?", file=sys.stderr)
        return 1
    print(f"Serving queues on port {port}.", flush=True)
    signal.sigwait(stops)
    del server
    return 0
