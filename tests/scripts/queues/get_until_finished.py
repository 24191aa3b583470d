"""Takes batches until the queue is finished, and prints their numbers as JSON."""

import contextlib
import json

from queue_client import connect

import keras_sharedfeed as sf

shared = connect()
seen = []
with contextlib.suppress(sf.QueueFinished):
    while batch := shared.get():
        assert len(set(batch["id"])) == 1
        seen.append(int(batch["id"][0]))
print(json.dumps(seen))
