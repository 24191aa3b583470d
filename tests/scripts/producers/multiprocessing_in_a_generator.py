"""Uses `multiprocessing` in a generator, here and in a producer, with the given start method."""

import multiprocessing
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import keras_sharedfeed as sf


def square(number):
    return number * number


def stream():
    with multiprocessing.Pool(2) as pool:
        yield from pool.imap(square, range(3))
        pool.apply_async(time.sleep, [600])
    with ProcessPoolExecutor(1) as pool:
        yield pool.submit(square, 3).result()
    for _ in range(20):
        child = multiprocessing.Process(target=time.sleep, args=[600])
        child.start()
        child.terminate()
        child.join()
    yield child.exitcode
    other = subprocess.Popen(["sleep", "600"])
    other.terminate()
    yield other.wait()
    yield len(multiprocessing.get_start_method())


if __name__ == "__main__":
    multiprocessing.set_start_method(sys.argv[1])
    for workers in (0, 1):
        print(*next(iter(sf.SharedQueueDataset(stream, 9, workers=workers, timeout=60))))
