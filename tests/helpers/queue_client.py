"""Connects a script to the queue of the test that started it."""

import json
import os
import time


def connect():
    """Sets the clocks in `TEST_FAST_CLOCKS` far ahead, before the package can take hold of them."""
    for name in os.environ["TEST_FAST_CLOCKS"].split():
        clock = getattr(time, name)
        setattr(time, name, lambda clock=clock: clock() + 10**6)
    import keras_sharedfeed as sf

    return sf.SharedQueue.connect(*json.loads(os.environ["TEST_QUEUE"]))
