"""Saves and restores what Keras's own callbacks remember from one epoch to the next."""

from collections.abc import Sequence
from typing import TypeAlias

import keras

from keras_sharedfeed.bridge.model_state import Values

Figures: TypeAlias = dict[str, dict[str, float | None]]  # These are by callback and attribute.

_ATTRIBUTES = {
    keras.callbacks.ModelCheckpoint: ("best",),
    keras.callbacks.EarlyStopping: ("best", "best_epoch", "wait"),
    keras.callbacks.ReduceLROnPlateau: ("best", "cooldown_counter", "wait"),
}


class CallbackState:
    """Reads and sets the state of the callbacks of one `fit`, for the `saver` among them."""

    def __init__(self, callbacks: Sequence[object] = (), saver: object = None) -> None:
        self._callbacks: dict[str, tuple[keras.callbacks.Callback, tuple[str, ...]]] = {}
        self.changes_later = False  # It is True if one of them ends an epoch after the saver.
        is_after = False
        for callback in callbacks:
            is_after |= callback is saver
            for kind, names in _ATTRIBUTES.items():
                if isinstance(callback, kind):
                    stem = f"{kind.__name__} {callback.monitor} "
                    number = sum(key.startswith(stem) for key in self._callbacks)
                    self._callbacks[f"{stem}{number}"] = callback, names
                    self.changes_later |= is_after

    def take(self) -> tuple[Figures, Values]:
        """Returns the callbacks' counters and best scores, and `EarlyStopping`'s best weights."""
        figures: Figures = {}
        weights: Values = {}
        for key, (callback, names) in self._callbacks.items():
            values = {name: getattr(callback, name) for name in names}
            figures[key] = {
                n: v if v is None or type(v) is int else float(v) for n, v in values.items()
            }
            if best := getattr(callback, "best_weights", None):
                weights[key] = best
        return figures, weights

    def restore(self, figures: Figures, weights: Values) -> None:
        """Sets what `take` gave. Call it after `on_train_begin`, in which callbacks reset."""
        for key, (callback, _) in self._callbacks.items():
            vars(callback).update(figures.get(key, {}))
            if key in weights:
                callback.best_weights = weights[key]


class SavesCallbacks:
    """A base for a callback that must know the other callbacks of its `fit`."""

    _others = CallbackState()


def introduce(given: "keras.callbacks.CallbackList | Sequence[object] | None") -> None:
    """Tells each `SavesCallbacks` among the `callbacks` argument of `fit` about the others."""
    if isinstance(given, keras.callbacks.CallbackList):
        given = given.callbacks
    callbacks = keras.tree.flatten(given)
    for callback in callbacks:
        if isinstance(callback, SavesCallbacks):
            callback._others = CallbackState(callbacks, callback)  # noqa: SLF001
