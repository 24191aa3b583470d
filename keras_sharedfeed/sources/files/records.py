"""The TFRecord container: a length, its checksum, the data, and its checksum, over and over."""

import struct
from collections.abc import Iterator
from typing import IO, NamedTuple

import google_crc32c

from keras_sharedfeed.errors import BadValue, megabytes
from keras_sharedfeed.sources.files.index import CHUNK_BYTES

RECORD_LIMIT = 256 * 10**6
HEAD, TAIL = 12, 4
_HEAD, _TAIL = struct.Struct("<QI"), struct.Struct("<I")


class Piece(NamedTuple):
    """Whole records, or a stretch in which no record could be found."""

    offset: int
    data: bytes
    lengths: list[int]  # of each record's data
    bad: list[int]  # the records whose data fails its checksum


def checksum(data: bytes) -> int:
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def frame(data: bytes) -> bytes:
    size = len(data).to_bytes(8, "little")
    return b"".join([size, _TAIL.pack(checksum(size)), data, _TAIL.pack(checksum(data))])


def is_head(data: bytes, at: int = 0) -> bool:
    return len(data) >= at + HEAD and _HEAD.unpack_from(data, at)[1] == checksum(data[at : at + 8])


def pieces(path: str, file: IO[bytes]) -> Iterator[Piece]:
    data, offset, wanted = b"", 0, 0
    heads: set[bytes] = set()  # that have passed; records of one length share theirs
    while (more := file.read(max(CHUNK_BYTES, wanted - len(data)))) or data:
        data += more
        lengths: list[int] = []
        at, bad, lost = 0, [], False
        while at + HEAD <= len(data):
            head = data[at : at + HEAD]
            if head not in heads:
                if lost := not is_head(head):
                    break
                heads = heads | {head} if len(heads) < 256 else set()
            length = int.from_bytes(head[:8], "little")
            if length > RECORD_LIMIT:
                raise BadValue(
                    f"A record may take {megabytes(RECORD_LIMIT)}, but the one at offset "
                    f"{offset + at} of {path} takes {megabytes(length)}. Write smaller ones."
                )
            wanted = HEAD + length + TAIL
            if at + wanted > len(data):
                break
            end = at + HEAD + length
            if _TAIL.unpack_from(data, end)[0] != checksum(data[at + HEAD : end]):
                bad.append(len(lengths))
            lengths.append(length)
            at = end + TAIL
        if lengths:
            yield Piece(offset, data[:at], lengths, bad)
            data, offset = data[at:], offset + at
        if data and (lost or not more):
            yield Piece(offset, b"", [], [])
            skipped, data = _next_head(file, data)
            offset, wanted = offset + skipped, 0


def _next_head(file: IO[bytes], data: bytes) -> tuple[int, bytes]:
    """How far on the next record starts, and the bytes from there. A length ends in four zeros."""
    skipped, at = 0, 5
    while True:
        while (at := data.find(b"\0\0\0\0", at)) >= 0 and at + 8 <= len(data):
            if at >= 4 and is_head(data, at - 4):
                return skipped + at - 4, data[at - 4 :]
            at += 1
        if not (more := file.read(CHUNK_BYTES)):
            return skipped + len(data), b""
        cut = max(1, len(data) - HEAD)
        skipped, data, at = skipped + cut, data[cut:] + more, 4
