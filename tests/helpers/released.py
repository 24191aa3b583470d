"""What a release gave: states with the samples that each had left, signatures, names and tags.

`tests/stored/released_<version>.json` is this script's output when it is copied to the tests of
that release and run there: commit c71998a for 0.1.0, and c9b1a36 for 0.2.0.
"""

import contextlib
import dataclasses
import hashlib
import inspect
import io
import itertools
import json
import re
import tempfile
import uuid
import warnings
from pathlib import Path

import numpy as np
from support import ROOT

import keras_sharedfeed as sf

STORED = ROOT / "tests/stored"
IDS = np.arange(50)
FILE_ROWS = 60_000


def counting():
    return lambda: iter(range(50))


def sharded_counting():
    return lambda shard: iter(range(shard.index, 50, shard.count))


def shuffling():
    """A stream whose order comes from two generators of its own, which run on between passes."""
    first, second = np.random.default_rng(1), np.random.default_rng(2)
    return lambda: iter(first.permutation(50) + 100 * second.permutation(50))


def permuting(rng):
    yield from np.random.permutation(50) + 100 * rng.permutation(50)


def holding_sampler():
    own = np.random.default_rng(1)
    return lambda rng: own.permutation(50).reshape(10, 5)


def py_dataset(kind):
    import keras

    class Plain(keras.utils.PyDataset):
        def __init__(self):
            super().__init__()
            self.order, self.own = IDS, np.random.default_rng(0)

        def __len__(self):
            return 10

        def __getitem__(self, index):
            return self.order[5 * index : 5 * index + 5]

    class Hooked(Plain):
        def on_epoch_end(self):
            self.order = np.random.permutation(self.order)

    class Holding(Plain):
        def on_epoch_end(self):
            self.order = self.own.permutation(self.order)

    class Endless(keras.utils.PyDataset):
        num_batches = None

        def __getitem__(self, index):
            return np.array([index])

    return {"plain": Plain, "hooked": Hooked, "holding": Holding, "endless": Endless}[kind]()


def tf_range():
    import tensorflow as tf

    return tf.data.Dataset.range(50)


def filled_queue():
    queue = sf.SharedQueue(uuid.uuid4().hex)
    for part in np.array_split(IDS, 17):
        queue.put(part)
    queue.finish()
    return queue


