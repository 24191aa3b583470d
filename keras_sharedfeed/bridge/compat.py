"""Lists all that we rely on in other libraries beyond their documented API, and all that we patch.

tests/bridge/test_compat.py checks each entry against the installed releases.
"""

import contextlib
import functools
import importlib
import importlib.metadata
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from keras_sharedfeed.errors import FeedError, warn

# These are the oldest and the newest releases that the tests have passed with.
TESTED = {"keras": ((3, 12), (3, 16)), "tensorflow": ((2, 16), (2, 22))}

_ADAPTERS = "keras.src.trainers.data_adapters"
_EPOCHS = "keras.src.trainers.epoch_iterator"
_SHARDED = "tensorflow.python.distribute.sharded_variable"
_SERVERS = "tensorflow.python.distribute.parameter_server_strategy_v2"
_SCRIPT_OPS = "tensorflow.python.ops.script_ops"
_PROFILER = "tensorflow.python.profiler.internal._pywrap_profiler"
_SAVING = "keras.src.saving.saving_lib"
_EVENT_FILES = "tensorboard.summary.writer.event_file_writer"
HUB = "keras_hub.src.utils.pipeline_model"  # It holds the base class of KerasHub's tasks.

# These are the private names that we use, by module. "a|b" has been renamed between releases, and
# "a?" is used only in the releases that have it.
NAMES = {
    _EPOCHS: ["EpochIterator"],
    f"{_ADAPTERS}.data_adapter": ["DataAdapter"],
    f"{_ADAPTERS}.data_adapter_utils": [
        "class_weight_to_sample_weights",
        *("PartialBatchList?", "super_batch_iterator?"),
    ],
    "keras.src.backend.jax.trainer": ["_data_to_jax_arrays_on_devices|_distribute_data"],
    "keras.src.random.seed_generator": ["global_seed_generator"],
    "keras.src.utils.rng_utils": ["get_random_seed"],
    _SHARDED: ["ShardedVariable"],
    "tensorflow.python.eager.context": ["context", "executor_scope"],
    "tensorflow.python.eager.executor": ["new_executor"],
    _SCRIPT_OPS: ["_py_funcs"],
    "tensorflow.python.autograph.impl.api": ["_TRANSPILER"],
    _PROFILER: ["ProfilerSession"],
    "tensorflow.tsl.profiler.protobuf.xplane_pb2": ["XSpace"],
}
# A model has this method in the releases that train with torch's DistributedDataParallel as soon
# as there is a process group. We only ask whether it is there.
DDP_METHOD = "_initialize_ddp"
# These are the private attributes that we use, by the kind of object that has them.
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
    "_TRANSPILER": ["_cache"],
    "_TRANSPILER._cache": ["_cache"],
    "Dataset": ["_functions", "_inputs"],
    "Dataset._functions()": ["function", "output_structure", "_func"],
    "Graph": ["_functions"],
    "Dataset.shuffle()": ["_seed", "_seed2"],
    "v1.Dataset": ["_dataset"],
}
# These steps of tf.data give batches (True) or samples. A class and its operation share the name.
TF_DATA_STEPS = {
    **dict.fromkeys(["Batch", "ParallelBatch", "PaddedBatch", "Rebatch"], True),
    **dict.fromkeys(["MapAndBatch", "DenseToSparseBatch"], True),
    **dict.fromkeys(["Unbatch", "TensorSlice", "SparseTensorSlice", "List", "Range"], False),
    **dict.fromkeys(["TFRecord", "TextLine", "FixedLengthRecord", "CSV"], False),
}
# What runs below a function whose full name starts so is loading data, or is a callback.
LOADING = [f"{_ADAPTERS}.", "tensorflow.python.data.ops.from_generator_op."]
CALLBACKS = ["keras.src.callbacks.callback_list."]
CALLED_BY_GRAPHS = [f"{_SCRIPT_OPS}."]
# We rely on these behaviours, which are not documented.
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

