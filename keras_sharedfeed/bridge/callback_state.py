"""What Keras's own callbacks remember from epoch to epoch, for a backup to hold."""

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
    """It covers the callbacks of one `fit`, as seen from the `saver` among them."""

    def __init__(self, callbacks: Sequence[object] = (), saver: object = None) -> None:
        self._callbacks: dict[str, tuple[keras.callbacks.Callback, tuple[str, ...]]] = {}
        self.changes_later = False  # Some of them end an epoch after the saver does.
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
        """The values are the best weights that `EarlyStopping` keeps."""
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
        """Call it after their `on_train_begin`, in which they start afresh."""
        for key, (callback, _) in self._callbacks.items():
            vars(callback).update(figures.get(key, {}))
            if key in weights:
                callback.best_weights = weights[key]


class SavesCallbacks:
    """A callback of this class is told of the others as each `fit` begins."""

    _others = CallbackState()


def introduce(given: "keras.callbacks.CallbackList | Sequence[object] | None") -> None:
    """Tells each `SavesCallbacks` among the `callbacks` argument of `fit` about the others."""
    if isinstance(given, keras.callbacks.CallbackList):
        given = given.callbacks
    callbacks = keras.tree.flatten(given)
    for callback in callbacks:
        if isinstance(callback, SavesCallbacks):
            callback._others = CallbackState(callbacks, callback)  # noqa: SLF001
