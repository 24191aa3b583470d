"""Finds out what a model expects of a batch, and so which `Handover` its batches need.

Stock Keras makes a data frame one matrix, but our batches hold it as a dict of columns. A model
that can take the dict gets it, and any other gets the matrix. A pandas series always comes as Keras
gives it, as a matrix of one column. A batch that no step could take is refused with its cause.
"""

import contextlib
import warnings
from collections.abc import Hashable
from typing import Any, TypeAlias

import keras

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.arrays import TEXT, dtype_name, numpy_dtype, tensorflow_dtype
from keras_sharedfeed.batches.batch import Batch
from keras_sharedfeed.batches.tree import Tree
from keras_sharedfeed.bridge.call import Call
from keras_sharedfeed.bridge.compat import member
from keras_sharedfeed.bridge.handover import Handover
from keras_sharedfeed.bridge.step_function import KINDS, is_own, trace_step
from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.sources.columns import AS_TUPLES, FEW
from keras_sharedfeed.sources.source import Layout

Nest: TypeAlias = Any  # Its leaves are KerasTensors.
Frames: TypeAlias = dict[str, dict[Hashable, str]]  # These are dtypes, by path and column.

_BACKEND = keras.backend.backend()


def handover_for(call: Call, settings: Settings, layout: Layout | None, batch: Batch) -> Handover:
    """Returns the `Handover` for a call. Only the structure, dtypes and ranks of `batch` count."""
    model, handover = call.model, Handover(floatx=keras.config.floatx())
    if layout is not None:
        if layout.tree == batch.tree:
            handover = handover._replace(columns=layout.series)
            handover = handover._replace(matrices=_matrices(call, layout, handover(batch)))
        handover = handover._replace(casts=_casts(call, settings, handover(batch)))
    if not is_own(model, f"{KINDS[call.role]}_step"):
        handed = handover(batch)
        check_targets(call, settings, handed.tree)
        _check_inputs(model, settings, layout, handed)
    _check_dtypes(call, batch)
    return handover._replace(class_weight=call.class_weight)


def _casts(call: Call, settings: Settings, batch: Batch) -> list[int]:
    """Returns the numbers of the fields that must be cast to `floatx`, as stock Keras does."""
    model, floatx = call.model, numpy_dtype(keras.config.floatx())
    if "float64" in {model.dtype, *(weight.dtype for weight in model.weights)} - {floatx.name}:
        return []
    # A model casts its own input, and does so on the device.
    is_cast = model.autocast and not _has_own_code(call, "compute_metrics")
    left = len(trees.paths(_x_of(batch.tree)[0])) if is_cast else 0
    # A transform that narrows a field does so on purpose.
    least = floatx.itemsize if settings.runs_user_code else 0
    return [
        number
        for number, leaf in enumerate(batch.leaves[left:], left)
        if "float" in leaf.dtype.name and leaf.dtype != floatx and leaf.dtype.itemsize > least
    ]


def _matrices(call: Call, layout: Layout, batch: Batch) -> list[str]:
    """Returns the paths of the frames that the model must get as matrices."""
    model, x = call.model, _x_of(batch.tree)[1]
    frames = {path: _columns(batch, path) for path in layout.frames}
    inputs = {path: columns for path, columns in frames.items() if path.startswith(x)}
    chosen = _input_matrices(call, batch, inputs) if inputs else []
    targets = [path for path in frames if path not in inputs and _is_uniform(frames[path])]
    if call.role == "predict" or not targets:
        return chosen
    if _has_own_code(call):
        # Code that takes its input as a matrix was written for all that stock Keras gives it.
        return chosen and [*chosen, *targets]
    named = _names(_outputs(model, _as_matrices(batch, chosen)))
    named.update(getattr(model, "output_names", ()))
    return [*chosen, *(path for path in targets if not frames[path].keys() & named)]


