"""Hive's partitions: columns whose values are in the names of folders, such as `year=2024`."""

import itertools
import os
import re
from typing import TypeAlias
from urllib.parse import unquote

from keras_sharedfeed.sources.files.index import Index

Value: TypeAlias = int | str | None

_NULL = "__HIVE_DEFAULT_PARTITION__"


def partitions(indexes: list[Index]) -> list[dict[str, Value]]:
    """Of each file, from the folders below the one that the user named, or that all share."""
    tops = [_parts(i.file.base) if i.file.base else _parts(i.file.bare_name)[:-1] for i in indexes]
    levels = (len({*names}) == 1 for names in zip(*tops, strict=False))
    depth = sum(itertools.takewhile(bool, levels))
    folders = (
        [f.partition("=") for f in _parts(i.file.bare_name)[depth:-1] if "=" in f] for i in indexes
    )
    found = [{unquote(key): unquote(value) for key, _, value in own} for own in folders]
    texts = {
        key
        for own in found
        for key, value in own.items()
        if value != _NULL and not _is_int32(value)
    }
    return [
        {
            key: None if value == _NULL else value if key in texts else int(value)
            for key, value in own.items()
            if key
        }
        for own in found
    ]


def _parts(name: str) -> list[str]:
    return name.replace(os.sep, "/").rstrip("/").split("/")


def _is_int32(text: str) -> bool:
    return bool(re.fullmatch(r"-?[0-9]{1,10}", text)) and -(2**31) <= int(text) < 2**31
