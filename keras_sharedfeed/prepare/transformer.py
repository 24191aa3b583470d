"""fit_transformer: scikit-learn preprocessing, fitted on more data than memory holds."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sized
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder
from sklearn.utils import _safe_indexing  # It is documented, despite its name.

from keras_sharedfeed.batches.batch import Array
from keras_sharedfeed.batches.collate import Block, join, nbytes
from keras_sharedfeed.checks import whole_number
from keras_sharedfeed.errors import BadType, BadValue, FeedError, empty_source, warn
from keras_sharedfeed.prepare.fitted import (
    Classes,
    ClassFinder,
    Dtypes,
    FittedTransformer,
    as_input,
    dtypes_of,
    encoded,
    without_na,
)
from keras_sharedfeed.prepare.scan import Blocks

_PART_BYTES = 1 << 22


def fit_transformer(transformer: Any, source: Any, *, max_rows: int = 100_000) -> FittedTransformer:
    """Fits a copy of a scikit-learn transformer in bounded memory, and returns a `batch_transform`.

    ```python
    rows = sf.read_csv("sales/*.csv", label="bought")
    prepare = sf.fit_transformer(make_pipeline(SimpleImputer(), StandardScaler()), rows)
    model.fit(sf.SharedQueueDataset(rows, batch_size=1024, batch_transform=prepare))
    ```

    Inside pipelines and column transformers, a step with `partial_fit` sees every row, and one-hot
    and ordinal encoders every category, each in a pass of its own. Other steps are fitted on a
    uniform sample of the whole source.

    Args:
        transformer: It gets a dict of columns as a data frame, in which those of a pandas frame
            have its dtypes, and the label if the source has one.
        source: Any source, or a `SharedQueueDataset`.
        max_rows: The size of the sample.
    """
    max_rows = whole_number("max_rows", max_rows, 1)
    transforms = hasattr(transformer, "transform") or hasattr(transformer, "fit_transform")
    if not (transforms and hasattr(transformer, "fit")):
        raise BadType(f"transformer must have fit and transform. Received: {transformer!r:.80}.")
    blocks = Blocks(source)
    sample, classes, is_all = _survey(blocks, max_rows)

    def fit(dtypes: Dtypes) -> FittedTransformer:
        def pair(block: Block) -> tuple[Any, Any]:
            features, labels = as_input(_features(block), dtypes), _labels(block)
            return features, encoded(labels, classes) if isinstance(labels, np.ndarray) else None

        fitted = FittedTransformer(clone(transformer, safe=False), classes, dtypes)
        data = _Data(pair(sample), lambda: map(pair, [sample] if is_all else _large(blocks)))
        _fit(fitted.transformer, data)
        if np.isnan(fitted(_features(sample.take(slice(2000))))).any():
            warn(
                "The transformer leaves NaN in its result, which would spoil training. "
                "Add an imputer."
            )
        return fitted

    dtypes = {} if blocks.is_transformed else dtypes_of(blocks.source)
    fitted = _with_nearest(dtypes, fit)
    texts = () if dtypes else pd.DataFrame(as_input(_features(sample), {})).select_dtypes(object)
    if name := next(_empty_selections(fitted.transformer, {*texts}), None):
        raise BadValue(
            f"The selector of {name!r} selects no column, and text is left over. Only a pandas "
            "frame that is read without a transform keeps its dtypes: here text is `object`, and "
            "the rest NumPy's numbers. Select by those, or list the columns by name."
        )
    return fitted


def _with_nearest(dtypes: Dtypes, fit: Callable[[Dtypes], FittedTransformer]) -> FittedTransformer:
    """Some steps take plain arrays, but not `pd.NA` or a category."""
    try:
        return fit(dtypes)
    except (TypeError, ValueError) as error:
        if isinstance(error, FeedError) or all(isinstance(d, np.dtype) for d in dtypes.values()):
            raise
        if milder := without_na(dtypes):
            with contextlib.suppress(TypeError, ValueError):
                return fit(milder)
        with contextlib.suppress(TypeError, ValueError):
            fitted = fit({})
            warn(
                f"The transformer fails on the dtypes of this frame ({error!r:.200}), so it was "
                "fitted on plain columns: text is `object`, and nothing is a category. To choose "
                "for yourself, convert the columns with .astype()."
            )
            return fitted
        raise


def _empty_selections(step: object, texts: set[str]) -> Iterator[str]:
    """Finds the branches for which a function chose no column, while one of `texts` remains."""
    if isinstance(step, Pipeline):
        for _, stage in step.steps:
            yield from _empty_selections(stage, texts)
    elif isinstance(step, ColumnTransformer):
        chosen = {name for name, _, columns in step.transformers if callable(columns)}
        branches, names = getattr(step, "transformers_", ()), getattr(step, "feature_names_in_", ())
        rest = (one for name, _, columns in branches if name == "remainder" for one in columns)
        has_rest = len(names) and any(
            (n if isinstance(n, str) else names[n]) in texts for n in rest
        )
        for name, branch, columns in branches:
            if has_rest and name in chosen and not _has_columns(columns):
                yield name
            yield from _empty_selections(branch, texts)


def _has_columns(columns: Sized | slice | int) -> bool:
    return not isinstance(columns, Sized) or len(columns) > 0


class _Data(NamedTuple):
    """The features as some step sees them, with their labels."""

    sample: tuple[Any, Any]
    parts: Callable[[], Iterator[tuple[Any, Any]]]  # This makes a pass over the whole source.

    def through(self, function: Callable[[Any], Any]) -> "_Data":
        x, y = self.sample
        return _Data((function(x), y), lambda: ((function(x), y) for x, y in self.parts()))


def _fit(step: Any, data: _Data) -> None:
    x, y = data.sample
    if isinstance(step, Pipeline):
        stages = [stage for _, stage in step.steps if stage not in (None, "passthrough")]
        for stage in stages:
            _fit(stage, data)
            data = data if stage is stages[-1] else data.through(stage.transform)
    elif isinstance(step, ColumnTransformer):
        step.fit(x, y)  # This settles the columns, and makes the branches.
        for _, branch, columns in step.transformers_:
            if _has_columns(columns) and _wants_every_row(branch):
                select = functools.partial(_safe_indexing, indices=columns, axis=1)
                _fit(branch, data.through(select))
    elif hasattr(step, "partial_fit"):
        for name in [name for name in vars(step) if name.endswith("_") and name[0] != "_"]:
            delattr(step, name)  # It forgets what it has learnt from the sample.
        for part, labels in data.parts():
            step.partial_fit(part, labels)
    elif _is_encoder(step):
        _fit_encoder(step, data)
    else:
        step.fit(x, y)


def _wants_every_row(step: Any) -> bool:
    if isinstance(step, Pipeline):
        return any(_wants_every_row(stage) for _, stage in step.steps)
    return isinstance(step, ColumnTransformer) or hasattr(step, "partial_fit") or _is_encoder(step)


def _is_encoder(step: Any) -> bool:
    return isinstance(step, OneHotEncoder | OrdinalEncoder) and isinstance(step.categories, str)


def _fit_encoder(encoder: Any, data: _Data) -> None:
    """Fits on the sample and a row of each category that it lacks, which would fail later."""
    known = sample = pd.DataFrame(data.sample[0])
    rare = []
    for part, _ in data.parts():
        both = pd.concat([known, pd.DataFrame(part)], ignore_index=True)
        is_first = ~np.all([both[column].duplicated() for column in both], axis=0)
        rare.append(both[len(known) :][is_first[len(known) :]])
        known = both[is_first]
    rows = pd.concat([sample, *rare], ignore_index=True)
    encoder.fit(rows if isinstance(data.sample[0], pd.DataFrame) else rows.to_numpy())


def _survey(blocks: Blocks, size: int) -> tuple[Block, Classes, bool]:
    """Returns a uniform sample, the values of text labels, and whether the sample is everything."""
    rng, seen = np.random.default_rng(0), 0
    finder = ClassFinder()
    sample: list[Block] = []
    lots: Array = np.zeros(0)
    for block in blocks:
        seen += block.rows
        finder.add(_labels(block))
        # The rows that have drawn the lowest lots so far.
        drawn = rng.random(block.rows)
        hopeful = drawn < (lots.max() if len(lots) == size else 1)
        lots, joined = np.concatenate([lots, drawn[hopeful]]), join([*sample, block.take(hopeful)])
        kept = np.sort(np.argsort(lots)[:size])
        sample, lots = [joined.take(kept)], lots[kept]
    if not seen:
        raise empty_source()
    return sample[0], finder.classes(), seen <= size


def _large(blocks: Blocks) -> Iterator[Block]:
    """IncrementalPCA needs more rows at a time than components, also in the last part."""
    ready: list[Block] = []
    held: list[Block] = []
    for block in blocks:
        held.append(block)
        if sum(map(nbytes, held)) >= _PART_BYTES:
            if ready:
                yield join(ready)
            ready, held = held, []
    yield join(ready + held)


def _features(block: Block) -> object:
    value = block.value()
    return value[0] if isinstance(value, tuple) else value


def _labels(block: Block) -> object:
    value = block.value()
    return value[1] if isinstance(value, tuple) and len(value) > 1 else None
