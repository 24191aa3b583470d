"""`cache`, and the source that it returns."""

import contextlib
import errno
import os
import types
import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from keras_sharedfeed.batches.batch import Allocate, Array
from keras_sharedfeed.batches.tree import Tree
from keras_sharedfeed.checks import auto_number, check_function, supplied
from keras_sharedfeed.errors import BadType, BadValue, warn
from keras_sharedfeed.plan.randomness import Randomness
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.sources.cache import dependencies, records
from keras_sharedfeed.sources.cache.dependencies import Named, Recorder
from keras_sharedfeed.sources.cache.fingerprint import Fingerprint
from keras_sharedfeed.sources.cache.places import InMemory, OnDisk
from keras_sharedfeed.sources.cache.store import VERSION, Store
from keras_sharedfeed.sources.cache.usage import usage
from keras_sharedfeed.sources.copies import LARGE, Copier, call_on_copy
from keras_sharedfeed.sources.detect import as_source
from keras_sharedfeed.sources.source import Indexed, Layout, Subscriptable, Wrapper
from keras_sharedfeed.sources.storage.redaction import without_secrets

_MISSING = object()
_DRAW_CHECKS = {1, 2, 3, 4, 8, 16, 32, 64}  # the misses of each process at which it looks

_in_memory: "weakref.WeakSet[Store]" = weakref.WeakSet()


def cache(
    source: Any,
    transform: Callable[[Any], Any] | None = None,
    *,
    path: str | os.PathLike[str] | None = None,
    max_bytes: int | Literal["auto"] = "auto",
) -> "Cached":
    """An indexed source whose samples are read and transformed once on this machine.

    ```python
    photos = sf.cache(sf.read_images("pets", image_size=(256, 256)))
    model.fit(sf.SharedQueueDataset(photos, 64, transform=random_crop), epochs=10)
    ```

    It fills during the first pass, for all producers and all datasets that read it. A dataset's
    own `transform` runs afterwards, each pass, on a copy.

    Args:
        source: Any indexed source that `SharedQueueDataset` takes.
        transform: Sample to sample. Its result is what is kept, so it must draw no random numbers.
        path: A folder in which later and concurrent runs find the samples, for as long as the
            code, its arguments and its files stay the same. None: shared memory.
        max_bytes: The most that it may take. "auto": half of what is free. Samples that do not fit
            are computed each pass.
    """
    check_function("transform", transform, "sample")
    if varying := supplied(transform):
        raise BadValue(
            f"A cached function must give the same result in every pass, but this one takes "
            f"`{varying[0]}`. Cache the part that does not need it, and pass the rest to "
            "SharedQueueDataset as its transform."
        )
    indexed, limit = as_source(source), auto_number("max_bytes", max_bytes, least=1)
    if not isinstance(indexed, Indexed):
        raise BadType(
            f"cache needs an indexed source, but a {type(source).__name__} is read as a stream. "
            "Pass what it reads from, or store its items with sf.write_shards."
        )
    if indexed.traits.has_hooks:
        raise BadValue(
            "cache needs a source whose items stay the same, but this one has on_epoch_begin or "
            "on_epoch_end. Cache the samples that it reads, or drop its hooks: fit shuffles."
        )
    return Cached(indexed, transform, None if path is None else _folder(path), limit)


def promised_memory() -> int:
    """Bytes that this process's caches have yet to take."""
    return sum(max(0, min(s.place.limit, s.needed()) - s.size()) for s in list(_in_memory))


class _Storage(NamedTuple):
    store: Store
    fingerprint: Fingerprint | None = None  # on a disk
    recorder: Recorder | None = None