# We change these for the whole process. Each has its module, and the reason why it is needed.
PATCHES = {
    # These go in with the first dataset or logger, and leave all other input alone.
    "EpochIterator.__new__": (
        _EPOCHS,
        "Keras has no public way to take an iterator that decides where its epochs end.",
    ),
    "get_data_adapter": (
        _ADAPTERS,
        "A dataset that has got past the hook must be refused, or it would be read wrongly.",
    ),
    "train_validation_split": (
        f"{_ADAPTERS}.array_slicing",
        "`fit` splits before it makes an iterator, and its own error names no remedy.",
    ),
    # These go in if the program imports KerasHub.
    "_build_dataset": (HUB, "A task would turn our dataset into tf.data before Keras sees it."),
    "PipelineModel.fit": (HUB, "It would drop `y` and `batch_size` before we can refuse them."),
    "PipelineModel.evaluate": (HUB, "It would drop `y` and `batch_size`, as `fit` would."),
    "PipelineModel.predict": (HUB, "It would drop `batch_size`, as `fit` would."),
    # These go in with the first `FeedMonitor` that trains.
    "CallbackList.on_epoch_begin": ("keras.callbacks", "One callback cannot time the others."),
    "CallbackList.on_epoch_end": ("keras.callbacks", "It is timed as `on_epoch_begin` is."),
    # This is replaced for as long as we trace a tf.data pipeline.
    "ProfilerSession": (_PROFILER, "Only one can run, so ours must end if the user starts theirs."),
    # This is replaced for as long as we open an event file.
    "tf": (_EVENT_FILES, "It would import TensorFlow under any backend, only to open a file."),
    # These go into a script of `sharedfeed profile`, and all but the first only with `--steps`.
    "Model.fit": ("keras", "Each call must get a monitor."),
    "Model.export": ("keras", "A half-trained model must not take the place of a good one."),
    "save_model": (_SAVING, "It writes a model, as `export` does."),
    "save_weights_only": (_SAVING, "It writes a model's weights."),
    "save_model_to_hdf5": ("keras.src.legacy.saving.legacy_h5_format", "It writes an .h5 file."),
    # This goes in when several workers first train together.
    "CallbackList.on_train_begin": (
        "keras.callbacks",
        "Workers must elect a writer after Keras has made its list, and before a file is opened.",
    ),
    # These go in on a parameter-server cluster's chief, and act only on sharded variables.
    "ShardedVariable": (
        _SHARDED,
        "It lacks `_unique_id`, `_distribute_strategy` and `__array__`, which Keras asks for.",
    ),
    "ParameterServerStrategyV2Extended.colocate_vars_with": (
        _SERVERS,
        "An optimizer places its variables beside a weight, but a sharded one has no one device.",
    ),
    "ParameterServerStrategyV2Extended.update": (
        _SERVERS,
        "Norms and constraints are right only if the optimizer updates the variable as a whole.",
    ),
    "GradientTape.gradient": (
        "tensorflow",
        "Any `train_step` may ask a tape of its own for a gradient, but tapes know only shards.",
    ),
    # This is changed on the workers of such a cluster.
    "_py_funcs._funcs": (
        _SCRIPT_OPS,
        "A graph that the chief has traced can call a worker's Python only by an agreed token.",
    ),
    # This goes into the tasks of `sharedfeed launch`.
    "distribute.MultiWorkerMirroredStrategy.__init__": (
        "tensorflow",
        "It listens and holds the GIL until all workers have come, so they must meet before it.",
    ),
    # This is set in a producer process, while it reads one of torch's iterable datasets.
    "_worker_info": (
        "torch.utils.data._utils.worker",
        "Such a dataset divides its items only if `get_worker_info` says that it is in a worker.",
    ),
    # This is set wherever `read_images` decodes with Pillow.
    "MAX_TEXT_CHUNK": (
        "PIL.PngImagePlugin",
        "Pillow refuses a valid PNG file with over 1 MB of text, and has no argument for that.",
    ),
}
SAVERS = "Model.export", "save_model", "save_weights_only", "save_model_to_hdf5"
# We replace these attributes on single objects, and put them back after a step or an epoch.
OVERRIDES = {
    "Model.train_function": "Steps must be timed, and Keras's own function fails in a cluster.",
    "Model.test_function": "Validation steps are timed and distributed as training steps are.",
    "Model.predict_function": "The predictions of all replicas must be joined in order.",
    "Iterator.get_next_as_optional": "A step function that is not Keras's own may call it.",
    "Model.compute_loss": "Keras averages the replicas' losses as if each had as many rows.",
    "Model.optimizer": "Keras would build it for all weights, though a backup may cover fewer.",
    "Model._initial_epoch": "A callback has no other way to set the epoch that `fit` starts with.",
    "SeedGenerator.next": "Replicas share its state, and would all draw the same dropout masks.",
    "BatchNormalization._moments": "A replica with no rows would spread NaN to all the others.",
    "Optimizer._clip_gradients": "Keras clips each replica's gradients, and not their sum.",
    "Optimizer._all_reduce_sum_gradients": "Gradients that were summed for clipping stay so.",
    "Metric.update_state": "Concurrent workers lose updates, and a stand-in row must not count.",
    "keras.Variable.assign_add": "Keras's is not atomic, so `iterations` would miss steps.",
    "ParameterServerStrategy.extended._allow_run_without_coordinator": (
        "TensorFlow warns of steps that its own coordinator has not scheduled."
    ),
    "ModelCheckpoint.filepath": "All workers must read the weights, but only one may write them.",
    "CSVLogger.filename": "A worker that was not elected must leave the shared file alone.",
    "TensorBoard.log_dir": "Workers that share a folder would log each point several times.",
    "BackupAndRestore.backup_dir": "All workers restore from it, but only one may write there.",
}
# These change nothing of anyone else's, but use Python or TensorFlow in an unusual way.
WORKAROUNDS = {
    "false_class": (
        "`SharedList.__class__` is `list`, so that `isinstance` holds in the user's code, because "
        "C code would read a real subclass as empty."
    ),
    "newline": (
        "`gc.get_referents` finds the `newline` of an open text file, which has no attribute for "
        "it, and which decides what lines a producer reads."
    ),
    "trial_trace": (
        "A step of the user's own is traced and not run, since nothing else tells whether it takes "
        "a frame as a dict, or makes the variables that a backup must restore."
    ),
}

