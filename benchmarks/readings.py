"""Reads back what a FeedMonitor has logged."""

import os

from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator


def last_points(log_dir):
    """By tag, of the training run."""
    run = EventAccumulator(os.path.join(log_dir, "feed", "train")).Reload()
    tensors = {tag: run.Tensors(tag)[-1].tensor_proto for tag in run.Tags()["tensors"]}
    return {
        tag: tensor.float_val[0] if tensor.float_val else tensor.string_val[0].decode("latin-1")
        for tag, tensor in tensors.items()
    }
