"""Divides this machine's GPUs among the workers of `sharedfeed launch`."""

import contextlib
import itertools
import os

VISIBLE = "CUDA_VISIBLE_DEVICES"


def divide_gpus(workers: int) -> tuple[list[dict[str, str]], str | None]:
    """The variables for each worker, and what the user should know about them."""
    gpus = _visible()
    if not gpus:
        return [{}] * workers, None
    if len(gpus) < workers:
        # Otherwise the first worker on a GPU would take all of its memory.
        growth = {"TF_FORCE_GPU_ALLOW_GROWTH": os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH", "true")}
        shared = [{VISIBLE: gpus[index % len(gpus)], **growth} for index in range(workers)]
        return shared, (
            f"{workers} workers share GPU {','.join(gpus)}. NCCL refuses that, so give "
            "MultiWorkerMirroredStrategy the RING implementation, or start fewer workers."
        )
    each, spare = divmod(len(gpus), workers)
    own = [{VISIBLE: ",".join(gpus[index * each :][:each])} for index in range(workers)]
    if not spare:
        return own, None
    return own, (
        f"GPU {','.join(gpus[-spare:])} stays unused: TensorFlow needs as many on each worker, "
        f"and {len(gpus)} do not divide by {workers}."
    )


def _visible() -> list[str]:
    """As CUDA reads its variable: numbers or UUIDs, up to the first that names no GPU."""
    count = _installed()
    if VISIBLE not in os.environ:
        return [*map(str, range(count or 0))]

    def exists(name: str) -> bool:
        if name.isdecimal():
            return count is None or int(name) < count
        return name.startswith(("GPU-", "MIG-"))

    return [*itertools.takewhile(exists, map(str.strip, os.environ[VISIBLE].split(",")))]


def _installed() -> int | None:
    from keras_sharedfeed.system.nvml import Nvml

    with contextlib.suppress(Exception), contextlib.closing(Nvml()) as nvml:
        return nvml.count()
    return None
