"""Appends blocks to one shard, in either format. None stays open: there may be thousands."""

import io
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from keras_sharedfeed.batches.batch import Array
from keras_sharedfeed.batches.collate import Block, is_ragged, nbytes
from keras_sharedfeed.batches.composite import Foreign
from keras_sharedfeed.errors import BadValue, megabytes
from keras_sharedfeed.io.tables import examples, tfrecord
from keras_sharedfeed.io.tables.content import CHUNK_BYTES

VERSION = 1  # This is the version of how samples become columns.


class _Appender(io.RawIOBase):
    """Holds what is written until `drain` appends it to the file."""

    def __init__(self, path: Path) -> None:
        self._path, self._pending = path, list[bytes]()
        path.touch()

    def writable(self) -> bool:
        return True

    def write(self, data: Foreign) -> int:
        self._pending.append(bytes(data))
        return len(data)

    def drain(self) -> None:
        with self._path.open("ab") as file:
            file.writelines(self._pending)
        self._pending.clear()


class TfRecordShard:
    """Writes one shard as `tf.train.Example`s."""

    def __init__(self, path: Path, names: list[str], example: Block) -> None:
        self._file, self._names = _Appender(path), names

    def append(self, block: Block) -> None:
        columns = [_features(name, c) for name, c in zip(self._names, block.columns, strict=True)]
        for row in zip(*columns, strict=True):
            record = examples.encode(dict(zip(self._names, row, strict=True)))
            if len(record) > tfrecord.RECORD_LIMIT:
                raise BadValue(
                    f"A record may take {megabytes(tfrecord.RECORD_LIMIT)}, but a sample takes "
                    f"{megabytes(len(record))}. Cut it up."
                )
            self._file.write(tfrecord.frame(record))
        self._file.drain()

    def close(self) -> None:
        pass


class ParquetShard:
    """Writes one shard as Parquet."""

    def __init__(self, path: Path, names: list[str], example: Block) -> None:
        self._file, self._names = _Appender(path), names
        self._schema = self._table(example).schema.with_metadata({"keras_sharedfeed": str(VERSION)})
        self._writer = pq.ParquetWriter(self._file, self._schema, write_page_checksum=True)

    def append(self, block: Block) -> None:
        table = self._table(block)
        if not table.schema.equals(self._schema):
            raise BadValue(
                f"Samples must agree in dtype and rank, but {table.schema.types} follows "
                f"{self._schema.types}. Cast them."
            )
        # Row groups small enough to be read in place.
        self._writer.write_table(table, max(1, block.rows * CHUNK_BYTES // (nbytes(block) + 1)))
        self._file.drain()

    def close(self) -> None:
        self._writer.close()
        self._file.drain()

    def _table(self, block: Block) -> pa.Table:
        return pa.table([_arrow(column) for column in block.columns], self._names)


def check_float32_will_do(names: list[str], block: Block) -> None:
    """It will not if it changes a number's whole part, or blurs a column's own differences."""
    for name, column in zip(names, block.columns, strict=True):
        values = np.concatenate(list(column)) if is_ragged(column) else column
        if values.dtype == np.float64 and (values := values[abs(values) < 1e38]).size:
            errors = abs(values - values.astype(np.float32))
            if errors.max() > min(0.25, np.ptp(values) / 1000 or 0.25):
                worst = values[errors.argmax()]
                raise BadValue(
                    f"A TFRecord holds floats as float32, in which {worst} of {name!r} becomes "
                    f'{float(np.float32(worst))}. Pass format="parquet" to keep such values, or '
                    'format="tfrecord" to round them.'
                )


def _arrow(column: Array) -> pa.Array:
    if is_ragged(column):
        offsets = np.cumsum([0, *map(len, column)])
        return pa.ListArray.from_arrays(offsets, _arrow(np.concatenate(list(column))))
    if column.ndim == 1:
        return pa.array(column)
    rows, width = column.shape[:2]
    values = _arrow(column.reshape(rows * width, *column.shape[2:]))
    return pa.ListArray.from_arrays(np.arange(rows + 1) * width, values)


def _features(name: str, column: Array) -> list[tuple[int, Any]]:
    """An Example holds flat lists of bytes, float32 or int64."""
    if is_ragged(column):
        return [_features(name, row[None])[0] for row in column]
    rows, kind = column.reshape(len(column), column[0, ...].size), column.dtype.kind
    if kind == "O":
        encoded = ([v if isinstance(v, bytes) else v.encode() for v in row] for row in rows)
        return [(examples.BYTES, row) for row in encoded]
    if kind in "fiub":
        with np.errstate(over="ignore"):
            stored = rows.astype("float32" if kind == "f" else "int64")
        if kind == "f" and (np.isinf(stored) == np.isinf(rows)).all():
            return [(examples.FLOAT, row) for row in stored]
        if kind != "f" and (stored == rows).all():
            return [(examples.INT, row) for row in stored.tolist()]
    raise BadValue(
        f"A TFRecord holds bytes, float32 and int64, and the {column.dtype} values of {name!r} fit "
        'none of them. Convert them, or pass format="parquet".'
    )
