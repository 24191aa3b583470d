"""`cache`, and the source that it returns."""

import errno
import itertools
import os
import pathlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from keras_sharedfeed.batches.batch import Array
from keras_sharedfeed.batches.composite import Foreign
from keras_sharedfeed.batches.tree import Tree
from keras_sharedfeed.checks import auto_number, check_function, supplied
from keras_sharedfeed.errors import BadType, BadValue, NotRepeatable
from keras_sharedfeed.io.cache import dependencies, records
from keras_sharedfeed.io.cache.dependencies import Recorder, Stamps
from keras_sharedfeed.io.cache.fingerprint import Fingerprint, are_alike
from keras_sharedfeed.io.cache.places import InMemory, OnDisk
from keras_sharedfeed.io.cache.records import VERSION, CacheFile
from keras_sharedfeed.io.storage.redaction import without_secrets
from keras_sharedfeed.measure.cache_usage import growing, start, usage
from keras_sharedfeed.plan.order import Rows
from keras_sharedfeed.plan.randomness import Randomness
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.sources.copies import LARGE, Copier, call_on_copy
from keras_sharedfeed.sources.detect import as_source
from keras_sharedfeed.sources.source import Indexed, Layout, Subscriptable, Values

_PROBES = 4  # So many stored samples are computed again before a dataset gets any.
_REPEATS = 8  # A process computes its first so many samples twice, and then the 16th, 32nd ...
_TRIES = 8