def _input_matrices(call: Call, batch: Batch, frames: Frames) -> list[str]:
    """Returns the paths of those frames in the model's input that it cannot take as dicts."""
    model, kind = call.model, KINDS[call.role]
    if is_own(model, f"{kind}_step") and trace_step(model, kind, batch):
        return []
    if inputs := _declared(model, "input"):
        unnamed = [path for path, columns in frames.items() if not columns.keys() & _names(inputs)]
        if mixed := [path for path in unnamed if not _is_uniform(frames[path])]:
            raise _not_a_matrix(frames[mixed[0]])
        return unnamed
    uniform = [path for path, columns in frames.items() if _is_uniform(columns)]
    return uniform if uniform and _needs_matrices(model, batch, uniform, frames) else []


def _as_matrices(batch: Batch, paths: list[str]) -> Batch:
    return Handover(matrices=paths, floatx=keras.config.floatx())(batch)


def _needs_matrices(model: "keras.Model", batch: Batch, paths: list[str], frames: Frames) -> bool:
    """Tries both forms, symbolically, on a model that does not declare its inputs."""
    if _outputs(model, batch) is not None:
        return False
    if _outputs(model, _as_matrices(batch, paths)) is not None:
        return True
    # The model may have no `call`, as a GAN has none. Then we go by the models inside it.
    inner = (_declared(layer, "input") for layer in member(model, "_flatten_layers")())
    names = _names([inputs for inputs in inner if inputs is not None])
    return bool(names) and not any(columns.keys() & names for columns in frames.values())


def _outputs(model: "keras.Model", batch: Batch) -> Nest:
    """Returns the model's symbolic outputs for the batch's input, or None if it fails on that."""
    if outputs := _declared(model, "output"):
        return outputs
    tree = _x_of(batch.tree)[0]
    specs = [
        keras.KerasTensor((None, *leaf.shape[1:]), tensorflow_dtype(dtype_name(leaf)))
        for leaf in batch.leaves[: len(trees.paths(tree))]
    ]
    strategy = getattr(model, "distribute_strategy", None)
    scope = strategy.scope() if strategy else contextlib.nullcontext()
    with scope, warnings.catch_warnings(action="ignore"), contextlib.suppress(Exception):
        if not model.built and is_own(model, "build"):
            model.build(trees.unflatten(tree, [spec.shape for spec in specs]))
        # Calling the model would hide some failures, and count it as built all the same.
        return [keras.Operation.compute_output_spec(model, trees.unflatten(tree, specs))]
    return None


def _declared(model: "keras.Model", side: str) -> Nest:
    """Returns the "input" or "output" of a model that declares them, as a functional one does."""
    if not isinstance(model, keras.Model) or is_own(model, "call"):
        return None
    tensors = getattr(model, f"{side}s", None)
    return [getattr(model, side, tensors)] if tensors else None


def _names(nest: Nest) -> set[Hashable]:
    """Returns the keys under which these tensors could be given in a dict."""
    found = [(path, one) for path, one in keras.tree.flatten_with_path(nest) if one is not None]
    keys = {key for path, _ in found for key in path if isinstance(key, str)}
    return keys | {getattr(one, "name", None) for _, one in found}


def _x_of(tree: Tree) -> tuple[Tree, str]:
    """Returns the part of a batch's tree that is the model's input, and the path to it."""
    return trees.children(tree)[0] if tree[0] == "tuple" else (tree, "")


def _columns(batch: Batch, frame: str) -> dict[Hashable, str]:
    """Returns the dtypes of the columns of the frame at this path, by their names."""
    nodes = [(batch.tree, "")]
    for node, path in nodes:
        if path != frame and node not in (None, trees.LEAF):
            nodes += trees.children(node, path)
    tree = next(node for node, path in nodes if path == frame)
    leaves = dict(zip(trees.paths(batch.tree), batch.leaves, strict=True))
    pairs = zip(tree[2], trees.paths(tree, frame), strict=True)
    return {name: dtype_name(leaves[path]) for name, path in pairs}


