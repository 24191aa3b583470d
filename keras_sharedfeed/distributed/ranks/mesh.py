"""Works out which part of each batch a rank takes, from the mesh of its distribution."""

import itertools
import sys
from typing import NamedTuple

import keras
import numpy as np

from keras_sharedfeed.batches.batch import Array
from keras_sharedfeed.bridge.compat import DDP_METHOD
from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.plan.order import Shard


class Ranks(NamedTuple):
    """Describes the processes that train one model, and the part of each batch that they take."""

    own: int  # This is the rank of this process.
    parts: list[int]  # Each rank has one. Ranks that hold one model between them share theirs.
    replicas: int  # There are so many copies of the model, and a batch is cut for each.
    auto_shard: bool

    @property
    def shard(self) -> Shard:
        return Shard(self.parts[self.own], max(self.parts) + 1)


def ranks_of(distribution: "keras.distribution.DataParallel | None") -> Ranks | None:
    """Returns the ranks of a distribution, or None if this process trains alone.

    The result agrees with Keras's `data_shard_id` and `num_data_shards` wherever those fit the
    mesh. They do not fit if the batch axis is not the first or the devices are out of order, and
    Keras 3.12 lacks them.
    """
    if distribution is None or (placed := _place(distribution.device_mesh)) is None:
        return None
    (own, count), owners = placed
    if (owners == own).all():
        return None
    axis = list(distribution.device_mesh.axis_names).index(distribution.batch_dim_name)
    by_replica = np.moveaxis(owners, axis, 0).reshape(owners.shape[axis], -1).tolist()
    runs = [(group, len([*run])) for group, run in itertools.groupby(map(set, by_replica))]
    parts = sorted((rank, part) for part, (group, _) in enumerate(runs) for rank in group)
    if [rank for rank, _ in parts] != [*range(count)] or len({size for _, size in runs}) > 1:
        raise BadValue(
            f"Each of the {count} processes must hold an equal run of the mesh's batch axis, but "
            f"along it lie the devices of processes {by_replica}. Make the mesh from "
            "keras.distribution.list_devices(), in that order."
        )
    return Ranks(own, [part for _, part in parts], len(by_replica), distribution.auto_shard_dataset)


def torch_ranks() -> Ranks | None:
    """Returns the ranks of a torch process group, if Keras uses it even with no distribution."""
    if not (place := _torch_place()) or not hasattr(keras.Model, DDP_METHOD):
        return None
    return Ranks(place.index, [*range(place.count)], place.count, auto_shard=False)


def _place(mesh: "keras.distribution.DeviceMesh") -> tuple[Shard, Array] | None:
    """Returns this process's place among all, and the process of each of the mesh's devices."""
    if keras.backend.backend() == "jax":
        import jax

        owners = np.vectorize(lambda device: device.process_index)(mesh.backend_mesh.devices)
        return Shard(jax.process_index(), jax.process_count()), owners
    if place := _torch_place():
        return place, np.vectorize(lambda name: int(name.rpartition(":")[2]))(mesh.devices)
    return None


def _torch_place() -> Shard | None:
    group = sys.modules.get("torch.distributed")
    if keras.backend.backend() != "torch" or not (group and group.is_available()):
        return None
    is_joined = group.is_initialized() and group.get_world_size() > 1
    return Shard(group.get_rank(), group.get_world_size()) if is_joined else None