_HOMES = {n.rstrip("?").split("|")[0]: (m, n.rstrip("?")) for m in NAMES for n in NAMES[m]}
_LISTED = {name for names in MEMBERS.values() for name in names}


@functools.cache
def find(name: str) -> Any:
    """Returns one of `NAMES`, or raises an error that names the tested releases."""
    module, spellings = _HOMES[name]
    return _first(_imported(module), *spellings.split("|"))


def patch(name: str, wrapper: Callable[..., object]) -> None:
    """Makes one of `PATCHES` call `wrapper`, with the stock function before its own arguments."""
    *path, attribute = name.split(".")
    owner = functools.reduce(_first, path, home_of(name))
    stock = _first(owner, attribute)
    patched = functools.wraps(stock)(lambda *args, **kwargs: wrapper(stock, *args, **kwargs))
    setattr(owner, attribute, patched)


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Sets an attribute of one object for a while, without Keras's tracking of attributes."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        if attributes.get(name) is value:  # If not, `compile` has been called meanwhile.
            attributes.update(before)  # This keeps the attributes' order, which backups go by.
            if not before:
                del attributes[name]


def home_of(name: str) -> ModuleType:
    """Returns the module of one of `PATCHES`."""
    return _imported(PATCHES[name][0])


def member(owner: object, name: str) -> Any:
    """Returns one of `MEMBERS`, or raises an error that names the tested releases."""
    assert name in _LISTED, f"{name} must be listed in MEMBERS"
    return _first(owner, name)


def without_v1_wrapper(dataset: object) -> Any:
    """Returns the step of tf.data that a dataset of `tf.compat.v1.data` wraps."""
    while "V1" in type(dataset).__name__ and hasattr(dataset, "_dataset"):
        dataset = member(dataset, "_dataset")
    return dataset


def unsupported(what: str) -> FeedError:
    """Returns the error for a release of Keras that does not behave as this module says."""
    return FeedError(
        f"keras_sharedfeed cannot work with Keras {importlib.metadata.version('keras')} as it is "
        f"installed: {what}. {_advice()}"
    )


@functools.cache
def warn_if_untested(backend: str) -> None:
    """Warns, once in a process, of a release that lies outside `TESTED`."""
    found = {name: sys.modules[name].__version__ for name in TESTED if name in ("keras", backend)}
    numbers = {name: tuple(map(int, version.split(".")[:2])) for name, version in found.items()}
    if not all(TESTED[name][0] <= number <= TESTED[name][1] for name, number in numbers.items()):
        installed = " and ".join(f"{name} {version}" for name, version in found.items())
        warn(f"keras_sharedfeed relies on private parts of {installed}. {_advice()}")


def _advice() -> str:
    keras, tf = (" to ".join(f"{a}.{b}" for a, b in bounds) for bounds in TESTED.values())
    remedy = "Install one of those, or upgrade keras_sharedfeed."
    return f"It is tested with Keras {keras}, and TensorFlow {tf}. {remedy}"


def _imported(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise unsupported(f"{module} is gone") from error


def _first(owner: object, *names: str) -> Any:
    for name in names:
        if hasattr(owner, name):
            return getattr(owner, name)
    raise unsupported(f"{getattr(owner, '__name__', type(owner).__name__)}.{names[0]} is gone")
