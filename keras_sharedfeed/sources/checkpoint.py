"""Saves the place of a stream that has a state of its own, and goes back to it.

Such a state need not be whole: that of a Hugging Face dataset lacks its shuffle buffer. So it is
saved with a digest of the next few items, and counts only if loading it gives those items again.
"""

import base64
import io
import itertools
import pickle
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, NoReturn

import numpy as np

from keras_sharedfeed.batches import tree as trees
from keras_sharedfeed.batches.batch import as_array, from_tensor
from keras_sharedfeed.batches.composite import Foreign, is_composite
from keras_sharedfeed.batches.digest import digest
from keras_sharedfeed.plan.order import key_of
from keras_sharedfeed.plan.randomness import Randomness
from keras_sharedfeed.sources.copies import Copier

_METHODS = ("state_dict", "load_state_dict"), ("get_state", "set_state")
_COMPARED = 4  # So many items are looked at, or a batch if that has fewer.
_MOST_BYTES = 1 << 18  # A larger state would cost too much to save after every batch.


class Saved(NamedTuple):
    """A stream's place, fit for JSON.

    Attributes:
        key: It has seeded the generators for the look ahead.
        digest: That of the items that follow the `state`.
        has_ended: Whether the stream has since been read to its end, which took one batch.
    """

    state: str
    key: int
    digest: int
    has_ended: bool = False


class Checkpoint:
    """One iteration over the user's iterable, which is read a few items ahead when it is saved.

    Attributes:
        is_restored: Whether the iteration has begun at the saved place.
    """

    def __init__(self, batch_size: int, seeded: Randomness | None, start: Saved | None) -> None:
        """`seeded` are the generators that each batch seeds, and so each look ahead."""
        self.is_restored = False
        self._count, self._seeded, self._latest = min(batch_size, _COMPARED), seeded, start
        self._save: Callable[[], object] | None = None
        self._items: Iterator[object] = iter(())
        self._ahead: deque[object] = deque()
        self._end: Exception | None = None  # This comes after the items ahead.

    def iterate(self, iterable: Foreign) -> Iterator[object]:
        start = self._latest
        with _Loaded(iterable if start else None) as loaded:
            if (methods := _methods(iterable, _METHODS[:1])) and start:
                methods[1](_decoded(start.state))
                loaded.note()
            self._items = iter(iterable)
            if not methods and (methods := _methods(self._items, _METHODS)) and start:
                methods[1](_decoded(start.state))
            self._save = methods[0] if methods else None
            if start:
                loaded.counts = self.is_restored = self._look_ahead(start.key) == start.digest
                if not self.is_restored:
                    return
                if start.has_ended:
                    deque(self._rest(), 0)
            yield from self._rest()

    def save(self, place: tuple[int, ...]) -> Saved | None:
        """Returns the place after the items that have been yielded, if that can be saved."""
        if self._end:
            is_over = isinstance(self._end, StopIteration) and not self._ahead
            return self._latest._replace(has_ended=True) if self._latest and is_over else None
        self._latest = None
        if self._save is not None:
            try:
                key = key_of("ahead", *place)
                self._latest = Saved(_encoded(self._save()), key, self._look_ahead(key))
            except Exception:  # It will be read again, like any other stream.
                self._save = None
        return self._latest

    def _rest(self) -> Iterator[object]:
        while self._ahead or self._read(1):
            yield self._ahead.popleft()
        if self._end and not isinstance(self._end, StopIteration):
            raise self._end

    def _read(self, count: int) -> bool:
        """An error waits for its turn. The result is whether there is an item."""
        while len(self._ahead) < count and not self._end:
            if self._ahead:  # The stream may yield one buffer again and again.
                self._ahead.append(Copier(whole=True).copy(self._ahead.pop()))
            try:
                self._ahead.append(next(self._items))
            except Exception as end:
                self._end = StopIteration() if isinstance(end, StopIteration) else end
        return bool(self._ahead)

    def _look_ahead(self, key: int) -> int:
        if self._seeded:
            self._seeded.seed(key)
        self._read(self._count)
        leaves = trees.flatten(tuple(self._ahead))[1]
        is_array = (not is_composite(leaf) and as_array(leaf) is not None for leaf in leaves)
        return digest(
            one if fits else repr(one) for one, fits in zip(leaves, is_array, strict=True)
        )


def _methods(
    holder: object, names: Iterable[tuple[str, str]]
) -> tuple[Callable[[], object], Callable[[object], object]] | None:
    """Returns those that save and load its state."""
    for save, load in names:
        if hasattr(type(holder), save) and hasattr(type(holder), load):
            return getattr(holder, save), getattr(holder, load)
    return None


class _Loaded:
    """Ends the effect of `load_state_dict` with the pass, since many would begin each pass there.

    It puts back the attributes that loading has set and that reading has left alone. If the state
    does not count, it puts back all of them.
    """

    def __init__(self, iterable: object) -> None:
        self.counts = False
        holders = [iterable] if hasattr(iterable, "__dict__") else []
        for holder in holders:
            values = (v if type(v) in (list, tuple) else [v] for v in vars(holder).values())
            for one in itertools.chain.from_iterable(values):
                is_stateful = _methods(one, _METHODS[:1]) and hasattr(one, "__dict__")
                if is_stateful and not any(one is known for known in holders):
                    holders.append(one)
        self._before = [(vars(holder), dict(vars(holder))) for holder in holders]
        self._loaded: list[dict[str, str]] = [{}] * len(holders)

    def note(self) -> None:
        """The state has just been loaded."""
        self._loaded = [
            {name: repr(value) for name, value in now.items() if value is not before.get(name)}
            for now, before in self._before
        ]

    def __enter__(self) -> "_Loaded":
        return self

    def __exit__(self, *exception: object) -> None:
        for (now, before), loaded in zip(self._before, self._loaded, strict=True):
            for name in [*now]:
                if not self.counts or (name in loaded and repr(now[name]) == loaded[name]):
                    del now[name]
            now |= {name: value for name, value in before.items() if name not in now}


class _DataPickler(pickle.Pickler):
    """Takes built-in values, arrays and tensors. Loading any other object could run code."""

    def persistent_id(self, value: Foreign) -> object:
        is_tensor = isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))
        if not (is_tensor or isinstance(value, np.ndarray | np.generic)):
            return None
        kind = "tensor" if is_tensor else "array" if isinstance(value, np.ndarray) else "scalar"
        np.save(file := io.BytesIO(), from_tensor(value) if is_tensor else value, False)
        return kind, file.getvalue()

    def reducer_override(self, value: object) -> NoReturn:
        raise TypeError(type(value))


class _DataUnpickler(pickle.Unpickler):
    """Reads what `_DataPickler` has written, and nothing else."""

    def persistent_load(self, saved: Foreign) -> object:
        kind, array = saved[0], np.load(io.BytesIO(saved[1]))
        if kind == "tensor":
            return sys.modules["torch"].from_numpy(array)
        return array if kind == "array" else array[()]

    def find_class(self, module: str, name: str) -> NoReturn:
        raise TypeError(name)


def _encoded(state: object) -> str:
    _DataPickler(file := io.BytesIO(), 5).dump(state)
    if file.tell() > _MOST_BYTES:
        raise ValueError(file.tell())
    return base64.b64encode(file.getvalue()).decode()


def _decoded(text: str) -> object:
    return _DataUnpickler(io.BytesIO(base64.b64decode(text))).load()
