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
    found: list[dict[str, Value]] = []
    for folders in (_parts(index.file.bare_name)[depth:-1] for index in indexes):
        pairs = (map(unquote, f.split("=", 1)) for f in folders if "=" in f)
        found.append({key: None if value == _NULL else value for key, value in pairs if key})
    for key in {key for own in found for key in own}:
        holders = [own for own in found if own.get(key) is not None]
        if all(_is_int32(str(own[key])) for own in holders):
            for own in holders:
                own[key] = int(str(own[key]))
    return found


def _parts(name: str) -> list[str]:
    return name.replace(os.sep, "/").rstrip("/").split("/")


def _is_int32(text: str) -> bool:
    return bool(re.fullmatch(r"-?[0-9]{1,10}", text)) and -(2**31) <= int(text) < 2**31
