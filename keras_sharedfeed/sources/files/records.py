"""The TFRecord container: a length, its checksum, the data, and its checksum, over and over."""

import re
import struct
from collections.abc import Iterator
from typing import IO

import google_crc32c
import numpy as np

from keras_sharedfeed.batches.batch import Array
from keras_sharedfeed.errors import BadValue, megabytes
from keras_sharedfeed.sources.files.index import CHUNK_BYTES

RECORD_LIMIT = 256 * 10**6
HEAD, TAIL = 12, 4
_MASK = 0xA282EAD8
_HEAD, _TAIL = struct.Struct("<QI"), struct.Struct("<I")
_LENGTH_END = re.compile(rb"\0\0\0\0(?!\0\0\0\0)")  # Its checksum follows, and is not zero.


def checksum(data: bytes) -> int:
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + _MASK) & 0xFFFFFFFF


def frame(data: bytes) -> bytes:
    size = len(data).to_bytes(8, "little")
    return b"".join([size, _TAIL.pack(checksum(size)), data, _TAIL.pack(checksum(data))])


def is_head(data: bytes, at: int = 0) -> bool:
    return len(data) >= at + HEAD and _HEAD.unpack_from(data, at)[1] == checksum(data[at : at + 8])


def segments(path: str, file: IO[bytes]) -> Iterator[tuple[int, bytes, list[int]]]:
    """Yields the offset and the bytes of some whole records, and the length of each one's data.

    A stretch in which no record can be found has only its offset.
    """
    data, offset, wanted = b"", 0, 0
    heads: dict[bytes, int] = {}  # the length of each that has passed; many records share theirs
    while (more := file.read(max(CHUNK_BYTES, wanted - len(data)))) or data:
        data += more
        lengths: list[int] = []
        at, lost = 0, False
        while (length := heads.get(head := data[at : at + HEAD])) is not None or len(head) == HEAD:
            if length is None:
                if lost := not is_head(head):
                    break
                heads = heads if len(heads) < 4096 else {}
                length = heads[head] = _length(path, offset + at, head)
            if at + (wanted := HEAD + length + TAIL) > len(data):
                break
            lengths.append(length)
            at += wanted
        if lengths:
            yield offset, data[:at], lengths
            data, offset = data[at:], offset + at
        if data and (lost or not more):
            yield offset, b"", []
            skipped, data = _next_head(file, data)
            offset, wanted = offset + skipped, 0


def failing(data: bytes, start: Array, end: Array) -> Array:
    """Which of these records' data fail their checksums."""
    parts = map(data.__getitem__, map(slice, start.tolist(), end.tolist()))
    crc = np.fromiter(map(google_crc32c.value, parts), np.uint32, len(start))
    stored = np.ndarray(len(data) - TAIL + 1, "<u4", data, strides=[1])[end]
    return np.flatnonzero((crc >> 15 | crc << 17) + np.uint32(_MASK) != stored)


def _length(path: str, offset: int, head: bytes) -> int:
    if (length := int.from_bytes(head[:8], "little")) > RECORD_LIMIT:
        raise BadValue(
            f"A record may take {megabytes(RECORD_LIMIT)}, but the one at offset {offset} of "
            f"{path} takes {megabytes(length)}. Write smaller ones."
        )
    return length


def _next_head(file: IO[bytes], data: bytes) -> tuple[int, bytes]:
    """How far on the next record starts, and the bytes from there. A length ends in four zeros."""
    skipped, at = 0, 5
    while True:
        while (end := _LENGTH_END.search(data, at)) and (at := end.start()) + 8 <= len(data):
            if at >= 4 and is_head(data, at - 4):
                return skipped + at - 4, data[at - 4 :]
            at += 1
        if not (more := file.read(CHUNK_BYTES)):
            return skipped + len(data), b""
        cut = max(1, len(data) - HEAD)
        skipped, data, at = skipped + cut, data[cut:] + more, 4
