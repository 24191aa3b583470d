"""Feeds one rank its part of each batch, whether or not the dataset was given to `sf.shard`."""

from collections.abc import Mapping
from typing import Any

import keras

from keras_sharedfeed.bridge.call import Call
from keras_sharedfeed.bridge.devices.device import Device
from keras_sharedfeed.bridge.peers import Peers
from keras_sharedfeed.delivery.pipeline import Pipeline
from keras_sharedfeed.distributed.lockstep import LockstepFeed
from keras_sharedfeed.distributed.ranks.mesh import Ranks, ranks_of, torch_ranks
from keras_sharedfeed.errors import AlreadySplit, BadValue, warn

_OWN_DATA = " If each has data of its own, set `distribution.auto_shard_dataset = False`."


def rank_feed(pipeline: Pipeline, call: Call) -> "RankFeed | None":
    """Returns None if this process trains alone, or has no say in what the others read."""
    if (distribution := keras.distribution.distribution()) is not None:
        ranks = ranks_of(distribution)
    elif (ranks := torch_ranks()) and (
        call.role == "predict" or pipeline.settings.shard != ranks.shard
    ):
        return None
    return RankFeed(pipeline, call, ranks) if ranks else None


def set_state(pipeline: Pipeline, state: Mapping[str, Any]) -> bool:
    """Restores a state that ranks have saved. False says that none would split the dataset."""
    ranks = ranks_of(keras.distribution.distribution())
    if ranks is None or not _is_to_be_split(pipeline, ranks):
        return False
    pipeline.as_shard(ranks.shard, pipeline.seed, state)
    return True


class RankFeed(LockstepFeed):
    """The feed of one process of a `keras.distribution`, or of a process group of torch's."""

    def __init__(self, given: Pipeline, call: Call, ranks: Ranks) -> None:
        peers, device = _backend(call, ranks)
        self._given = pipeline = given
        if _is_to_be_split(given, ranks):
            pipeline = _split(given, ranks, peers)
        peers.have_own_data = pipeline is given and given.placement is None
        _check(pipeline, call, ranks, peers)
        super().__init__(pipeline, call, peers, device)

    def get_state(self, *, epoch_done: bool) -> dict[str, Any]:
        state = super().get_state(epoch_done=epoch_done)
        return {"by_rank": self.peers.exchange_json(state)} if self.peers.have_own_data else state

    def set_state(self, state: Mapping[str, Any]) -> None:
        if "by_rank" in state and self.peers.have_own_data:
            if len(state["by_rank"]) != self.peers.count:
                raise BadValue(
                    "Ranks with data of their own resume in the same number, but the backup is of "
                    f"{len(state['by_rank'])} and these are {self.peers.count}. Start as many, or "
                    "delete the backup."
                )
            state = state["by_rank"][self.peers.index]
        if self.pipeline is self._given:
            super().set_state(state)
        else:
            self._given.as_shard(self.pipeline.settings.shard, self.pipeline.seed, state)


def _backend(call: Call, ranks: Ranks) -> tuple[Peers, Device]:
    if keras.backend.backend() == "jax":
        from keras_sharedfeed.distributed.ranks import on_jax

        peers = Peers(ranks.own, ranks.parts, on_jax.gather, join_arrays=True)
        return peers, on_jax.JaxRank(call, peers, ranks.replicas)
    from keras_sharedfeed.distributed.ranks import on_torch

    if isinstance(keras.distribution.distribution(), keras.distribution.ModelParallel):
        peers = Peers(ranks.own, ranks.parts, on_torch.gather, join_arrays=True)
        return peers, on_torch.ModelParallelRank(call, peers)
    peers = Peers(ranks.own, ranks.parts, on_torch.gather)
    return peers, on_torch.DataParallelRank(call, peers)


def _is_to_be_split(pipeline: Pipeline, ranks: Ranks) -> bool:
    """A shard is split anew if `sf.shard` numbered it by process, and the mesh does otherwise."""
    if pipeline.placement is None:
        return ranks.auto_shard
    count = pipeline.settings.shard.count
    if count not in (1, ranks.shard.count, len(ranks.parts)):
        raise BadValue(
            f"The distribution divides each batch into {ranks.shard.count} parts, but sf.shard was "
            f"given count={count}. Drop sf.shard; `dataset.subset` selects samples."
        )
    return pipeline.settings.shard != ranks.shard


def _split(whole: Pipeline, ranks: Ranks, peers: Peers) -> Pipeline:
    """All take the first rank's Keras seed, since the others are often given different ones."""
    identity = whole.identity()
    seed = peers.exchange_json(identity["seed"])[0]
    try:
        shard = whole.as_shard(ranks.shard, seed)
    except AlreadySplit:
        return whole
    samples = {key: identity.get(key) for key in ("length", "split")}
    peers.agree(samples | {"digest of the first and last sample": whole.fingerprint}, _OWN_DATA)
    return shard


def _check(pipeline: Pipeline, call: Call, ranks: Ranks, peers: Peers) -> None:
    settings = pipeline.settings
    has_queue = pipeline.traits.is_live or pipeline.traits.has_live_part
    if has_queue and ranks.shard.count < peers.count and not peers.have_own_data:
        raise BadValue(
            "Ranks that hold one model between them need the same batches, but a SharedQueue "
            "gives each batch to one reader. Use an indexed source or a generator function."
        )
    rows = settings.batch_size and settings.batch_size * ranks.shard.count // settings.shard.count
    if peers.join_arrays and call.role == "train" and rows and rows % ranks.replicas:
        warn(
            f"A step of {rows} rows does not divide among {ranks.replicas} replicas. It is exact "
            f"all the same, but slower. Make batch_size a multiple of {ranks.replicas}."
        )
