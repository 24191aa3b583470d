"""Elects one writer for each file of a callback, among the workers that see the same folder.

The others still run the callback, but write into a scratch folder. Reading a model's weights can be
a collective, in which all workers must take part.
"""

import contextlib
import functools
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path

import keras

from keras_sharedfeed.bridge.compat import patch, replaced
from keras_sharedfeed.bridge.feed import feed_of
from keras_sharedfeed.bridge.peers import Peers

# These callbacks of Keras's write files, at the path in this attribute.
_PATHS = {
    keras.callbacks.ModelCheckpoint: "filepath",
    keras.callbacks.CSVLogger: "filename",
    keras.callbacks.TensorBoard: "log_dir",
    keras.callbacks.BackupAndRestore: "backup_dir",
}


@functools.cache
def install() -> None:
    """Makes every later `fit` of several workers elect the writers for its callbacks."""
    patch("CallbackList.on_train_begin", _on_train_begin)


def _on_train_begin(
    stock: Callable[..., None], callbacks: "keras.callbacks.CallbackList", logs: object = None
) -> None:
    feed = None if callbacks.model is None else feed_of(callbacks.model, training=True)
    if feed and feed.peers.count > 1:
        _share_out(callbacks, feed.peers)
    stock(callbacks, logs)


def _share_out(callbacks: "keras.callbacks.CallbackList", peers: Peers) -> None:
    """Diverts the callbacks whose files another worker writes, until this `fit` ends."""
    if callbacks.callbacks and isinstance(last := callbacks.callbacks[-1], _Barrier):
        callbacks.callbacks = last.originals  # The last `fit` with this list has failed.
    originals = list(callbacks.callbacks)
    paths = {
        number: os.fspath(getattr(callback, name))
        for number, callback in enumerate(originals)
        for kind, name in _PATHS.items()
        if isinstance(callback, kind)
    }
    callbacks.callbacks = [*originals, _Barrier(peers, callbacks, originals)]
    for (number, path), writes in zip(paths.items(), peers.elect([*paths.values()]), strict=True):
        if not writes:
            callbacks.callbacks[number] = diverted = _Diverted(originals[number], path)
            diverted.set_model(callbacks.model)  # TensorBoard opens its files in this call.


class _Barrier(keras.callbacks.Callback):  # type: ignore[misc]
    """Makes workers wait for each other as `fit` ends, so that any may read what another wrote.

    It also puts the original callbacks back into the list.
    """

    def __init__(
        self, peers: Peers, callbacks: "keras.callbacks.CallbackList", originals: list[object]
    ) -> None:
        super().__init__()
        self._peers, self._list, self.originals = peers, weakref.ref(callbacks), originals

    def on_train_end(self, logs: object = None) -> None:
        if callbacks := self._list():
            callbacks.callbacks = self.originals
        self._peers.exchange(b"")


class _Diverted:
    """Stands in for a callback, whose paths lie in a scratch folder while its hooks run."""

    def __init__(self, callback: "keras.callbacks.Callback", path: str) -> None:
        self._callback, self._path = callback, path.rstrip("/")
        self._scratch = Path(tempfile.mkdtemp(prefix="sharedfeed-"))
        weakref.finalize(self, shutil.rmtree, self._scratch, ignore_errors=True)

    def __getattr__(self, name: str) -> Callable[..., object]:
        callback = self._callback
        hook: Callable[..., object] = getattr(callback, name)
        restores = (
            isinstance(callback, keras.callbacks.BackupAndRestore) and name == "on_train_begin"
        )
        # Keras may run hooks that are not overridden in other threads.
        is_idle = getattr(type(callback), name, None) is getattr(
            keras.callbacks.Callback, name, None
        )
        return hook if restores or is_idle else functools.partial(self._run, hook)

    def _run(self, hook: Callable[..., object], *args: object, **kwargs: object) -> None:
        callback, diverted = self._callback, str(self._scratch / os.path.basename(self._path))
        with contextlib.ExitStack() as stack:
            for name, value in list(vars(callback).items()):
                path = os.fspath(value) if isinstance(value, str | Path) else ""
                if f"{path}/".startswith(f"{self._path}/"):
                    below = path.removeprefix(self._path)
                    stack.enter_context(replaced(callback, name, diverted + below))
            hook(*args, **kwargs)
        if isinstance(callback, keras.callbacks.ModelCheckpoint):
            for saved in self._scratch.iterdir():
                saved.unlink()
