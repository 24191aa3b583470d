"""Runs a Dask worker or scheduler on loopback. It is started with `python -c`.

The arguments are `worker ADDRESS THREADS` or `scheduler`. With `--without-package` after them,
keras_sharedfeed appears not to be installed.
"""

import asyncio
import sys
import time


class Absent:
    def find_spec(self, name, *_):
        if name == "keras_sharedfeed":
            raise ModuleNotFoundError(name, name=name)


if "--without-package" in sys.argv:
    sys.meta_path.insert(0, Absent())

from distributed import LocalCluster, Worker


async def work(address, threads):
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "dashboard": False}
    async with Worker(address, nthreads=int(threads), memory_limit=0, **options) as worker:
        await worker.finished()


if sys.argv[1] == "worker":
    asyncio.run(work(*sys.argv[2:4]))
else:
    with LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address=None) as cluster:
        print(cluster.scheduler_address)
        time.sleep(120)
