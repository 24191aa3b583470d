"""Looks at many threads just when a collection is due that would free a thread-local object."""

import faulthandler
import gc
import threading

from keras_sharedfeed.system import threads

faulthandler.dump_traceback_later(20, exit=True)
for look in (threads.frames, lambda: threads.states([])):
    for _ in range(100):  # The frame of each new thread needs a new object.
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    gc.collect()
    gc.set_threshold(50)
    garbage = [threading.local()]
    garbage.append(garbage)
    del garbage
    look()
    print(gc.isenabled())
gc.disable()
threads.frames()
print(gc.isenabled())
