"""Finds the image files in folders, globs and lists, in Keras's order, and each one's class."""

import functools
import itertools
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from keras_sharedfeed.errors import BadType, BadValue
from keras_sharedfeed.io.storage.paths import MAGIC, Path, Stores, as_text, is_url, no_match
from keras_sharedfeed.io.storage.redaction import without_secrets
from keras_sharedfeed.io.storage.store import File, any_remote, in_parallel, is_visible

_IMAGES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".jp2", ".avif"),
)
_OTHER_IMAGES = ".heic", ".heif", ".jxl", ".dcm"
_TRIED = 8  # If none of a list's first files is there, its paths are wrong.


class ClassFiles(NamedTuple):
    """Consecutive files of one class. A class's folder may have none."""

    folder: str
    files: list[str]

    @property
    def class_name(self) -> str:
        return os.path.basename(self.folder)


class Finder(NamedTuple):
    """Finds the image files that paths, globs and folders stand for."""

    stores: Stores
    by_class: bool = False
    only: Sequence[str] | None = None  # A folder's other classes are not looked into.
    is_labelled: bool = False  # The user has a label for each file, so a list keeps them all.

    def groups(self, paths: Path | Iterable[Path]) -> list[ClassFiles]:
        is_one = isinstance(paths, str | os.PathLike)
        given = _as_texts(paths)
        groups = [*self._expand(given[0], is_alone=True)] if is_one else self._of_list(given)
        if not any(group.files for group in groups):
            names = [self.stores.locate(one).name for one in given[:9]]
            raise BadValue(
                f"paths must lead to an image file, but there is none in {names!r:.200}. Check "
                "the path."
            )
        holders = {group.folder for group in groups if group.files}
        if (
            self.by_class
            and not self.only
            and len(holders) > 1 == len({group.class_name for group in groups})
        ):
            raise _unclear_classes(holders)
        return groups

    def bare_name(self, path: str) -> str:
        return self.stores.locate(path).bare_name if "://" in path else path

    def _of_list(self, paths: list[str]) -> list[ClassFiles]:
        """A long list is taken at its word, without a look at more than its first files."""
        if len({*map(is_url, paths)}) > 1:
            raise BadValue(
                f"paths must be all URLs or all local, but has both {min(paths, key=is_url)!r} and "
                "URLs. Read them apart, and join them with sf.interleave."
            )
        if not self.is_labelled:
            paths = [path for path in paths if not _is_hidden(self.bare_name(path))]
        unsure = [path for path in paths if not self._is_plain(path)]
        places = {path: self.stores.locate(path) for path in paths[:_TRIED] + unsure}
        found_kinds = in_parallel(
            lambda at: at.store.kind(at.path), places.values(), any_remote(places.values())
        )
        kinds = dict(zip(places, found_kinds, strict=True))
        expanded = {path for path in unsure if self._must_expand(path, kinds[path])}
        if paths and not (expanded or any(kinds.values())):
            raise no_match(places[paths[0]])
        groups, found = list[ClassFiles](), list[str]()
        for must_expand, some in itertools.groupby(paths, expanded.__contains__):
            if must_expand:
                groups += (more := [r for path in some for r in self._expand(path, is_alone=False)])
                found += (file for group in more for file in group.files)
            else:
                groups += self._by_folder(some)
        counts = Counter(file for group in groups for file in group.files) if found else {}
        if twice := next((file for file in found if counts[file] > 1), None):
            raise BadValue(
                f"Each image comes once a pass, but paths leads to {self.stores.locate(twice)} "
                "twice. Pass either folders or their files."
            )
        return groups

    def _is_plain(self, path: str) -> bool:
        return (bare := self.bare_name(path))[-5:].lower().endswith(_IMAGES) and not MAGIC.search(
            bare
        )

    def _must_expand(self, path: str, kind: str | None) -> bool:
        """A URL that leads nowhere is a file that is gone, which the dataset may skip."""
        is_gone = (is_url(path) or self.is_labelled) and not MAGIC.search(self.bare_name(path))
        return kind == "folder" or not (kind or is_gone)

    def _expand(self, given: str, *, is_alone: bool) -> Iterator[ClassFiles]:
        store, path, _ = place = self.stores.locate(given)
        if (kind := store.kind(path)) == "folder":
            yield from self._of_folder(File(store, store.absolute(path)), is_alone=is_alone)
        elif kind == "file":
            yield from self._by_folder([given])
        elif not any(matches := store.glob(path)):
            raise no_match(place)
        elif files := [file for file in matches.files if _is_image(store.bare_name(file))]:
            groups = [*self._by_folder(map(store.url, files))]
            holders = {group.folder for group in groups}
            if self.by_class and "**" in path and len({*map(os.path.dirname, holders)}) > 1:
                raise _unclear_classes(holders)
            yield from groups
        else:
            for folder in matches.folders:
                yield from self._of_folder(File(store, store.absolute(folder)), is_alone=False)

    def _of_folder(self, top: File, *, is_alone: bool) -> Iterable[ClassFiles]:
        """Among several, a folder with images and no folders is itself a class."""
        store, path, _ = top
        files, folders = store.walk(path, depth=1) if self.by_class else ([], [])
        loose = next((file for file in files if _is_image(store.bare_name(file))), None)
        if loose and not folders and is_alone:
            raise BadValue(
                f'labels="inferred" needs a folder for each class, but {top} holds only files. '
                "Pass the folder above it, labels=None, or a label for each file."
            )
        if not folders:
            return [_below(top)]
        by_name = {store.last_name(inner): inner for inner in folders}
        names = sorted(by_name) if self.only is None else [*filter(by_name.get, self.only)]
        if loose and self.only is None:
            raise BadValue(
                f"An image must lie in a class's folder, but {store.name(loose)} does not. Move "
                f"it, or pass class_names={names!r:.200} to leave it out, or labels=None."
            )
        others = sorted(by_name.keys() - names)
        if others and (missing := [name for name in self.only or () if name not in by_name]):
            raise BadValue(
                f"class_names must name folders of images, but {top} has none called "
                f"{missing[0]!r}, and has {others[0]!r}, which is not named. Mend the name, or "
                "create an empty folder for it."
            )
        return in_parallel(_below, [File(store, by_name[name]) for name in names], store.is_remote)

    def _by_folder(self, files: Iterable[str]) -> Iterator[ClassFiles]:
        absolute = functools.cache(lambda folder: os.path.abspath(os.path.expanduser(folder)))
        for folder, some in itertools.groupby(files, lambda f: os.path.dirname(self.bare_name(f))):
            if is_url(folder):
                yield ClassFiles(folder, [*some])
            else:
                prefix = os.path.join(whole := absolute(folder), "")
                yield ClassFiles(whole, [prefix + os.path.basename(file) for file in some])


