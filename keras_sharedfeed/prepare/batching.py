"""Whether a source's items are batches or samples, where no `batch_size` says so."""

import re
from typing import NamedTuple

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.composite import Foreign
from keras_sharedfeed.bridge import compat
from keras_sharedfeed.errors import BadValue, warn
from keras_sharedfeed.sources.mix.interleave import Interleaved
from keras_sharedfeed.sources.source import Source
from keras_sharedfeed.sources.tf_data import TFData


class _Verdict(NamedTuple):
    is_batched: bool
    is_sure: bool = True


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
    is_batched, is_sure = _judge(source.dataset)
    sizes = _first_sizes(source.dataset)
    if 0 in sizes or len(sizes - {None}) > 1:  # its fields have no rows in common
        return False
    if not is_sure:
        warn(
            "A tf.data.Dataset may give batches or samples, and neither its steps nor its shapes "
            f"tell which: {source.dataset.element_spec!r:.300}. Each item is taken for "
            f"{'a batch' if is_batched else 'one sample'}. End it with .unbatch() if they are "
            "batches, or with .batch(1) if they are samples."
        )
    return is_batched


def _judge(dataset: Foreign) -> _Verdict:
    """The last step that decides it. A shape cannot: (4, 3) may be four samples or one."""
    dataset = compat.without_v1_wrapper(dataset)
    sizes, name = _first_sizes(dataset), _step_name(type(dataset).__name__)
    if name in compat.TF_DATA_STEPS:
        return _Verdict(compat.TF_DATA_STEPS[name])
    if sizes == {0}:
        return _Verdict(False)
    guess = _Verdict(_has_open_axis(dataset), is_sure=False)
    inputs = compat.member(dataset, "_inputs")()
    for function in compat.member(dataset, "_functions")():
        if type(compat.member(function, "output_structure")).__name__ == "DatasetSpec":
            # Batching a window is the usual way to make one sample of a series.
            is_window = any(type(s).__name__ == "DatasetSpec" for i in inputs for s in _specs(i))
            return guess if is_window else _judge_function(function, dataset, guess)
    # Counters, seeds and selectors say nothing about what they are zipped with.
    inputs = [one for one in inputs if _first_sizes(one) != {0}] or inputs
    verdicts = set(map(_judge, inputs))
    if len(verdicts) != 1:
        return guess
    if (verdict := verdicts.pop()).is_batched:
        keeps_rows = sizes <= {None, 0}.union(*map(_first_sizes, inputs))
        return verdict if keeps_rows else guess
    return verdict if all(map(_has_open_axis, inputs)) else _made_of_a_sample(dataset, verdict)


def _made_of_a_sample(dataset: Foreign, verdict: _Verdict) -> _Verdict:
    """A function that leaves the first axis open may load a sequence, or a whole batch."""
    if not _has_open_axis(dataset):
        return verdict
    has_labels = len({shape.rank for shape in _shapes(dataset)}) > 1
    return _Verdict(has_labels, is_sure=False)


def _judge_function(function: Foreign, dataset: Foreign, guess: _Verdict) -> _Verdict:
    """One that makes a dataset, as those of `interleave` and `bucket_by_sequence_length` do."""
    operations = compat.member(function, "function").graph.get_operations()
    for name in [_step_name(one.type) for one in reversed(operations) if "Dataset" in one.type]:
        if name in compat.TF_DATA_STEPS:
            is_batched = compat.TF_DATA_STEPS[name]
            return _Verdict(True) if is_batched else _made_of_a_sample(dataset, _Verdict(False))
        if name.endswith(("Generator", "FlatMap", "Interleave")):
            break
    return guess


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
