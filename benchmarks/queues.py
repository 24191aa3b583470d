"""Move 4.8 MB batches from one program to another, through SharedQueue and through its peers.

`--threads` instead measures which of TensorFlow's RPC thread settings matter.
"""

import argparse
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from harness.rounds import alternate, spread
from harness.servers import queue_server

import keras_sharedfeed as sf
from keras_sharedfeed.system.memory import keep_freed_buffers

SHAPE, CAPACITY = (8, 224, 224, 3), 8
SPAWN = multiprocessing.get_context("spawn")


class BareOps:
    """A queue of TensorFlow's raw ops, with nothing around them."""

    def __init__(self, name, address):
        import tensorflow as tf

        keep_freed_buffers()  # as our client does
        self.where = name, address
        with tf.Graph().as_default():
            types = [tf.float32]
            handle = tf.raw_ops.FIFOQueueV2(
                component_types=types, capacity=CAPACITY, shared_name=name
            )
            batch = tf.compat.v1.placeholder(tf.float32)
            enqueue = tf.raw_ops.QueueEnqueueV2(handle=handle, components=[batch])
            (dequeue,) = tf.raw_ops.QueueDequeueV2(handle=handle, component_types=types)
            session = tf.compat.v1.Session(f"grpc://{address}")
        self.put = lambda value: session.run(enqueue, {batch: value})
        self.get = lambda: session.run(dequeue)

    def __reduce__(self):
        return BareOps, self.where


def in_threads(call, count, threads):
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(call, range(count)))


def produce(queue, count, threads):
    batch = np.ones(SHAPE, "float32")
    in_threads(lambda _: queue.put(batch), count, threads)


def megabytes_a_second(queue, count, threads=1):
    """The reader touches every page of every batch."""
    warm_up = 3 * CAPACITY
    producer = SPAWN.Process(target=produce, args=[queue, warm_up + count, threads])
    producer.start()
    read = lambda _: queue.get().ravel()[::1024].min()  # noqa: E731
    in_threads(read, warm_up, threads)
    began = time.perf_counter()
    assert set(in_threads(read, count, threads)) == {1}
    seconds = time.perf_counter() - began
    producer.join()
    return count * 4 * np.prod(SHAPE) / 1e6 / seconds


def ours(address=None):
    return sf.SharedQueue(uuid.uuid4().hex, CAPACITY, address=address)


def compare(entrants, rounds):
    rates = alternate(entrants.values(), rounds)
    for name, values in zip(entrants, rates, strict=True):
        ratio = statistics.median(values) / statistics.median(rates[0])
        print(f"| {name} | {spread(values)} | {ratio:.2f} |", flush=True)


def with_settings(on_server=(), on_clients=(), threads=1):
    def measure():
        with queue_server(**dict(on_server)) as address:
            command = [sys.executable, __file__, "--once", address, str(threads)]
            return float(subprocess.check_output(command, env=os.environ | dict(on_clients)))

    return measure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", action="store_true")
    parser.add_argument("--once", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.once:
        sys.exit(print(megabytes_a_second(ours(args.once[0]), 120, int(args.once[1]))))
    print("| queue | MB/s | ratio |\n| --- | --: | --: |")
    if args.threads:
        rpc = {"TF_GRPC_WORKER_CACHE_THREADS": "1", "TF_GRPC_WORKER_CACHE_QUEUES": "1"}
        inter_op = {"TF_NUM_INTEROP_THREADS": "1"}
        settings = {
            "defaults": with_settings(),
            "one gRPC polling thread everywhere": with_settings(rpc, rpc),
            "one inter-op thread on the server": with_settings(inter_op),
            "two calling threads in each client": with_settings(threads=2),
        }
        sys.exit(compare(settings, args.rounds))
    local = {
        "multiprocessing.Queue": lambda: megabytes_a_second(SPAWN.Queue(CAPACITY), 300),
        "SharedQueue, local": lambda: megabytes_a_second(ours(), 3000),
    }
    compare(local, args.rounds)
    with queue_server() as address:
        remote = {
            "bare TensorFlow queue ops": lambda: megabytes_a_second(
                BareOps(uuid.uuid4().hex, address), 200
            ),
            "SharedQueue, on a server": lambda: megabytes_a_second(ours(address), 200),
        }
        compare(remote, args.rounds)
