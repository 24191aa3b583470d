"""Lists the TensorBoard tags, what each means, and how the Custom Scalars page groups them."""

import re

_DESCRIPTIONS = {
    "queue/fill": "Ready batches over the capacity, when a step asks for one. Near 0, the "
    "producers are the limit; near 1, the model is.",
    "queue/batches": "Ready batches when a step asks for one.",
    "queue/bytes": "Bytes of ready batches when a step asks for one.",
    "data_age/seconds": "Mean time from a batch's completion to the step that trains on it.",
    "data_age/max_seconds": "The age of the oldest batch since the last point.",
    "data_age/steps": "Steps that began between a batch's completion and its own step.",
    "data_age/dropped": "Batches dropped so far for being older than max_age.",
    "idle/input_wait_seconds": "Time that a step waited for its batch, on average.",
    "idle/input_wait_fraction": "The share of training time spent waiting for a batch. Tracing "
    "and validation are not training time.",
    "idle/compile_seconds": "Time since the last point that steps spent tracing or compiling: the "
    "first, and those that brought new shapes. It is not training time.",
    "idle/gpu_seconds": "Training time since the last point in which this GPU ran no kernel of "
    "any process, from NVML.",
    "idle/gpu_fraction": "The share of training time in which this GPU ran no kernel of any "
    "process, from NVML.",
    "throughput/samples_per_second": "Samples for each second of training time.",
    "producers/count": "Producers that are running.",
    "producers/busy_fraction": "The share of the producers' time spent building batches.",
    "producers/restarts": "Producers that died and were replaced so far.",
    "producers/skipped": 'Samples left out so far by on_error="skip".',
    "cache/hit_fraction": "The share of samples that sf.cache had ready. It is 1 after the first "
    "pass, unless the cache is full.",
    "time/steps": "The share of the run so far in which the device ran training steps.",
    "time/input_wait": "The share of the run so far in which training steps waited for data.",
    "time/validation": "The share of the run so far in which validation ran its steps.",
    "time/validation_wait": "The share of the run so far in which validation waited for data.",
    "time/callbacks": "The share of the run so far in which callbacks held up the steps.",
    "time/compiling": "The share of the run so far that went into tracing and compiling.",
    "time/start_up": "The share of the run so far before its first batch, and all that has no "
    "other tag.",
    "memory/trainer_bytes": "The memory of the trainer's process. Pages that it shares count in "
    "equal parts for each process that maps them.",
    "memory/producers_bytes": "The memory of all processes that the trainer has started: our "
    "producers, or another loader's workers.",
    "diagnosis": "What limits the run, the slow lines, and what to change.",
    "samples": "The first samples of each epoch, as the model gets them. Beside an image, each of "
    "its masks is laid over a copy.",
}

# Each category has charts, and each chart has patterns for the tags on it.
LAYOUT = {
    "Is the input the bottleneck?": {
        "Input wait and GPU idle (share of time)": [r"idle/(input_wait|gpu\d+)_fraction$"],
        "Samples a second": ["throughput/samples_per_second$"],
        "Where the run's time has gone (shares)": ["time/.*$"],
    },
    "The queue of a SharedQueueDataset": {
        "Queue fill": ["queue/fill$"],
        "Data age (seconds)": ["data_age/(max_)?seconds$"],
        "Producers busy (share of time)": ["producers/busy_fraction$"],
    },
    "Resources": {
        "Memory (bytes)": ["memory/.*$"],
        "Producers": ["producers/count$"],
    },
}


def describe(tag: str) -> str:
    return _DESCRIPTIONS[re.sub(r"(?<=gpu)\d+|(?<=^samples)/.*", "", tag)]
