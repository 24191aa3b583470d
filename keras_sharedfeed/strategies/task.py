"""The program that `sharedfeed launch` runs as each task: the user's script, its port confined.

Its arguments are the port, the interface, the two ends of the barrier's pipe, and the script's own.
"""

import functools
import os
import runpy
import sys
from types import ModuleType

from keras_sharedfeed.producers.inherited import when_imported
from keras_sharedfeed.system import sockets
from keras_sharedfeed.system.process import Barrier


def main() -> None:
    _, port, interface, reading, writing, *sys.argv[:] = sys.argv
    sockets.confine_when_started(int(port), interface)
    barrier = Barrier(int(reading), int(writing))
    when_imported("tensorflow", functools.partial(_meet_before_the_strategy, barrier))
    script = os.path.abspath(sys.argv[0])
    sys.path[0] = os.path.dirname(os.path.realpath(script))
    runpy.run_path(script, run_name="__main__")


def _meet_before_the_strategy(barrier: Barrier, tf: ModuleType) -> None:
    """Makes the workers wait for each other before any of them listens.

    The strategy's constructor starts a server, and then holds the GIL until every worker has come.
    That server could not be confined for as long as the slowest worker takes.
    """
    strategy = tf.distribute.MultiWorkerMirroredStrategy
    stock = strategy.__init__

    @functools.wraps(stock)
    def construct(*args: object, **kwargs: object) -> None:
        barrier.wait()
        stock(*args, **kwargs)

    strategy.__init__ = construct


if __name__ == "__main__":
    main()
