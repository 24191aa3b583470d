"""Is killed while it writes shards to the folder "out"."""

import os
import signal

import keras_sharedfeed as sf


def source():
    yield from range(1000)
    os.kill(os.getpid(), signal.SIGKILL)


sf.write_shards(source, "out", 2)
