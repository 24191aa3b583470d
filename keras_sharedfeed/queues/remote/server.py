"""A TensorFlow server that does nothing but hold queues, and how to tell that one is up."""

import sys
import time

from keras_sharedfeed.queues.endpoint import GRACE_SECONDS, HostLost, HostSilent
from keras_sharedfeed.system import sockets
from keras_sharedfeed.system.memory import keep_freed_buffers
from keras_sharedfeed.system.process import catch_stop_signals
from keras_sharedfeed.system.sockets import greet


def reach(address: str, seconds: float = GRACE_SECONDS) -> None:
    """Raises unless a server answers there. This needs no TensorFlow."""
    try:
        greet(address, seconds)
    except TimeoutError:
        raise HostSilent from None
    except ConnectionRefusedError:
        raise HostLost("nothing listens there") from None
    except OSError as error:
        raise HostLost(error.strerror or str(error)) from None


def serve_queues(port: int, interface: str | None) -> int:
    """Listens on `interface`, or on all, until SIGINT or SIGTERM. The result is the exit status."""
    signals = catch_stop_signals()
    import tensorflow as tf

    if interface != sockets.LOOPBACK:
        print(
            f"Warning: port {port} is open to the network, with no authentication, and runs any "
            "TensorFlow graph that it is sent. Keep it behind a firewall.",
            file=sys.stderr,
        )
    keep_freed_buffers()
    config = tf.compat.v1.ConfigProto(device_count={"GPU": 0})
    try:
        server = tf.distribute.Server({"queue": [f"localhost:{port}"]}, config=config, start=False)
    except tf.errors.OpError:
        print(f"sharedfeed: cannot listen on port {port}. Is it in use?", file=sys.stderr)
        return 1
    if interface:
        sockets.confine(port, interface)
    server.start()
    print(f"Serving queues on port {port}.", flush=True)
    while not signals:
        time.sleep(0.1)
    del server
    return 0
