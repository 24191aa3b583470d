"""Elects one writer for each file of a callback, among the workers that see the same folder.

The others still run the callback, but write into a scratch folder. Reading a model's weights can be
a collective, in which all workers must take part.
"""

import contextlib
import functools
import os
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path

import keras

from keras_sharedfeed.bridge.cluster.peers import Peers
from keras_sharedfeed.bridge.compat import patch
from keras_sharedfeed.bridge.feed import feed_of
from keras_sharedfeed.bridge.step_function import replaced
from keras_sharedfeed.plan.order import key_of

# These callbacks of Keras's write files, at the path in this attribute.
_PATHS = {
    keras.callbacks.ModelCheckpoint: "filepath",
    keras.callbacks.CSVLogger: "filename",
    keras.callbacks.TensorBoard: "log_dir",
    keras.callbacks.BackupAndRestore: "backup_dir",
}


def elect(peers: Peers, paths: Sequence[str]) -> list[bool]:
    """Tells for each path whether this worker writes it. All must call it, even with no paths.

    The worker that first makes a marker beside the file wins, and the first worker tries before the
    others. For a URL, the first worker that has it wins.
    """
    if peers.count == 1:
        return [True] * len(paths)
    told = peers.exchange_json([uuid.uuid4().hex, [path for path in paths if "://" in path]])
    markers = {path: _marker(path, told[0][0]) for path in paths if "://" not in path}
    is_mine: dict[Path, bool] = {}
    for is_my_turn in (peers.index == 0, peers.index > 0):
        if is_my_turn:
            is_mine = {marker: _is_first_to_make(marker) for marker in set(markers.values())}
        peers.exchange(b"")
    for marker in filter(is_mine.get, is_mine):
        with contextlib.suppress(OSError):
            marker.rmdir()
    taken = {url for _, urls in told[: peers.index] for url in urls}
    return [is_mine[markers[path]] if path in markers else path not in taken for path in paths]


def _marker(path: str, election: str) -> Path:
    """Returns a marker's path, which is the same for one file under any name, even a new file."""
    whole = Path(path).resolve()
    folder = next(one for one in (whole, *whole.parents) if one.is_dir())
    return folder / f".sharedfeed-{key_of(election, str(whole.relative_to(folder))):x}"


def _is_first_to_make(marker: Path) -> bool:
    """Uses `mkdir`, which is atomic even on a network's file system, where listings can be old."""
    try:
        marker.mkdir()
    except OSError as error:  # If nothing can be written there, the callback will say so.
        return not isinstance(error, FileExistsError)
    return True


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
    for (number, path), writes in zip(paths.items(), elect(peers, [*paths.values()]), strict=True):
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
