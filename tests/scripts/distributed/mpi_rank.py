"""Saves the samples that `sf.shard` gives this rank of an Open MPI job."""

import os

import numpy as np

import keras_sharedfeed as sf

part = sf.shard(sf.SharedQueueDataset(np.arange(101), 10, shuffle=True))
np.save(f"rank{os.environ['OMPI_COMM_WORLD_RANK']}", np.concatenate(list(part)))
