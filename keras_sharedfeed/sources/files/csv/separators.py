"""Replaces a separator of several characters by one of one, which is all that Arrow takes."""

import itertools
import re
from collections.abc import Callable, Iterator

from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.sources.files.text import ROW_LIMIT

UNIT = "\x1f"  # This is ASCII's unit separator.
SPACES = r"\s+"


def replacer(sep: str, quote: str, sample: str) -> Callable[[str], str]:
    """For one line. `sep` is a regular expression, unless the `sample` holds it as it is."""
    q = re.escape(quote)
    quoted = f"{q}(?:[^{q}]|{q}{q})*{q}" if quote else ""
    try:
        plain = re.compile(re.escape(sep) if sep in sample else sep)
        careful = re.compile(f"(?:^|(?P<sep>{plain.pattern}))(?P<cell>{quoted})|{plain.pattern}")
    except re.error as error:
        raise BadValue(
            f"sep must be text that the file holds, or a regular expression ({error}). Received: "
            f"sep={sep!r}."
        ) from None

    def replaced(match: re.Match[str]) -> str:
        return UNIT * bool(match["sep"] or not match["cell"]) + (match["cell"] or "")

    def replace(line: str) -> str:
        text = line.strip() if sep == SPACES else line.rstrip("\r\n")
        has_quote = quote and quote in text
        return (careful.sub(replaced, text) if has_quote else plain.sub(UNIT, text)) + "\n"

    return replace


def replaced_in(blocks: Iterator[bytes], replace: Callable[[str], str]) -> Iterator[bytes]:
    rest = b""
    for block in itertools.chain(filter(None, blocks), [b""]):
        lines = (rest + block).splitlines(keepends=True)
        # The last line may go on in the next block. One beyond the limit is refused later.
        rest = lines.pop() if block and len(lines[-1]) <= ROW_LIMIT else b""
        text = "".join(replace(line.decode(errors="replace")) for line in lines)
        yield (text[:-1] if block and not rest else text).encode()
