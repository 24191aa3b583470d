"""Whether a source's items are batches or samples, where no `batch_size` says so."""

import re

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.composite import Foreign
from keras_sharedfeed.bridge import compat
from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.sources.mix.interleave import Interleaved
from keras_sharedfeed.sources.source import Source
from keras_sharedfeed.sources.tf_data import TFData


def gives_batches(source: Source) -> bool:
    if isinstance(source, Interleaved):
        answers = [*map(gives_batches, source.sources)]
        if len(set(answers)) > 1:
            raise BadValue(
                "Interleaved sources must all give samples or all give batches, but source "
                f"{answers.index(True)} gives batches and source {answers.index(False)} samples. "
                "Unbatch the one, or batch the other."
            )
        return answers[0]
    if not isinstance(source, TFData):
        return source.traits.item == "batch"
    sizes = _first_sizes(source.dataset)
    if 0 in sizes or len(sizes - {None}) > 1:  # Its fields have no rows in common.
        return False
    if (is_batched := _is_batched(source.dataset)) is None:
        raise BadValue(
            "A tf.data.Dataset may give batches or samples, and neither its steps nor its shapes "
            f"tell which: {source.dataset.element_spec!r:.300}. End it with .unbatch() if they are "
            "batches, or with .batch(1) if they are samples."
        )
    return is_batched


def _is_batched(dataset: Foreign) -> bool | None:
    """By the last step that decides it, if any. A shape cannot: (4, 3) may be one sample."""
    dataset = compat.without_v1_wrapper(dataset)
    sizes, name = _first_sizes(dataset), _step_name(type(dataset).__name__)
    if name in compat.TF_DATA_STEPS:
        return compat.TF_DATA_STEPS[name]
    if sizes == {0}:
        return False
    inputs = compat.member(dataset, "_inputs")()
    # A function that leaves the first axis open may load a sequence, or a whole batch.
    of_a_sample = None if _has_open_axis(dataset) else False
    for function in compat.member(dataset, "_functions")():
        if type(compat.member(function, "output_structure")).__name__ == "DatasetSpec":
            # Batching a window is the usual way to make one sample of a series.
            is_window = any(type(s).__name__ == "DatasetSpec" for i in inputs for s in _specs(i))
            inner = None if is_window else _makes_batches(function)
            return of_a_sample if inner is False else inner
    # Counters, seeds and selectors say nothing about what they are zipped with.
    inputs = [one for one in inputs if _first_sizes(one) != {0}] or inputs
    if (answers := set(map(_is_batched, inputs))) == {True}:
        return sizes <= {None, 0}.union(*map(_first_sizes, inputs)) or None
    if answers == {False}:
        return False if all(map(_has_open_axis, inputs)) else of_a_sample
    return None


def _makes_batches(function: Foreign) -> bool | None:
    """Of one that makes a dataset, as those of `interleave` and `bucket_by_sequence_length` do."""
    operations = compat.member(function, "function").graph.get_operations()
    for name in [_step_name(one.type) for one in reversed(operations) if "Dataset" in one.type]:
        if name in compat.TF_DATA_STEPS or name.endswith(("Generator", "FlatMap", "Interleave")):
            return compat.TF_DATA_STEPS.get(name)
    return None


def _step_name(name: str) -> str:
    """The same for a step's class and for its operation."""
    return re.sub(r"^_|Dataset(V\d)?$", "", name)


def _specs(dataset: Foreign) -> list[Foreign]:
    return trees.flatten(dataset.element_spec)[1]


def _shapes(dataset: Foreign) -> list[Foreign]:
    return [spec.shape for spec in _specs(dataset) if hasattr(spec, "shape")]


def _first_sizes(dataset: Foreign) -> set[int | None]:
    """Of its fields' first axes. 0 for a field that has none."""
    return {0 if shape.rank == 0 else shape[0] for shape in _shapes(dataset)} or {0}


def _has_open_axis(dataset: Foreign) -> bool:
    """Whether each field is known to have a first axis, and not its size."""
    return all(shape.rank and shape[0] is None for shape in _shapes(dataset))