def _below(folder: File) -> ClassFiles:
    """Returns a folder's images at any depth, a folder at a time."""
    store = folder.store
    files, folders = store.walk(folder.path)
    paths = dict(zip(map(store.bare_name, files), files, strict=True))
    names = sorted(filter(_is_image, paths))
    if folders:
        names.sort(key=os.path.dirname)
    return ClassFiles(folder.bare_name, [store.url(paths[name]) for name in names])


def _unclear_classes(folders: set[str]) -> BadValue:
    return BadValue(
        f"A file's class is the folder that holds it, but {min(folders)} and {max(folders)} may "
        "belong to the classes of folders above them. Pass the folder that holds the classes' "
        "folders, or a glob with a * for each level, or labels=."
    )


def _as_texts(paths: Path | Iterable[Path]) -> list[str]:
    listed = list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]
    if odd := [path for path in listed if not isinstance(path, (str, os.PathLike))]:
        raise BadType(
            "paths must be a folder, a glob or a list of paths. Received: "
            f"{without_secrets(repr(odd[0])):.80}."
        )
    texts = [str(os.fspath(path)) for path in listed]
    if ":" in "".join(texts):  # It is a URL, a Windows drive, or a URL that a Path has spoilt.
        texts = [*map(as_text, listed)]
    return sorted(texts) if isinstance(paths, set | frozenset) else texts  # A set's order varies.


def _is_hidden(path: str) -> bool:
    return not is_visible(name := os.path.basename(path)) and bool(re.search(r"\w", name))


def _is_image(name: str) -> bool:
    """Tells whether a file that was found is an image, and raises if it is one we cannot read."""
    if (suffix := name[-5:].lower()).endswith(_OTHER_IMAGES):
        raise BadValue(
            f"{name} is an image in a format that cannot be read. Convert it to JPEG or PNG, or "
            "pass a glob or a list that leaves it out."
        )
    return suffix.endswith(_IMAGES)
