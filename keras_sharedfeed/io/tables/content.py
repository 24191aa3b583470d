"""A file's content as a stream, whatever it is compressed with, and a text's as UTF-8."""

import bz2
import codecs
import contextlib
import gzip
import io
import json
import lzma
import os
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from errno import EINVAL
from typing import IO, NamedTuple, cast

import pyarrow as pa

from keras_sharedfeed.errors import BadValue, FeedError
from keras_sharedfeed.io.storage.store import File
from keras_sharedfeed.system.files import Stamp

CHUNK_BYTES = 1 << 19
_REQUEST_BYTES = 1 << 23
_DAMAGE = EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowInvalid

ROW_LIMIT = 16 * 10**6
_NOT_TEXT = b"\xd0\xcf\x11\xe0", b"PAR1"


class Content(NamedTuple):
    """An open file, unpacked if it was compressed."""

    name: str
    stream: IO[bytes]
    stored: IO[bytes]  # This is the file before it is unpacked.
    in_place: bool  # Producers can read parts of `stream` from the file itself.


def _only_member(file: IO[bytes]) -> IO[bytes]:
    archive = zipfile.ZipFile(file)
    names = [n for n in archive.namelist() if not (n.endswith("/") or n.startswith("__MACOSX/"))]
    if len(names) != 1:
        raise zipfile.BadZipFile(f"it must hold one file, and not a workbook or {names!r:.200}")
    return archive.open(names[0])


_CODECS: dict[str, tuple[tuple[bytes, ...], Callable[[IO[bytes]], object]]] = {
    "gzip": ((b"\x1f\x8b\x08",), gzip.open),
    "zlib": ((b"x\x01", b"x^", b"x\x9c", b"x\xda"), lambda file: pa.input_stream(file, "gzip")),
    "bzip2": (tuple(b"BZh%d1AY&SY" % level for level in range(1, 10)), bz2.open),
    "xz": ((b"\xfd7zXZ",), lzma.open),
    "zstd": ((b"(\xb5/\xfd",), lambda file: pa.input_stream(file, "zstd")),
    "zip": ((b"PK\x03\x04",), _only_member),
}


@contextlib.contextmanager
def opened(
    file: File,
    stamp: Stamp,
    is_plain: Callable[[bytes], bool],
    *,
    read_ahead: bool,
    downloaded: Callable[[int], None] = lambda _: None,
) -> Iterator[Content]:
    """Opens a file.

    `is_plain` knows the format by its first bytes, which may look like a codec's.
    """
    with contextlib.ExitStack() as stack:
        if has_ranges := file.store.has_ranges(file.path, stamp):
            stored = stack.enter_context(file.store.open(file.path, stamp.size))
        else:
            copy = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "download")
            file.store.download(file.path, copy, downloaded)
            stored = stack.enter_context(open(copy, "rb"))
        if read_ahead and isinstance(stored, io.RawIOBase):
            stored = io.BufferedReader(stored, _REQUEST_BYTES)
        start = stored.read(16)
        stored.seek(0)
        codec = next((name for name, (marks, _) in _CODECS.items() if start.startswith(marks)), "")
        if not codec or is_plain(start):
            yield Content(file.name, stored, stored, has_ranges)
            return
        if isinstance(stored, io.RawIOBase):
            stored = io.BufferedReader(stored, _REQUEST_BYTES)
        try:
            yield Content(file.name, cast(IO[bytes], _CODECS[codec][1](stored)), stored, False)
        except _DAMAGE as error:
            # A zip file that has lost bytes makes its reader seek to a place before the start.
            if isinstance(error, FeedError) or getattr(error, "errno", 0) not in (0, None, EINVAL):
                raise
            what = "an unusable" if codec == "zip" else "a damaged"
            remedy = "Unpack it, or save a workbook as CSV" if codec == "zip" else "Fetch it again"
            raise BadValue(f"{file} is {what} {codec} file ({error}). {remedy}.") from error


def as_utf8(content: Content, encoding: str | None, remedy: str) -> tuple[Iterator[bytes], bool]:
    """Returns the blocks of a text, and whether producers can read them from the file itself.

    With no `encoding` it is UTF-8, UTF-16 or UTF-32. `remedy` is for any other file.
    """
    first = content.stream.read(CHUNK_BYTES)
    codec = encoding or json.detect_encoding(first).removesuffix("-sig")
    if first.startswith(_NOT_TEXT):
        raise BadValue(f"{content.name} is a workbook or Parquet, not text. Save it as text.")

    def blocks(block: bytes) -> Iterator[bytes]:
        decoder, line = codecs.getincrementaldecoder(codec)(), 1
        while block:
            following = content.stream.read(CHUNK_BYTES)
            try:
                text = decoder.decode(block, final=not following)
                if line == 1 and "\0" in text.partition("\n")[0]:
                    raise UnicodeError("No header has a NUL character.")
            except UnicodeError as error:
                line += count_lines(getattr(error, "object", b"")[: getattr(error, "start", 0)])
                raise BadValue(
                    f"Line {line} of {content.name} is not {codec} text. {remedy}."
                ) from None
            yield (data := block if codec == "utf-8" else text.encode())
            block, line = following, line + count_lines(data)

    return blocks(first), content.in_place and codec == "utf-8"


def count_lines(data: bytes) -> int:
    return data.count(b"\n") or data.count(b"\r")