def write_files(folder):
    """Each table has several chunks. Neither pyarrow's version nor our own writer decides where."""
    import h5py
    import pyarrow as pa
    import pyarrow.parquet as pq
    import tensorflow as tf

    np.save(folder / "ids.npy", IDS)
    with h5py.File(folder / "ids.h5", "w") as file:
        file["ids"] = IDS
    ids = np.arange(FILE_ROWS, dtype="int32")
    for number, part in enumerate(np.split(ids, [50_000])):
        rows = "".join(f"{i},{i % 7},{i:0400}x\n" for i in part)
        (folder / f"{number}.csv").write_text(f"id,label,text\n{rows}")
    table = pa.table({"id": ids, "label": ids % 7, **{f"c{n}": 0 * ids for n in range(20)}})
    pq.write_table(table, folder / "small.parquet", row_group_size=1500)
    pq.write_table(table, folder / "large.parquet")
    with tf.io.TFRecordWriter(str(folder / "one.tfrecord")) as writer:
        for i in range(FILE_ROWS // 4):
            example = tf.train.Example()
            example.features.feature["id"].int64_list.value.append(i)
            example.features.feature["label"].int64_list.value.append(i % 7)
            example.features.feature["text"].bytes_list.value.append(b"x" * 400)
            writer.write(example.SerializeToString())


def hdf5(folder):
    import h5py

    return h5py.File(folder / "ids.h5")["ids"]


def frame():
    import pandas as pd

    return pd.DataFrame({"id": IDS, "text": [f"row {i}" for i in IDS]})


def table(reader, name):
    def make(folder, workers):
        source = getattr(sf, reader)(folder / name, label="label", columns=["id"])
        options = {"shuffle": True, "seed": 3}
        return sf.SharedQueueDataset(source, 500, workers=workers, **options)

    return make


def of(source, size=8, **options):
    """`source` makes it, from the folder of files if it takes one. Options override `workers`."""

    def make(folder, workers):
        made = source(folder) if inspect.signature(source).parameters else source()
        return sf.SharedQueueDataset(made, size, **{"workers": workers, "seed": 3, **options})

    return make


def side(make, number):
    return lambda *args: make(*args).split(0.5)[number]


def part(make, index=1):
    return lambda *args: sf.shard(make(*args), index=index, count=3)


ARRAYS = of(lambda: (IDS, IDS / 2), shuffle=True)
CSV = table("read_csv", "*.csv")
GENERATOR = of(counting, shuffle=True, shuffle_buffer=9)
CASES = {
    "arrays": ARRAYS,
    "arrays in order": of(lambda: {"id": IDS}, drop_remainder=True),
    "arrays with no seed": of(lambda: IDS, shuffle=True, seed=None),
    "a long range": of(lambda: range(40_000), 4000, shuffle=True),
    "memmap": of(lambda folder: np.load(folder / "ids.npy", mmap_mode="r"), shuffle=True),
    "HDF5": of(hdf5, shuffle=True),
    "frame": of(frame, shuffle=True),
    "whole batches": of(lambda: np.split(IDS, 10), None, shuffle=True),
    "padded": of(lambda: [[n] * n for n in IDS], shuffle=True, pad_value=-1, pad_to_multiple=4),
    "skipped": of(lambda: range(50), transform=lambda i: i / (i % 5), on_error="skip"),
    "sampler": of(lambda: IDS, None, sampler=lambda rng: rng.integers(50, size=(6, 5))),
    "first of a split": side(ARRAYS, 0),
    "second of a split": side(ARRAYS, 1),
    "shard": part(ARRAYS, 2),
    "shard of whole batches": part(of(lambda: np.split(IDS, 10), None, shuffle=True)),
    "generator": GENERATOR,
    "shard of a generator": part(GENERATOR),
    "generator in two producers": of(sharded_counting, workers=2),
    "generator that shards itself": part(of(sharded_counting, workers=1)),
    "interleave": of(lambda: sf.interleave([IDS, IDS + 50], [3, 1]), shuffle=True),
    "shard of an interleave": part(
        of(lambda: sf.interleave([IDS, lambda: iter(IDS + 50)], [1, 2]), workers=1)
    ),
    "PyDataset": of(lambda: py_dataset("plain"), None, shuffle=True, workers=0),
    "PyDataset with hooks": of(lambda: py_dataset("hooked"), None, shuffle=True, workers=0),
    "endless PyDataset": of(lambda: py_dataset("endless"), None, workers=0),
    "tf.data": of(tf_range),
    "tf.data, shuffled": of(tf_range, shuffle=True, shuffle_buffer=9),
    "CSV": CSV,
    "second of a split CSV": side(CSV, 1),
    "shard of a CSV": part(CSV),
    "Parquet, small row groups": table("read_parquet", "small.parquet"),
    "Parquet, one row group": table("read_parquet", "large.parquet"),
    "TFRecord": table("read_tfrecord", "one.tfrecord"),
}
SINCE_0_2 = {
    "subset": lambda *args: ARRAYS(*args).subset(IDS[::-1] // 2),
    "stratified split": lambda *args: ARRAYS(*args).split(0.7, stratify=IDS % 3)[0],
    "stream that holds generators": of(shuffling),
    "stream that draws": of(lambda: permuting),
    "sampler that holds a generator": lambda *args: ARRAYS(*args).replace(
        batch_size=None, shuffle=None, sampler=holding_sampler()
    ),
    "PyDataset that holds a generator": of(lambda: py_dataset("holding"), None, workers=0),
    "repeated interleave": of(
        lambda: sf.interleave([IDS, IDS[:7] + 50], [1, 1], repeat=True), shuffle=True
    ),
}


def plain(value):
    if isinstance(value, np.ndarray):
        return [value.dtype.name, value.shape, value.tolist()]
    if isinstance(value, dict):
        return {key: plain(field) for key, field in value.items()}
    return tuple(map(plain, value))


def digest(batches):
    """Their number, and a hash of their structure, dtypes and values. An endless pass is cut."""
    values = [plain(batch) for batch in itertools.islice(batches, 200)]
    return f"{len(values)} batches, {hashlib.sha256(repr(values).encode()).hexdigest()[:16]}"


def run(data, passes):
    """The state after so many passes and three batches, and the rest of that pass."""
    with data:
        for _ in range(passes):
            digest(data)
        batches = iter(data)
        digest(itertools.islice(batches, 3))
        return {"state": data.get_state(), "rest": digest(batches)}


def signatures():
    """name -> each parameter's name, kind and default."""
    found = {}
    for name in sf.__all__:
        value = getattr(sf, name)
        members = {name: value}
        if isinstance(value, type):
            members = {
                f"{name}.{member}": function
                for member, function in inspect.getmembers(value, callable)
                if str(getattr(function, "__module__", "")).startswith("keras_sharedfeed")
                and (member.startswith("__") or not member.startswith(("_", "on_")))
            }
        for key, function in members.items():
            found[key] = [
                [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
                for p in inspect.signature(function).parameters.values()
            ]
    return found


def flags(command):
    from keras_sharedfeed.cli import main

    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
        main([command, "--help"])
    return re.findall(r"--\w+", out.getvalue())


def names(folder):
    """All else that a program can have been written against."""
    from models import SlowStep, linear
    from support import regression, scalars

    with sf.SharedQueueDataset(regression(), 2, workers=1) as data, filled_queue() as queue:
        callbacks = [sf.FeedMonitor(folder), SlowStep(0.02)]
        history = linear().fit(data, callbacks=callbacks, verbose=0).history
        found = {
            "exports": sf.__all__,
            "tags": scalars(folder / "feed/train"),
            "logs": history,
            "stats": dataclasses.asdict(data.stats()),
            "queue stats": dataclasses.asdict(queue.stats()),
            **{command: flags(command) for command in ("launch", "queue-server")},
        }
    return {kind: sorted(set(listed)) for kind, listed in found.items()}


if __name__ == "__main__":
    import pytest
    from fake_nvml import FakeNvml

    warnings.simplefilter("ignore")
    FakeNvml(pytest.MonkeyPatch())
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        write_files(folder)
        cases = CASES | (SINCE_0_2 if sf.__version__ != "0.1.0" else {})
        runs = {
            f"{name}, pass {passes}": run(make(folder, 0), passes)
            for name, make in cases.items()
            for passes in (0, 2)
        }
        groups = {"runs": runs, "signatures": signatures(), "names": names(folder)}
    lines = (
        f'"{group}": {{\n' + ",\n".join(f' "{k}": {json.dumps(v)}' for k, v in rows.items()) + "\n}"
        for group, rows in groups.items()
    )
    (STORED / f"released_{sf.__version__}.json").write_text("{" + ",\n".join(lines) + "}\n")
