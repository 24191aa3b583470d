"""A text file as UTF-8, a block at a time."""

import codecs
import json
from collections.abc import Iterator

from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.sources.files.index import CHUNK_BYTES
from keras_sharedfeed.sources.files.unpacking import Content

ROW_LIMIT = 16 * 10**6
_NOT_TEXT = b"\xd0\xcf\x11\xe0", b"PAR1"


def as_utf8(content: Content, encoding: str | None, remedy: str) -> tuple[Iterator[bytes], bool]:
    """The blocks of a text, and whether producers can read them from the file itself.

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