class Cached(Wrapper, Subscriptable):
    """On a disk, its file is chosen at each dataset's first use, by the code as it is then."""

    def __init__(
        self,
        source: Indexed,
        transform: Callable[[Any], Any] | None,
        folder: str | None,
        max_bytes: int | None,
    ) -> None:
        super().__init__(source)
        self.traits = source.traits._replace(is_mutable=False, gives_copies=True)
        self._transform, self._folder, self._max_bytes = transform, folder, max_bytes
        self._length, self._misses, self._name = len(source), 0, os.urandom(8).hex()
        self._storage: _Storage | None = None
        self._may_have_changed = False
        if folder is None:
            self._storage = _Storage(Store(InMemory(max_bytes), self._length))
            _in_memory.add(self._storage.store)

    def __len__(self) -> int:
        return self._length

    def __getattr__(self, name: str) -> Any:
        if name not in ("class_names", "file_paths"):
            raise AttributeError(f"A cache has no attribute {name!r}.")
        return getattr(self.source if hasattr(self.source, name) else self.source.given(), name)

    def __getstate__(self) -> dict[str, object]:
        self._may_have_changed = True
        self._settled()
        return vars(self)

    def cached_from(self) -> tuple[object, ...]:
        return self.source, self._transform

    def sample(self, index: int) -> Any:
        if dependencies.is_recording():  # a cache around this one must see the files being read
            return self._compute(index, Recorder(Named({}, [])))
        storage = self._settled()
        usage.reads += 1
        sample = self._found(storage.store.get(index))
        if sample is _MISSING:
            is_claimed = storage.store.claim(index)
            try:
                if (sample := self._found(outdated := storage.store.get(index))) is _MISSING:
                    return self._fill(storage, index, outdated)
            finally:
                if is_claimed:
                    storage.store.release(index)
        usage.hits += 1
        return sample

    def samples(self, indices: Array) -> list[Any] | None:
        """Read-only, so that each is copied once: into its batch, or for a transform."""
        views = self._settled().store.views(indices)
        if not views or not all(records.is_plain(one) and len(one) <= LARGE for one in views):
            return None
        usage.reads += len(views)
        usage.hits += len(views)
        return [records.load(view)[1] for view in views]

    def gather(self, indices: Array, allocate: Allocate) -> None:
        return None

    def preload(self, indices: Array) -> None:
        if self.has_preload and len(lacking := self._settled().store.lacking(indices)):
            self.source.preload(lacking)

    def check(self, settings: Settings) -> None:
        self._may_have_changed = True
        self.source.check(replace(settings, transform=self._transform or settings.transform))

    def refresh(self) -> None:
        """What is stored stays, but new samples must not go among those of the old code."""
        self.source.refresh()
        if len(self.source) != self._length:
            warn(f"A cached source has changed its length. The cache keeps to {self._length}.")
        if self._storage and (before := self._storage.fingerprint):
            with contextlib.suppress(BadValue):
                if Fingerprint.of(*self.cached_from()).digest == before.digest:
                    return
            place = self._storage.store.place
            place.refusal = "was begun before its source or transform changed"
            place.remedy = "Make a new dataset"

    def given(self) -> object:
        given = self.source.given()
        return (
            types.SimpleNamespace(source=given, transform=self._transform)
            if self._transform
            else given
        )

    def user_code(self) -> object | None:
        code = self.source.user_code()
        return (code, self._transform) if self._transform else code

    def untransformed(self) -> Indexed:
        return self.source.untransformed() if self._transform else self

    def tree(self) -> Tree:
        return None if self._transform else self.source.tree()

    def column(self, path: str) -> Iterable[object] | None:
        return None if self._transform else self.source.column(path)

    def layout(self) -> Layout | None:
        return None if self._transform else self.source.layout()

    def _settled(self) -> _Storage:
        storage = self._storage
        if self._folder is not None and (storage is None or self._may_have_changed):
            now = Fingerprint.of(*self.cached_from())
            if storage is None or storage.fingerprint != now:
                place = OnDisk(self._folder, now.digest, VERSION, self._max_bytes)
                storage = _Storage(Store(place, self._length), now, Recorder(now.named))
                place.file  # noqa: B018 (it is in use from now on)
            self._storage, self._may_have_changed = storage, False
        assert storage is not None
        return storage

    def _found(self, record: memoryview | None) -> Any:
        if record is None:
            return _MISSING
        try:
            stamps, sample = records.load(record)
        except Exception:  # its class is no longer what it was
            return _MISSING
        return sample if not stamps or dependencies.are_current(stamps) else _MISSING

    def _fill(self, storage: _Storage, index: int, outdated: memoryview | None) -> Any:
        store, _, recorder = storage
        with recorder.recording() if recorder else contextlib.nullcontext() as stamps:
            sample = self._compute(index, recorder)
        try:
            record = records.dump((stamps, sample))
        except Exception as error:
            raise BadType(f"a cached sample must be picklable, but is not: {error}") from error
        if not store.put(index, record, outdated):
            usage.refusals += 1
            usage.notices[self._name] = store.shortage(len(record))
        return sample

    def _compute(self, index: int, recorder: Recorder | None) -> Any:
        self._misses += 1
        is_checked = self._misses in _DRAW_CHECKS and self.user_code() is not None
        generators = Randomness.of(self.user_code()) if is_checked else None
        before, sample = generators and generators.save(), self.source.sample(index)
        is_ours = self.source.traits.gives_copies
        if transform := self._transform:
            if recorder:
                recorder.note_names_in(sample)
            sample = transform(sample) if is_ours else call_on_copy(transform, sample)
        if generators and before != generators.save():
            usage.notices[f"{self._name} draws"] = (
                "A cached source or function draws random numbers, and every pass will repeat its "
                "first draws. Pass what should vary to SharedQueueDataset as its transform."
            )
        # As a transform would get it: an array in two fields becomes two, and views are cut loose.
        return sample if is_ours and not transform else Copier(whole=True).copy(sample)


def _folder(path: str | os.PathLike[str]) -> str:
    if not isinstance(path, str | os.PathLike) or "://" in os.fspath(path):
        given = without_secrets(repr(path))
        raise BadType(f"path must be a local folder, or None. Received: path={given:.80}.")
    folder = os.path.abspath(os.path.expanduser(path))
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # which costs speed only
            raise BadValue(
                f"path must be a folder that exists or can be made, but {folder} cannot "
                f"({error.strerror}). Pass another."
            ) from error
    return folder
