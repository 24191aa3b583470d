"""Decides where a dataset's producers run."""

import weakref

from keras_sharedfeed.errors import BadValue, Unpicklable, warn
from keras_sharedfeed.plan.settings import RunsIn, Settings
from keras_sharedfeed.producers.pickles.pickler import Dump, dump
from keras_sharedfeed.producers.pickles.shared import lists_in
from keras_sharedfeed.sources.shared_list import LONG
from keras_sharedfeed.sources.source import AnySource, Location
from keras_sharedfeed.system import machine

_picklable: "weakref.WeakSet[AnySource]" = weakref.WeakSet()  # so that a split does not ask again


def choose(source: AnySource, settings: Settings) -> RunsIn:
    traits, executor = source.traits, settings.executor
    if settings.workers != 0 and not (executor is None or isinstance(executor, str)):
        _check_for_dask(source, is_asynchronous=executor.asynchronous)
    if settings.workers == 0 or traits.is_live:
        return "caller"
    if traits.location is Location.TRAINER:
        if executor == "processes":
            raise BadValue(
                'executor="processes" cannot apply to tf.data, which lives in this process\'s '
                "TensorFlow. Drop it."
            )
        return "thread"
    if executor == "threads":
        return executor
    if executor == "processes":
        machine.require_posix('executor="processes"', 'Pass executor="threads"')
    elif traits.has_hooks and not traits.is_indexed:  # which must act on the user's own object
        return "thread"
    # Also where threads are the default: what cannot be pickled is seldom safe in several.
    try:
        if source not in _picklable:
            try_pickling(source, "source")
            _picklable.add(source)
        try_pickling(settings.for_producers(), "transform")
    except Unpicklable as refusal:
        return fall_back(refusal, settings)
    return "processes" if executor or machine.PREFERS_PROCESSES else "threads"


def _check_for_dask(source: AnySource, *, is_asynchronous: bool) -> None:
    if not source.traits.is_indexed:
        raise BadValue(
            "A Dask client as executor needs an indexed source, of which any worker can build any "
            "batch, but this one is a stream. Drop executor, pass what the stream reads from, or "
            "store its items with sf.write_shards."
        )
    if is_asynchronous:
        raise BadValue(
            "executor must be a client with an event loop of its own, since training would block "
            "that of an asynchronous one. Make one without asynchronous=True."
        )


def try_pickling(value: object, what: str) -> Dump:
    """Without its lists of strings, which always can be."""
    texts = (one for one in lists_in(value) if len(one) >= LONG and set(map(type, one)) == {str})
    return dump(value, what, {id(one): "" for one in texts})


def fall_back(refusal: Unpicklable, settings: Settings) -> RunsIn:
    """The notice is left out if the dataset that this one derives from has given it."""
    if settings.executor is not None:
        raise refusal
    runs_in: RunsIn = "caller" if refusal.is_bound_to_thread else "thread"
    if runs_in != settings.runs_in:
        where = "between steps, as with workers=0" if runs_in == "caller" else "in one thread"
        several = (
            "" if runs_in == "caller" else ' If it is safe in several, pass executor="threads".'
        )
        warn(
            f"The {refusal.what} cannot be pickled ({refusal.reason}), so batches are built "
            f"{where}. For producer processes, open files, locks and connections where they are "
            f"first used.{several}"
        )
    return runs_in
