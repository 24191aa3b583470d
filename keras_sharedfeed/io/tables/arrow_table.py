"""Files that Arrow reads, as one table. Their indexes hold a profile of each column."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import pyarrow as pa

from keras_sharedfeed.batches.batch import Array
from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.io.tables import arrow_columns
from keras_sharedfeed.io.tables.arrow_columns import JSON, ColumnProfile
from keras_sharedfeed.io.tables.folders import Value, partitions
from keras_sharedfeed.io.tables.index import Index
from keras_sharedfeed.io.tables.table import Names, Selection, Table

# A file's own key for a column, or the value of a column that it does not hold, as a partition is.
Origin: TypeAlias = str | pa.Scalar


class ColumnOrigins(NamedTuple):
    """Where the columns of each group come from, for one file."""

    groups: list[list[Origin]]

    def keys(self) -> list[str]:
        return [key for group in self.groups for key in group if isinstance(key, str)]

    def runs(self, table: pa.Table, rows: int) -> list[list[pa.Array]]:
        """Returns the joined columns of each group."""
        held = dict(zip(table.column_names, table.combine_chunks().columns, strict=True))

        def column(key: Origin) -> pa.Array:
            if not isinstance(key, str):
                return pa.repeat(key, rows)
            return held[key].chunk(0) if key in held and rows else pa.nulls(rows)

        return [arrow_columns.joined([*map(column, group)]) for group in self.groups]


class ArrowTable(Table):
    """A table whose chunks are decoded by Arrow."""

    merged: Callable[[ColumnProfile, ColumnProfile], ColumnProfile] = staticmethod(
        ColumnProfile.merge
    )

    def __init__(self, indexes: list[Index], label: Names, columns: Names) -> None:
        offered = [*map(self._offered, indexes, partitions(indexes))]
        files = [(i.name, _trimmed(own)) for i, own in zip(indexes, offered, strict=True)]
        selection = Selection(files, label, columns, may_differ=True)
        choices = zip(([*own.values(), pa.NA] for own in offered), selection.places, strict=True)
        sources = [[own[place] for place in places] for own, places in choices]
        found = [
            functools.reduce(self.merged, map(_profile, indexes, c))
            for c in zip(*sources, strict=True)
        ]
        for index, places in zip(indexes, selection.places, strict=True):
            if -1 in places[len(selection.features) :]:
                raise BadValue(
                    f"Every row needs its label, but {index.name} lacks one of the columns "
                    f"{selection.labels}. Pass a glob or a list that leaves that file out."
                )
        profiles = [*map(self._settled, selection.names, found)]
        kinds = [(profile.delivered, *profile.shape) for profile in profiles]
        super().__init__(indexes, selection, kinds, any(p.is_ragged for p in profiles))
        self._profiles = [profiles[group[0]] for group in self._groups]
        self._origins = [
            ColumnOrigins([[own[n] for n in g] for g in self._groups]) for own in sources
        ]

    def _offered(self, index: Index, folders: Mapping[str, Value]) -> dict[str, Origin]:
        keys = {key: key for key in index.facts["profiles"]}
        return keys | {
            key: pa.scalar(value, pa.int32() if type(value) is int else None)
            for key, value in folders.items()
            if key not in keys
        }

    def _settled(self, name: str, profile: ColumnProfile) -> ColumnProfile:
        """Returns the profile that a selected column is read with."""
        if profile.is_nested:
            return JSON
        profile.check(name)
        return profile._replace(dtype="str") if profile.is_rounded else profile

    def _blocks(self, runs: list[list[pa.Array]]) -> list[Array]:
        return [*map(arrow_columns.to_block, runs, map(len, self._groups), self._profiles)]


def _trimmed(keys: Mapping[str, object]) -> list[str]:
    """Strips the spaces around each name, unless that would make two the same."""
    names = [key.strip() for key in keys]
    return names if len({*names}) == len(names) else [*keys]


def _profile(index: Index, source: Origin) -> ColumnProfile:
    if isinstance(source, str):
        return ColumnProfile(*index.facts["profiles"][source])
    return ColumnProfile(arrow_columns.dtype_of(source.type), [], not source.is_valid)
