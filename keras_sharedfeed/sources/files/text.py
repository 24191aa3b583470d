"""A text file as UTF-8, a block at a time."""

import codecs
import functools
import re
from collections.abc import Iterator

from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.sources.files.index import CHUNK_BYTES
from keras_sharedfeed.sources.files.unpacking import Content

ROW_LIMIT = 16 * 10**6

# In the order of preference. Nearly any bytes fit cp1252, so that one is only a guess.
_ENCODINGS = ["utf_32", "utf_16", "utf_8", "cp1252", "utf_16_le", "utf_16_be"]
_ENCODINGS += ["utf_32_le", "utf_32_be"]
_WHOLE_CHARACTERS = re.compile(rb"(?s)(?:....)*..[^\xd8-\xdb][\x00-\x7f]")  # in each of them
_OTHER_ALPHABET = re.compile("[À-ÿ]{4}")  # Western text has few accents in a row
_NOT_TEXT = b"\xd0\xcf\x11\xe0", b"PAR1"


class Text:
    def __init__(self, content: Content, encoding: str | None, remedy: str) -> None:
        """`remedy` is for a file in some other encoding."""
        self._content, self._encoding, self._remedy = content, encoding, remedy
        self.notice: str | None = None  # for the user, if the encoding is a guess

    @property
    def in_place(self) -> bool:
        """Whether the blocks so far lie in the file as they are."""
        return self._content.in_place and self._encoding in (None, "utf-8")

    def blocks(self) -> Iterator[bytes]:
        name, is_given = self._content.name, self._encoding is not None
        read = functools.partial(self._content.stream.read, CHUNK_BYTES)
        block, line = read(), 1
        if block.startswith(_NOT_TEXT):
            raise BadValue(f"{name} is a workbook or Parquet, not text. Save it as text.")
        while not is_given and block.isascii() and (line > 1 or b"\0" not in block):
            if not block:
                return
            yield block  # it is the same in all of them, and tells nothing
            block, line = read(), line + block.count(b"\n")
        following = read()
        encoding = self._encoding = self._encoding or _encoding_of(block, following)
        decoder = codecs.getincrementaldecoder(encoding)()
        while block:
            try:
                text = decoder.decode(block, final=not following)
            except UnicodeError as error:
                good = getattr(error, "object", b"")[: getattr(error, "start", 0)]
                raise self._unreadable(line + good.count(b"\n"), encoding) from None
            if encoding == "cp1252" and not is_given:
                if run := _OTHER_ALPHABET.search(text):
                    raise self._unreadable(line + text.count("\n", 0, run.start()), "Western")
                if not self.notice and (word := re.search(r"\w{0,20}[^\0-~]+\w{0,20}", text)):
                    self.notice = (
                        f"{name} is not UTF-8, so it is read as Windows-1252 (cp1252), in which it "
                        f"holds {word[0]!r}. That is a guess. {self._remedy}."
                    )
            yield block if encoding == "utf-8" else text.encode()
            block, following, line = following, read(), line + text.count("\n")

    def _unreadable(self, line: int, encoding: str) -> BadValue:
        name = self._content.name
        return BadValue(f"Line {line} of {name} is not {encoding} text. {self._remedy}.")


def count_lines(data: bytes) -> int:
    return data.count(b"\n") or data.count(b"\r")


def _encoding_of(block: bytes, following: bytes) -> str:
    from charset_normalizer import from_bytes  # here, since producers import this module

    whole = _WHOLE_CHARACTERS.match(block + following[:4096]) if following else None
    sample = whole[0] if whole else block
    # Its own ranking and threshold are for prose: they turn down some tables in valid UTF-8.
    fitting = from_bytes(sample, cp_isolation=_ENCODINGS, threshold=100, preemptive_behaviour=False)
    ranked = (
        (not re.search("[\r\n]", str(match)), "\0" in str(match), _ENCODINGS.index(encoding))
        for match in fitting
        for encoding in match.could_be_from_charset
    )
    return codecs.lookup(_ENCODINGS[min(ranked, default=[2])[-1]]).name