def cache(
    source: Foreign,
    transform: Callable[[Foreign], Foreign] | None = None,
    *,
    path: str | os.PathLike[str] | None = None,
    max_bytes: int | Literal["auto"] = "auto",
    depends_on: object = None,
) -> "Cached":
    """Returns an indexed source whose samples are read and transformed once on this machine.

    ```python
    photos = sf.cache(sf.read_images("pets", image_size=(256, 256)))
    model.fit(sf.SharedQueueDataset(photos, 64, transform=random_crop), epochs=10)
    ```

    It fills during the first pass, for all producers and all datasets that read it. A dataset's
    own `transform` runs afterwards, each pass, on a copy. Samples are computed again when the code,
    its values or its files change, and a few are computed twice to check that.

    Args:
        source: Any indexed source that `SharedQueueDataset` takes.
        transform: Sample to sample. Its result is what is kept, so it must draw no random numbers.
        path: A folder in which this user's later and concurrent runs find the samples. None:
            shared memory.
        max_bytes: The most that it may take. "auto": half of what is free. Samples that do not fit
            are computed each pass.
        depends_on: A local file, folder or glob, any other value, or a list of them. A change to
            one empties the cache.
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
    return Cached(indexed, transform, None if path is None else _folder(path), limit, depends_on)


class _Use(NamedTuple):
    """The cache as it is from one dataset's start to the next one's."""

    store: CacheFile
    fingerprint: Fingerprint
    recorder: Recorder


class Cached(Subscriptable):
    """Its store is chosen by a fingerprint, and checked by computing a few samples again."""

    def __init__(
        self,
        source: Indexed,
        transform: Callable[[Foreign], Foreign] | None,
        folder: pathlib.Path | None,
        max_bytes: int | None,
        depends_on: object,
    ) -> None:
        self.source, self.has_preload = source, source.has_preload
        self.traits = source.traits._replace(is_mutable=False, gives_copies=True)
        self._transform, self._folder, self._max_bytes = transform, folder, max_bytes
        self._depends_on, self._misses, self._name = depends_on, 0, int.from_bytes(os.urandom(8))
        self._use: _Use | None = None
        self._token, self._is_copy = start.token, False

    def __getattr__(self, name: str) -> Foreign:
        if name not in ("class_names", "file_paths"):
            raise AttributeError(f"A cache has no attribute {name!r}.")
        return getattr(self.source if hasattr(self.source, name) else self.source.given(), name)

    def __getstate__(self) -> dict[str, object]:
        """Before any dataset has started, this only shows whether it can be pickled."""
        use = self._use if self._token == start.token else self._current()
        portable = use and use._replace(fingerprint=use.fingerprint._replace(fields={}))
        return {**vars(self), "_use": portable, "_misses": 0}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _token=start.token, _is_copy=True)

    def __len__(self) -> int:
        return len(self.source)

    def cached_from(self, is_lasting: bool) -> tuple[object, ...]:
        declared = dependencies.declared(self._depends_on)
        return self.source, len(self.source), self._transform, declared

    def sample(self, index: int) -> Foreign:
        use = self._current()
        usage.reads += 1
        computed = None if use.store.is_checked else self._check(use, index)
        if not (found := computed or _valid(use.store.get(index))):
            with use.store.claimed(index):  # Another producer may have stored it meanwhile.
                found = _valid(use.store.get(index)) or (computed := self._fill(use, index))
        usage.hits += not computed
        dependencies.report(found[0])
        return found[1]

    def samples(self, indices: Array) -> list[Foreign] | None:
        """Returns read-only samples, so each is copied once: into its batch or for a transform."""
        store = self._current().store
        views = store.views(indices) if store.is_checked else None
        if not views or not all(map(records.is_plain, views)):
            return None
        # A transform gets a large array itself, and torch would write to it though it is read-only.
        if "torch" in sys.modules and max(map(len, views)) > LARGE:
            return None
        if len(found := [*filter(None, map(_valid, views))]) < len(views):
            return None
        usage.reads += len(views)
        usage.hits += len(views)
        return [sample for _, sample in found]

    def preload(self, indices: Array) -> None:
        if self.has_preload:
            if not (use := self._current()).store.is_checked:
                self._check(use, None)
            if len(lacking := use.store.lacking(indices)):
                self.source.preload(lacking)

    def check(self, settings: Settings) -> None:
        self.source.refresh()
        self.source.check(replace(settings, transform=self._transform or settings.transform))

    def given(self) -> object:
        # The files are looked at between epochs, but only by the trainer.
        declared = None if self._is_copy else dependencies.declared(self._depends_on)
        return self.source.given(), self._transform, declared, self._current().fingerprint.digest

    def user_code(self) -> object | None:
        code = self.source.user_code()
        return (code, self._transform) if self._transform else code

    def untransformed(self) -> Indexed:
        return self.source.untransformed() if self._transform else self

    def remembered(self, derived: Indexed) -> Indexed:
        folder = self._folder
        return derived if folder is None else Cached(derived, None, folder, self._max_bytes, None)

    def tree(self) -> Tree:
        return None if self._transform else self.source.tree()

    def column(self, path: str) -> Values | None:
        return None if self._transform else self.source.column(path)

    def layout(self) -> Layout | None:
        return None if self._transform else self.source.layout()

    def rows(self) -> Rows:
        return self.source.rows()

    def refresh(self) -> None:
        self.source.refresh()

    def name(self, index: int) -> str:
        return self.source.name(index)

    def label(self, index: int) -> str | None:
        return self.source.label(index)

    def label_name(self) -> str | None:
        return self.source.label_name()

    def classes(self) -> Sequence[str]:
        return self.source.classes()

    def identity(self) -> dict[str, object]:
        return self.source.identity()

    def _current(self) -> _Use:
        if self._use and self._token == start.token:
            return self._use
        with start.lock:
            if self._token != (token := start.token) or self._use is None:
                self._use, self._token = self._new_use(), token
            return self._use

    def _new_use(self) -> _Use:
        self.source.refresh()
        now, before = Fingerprint.of(self, is_lasting=self._folder is not None), self._use
        if self._folder is not None:
            store = CacheFile(OnDisk(self._folder, now.digest, VERSION, self._max_bytes), len(self))
            store.place.file  # noqa: B018 (It is leased from now on.)
        else:
            kept = before and before.fingerprint.digest == now.digest and before.store.place
            store = CacheFile(kept or InMemory(self._max_bytes), len(self))
            store.place.refusal = ""
            growing.add(store)
        return _Use(store, now, Recorder(now.named, now.digest))

    def _check(self, use: _Use, index: int | None) -> tuple[Stamps, Foreign] | None:
        """If the store has no sample to compare, this fills `index` before others may look."""
        store, first = use.store, None
        with store.checking() as checked_by:
            if store.is_checked:
                return None
            has_code, own = self.user_code() is not None, self._token ^ self._name
            if has_code and checked_by != own and not self._has_right_samples(use):
                if index is None:
                    return None
                first = self._fill(use, index)
            if has_code:
                use.fingerprint.allow_own_changes(self, is_lasting=self._folder is not None)
            store.note_checked_by(own)
        return first

    def _has_right_samples(self, use: _Use) -> bool:
        """A store with other samples than the code gives now is dropped."""
        found = ((index, _valid(use.store.get(index))) for index in use.store.stored())
        probes = [*itertools.islice(((index, one[1]) for index, one in found if one), _PROBES)]
        errors = []
        for index, stored in probes:
            try:
                fresh = self._compute(use, index)
            except Exception as error:  # It may be a passing one.
                errors.append(error)
                continue
            is_same = _are_alike(records.dump(stored), records.dump(fresh[1]))
            if index == probes[0][0] or not is_same:
                self._check_is_repeated(use, index, fresh[1])
            if not is_same:
                use.store.drop()
                usage.notices[f"{self._name} {self._token}"] = (
                    f"The cache is stale: the code no longer gives what it held for "
                    f"{self.name(index)}. So it has been emptied, and is filled anew. To be sure "
                    "that such a change is noticed, pass what has changed as depends_on=."
                )
                return False
        if errors and len(errors) == len(probes):
            raise NotRepeatable(
                f"A cache must check its samples, but computing {self.name(probes[0][0])} again "
                f"failed, as did {len(errors) - 1} others: {errors[0]!r:.300}. Mend that."
            ) from errors[0]
        return bool(probes)

    def _fill(self, use: _Use, index: int) -> tuple[Stamps, Foreign]:
        computed = self._compute(use, index)
        self._misses += 1
        is_due = self._misses <= _REPEATS or self._misses.bit_count() == 1
        if is_due and self.user_code() is not None:
            self._check_is_repeated(use, index, computed[1])
        if not use.store.put(index, record := records.dump(computed)):
            usage.refusals += 1
            usage.notices[str(self._name)] = use.store.shortage(len(record))
        return computed

    def _check_is_repeated(self, use: _Use, index: int, first: object) -> None:
        """Code that draws from a generator gets more tries, since its draws may rarely matter."""
        expected, generators = records.dump(first), Randomness.of(self.user_code())
        for _ in range(_TRIES):
            before, (_, again) = generators.save(), self._compute(use, index, is_repeat=True)
            if not _are_alike(expected, records.dump(again)):
                self._misses = 0
                use.store.drop()
                raise NotRepeatable(
                    "A cached source or function must give the same result each time, but gave two "
                    f"for {self.name(index)}, as if it drew random numbers. Pass the part that "
                    "varies to SharedQueueDataset as its transform."
                )
            if generators.save() == before:
                return

    def _compute(self, use: _Use, index: int, *, is_repeat: bool = False) -> tuple[Stamps, Foreign]:
        source, transform, counts = self.source, self._transform, (usage.reads, usage.hits)
        with use.recorder.recording(is_repeat=is_repeat) as stamps:
            # The fingerprint covers the files that a reader opens for many samples at once.
            dependencies.hear_all(not source.has_preload or source.user_code() is not None)
            sample = source.sample(index)
            dependencies.hear_all(True)
            if transform:
                use.recorder.note_names_in(sample)
                is_ours = source.traits.gives_copies
                sample = transform(sample) if is_ours else call_on_copy(transform, sample)
        usage.reads, usage.hits = counts  # A cache inside this one does not count.
        # As a transform would get it: an array in two fields becomes two, and views are cut loose.
        is_new = source.traits.gives_copies and not transform
        return stamps, sample if is_new else Copier(whole=True).copy(sample)


def _are_alike(one: memoryview, other: memoryview) -> bool:
    return bytes(one) == bytes(other) or are_alike(records.load(one), records.load(other))


def _valid(record: memoryview | None) -> tuple[Stamps, Foreign] | None:
    """Returns a record's stamps and sample, unless one of its files or classes has changed."""
    try:
        found = record and records.load(record)
    except Exception:
        return None
    return found if found and dependencies.are_current(found[0]) else None


def _folder(path: str | os.PathLike[str]) -> pathlib.Path:
    if not isinstance(path, str | os.PathLike) or "://" in os.fspath(path):
        given = without_secrets(repr(path))
        raise BadType(f"path must be a local folder, or None. Received: path={given:.80}.")
    folder = pathlib.Path(os.path.abspath(os.path.expanduser(path)))
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # These cost speed only.
            raise BadValue(
                f"path must be a folder that exists or can be made, but {folder} cannot "
                f"({error.strerror}). Pass another."
            ) from error
    return folder