def _is_uniform(columns: dict[Hashable, str]) -> bool:
    """Tells whether the columns can form one matrix: all hold numbers, or all have one dtype."""
    dtypes = set(columns.values())
    return len(dtypes) == 1 or not any(d in TEXT or "time" in d for d in dtypes)


def _has_own_code(call: Call, *others: str) -> bool:
    """Tells whether the user's own code gets the batch before the model or the loss does."""
    methods = ["compute_loss", *others] if call.role != "predict" else []
    return is_own(call.model, f"{KINDS[call.role]}_step", *methods)


def _not_a_matrix(columns: dict[Hashable, str]) -> BadValue:
    name, dtype = next((n, d) for n, d in columns.items() if d in TEXT or "time" in d)
    return BadValue(
        f"No input of the model is named after a column, so it takes the frame as one matrix, but "
        f"column {name!r} is {dtype}. Encode that column, or give the model an Input for each."
    )


def check_targets(call: Call, settings: Settings, tree: Tree, *, is_raw: bool = False) -> None:
    """Refuses a batch that is one dict if the model's loss needs targets.

    With `is_raw`, the batch has yet to go through the model's preprocessor.
    """
    needs_targets = call.role != "predict" and call.model.loss and not _has_own_code(call)
    if not needs_targets or tree[0] != "dict":
        return
    label = next((key for key in trees.LABELS if key in tree[2]), tree[2][-1])
    is_batched = settings.collate or settings.batch_transform or settings.whole_batches
    argument, item = ("batch_transform", "batch") if is_batched else ("transform", "row")
    others, inputs = [key for key in tree[2] if key != label], _declared(call.model, "input")
    is_single = len(others) == 1 and (is_raw or not (inputs and isinstance(inputs[0], dict)))
    pair = f"{item}[{others[0]!r}], {item}[{label!r}]" if is_single else None
    raise BadValue(
        f"The model's loss needs targets, but each batch is one dict, {trees.sketch(tree)}, all "
        f"of which Keras takes for the input. Make it a pair: "
        f"`{argument}=lambda {item}: ({pair or f'{item}, {item}.pop({label!r})'})`."
    )


def _check_inputs(
    model: "keras.Model", settings: Settings, layout: Layout | None, batch: Batch
) -> None:
    """Refuses an input whose structure or rank shows that the source was misread."""
    x, path = _x_of(batch.tree)
    inputs = keras.tree.flatten(_declared(model, "input") or [])
    if len(inputs) > 1 and x == trees.LEAF:
        raise BadValue(f"The model has {len(inputs)} inputs, but each batch has one. {AS_TUPLES}")
    if layout is None:
        return
    if 1 < (count := dict(layout.lists).get(path, 0)) <= FEW and not inputs:
        raise BadValue(
            f"The input's list may hold {count} inputs or {count} samples. {AS_TUPLES} Pass so few "
            "samples as `list(zip(x, y))`."
        )
    if settings.whole_batches and x == trees.LEAF and not settings.runs_user_code:
        shape, wanted = batch.leaves[0].shape, inputs[0].shape if inputs else (None, None)
        if len(shape) < len(wanted) - (wanted[-1] == 1):
            raise BadValue(
                "With batch_size=None each row of the arrays is a whole batch, but one of shape "
                f"{shape} has too few axes for the model. Pass a batch_size."
            )


def _check_dtypes(call: Call, batch: Batch) -> None:
    """Refuses times and text. Every field goes to the step, even if the model does not use it."""
    is_own_step = is_own(call.model, f"{KINDS[call.role]}_step")
    takes_text = {"tensorflow": not call.is_jitted, "torch": is_own_step}.get(_BACKEND)
    for number, dtype in enumerate(map(dtype_name, batch.leaves)):
        if "time" in dtype or (dtype in (*TEXT, "string") and not takes_text):
            what = "times" if "time" in dtype else "text, except on TensorFlow without jit_compile"
            raise BadValue(
                f"A step cannot take {what}, but {trees.field_name(batch.tree, number)} is "
                f"{dtype}. Leave it out, or turn it into numbers in a transform."
            )
