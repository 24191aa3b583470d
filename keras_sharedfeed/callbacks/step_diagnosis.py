"""The findings that lie after the queue: in compiling, in the transfer, and around the step."""

import math

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.batch import Batch
from keras_sharedfeed.batches.spec import BatchSpec
from keras_sharedfeed.callbacks.figures import Interval
from keras_sharedfeed.callbacks.findings import Diagnosis, duration, estimated_gain
from keras_sharedfeed.errors import megabytes
from keras_sharedfeed.measure.counters import BatchTotals
from keras_sharedfeed.plan.settings import Settings

_USUAL_COMPILES = 3  # The first batch needs one, a short last batch another, and one is spare.
_COMPILING = 0.2  # Compiling is a finding beyond this share of the epoch.
_IDLE = 0.25  # An idle GPU is a finding beyond this share of training time, besides the input wait.
_LEAST_WATCHED = 0.5  # NVML's readings must cover this share of training time.
_FLOAT_BYTES = {"float16": 2, "float32": 4, "float64": 8}
_CHANNELS = {1, 3, 4}
_LEAST_IMAGE_BYTES = 1 << 20  # Float images get a hint if a batch of them is so large.
_GPU_IDLE = "The GPU is idle though input is on time"


def recompiling(totals: BatchTotals, settings: Settings) -> Diagnosis | None:
    is_long = totals.compile_seconds > _COMPILING * totals.all_seconds
    if totals.compiles <= _USUAL_COMPILES or not is_long:
        return None
    evidence = (
        f"{totals.compiles} steps brought a new shape, and compiling for them took "
        f"{duration(totals.compile_seconds)} of the epoch's {duration(totals.all_seconds)}."
    )
    factor = 2 ** math.ceil(math.log2(totals.compiles / _USUAL_COMPILES))
    multiple = settings.pad_to_multiple * factor
    advice = f"pad_to_multiple={multiple} would leave fewer shapes to compile for."
    if settings.pad_value is None:
        advice = "Pad or resize batches to a few fixed shapes, as pad_value and pad_to_multiple do."
    return Diagnosis("Recompiling for new shapes", evidence, advice)


def slow_preprocessor(totals: BatchTotals) -> Diagnosis | None:
    if totals.preprocessing <= totals.timed_wait / 2:
        return None
    share = totals.preprocessing / totals.seconds
    evidence = f"steps waited for it {share:.0%} of the time. It runs in one thread of the trainer."
    advice = (
        "Let producers do its work in a transform or a batch_transform, and set "
        f"`model.preprocessor = None`. {_gain(share)}"
    )
    return Diagnosis("Input-bound in the model's preprocessor", evidence, advice)


def idle_gpu(epoch: Interval) -> Diagnosis | None:
    """It goes by the busiest GPU, for which any other may have to wait."""
    totals, times = epoch.totals, epoch.gpus.values()
    enough = _LEAST_WATCHED * totals.seconds
    idle = min((seconds / watched for seconds, watched in times if watched > enough), default=0.0)
    if idle - totals.wait_fraction < _IDLE:
        return None
    callbacks, transfer = totals.callbacks / totals.seconds, totals.transfer / totals.seconds
    rest = max(0.0, idle - totals.wait_fraction - callbacks - transfer)
    evidence = (
        f"it ran nothing for {idle:.0%} of the time: {totals.wait_fraction:.0%} for want of data, "
        f"{callbacks:.0%} during callbacks, {transfer:.0%} during the transfer, and {rest:.0%} "
        "while Python prepared or launched its work."
    )
    if callbacks >= max(transfer, rest):
        advice = (
            f"Callbacks hold it up for {duration(totals.callbacks / totals.timed)} a step: do "
            f"their work less often, or raise steps_per_execution. {_gain(callbacks)}"
        )
        return Diagnosis(_GPU_IDLE, evidence, advice)
    if transfer >= rest:
        advice = (
            f"The transfer holds it up for {duration(totals.transfer / totals.timed)} a step: "
            f"send fewer bytes. {_gain(transfer)}"
        )
        return Diagnosis(_GPU_IDLE, evidence, advice, is_about_bytes=True)
    advice = (
        "Python launches work more slowly than the GPU does it: try a larger batch_size, or "
        "compile with jit_compile=True or a higher steps_per_execution."
    )
    return Diagnosis(_GPU_IDLE, evidence, advice)


def with_smaller_images(found: Diagnosis, totals: BatchTotals, example: Batch | None) -> Diagnosis:
    """Adds a word on float images: as advice where bytes are the limit, and otherwise as a note."""
    spec = BatchSpec.of(example) if example else BatchSpec()
    for number, (dtype, shape) in enumerate(spec.fields):
        is_image = len(shape) == 4 and _CHANNELS & {shape[1], shape[3]} and all(shape[1:])
        values = totals.mean(totals.samples) * math.prod(shape[1:]) if is_image else 0
        if (nbytes := values * _FLOAT_BYTES.get(dtype, 0)) >= _LEAST_IMAGE_BYTES:
            hint = (
                f"If {trees.field_name(spec.tree, number)} holds 8-bit images, send them as uint8 "
                f"and rescale in the model: {megabytes(values)} a batch, for {megabytes(nbytes)} "
                f"as {dtype}."
            )
            if found.is_about_bytes and found.advice:
                return found._replace(advice=f"{found.advice} {hint}")
            return found._replace(evidence=f"{found.evidence} {hint}")
    return found


def _gain(share: float) -> str:
    return estimated_gain(1 / max(0.01, 1 - share))
