"""Runs the steps of one execution as one loop in TensorFlow's graph, as Keras does for tf.data.

Each field of all the batches goes in as one flat tensor, from which each step cuts its own part.
So one graph serves any number of batches, of any sizes.
"""

import functools
import itertools
import math
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from keras_sharedfeed.batches.batch import Array, Batch, on_heap, to_numpy
from keras_sharedfeed.batches.composite import Composite
from keras_sharedfeed.batches.tree import Tree
from keras_sharedfeed.bridge.tensors import tensorflow_leaf

Shape: TypeAlias = tuple[int | None, ...]
Step: TypeAlias = Callable[[Tree, list[Any]], Any]  # It takes a batch's tensors, and gives logs.

_MOST_BYTES = 1 << 20  # Copying a larger batch costs more than a call for its step does.


Trace: TypeAlias = Callable[[list["tf.TypeSpec"]], Callable[..., Any]]

_graphs: "weakref.WeakKeyDictionary[object, Graphs]" = weakref.WeakKeyDictionary()


class Graphs:
    """Keeps one traced function for each form of input, and leaves open the sizes that have varied.

    `reduce_retracing` does the same, but only for a function that is called with the tensors.
    """

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[list[tf.TypeSpec], Callable[..., Any]]] = {}
        self._lock = threading.Lock()

    def get(self, form: Hashable, specs: list["tf.TypeSpec"], trace: Trace) -> Callable[..., Any]:
        """Returns a function that takes fields of these specs, from `trace` if there is none."""
        key = form, *[(type(spec), spec.dtype, spec.shape.rank) for spec in specs]
        with self._lock:
            known, function = self._known.get(key, (specs, None))
            pairs = list(zip(specs, known, strict=True))
            if function is None or not all(new.is_subtype_of(old) for new, old in pairs):
                specs = [new.most_specific_common_supertype([old]) for new, old in pairs]
                function = trace(specs)
                self._known[key] = specs, function
            return function


def can_loop(batch: Batch) -> bool:
    """Tells whether a batch may go into a loop. Ragged and sparse tensors have no flat form."""
    return batch.nbytes <= _MOST_BYTES and Composite not in map(type, batch.leaves)


class GraphLoop:
    """Runs `step` on several batches with one call into TensorFlow."""

    def __init__(self, step: Step, lifetime: object) -> None:
        """The traced graphs are kept for as long as the object `lifetime` lives."""
        self._step, self._graphs = step, _graphs.setdefault(lifetime, Graphs())

    def run(self, values: Iterator[Any], run_one: Callable[[Any], Any]) -> Any:
        """Loops over the `Batch`es, gives other values to `run_one`, and returns the last logs."""
        logs = None
        for form, group in itertools.groupby(values, _form):
            if form is None:
                for value in group:
                    logs = run_one(value)
                continue
            batches: list[Batch] = []
            try:
                for batch in group:
                    batches.append(batch)
            finally:  # The position has moved past the batches before a failure, so they run.
                logs = self._loop(batches)
        return logs

    def _loop(self, batches: list[Batch]) -> Any:
        fields = [list(map(_array, f)) for f in zip(*(b.leaves for b in batches), strict=True)]
        flat = [tensorflow_leaf()(_joined(field)) for field in fields]
        seen = [[array.shape for array in field] for field in fields]
        specs = [tf.TensorSpec(_common(set(s)), t.dtype) for s, t in zip(seen, flat, strict=True)]
        tree = batches[0].tree
        function = self._graphs.get(tree, specs, functools.partial(self._trace, tree))
        # The layout has a row for each step, with each field's start and shape.
        starts = [np.cumsum([0, *(array.size for array in field[:-1])]) for field in fields]
        columns = [np.column_stack(pair) for pair in zip(starts, seen, strict=True)]
        return function(tf.constant(np.hstack(columns).astype(np.int32)), *flat)

    def _trace(self, tree: Tree, specs: list["tf.TensorSpec"]) -> Any:
        shapes = [tuple(spec.shape.as_list()) for spec in specs]
        traced = tf.function(lambda *leaves: self._step(tree, list(leaves)), autograph=False)
        step = traced.get_concrete_function(*specs)
        logs = keras.tree.map_structure(tf.type_spec_from_value, step.structured_outputs)

        def loop(layout: "tf.Tensor", *flat: "tf.Tensor") -> Any:
            def body(index: Any, _: Any) -> Any:
                numbers = iter(tf.unstack(layout[index]))
                leaves = [_cut(*field, numbers) for field in zip(flat, shapes, strict=True)]
                return index + 1, step(*leaves)

            return tf.while_loop(
                lambda index, _: index < tf.shape(layout)[0],
                body,
                (0, keras.tree.map_structure(_zeros, logs)),
                shape_invariants=(tf.TensorSpec((), tf.int32), logs),
                parallel_iterations=1,
            )[1]

        layout = tf.TensorSpec((None, sum(1 + len(shape) for shape in shapes)), tf.int32)
        flat = [tf.TensorSpec((None,), spec.dtype) for spec in specs]
        return tf.function(loop, autograph=False).get_concrete_function(layout, *flat)


def _form(value: object) -> Hashable:
    """Returns what the batches of one loop must have in common, or None if this is no batch."""
    if type(value) is not Batch:
        return None
    return value.tree, *[(leaf.dtype, len(leaf.shape)) for leaf in value.leaves]


def _array(leaf: Any) -> Array:
    """Returns a field as an array, also for a tensor of one string, whose value is `bytes`."""
    value = to_numpy(leaf)
    return np.asarray(value, object if isinstance(value, bytes) else None)


def _joined(arrays: list[Array]) -> Array:
    flat = [array.ravel() for array in arrays]
    return np.concatenate(flat, out=on_heap((sum(map(len, flat)),), flat[0].dtype))


def _common(shapes: set[Shape]) -> Shape:
    """Returns the shape that fits all of these, with None for a size that varies."""
    return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True))


def _cut(flat: "tf.Tensor", shape: Shape, numbers: Iterator["tf.Tensor"]) -> "tf.Tensor":
    """Cuts one step's part from a flat field. `numbers` gives its start, and then its sizes."""
    start = next(numbers)
    sizes = [given if size is None else size for size, given in zip(shape, numbers, strict=False)]
    return tf.reshape(tf.slice(flat, [start], [math.prod(sizes)]), sizes)


def _zeros(spec: "tf.TensorSpec") -> "tf.Tensor":
    return tf.zeros([size or 0 for size in spec.shape] if spec.shape.rank else (), spec.dtype)
