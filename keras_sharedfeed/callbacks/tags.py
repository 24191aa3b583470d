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
    "diagnosis": "What limited this epoch, the evidence, and what to change.",
}

# Each category has charts, and each chart has patterns for the tags on it.
LAYOUT = {
    "Is the input the bottleneck?": {
        "Queue fill": ["queue/fill$"],
        "Input wait and GPU idle (share of time)": [r"idle/(input_wait|gpu\d+)_fraction$"],
        "Data age (seconds)": ["data_age/(max_)?seconds$"],
    },
    "Producers": {
        "Samples a second": ["throughput/samples_per_second$"],
        "Producers busy (share of time)": ["producers/busy_fraction$"],
        "Producers": ["producers/count$"],
    },
}


def describe(tag: str) -> str:
    return _DESCRIPTIONS[re.sub(r"gpu\d+", "gpu", tag)]
