"""Runs the steps of one execution as one loop in TensorFlow's graph, as Keras does for tf.data.

Each field of all the batches goes in as one flat tensor, from which each step cuts its own part.
So one graph serves any number of batches, of any sizes.
"""

import itertools
import math
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from keras_sharedfeed.batches.batch import Array, Batch, on_heap, to_numpy
from keras_sharedfeed.batches.composite import Composite
from keras_sharedfeed.batches.tree import Tree
from keras_sharedfeed.bridge.tensors import tensorflow_leaf

Shape: TypeAlias = tuple[int | None, ...]
Step: TypeAlias = Callable[[Tree, list[Any]], Any]  # from one batch's tensors to its logs

_MOST_BYTES = 1 << 20  # of a batch. Copying a larger one costs more than calling its step


class _Graph(NamedTuple):
    shapes: list[Shape]  # of each field. A size that has varied is left open
    function: Callable[..., Any]


_graphs: "weakref.WeakKeyDictionary[object, dict[Hashable, _Graph]]" = weakref.WeakKeyDictionary()


def can_loop(batch: Batch) -> bool:
    """Ragged and sparse tensors have no flat form."""
    return batch.nbytes <= _MOST_BYTES and Composite not in map(type, batch.leaves)


class GraphLoop:
    def __init__(self, step: Step, lifetime: object) -> None:
        """Its graphs are kept for as long as `lifetime` is."""
        self._step, self._graphs = step, _graphs.setdefault(lifetime, {})

    def run(self, values: Iterator[Any], run_one: Callable[[Any], Any]) -> Any:
        """Loop over those values that are `Batch`es. The result is the last step's logs."""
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
            finally:  # those before a failure count as trained on already
                logs = self._loop(form, batches)
        return logs

    def _loop(self, form: Hashable, batches: list[Batch]) -> Any:
        fields = [list(map(_array, f)) for f in zip(*(b.leaves for b in batches), strict=True)]
        flat = [tensorflow_leaf()(_joined(field)) for field in fields]
        seen = [[array.shape for array in field] for field in fields]
        graph = self._graphs.get(form)
        known = graph.shapes if graph else [shapes[0] for shapes in seen]
        shapes = [_common({first, *rest}) for first, rest in zip(known, seen, strict=True)]
        if graph is None or shapes != known:
            function = self._trace(batches[0].tree, shapes, [tensor.dtype for tensor in flat])
            graph = self._graphs[form] = _Graph(shapes, function)
        # A row for each step: where each field starts, and its shape.
        starts = [np.cumsum([0, *(array.size for array in field[:-1])]) for field in fields]
        columns = [np.column_stack(pair) for pair in zip(starts, seen, strict=True)]
        return graph.function(tf.constant(np.hstack(columns).astype(np.int32)), *flat)

    def _trace(self, tree: Tree, shapes: list[Shape], dtypes: list[Any]) -> Any:
        specs = list(map(tf.TensorSpec, shapes, dtypes))
        traced = tf.function(lambda *leaves: self._step(tree, list(leaves)), autograph=False)
        step = traced.get_concrete_function(*specs)
        logs = keras.tree.map_structure(tf.type_spec_from_value, step.structured_outputs)

        def loop(layout: Any, *flat: Any) -> Any:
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
        flat = [tf.TensorSpec((None,), dtype) for dtype in dtypes]
        return tf.function(loop, autograph=False).get_concrete_function(layout, *flat)


def _form(value: Any) -> Hashable:
    if type(value) is not Batch:
        return None
    return value.tree, *[(leaf.dtype, len(leaf.shape)) for leaf in value.leaves]


def _array(leaf: Any) -> Array:
    """A tensor that holds one string gives bytes."""
    value = to_numpy(leaf)
    return np.asarray(value, object if isinstance(value, bytes) else None)


def _joined(arrays: list[Array]) -> Array:
    flat = [array.ravel() for array in arrays]
    return np.concatenate(flat, out=on_heap((sum(map(len, flat)),), flat[0].dtype))


def _common(shapes: set[Shape]) -> Shape:
    return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True))


def _cut(flat: Any, shape: Shape, numbers: Iterator[Any]) -> Any:
    start = next(numbers)
    sizes = [given if size is None else size for size, given in zip(shape, numbers, strict=False)]
    return tf.reshape(tf.slice(flat, [start], [math.prod(sizes)]), sizes)


def _zeros(spec: Any) -> Any:
    return tf.zeros([size or 0 for size in spec.shape] if spec.shape.rank else (), spec.dtype)
