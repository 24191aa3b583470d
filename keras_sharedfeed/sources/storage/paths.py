"""From a path, a glob, a folder or a list of them to files."""

import contextlib
import glob
import gzip
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from typing import IO, TypeAlias

from keras_sharedfeed.errors import BadType, BadValue

Paths: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_NUMBERED = re.compile(r"-(\d+)-of-(\d+)")


def find_files(paths: Paths) -> list[str]:
    given = [paths] if isinstance(paths, str | os.PathLike) else paths
    if not isinstance(given, Sequence) or not all(isinstance(p, str | os.PathLike) for p in given):
        raise BadType(f"paths must be a path, a glob or a list of them. Received: {paths!r:.80}.")
    files = [os.path.abspath(file) for path in given for file in _expand(os.path.expanduser(path))]
    if not files:
        raise BadValue("paths must name at least one file, but the list is empty.")
    if len(set(files)) < len(files):
        twice = next(file for file in files if files.count(file) > 1)
        raise BadValue(f"Each row comes once a pass, but paths names {twice} twice. Drop one.")
    return files


def _expand(path: str) -> list[str]:
    if os.path.isfile(path):
        return [path]
    is_folder = os.path.isdir(path)
    matches = glob.glob(
        os.path.join(glob.escape(path), "[!_]*") if is_folder else path, recursive=True
    )
    files = sorted(filter(os.path.isfile, matches))
    if not files:
        raise BadValue(f"No local file matches {path!r} (from {os.getcwd()}). Check the path.")
    numbers = [match for file in files if (match := _NUMBERED.search(os.path.basename(file)))]
    if is_folder and numbers and len(numbers) < int(numbers[0][2]):
        raise BadValue(
            f"{path} holds {len(numbers)} of {int(numbers[0][2])} shards. Write them again, or "
            "pass a glob to read just these."
        )
    return files


@contextlib.contextmanager
def opened(path: str, *, unzip: bool) -> Iterator[IO[bytes]]:
    try:
        with gzip.open(path) if unzip else open(path, "rb") as file:
            yield file  # type: ignore[misc]
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise BadValue(f"{path} is a damaged gzip file ({error}). Fetch it again.") from error
    except PermissionError as error:
        raise BadValue(f"{path} cannot be read ({error.strerror}). Check its mode.") from error


def head(path: str, size: int) -> bytes:
    with opened(path, unzip=False) as file:
        return file.read(size)


def is_gzip(path: str) -> bool:
    return head(path, 3) == b"\x1f\x8b\x08"
