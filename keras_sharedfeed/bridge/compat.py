"""All that we rely on in Keras and TensorFlow beyond their documented API.

tests/bridge/test_compat.py checks each entry against the installed releases.
"""

import functools
import importlib
import importlib.metadata
import sys
from types import ModuleType
from typing import Any

from keras_sharedfeed.errors import FeedError, warn

TESTED = {"keras": ((3, 12), (3, 16)), "tensorflow": ((2, 16), (2, 22))}  # oldest and newest

_ADAPTERS = "keras.src.trainers.data_adapters"
# module -> names in it. "a|b" has been renamed, and "a?" is used only in releases that have it.
NAMES = {
    "keras.src.trainers.epoch_iterator": ["EpochIterator"],
    _ADAPTERS: ["get_data_adapter"],
    f"{_ADAPTERS}.array_slicing": ["train_validation_split"],
    f"{_ADAPTERS}.data_adapter": ["DataAdapter"],
    f"{_ADAPTERS}.data_adapter_utils": [
        "class_weight_to_sample_weights",
        *("PartialBatchList?", "super_batch_iterator?"),
    ],
    "keras.src.backend.jax.trainer": ["_data_to_jax_arrays_on_devices|_distribute_data"],
    "keras.src.random.seed_generator": ["global_seed_generator"],
    "keras.src.utils.rng_utils": ["get_random_seed"],
    "tensorflow.python.distribute.parameter_server_strategy_v2": [
        "ParameterServerStrategyV2Extended"
    ],
    "tensorflow.python.distribute.sharded_variable": ["ShardedVariable"],
    "tensorflow.python.eager.context": ["context", "executor_scope"],
    "tensorflow.python.eager.executor": ["new_executor"],
    "tensorflow.python.ops.script_ops": ["_py_funcs"],
}
# KerasHub's module whose `PipelineModel` makes a dataset of any input, and what it calls for that
HUB, HUB_BUILDER = "keras_hub.src.utils.pipeline_model", "_build_dataset"
# kind of object -> its attributes
MEMBERS = {
    "CompileMetrics": ["_user_metrics"],
    "Model": ["_compile_metrics", "_flatten_layers", "_initial_epoch", "_symbolic_build"],
    "Layer": ["_seed_generators"],
    "BatchNormalization": ["_moments"],
    "Metric": ["_metrics"],
    "Optimizer": [
        "_clip_gradients",
        "_iterations",
        "_trainable_variables",
        "_all_reduce_sum_gradients",
    ],
    "MultiWorkerMirroredStrategy.extended": ["_id_in_cluster", "_num_workers"],
    "ParameterServerStrategy": ["_cluster_resolver"],
    "ParameterServerStrategy.extended": ["_allow_run_without_coordinator"],
    "Variable": ["_distribute_strategy", "_unique_id"],
    "context()": ["check_alive", "config", "get_server_def", "update_server_def"],
    "_py_funcs": ["_funcs"],
    "Dataset": ["_functions", "_inputs"],
    "Dataset._functions()": ["function", "output_structure"],
    "Dataset.shuffle()": ["_seed", "_seed2"],
    "v1.Dataset": ["_dataset"],
}
# A step of tf.data, as both its class and its operation are named -> whether it gives batches
TF_DATA_STEPS = {
    **dict.fromkeys(["Batch", "ParallelBatch", "PaddedBatch", "Rebatch"], True),
    **dict.fromkeys(["MapAndBatch", "DenseToSparseBatch"], True),
    **dict.fromkeys(["Unbatch", "TensorSlice", "SparseTensorSlice", "List", "Range"], False),
    **dict.fromkeys(["TFRecord", "TextLine", "FixedLengthRecord", "CSV"], False),
}
BEHAVIOURS = {
    "caller": "`fit`, `evaluate` and `predict` make their iterator themselves, by keywords.",
    "order": "`fit` makes the iterator for training before the one for validation.",
    "probe": "Keras draws batches to build the model only before it calls the iterator's `reset`.",
    "loop": "It asks for `num_batches`, and for steps as (first, last, batches), and no more.",
    "scope": "It looks the step function up anew for each step, after drawing its batches.",
    "compile": "`compile` drops the step functions.",
    "resume": "`fit` reads `_initial_epoch` after `on_train_begin`, and then resets the metrics.",
    "loss": "`train_step` gets its loss from the model's own `compute_loss`.",
    "pyfunc": "A PyFunc op calls whatever `_py_funcs` holds under its token.",
}

_HOMES = {n.rstrip("?").split("|")[0]: (m, n.rstrip("?")) for m in NAMES for n in NAMES[m]}
_LISTED = {name for names in MEMBERS.values() for name in names}


def home(name: str) -> ModuleType:
    try:
        return importlib.import_module(_HOMES[name][0])
    except ImportError as error:
        raise unsupported(f"{_HOMES[name][0]} is gone") from error


@functools.cache
def find(name: str) -> Any:
    """One of `NAMES`, as it was before we patched it."""
    return _first(home(name), *_HOMES[name][1].split("|"))


def member(owner: object, name: str) -> Any:
    assert name in _LISTED, f"{name} must be listed in MEMBERS"
    return _first(owner, name)


def without_v1_wrapper(dataset: object) -> Any:
    """The step of tf.data that `tf.compat.v1.data` holds inside its own."""
    while "V1" in type(dataset).__name__ and hasattr(dataset, "_dataset"):
        dataset = member(dataset, "_dataset")
    return dataset


def unsupported(what: str) -> FeedError:
    return FeedError(
        f"keras_sharedfeed cannot work with Keras {importlib.metadata.version('keras')} as it is "
        f"installed: {what}. {_advice()}"
    )


@functools.cache
def warn_if_untested(backend: str) -> None:
    """Once in a process."""
    found = {name: sys.modules[name].__version__ for name in TESTED if name in ("keras", backend)}
    numbers = {name: tuple(map(int, version.split(".")[:2])) for name, version in found.items()}
    if not all(TESTED[name][0] <= number <= TESTED[name][1] for name, number in numbers.items()):
        installed = " and ".join(f"{name} {version}" for name, version in found.items())
        warn(f"keras_sharedfeed relies on private parts of {installed}. {_advice()}")


def _advice() -> str:
    keras, tf = (" to ".join(f"{a}.{b}" for a, b in bounds) for bounds in TESTED.values())
    remedy = "Install one of those, or upgrade keras_sharedfeed."
    return f"It is tested with Keras {keras}, and TensorFlow {tf}. {remedy}"


def _first(owner: object, *names: str) -> Any:
    for name in names:
        if hasattr(owner, name):
            return getattr(owner, name)
    raise unsupported(f"{getattr(owner, '__name__', type(owner).__name__)}.{names[0]} is gone")
