"""Finds the image files in folders, globs and lists, in Keras's order, and each one's class."""

import glob
import itertools
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from keras_sharedfeed.errors import BadType, BadValue, warn

Path: TypeAlias = str | os.PathLike[str]

_IMAGES = ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp"
_OTHER_IMAGES = ".tif", ".tiff", ".heic", ".heif", ".avif", ".jp2", ".jxl", ".ppm", ".pgm", ".dcm"
_HIDDEN_FILE = re.compile(r"(?:^|[/\\])\.[^/\\]*\.\w+$|(?:^|[/\\])\.DS_Store$")
# Why something that looks like data is passed over, and what to do about it.
_OTHER_FORMAT = "only JPEG, PNG, BMP, GIF and WebP are read. Convert the others"
_NO_CLASS = "an image must lie in a class's folder. Move it, or pass labels=None"
_HIDDEN = "a name that starts with a dot is hidden. Leave it out of the list"
_LINK = "as in Keras, links to folders inside a class are not followed. Pass a list of the files"


class Run(NamedTuple):
    """Consecutive files of one class. A class's folder may have none."""

    class_name: str
    files: list[str]


class Listing:
    def __init__(self, *, by_class: bool, only: Sequence[str] | None, is_labelled: bool) -> None:
        """With `only`, a folder's other classes are not looked into.

        If each file `is_labelled` by the user, a list keeps even its hidden files.
        """
        self._by_class, self._only, self._is_labelled = by_class, only, is_labelled
        self._passed_over: dict[str, list[str]] = {}  # by the reason

    def runs(self, paths: Path | Iterable[Path]) -> list[Run]:
        if isinstance(paths, str | os.PathLike):
            runs = [*self._expand(os.fspath(paths), is_alone=True)]
        else:
            runs = self._of_list(_as_list(paths))
        for reason, (first, *more) in self._passed_over.items():
            what = f"{first} and {len(more):,} more are" if more else f"{first} is"
            warn(f"{what} passed over: {reason}.")
        if not any(run.files for run in runs):
            raise BadValue(
                "paths must lead to a JPEG, PNG, BMP, GIF or WebP file, but there is none in "
                f"{paths!r:.200} (from {os.getcwd()}). Check the path."
            )
        return runs

    def _of_list(self, paths: list[str]) -> list[Run]:
        """A long list is taken at its word, without a look at each file."""
        hidden = [] if self._is_labelled else [*filter(_HIDDEN_FILE.search, paths)]
        if hidden:
            self._passed_over[_HIDDEN] = hidden
            paths = [*itertools.filterfalse(_HIDDEN_FILE.search, paths)]
        runs: list[Run] = []
        found: list[str] = []  # in folders and by globs
        for are_files, some in itertools.groupby(paths, _is_file):
            if are_files:
                runs += _by_folder(some)
            else:
                runs += (more := [r for path in some for r in self._expand(path, is_alone=False)])
                found += (file for run in more for file in run.files)
        counts = Counter(file for run in runs for file in run.files) if found else {}
        if twice := next((file for file in found if counts[file] > 1), None):
            raise BadValue(
                f"Each image comes once a pass, but paths leads to {twice} twice. Pass either "
                "folders or their files."
            )
        return runs

    def _expand(self, path: str, *, is_alone: bool) -> Iterator[Run]:
        path = os.path.expanduser(path)
        if os.path.isdir(path):
            yield from self._of_folder(os.path.abspath(path), is_alone=is_alone)
        elif os.path.isfile(path):
            yield from _by_folder([path])
        elif not (matches := sorted(glob.glob(path, recursive=True))):
            raise BadValue(f"No local file matches {path!r} (from {os.getcwd()}). Check the path.")
        elif files := [match for match in matches if self._is_image(match)]:
            if self._by_class and len({file.count(os.sep) for file in files}) > 1:
                warn(
                    f"{path!r} matches files at several depths, and each gets the class of the "
                    "folder that holds it. For the classes of the top folders, pass their parent."
                )
            yield from _by_folder(files)
        else:
            for folder in filter(os.path.isdir, matches):
                yield from self._of_folder(os.path.abspath(folder), is_alone=False)

    def _of_folder(self, folder: str, *, is_alone: bool) -> Iterator[Run]:
        """Among several, a folder with images and no folders is itself a class."""
        files, folders = self._scan(folder) if self._by_class else ([], [])
        if files and not folders and is_alone:
            raise BadValue(
                f'labels="inferred" needs a folder for each class, but {folder} holds only files. '
                "Pass the folder above it, labels=None, or a label for each file."
            )
        if not folders:
            yield Run(os.path.basename(folder), files or self._below(folder))
            return
        if files:
            self._passed_over.setdefault(_NO_CLASS, []).extend(files)
        by_name = {entry.name: entry.path for entry in folders}
        names = sorted(by_name) if self._only is None else filter(by_name.get, self._only)
        yield from (Run(name, self._below(by_name[name])) for name in names)

    def _below(self, top: str) -> list[str]:
        found, folders = {}, [top]
        for folder in folders:
            found[folder], inner = self._scan(folder)
            for entry in inner:
                is_link = entry.is_symlink()
                (self._passed_over.setdefault(_LINK, []) if is_link else folders).append(entry.path)
        return [file for folder in sorted(found) for file in found[folder]]

    def _scan(self, folder: str) -> tuple[list[str], list[os.DirEntry[str]]]:
        """Its images, in order, and its folders."""
        files, folders = [], []
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    if entry.name.startswith("."):
                        continue
                    if entry.is_dir():
                        folders.append(entry)
                    elif self._is_image(entry.path):
                        files.append(entry.path)
        except OSError as error:
            raise BadValue(f"{folder} cannot be listed ({error.strerror}). Check it.") from error
        return sorted(files), folders

    def _is_image(self, path: str) -> bool:
        if _is_named_as_image(path):
            return True
        if path.lower().endswith(_OTHER_IMAGES):
            self._passed_over.setdefault(_OTHER_FORMAT, []).append(path)
        return False


def _as_list(paths: Iterable[Path]) -> list[str]:
    listed = list(paths) if isinstance(paths, Iterable) else [paths]
    for path in listed:
        if not isinstance(path, str | os.PathLike):
            raise BadType(
                f"paths must be a folder, a glob or a list of paths. Received: {path!r:.80}."
            )
    texts = [os.fspath(path) for path in listed]
    if isinstance(paths, set | frozenset):  # whose order differs from run to run
        texts.sort()
    if texts and _is_file(texts[0]) and not os.path.isfile(texts[0]):
        raise BadValue(f"No local file matches {texts[0]!r} (from {os.getcwd()}). Check the path.")
    return texts


def _is_named_as_image(path: str) -> bool:
    return path[-5:].lower().endswith(_IMAGES)


def _is_file(path: str) -> bool:
    is_plain = _is_named_as_image(path) and not (glob.has_magic(path) or path.startswith("~"))
    return is_plain or os.path.isfile(path)


def _by_folder(files: Iterable[str]) -> Iterator[Run]:
    known: dict[str, tuple[str, str]] = {}  # each folder's name, and its absolute path
    for folder, parts in itertools.groupby(map(os.path.split, files), lambda part: part[0]):
        if folder not in known:
            whole = os.path.abspath(folder)
            known[folder] = os.path.basename(whole), os.path.join(whole, "")
        class_name, prefix = known[folder]
        yield Run(class_name, [prefix + name for _, name in parts])
