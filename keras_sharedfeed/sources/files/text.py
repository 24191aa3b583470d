"""A text file as UTF-8, a block at a time."""

import codecs
import json
from collections.abc import Iterator

from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.sources.files.index import CHUNK_BYTES
from keras_sharedfeed.sources.files.unpacking import Content

ROW_LIMIT = 16 * 10**6
_NOT_TEXT = b"\xd0\xcf\x11\xe0", b"PAR1"


class Text:
    def __init__(self, content: Content, encoding: str | None, remedy: str) -> None:
        """With no `encoding` it is UTF-8, UTF-16 or UTF-32. `remedy` is for any other file."""
        self._content, self._remedy = content, remedy
        self._first = content.stream.read(CHUNK_BYTES)
        self._encoding = encoding or json.detect_encoding(self._first).removesuffix("-sig")
        self.in_place = content.in_place and self._encoding == "utf-8"
        if self._first.startswith(_NOT_TEXT):
            raise BadValue(f"{content.name} is a workbook or Parquet, not text. Save it as text.")

    def blocks(self) -> Iterator[bytes]:
        decoder, block, line = codecs.getincrementaldecoder(self._encoding)(), self._first, 1
        while block:
            following = self._content.stream.read(CHUNK_BYTES)
            try:
                text = decoder.decode(block, final=not following)
            except UnicodeError as error:
                good = getattr(error, "object", b"")[: getattr(error, "start", 0)]
                raise self._unreadable(line + count_lines(good)) from None
            if line == 1 and "\0" in text.partition("\n")[0]:  # No header has that.
                raise self._unreadable(line)
            yield (data := block if self._encoding == "utf-8" else text.encode())
            block, line = following, line + count_lines(data)

    def _unreadable(self, line: int) -> BadValue:
        name = self._content.name
        return BadValue(f"Line {line} of {name} is not {self._encoding} text. {self._remedy}.")


def count_lines(data: bytes) -> int:
    return data.count(b"\n") or data.count(b"\r")
