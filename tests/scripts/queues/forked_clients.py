"""Hosts a local queue that two forked children put a batch in, and prints what it holds."""

import multiprocessing
import uuid

import keras_sharedfeed as sf

shared = sf.SharedQueue(str(uuid.uuid4()))
shared.put([0])
fork = multiprocessing.get_context("fork")
children = [fork.Process(target=shared.put, args=[[n]]) for n in (1, 2)]
for child in children:
    child.start()
print(sorted(int(shared.get(30)[0]) for _ in range(3)))
