"""Indexes a Parquet file from its footer. A column is read only if that leaves its type open."""

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from keras_sharedfeed.errors import BadValue
from keras_sharedfeed.sources.files import arrow_columns
from keras_sharedfeed.sources.files.arrow_columns import NOTHING, Profile
from keras_sharedfeed.sources.files.index import Chunk, Facts, Scan, ScannedChunk, Task
from keras_sharedfeed.sources.files.names import folded
from keras_sharedfeed.sources.files.parquet import row_groups
from keras_sharedfeed.sources.files.parquet.row_groups import Damaged
from keras_sharedfeed.sources.files.unpacking import Content

_CHUNKS_PROFILED = 16  # at once


@dataclass
class FooterScan(Scan):
    """The footer is the first blob.

    A chunk's `offset` is its row group, and its `origin` its place in that.
    """

    wanted: list[str] | None
    reads_all: bool

    def tasks(self, content: Content, facts: Facts) -> Iterator[Task]:
        with row_groups.with_footer(content) as (footer, read_group):
            footer.write_metadata_file(sink := pa.BufferOutputStream())
            yield functools.partial(ScannedChunk, Chunk(0), {}, notes=sink.getvalue().to_pybytes())
            empty = pa.Table.from_batches([], footer.schema.to_arrow_schema())
            # pandas stores an index that has no name in such a column.
            fields = [
                f
                for f in arrow_columns.flattened(empty).schema
                if not f.name.startswith("__index_level_")
            ]
            asked = {*(self.wanted or ())}
            read = [f for f in fields if self.wanted is None or folded(f.name) in asked]
            if twice := [name for name, n in Counter(f.name for f in read).items() if n > 1]:
                raise BadValue(
                    f"{content.name} has two columns {twice[0]!r}. Rename one, or leave them out "
                    "with columns=."
                )
            groups = [*map(footer.row_group, range(footer.num_row_groups))]
            leaves = {footer.schema.column(n).path: n for n in range(footer.num_columns)}
            settled = {field.name: _settled(field, groups, leaves) for field in read}
            facts["in_place"] = content.in_place
            facts.setdefault("profiles", {f.name: settled.get(f.name) or NOTHING for f in fields})
            keys = [key for key, profile in settled.items() if not profile or self.reads_all]
            for number, group in enumerate(groups):
                rows = row_groups.chunk_rows(group, is_packed=content.stream is not content.stored)
                is_direct = content.in_place and row_groups.is_small(group)
                for place, first in enumerate(range(0, group.num_rows, rows)):
                    chunk = Chunk(
                        min(rows, group.num_rows - first), number, 0, int(not is_direct), place
                    )
                    yield functools.partial(ScannedChunk, chunk, {})
                try:
                    for table in read_group(number, keys, rows * _CHUNKS_PROFILED) if keys else ():
                        yield functools.partial(_profiled, table, keys)
                except Damaged as error:
                    yield functools.partial(ScannedChunk, Chunk(0), {"damage": str(error)})

    def merge(self, facts: Facts, found: Facts) -> None:
        for key, profile in found.get("profiles", {}).items():
            facts["profiles"][key] = Profile(*facts["profiles"][key]).merge(profile)


def _profiled(table: pa.Table, keys: list[str]) -> ScannedChunk:
    return ScannedChunk(
        Chunk(0), {"profiles": {key: arrow_columns.profile(table[key]) for key in keys}}
    )


def _settled(
    field: pa.Field, groups: list[pq.RowGroupMetaData], leaves: dict[str, int]
) -> Profile | None:
    """None if only its values can tell: by the lengths of lists, nulls or large numbers."""
    kind, path, shape = field.type, field.name, list[int]()
    while pa.types.is_fixed_size_list(kind):
        kind, path, shape = kind.value_type, f"{path}.list.element", [*shape, kind.list_size]
    if pa.types.is_nested(kind) or isinstance(kind, pa.BaseExtensionType):
        return None
    dtype = arrow_columns.dtype_of(kind)
    may_be_huge = arrow_columns.may_be_huge(kind)
    nulls_matter = field.nullable and dtype.startswith(("bool", "int", "uint"))
    if not (shape or nulls_matter or may_be_huge):
        return Profile(dtype, [], field.nullable)
    if path not in leaves:
        return None
    found = [group.column(leaves[path]).statistics for group in groups if group.num_rows]
    if not all(stats is not None and stats.has_null_count for stats in found):
        return None
    has_nulls = any(stats.null_count for stats in found)
    limited = [stats for stats in found if may_be_huge and stats.num_values]
    if (shape and has_nulls) or not all(stats.has_min_max for stats in limited):
        return None
    is_huge = any(arrow_columns.is_huge(end) for stats in limited for end in (stats.min, stats.max))
    return Profile(dtype, shape, has_nulls, is_huge)
