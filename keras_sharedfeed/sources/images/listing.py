"""Finds the image files in folders, globs and lists, in Keras's order, and each one's class."""

import glob
import itertools
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from keras_sharedfeed.errors import BadType, BadValue, warn
from keras_sharedfeed.sources.storage.paths import LOCAL, Path, as_text, no_match
from keras_sharedfeed.sources.storage.redaction import without_secrets
from keras_sharedfeed.sources.storage.store import File

_IMAGES = ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp"
_OTHER_IMAGES = ".tif", ".tiff", ".heic", ".heif", ".avif", ".jp2", ".jxl", ".ppm", ".pgm", ".dcm"
HIDDEN_FILE = re.compile(r"(?:^|[/\\])\.[^/\\]*\.\w+$|(?:^|[/\\])\.DS_Store$")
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

    def runs(self, paths: str | list[str]) -> list[Run]:
        if isinstance(paths, str):
            runs = [*self._expand(paths, is_alone=True)]
        else:
            runs = self._of_list(paths)
        for reason, (first, *more) in self._passed_over.items():
            name = self._name(first)
            what = f"{name} and {len(more):,} more are" if more else f"{name} is"
            warn(f"{what} passed over: {reason}.")
        if not any(run.files for run in runs):
            names = self._name(paths) if isinstance(paths, str) else [*map(self._name, paths[:9])]
            raise BadValue(
                "paths must lead to a JPEG, PNG, BMP, GIF or WebP file, but there is none in "
                f"{names!r:.200}{self._where()}"
            )
        return runs

    def _of_list(self, paths: list[str]) -> list[Run]:
        """A long list is taken at its word, without a look at any file but the first."""
        if paths and self._is_file(paths[0]) and self._kind(paths[0]) != "file":
            raise self._no_match(paths[0])
        hidden = [] if self._is_labelled else self._hidden(paths)
        if hidden:
            self._passed_over[_HIDDEN] = hidden
            paths = [*itertools.filterfalse(set(hidden).__contains__, paths)]
        runs: list[Run] = []
        found: list[str] = []  # in folders and by globs
        for are_files, some in itertools.groupby(paths, self._is_file):
            if are_files:
                runs += self._by_folder(some)
            else:
                runs += (more := [r for path in some for r in self._expand(path, is_alone=False)])
                found += (file for run in more for file in run.files)
        counts = Counter(file for run in runs for file in run.files) if found else {}
        if twice := next((file for file in found if counts[file] > 1), None):
            raise BadValue(
                f"Each image comes once a pass, but paths leads to {self._name(twice)} twice. "
                "Pass either folders or their files."
            )
        return runs

    def _expand(self, path: str, *, is_alone: bool) -> Iterator[Run]:
        path = os.path.expanduser(path)
        if (kind := self._kind(path)) == "folder":
            yield from self._of_folder(self._absolute(path), is_alone=is_alone)
        elif kind == "file":
            yield from self._by_folder([path])
        elif not (matches := self._glob(path)):
            raise self._no_match(path)
        elif files := [match for match in matches if self._is_image(match)]:
            if self._by_class and len({*map(self._depth, files)}) > 1:
                warn(
                    f"{self._name(path)!r} matches files at several depths, and each gets the "
                    "class of the folder that holds it. For the classes of the top folders, pass "
                    "their parent."
                )
            yield from self._by_folder(files)
        else:
            for folder in (match for match in matches if self._kind(match) == "folder"):
                yield from self._of_folder(self._absolute(folder), is_alone=False)

    def _of_folder(self, folder: str, *, is_alone: bool) -> Iterator[Run]:
        """Among several, a folder with images and no folders is itself a class."""
        files, folders = self._scan(folder) if self._by_class else ([], [])
        if files and not folders and is_alone:
            raise BadValue(
                f'labels="inferred" needs a folder for each class, but {self._name(folder)} holds '
                "only files. Pass the folder above it, labels=None, or a label for each file."
            )
        if not folders:
            yield Run(os.path.basename(self._bare(folder)), files or self._below(folder))
            return
        if files:
            self._passed_over.setdefault(_NO_CLASS, []).extend(files)
        by_name = {os.path.basename(self._bare(inner)): inner for inner in folders}
        names = sorted(by_name) if self._only is None else filter(by_name.get, self._only)
        yield from (Run(name, self._below(by_name[name])) for name in names)

    def _below(self, top: str) -> list[str]:
        found, folders = {}, [top]
        for folder in folders:
            found[folder], below = self._scan(folder)
            for inner in below:
                is_link = self._is_link(inner)
                (self._passed_over.setdefault(_LINK, []) if is_link else folders).append(inner)
        return [file for folder in sorted(found, key=self._bare) for file in found[folder]]

    def _is_image(self, path: str) -> bool:
        if is_named_as_image(bare := self._bare(path)):
            return True
        if bare.lower().endswith(_OTHER_IMAGES):
            self._passed_over.setdefault(_OTHER_FORMAT, []).append(path)
        return False

    # The rest is this machine's own, and is done in another way for URLs.

    def _name(self, path: str) -> str:
        """As messages give it."""
        return path

    def _bare(self, path: str) -> str:
        """What it is sorted by. It ends with its own name."""
        return path

    def _depth(self, path: str) -> int:
        return path.count(os.sep)

    def _where(self) -> str:
        return f" (from {os.getcwd()}). Check the path."

    def _no_match(self, path: str) -> BadValue:
        return no_match(File(LOCAL, path))

    def _absolute(self, path: str) -> str:
        return os.path.abspath(path)

    def _kind(self, path: str) -> Literal["file", "folder"] | None:
        return LOCAL.kind(path)

    def _hidden(self, paths: list[str]) -> list[str]:
        return [*filter(HIDDEN_FILE.search, paths)]

    def _is_file(self, path: str) -> bool:
        is_plain = is_named_as_image(path) and not (glob.has_magic(path) or path.startswith("~"))
        return is_plain or os.path.isfile(path)

    def _is_link(self, folder: str) -> bool:
        return os.path.islink(folder)

    def _glob(self, pattern: str) -> list[str]:
        return sorted(glob.glob(pattern, recursive=True))

    def _scan(self, folder: str) -> tuple[list[str], list[str]]:
        """Its images, in order, and its folders."""
        files, folders = [], []
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    if entry.name.startswith("."):
                        continue
                    if entry.is_dir():
                        folders.append(entry.path)
                    elif is_named_as_image(entry.name) or self._is_image(entry.path):
                        files.append(entry.path)
        except OSError as error:
            raise BadValue(f"{folder} cannot be listed ({error.strerror}). Check it.") from error
        return sorted(files), folders

    def _by_folder(self, files: Iterable[str]) -> Iterator[Run]:
        known: dict[str, tuple[str, str]] = {}  # each folder's name, and its absolute path
        for folder, parts in itertools.groupby(map(os.path.split, files), lambda part: part[0]):
            if folder not in known:
                whole = os.path.abspath(folder)
                known[folder] = os.path.basename(whole), os.path.join(whole, "")
            class_name, prefix = known[folder]
            yield Run(class_name, [prefix + name for _, name in parts])


def as_texts(paths: Path | Iterable[Path]) -> str | list[str]:
    if isinstance(paths, str | os.PathLike):
        return as_text(paths)
    listed = list(paths) if isinstance(paths, Iterable) else [paths]
    if odd := [path for path in listed if not isinstance(path, (str, os.PathLike))]:
        raise BadType(
            "paths must be a folder, a glob or a list of paths. Received: "
            f"{without_secrets(repr(odd[0])):.80}."
        )
    texts = [os.fspath(path) for path in listed]
    if ":" in "".join(texts):  # a URL, a Windows drive, or a URL that a Path has spoilt
        texts = [*map(as_text, listed)]
    return sorted(texts) if isinstance(paths, set | frozenset) else texts  # a set's order varies


def is_named_as_image(path: str) -> bool:
    return path[-5:].lower().endswith(_IMAGES)
