"""Reads back what a FeedMonitor has logged."""

from pathlib import Path

from tensorboard.backend.event_processing.event_file_loader import EventFileLoader


def series(file):
    """By tag, the steps and values in an event file. Text stays bytes."""
    points = {}
    for event in EventFileLoader(str(file)).Load():
        for value in event.summary.value:
            (content,) = value.tensor.float_val or value.tensor.string_val
            points.setdefault(value.tag, []).append((event.step, content))
    return points


def last_points(log_dir):
    """By tag, of the one `fit` that has logged there."""
    (file,) = Path(log_dir, "feed", "train").iterdir()
    return {tag: points[-1][1] for tag, points in series(file).items()}
