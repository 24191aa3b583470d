"""On a Dask cluster, every kind of indexed source gives the batches of a local run."""

import gzip
import json
import os
import shutil
import sys
import threading
import uuid
from pathlib import Path

import numpy as np
import pytest
from dask_cluster import MOUNT, Cluster, plain
from dask_code import Batches, Noisy, Squares, read_number
from marks import linux
from support import eventually, flat, library, run_script, scalars

import keras_sharedfeed as sf

pytestmark = [linux, pytest.mark.timeout(120)]
IDS = np.arange(40)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("dask")) as made:
        made.start_worker(threads=2)
        made.wait_for(1)
        yield made


@pytest.fixture
def remote(cluster):
    """Makes datasets on the cluster. They must leave nothing there."""
    made = []

    def make(source, *args, **options):
        options = {"executor": cluster.client, "workers": 1} | options
        made.append(sf.SharedQueueDataset(source, *args, **{"seed": 0, **options}))
        return made[-1]

    yield make
    for one in made:
        one.close()
    cluster.wait_until_clean()


@pytest.fixture
def folder(cluster):
    """On the trainer's side of the mount."""
    (path := Path(MOUNT, uuid.uuid4().hex)).mkdir()
    return path


def copy_to_workers(cluster, folder):
    """With other inodes and times."""
    there = cluster.there / folder.name
    return shutil.copytree(folder, there, copy_function=shutil.copyfile)


def passes(data, count=2):
    return [plain(data) for _ in range(count)]


def assert_as_local(data):
    with data.replace(workers=0) as local:
        assert passes(data) == passes(local)


def memmap(folder):
    np.save(folder / "rows.npy", np.arange(80.0).reshape(40, 2))
    return np.load(str(folder / "rows.npy"), "r")[::-1]


def csv(folder):
    text = "x,word\n" + "".join(f"{n},w{n}\n" for n in range(20))
    (folder / "a.csv").write_text(text)
    (folder / "b.csv.gz").write_bytes(gzip.compress(text.encode()))
    return sf.read_csv(str(folder / "*"))


def jsonl(folder):
    rows = (json.dumps({"x": n, "tags": [n] * (1 + n % 3)}) for n in range(40))
    (folder / "rows.jsonl").write_text("\n".join(rows))
    return sf.read_jsonl(folder / "rows.jsonl")


def shards(kind):
    def make(folder):
        written = folder.resolve() / "shards"
        sf.write_shards({"x": IDS, "y": IDS / 2}, written, 2, format=kind)
        return getattr(sf, f"read_{kind}")(folder / "shards")

    return make


def images(folder):
    from PIL import Image

    for n in range(8):
        (folder / str(n % 2)).mkdir(exist_ok=True)
        Image.new("RGB", (4, 4), (n, 2 * n, 3 * n)).save(folder / f"{n % 2}/{n}.png")
    return sf.read_images(folder, image_size=2)


def paths(folder):
    for n in range(8):
        (folder / f"{n}.txt").write_text(str(n))
    return [str(folder / f"{n}.txt") for n in range(8)]


def hugging_face(folder):
    import pyarrow as pa

    table = pa.table({"x": IDS, "text": [f"t{n}" for n in IDS]})
    with pa.ipc.new_stream(str(folder / "rows.arrow"), table.schema) as stream:
        stream.write_table(table)
    return library("datasets").Dataset.from_file(str(folder / "rows.arrow"))


FILES = {
    "memmap": (memmap, {}),
    "CSV": (csv, {}),
    "JSONL": (jsonl, {"pad_value": -1}),
    "Parquet": (shards("parquet"), {}),
    "TFRecord": (shards("tfrecord"), {}),
    "images": (images, {}),
    "paths": (paths, {"transform": read_number}),
    "Hugging Face": (hugging_face, {}),
}


@pytest.mark.parametrize("kind", FILES)
def test_workers_read_their_own_copies_of_files(cluster, remote, folder, kind):
    make, options = FILES[kind]
    source = make(folder)
    copy_to_workers(cluster, folder)
    assert_as_local(remote(source, 6, shuffle=True, **options))
    if kind == "CSV":  # the compressed file, unpacked
        assert list((cluster.home / "cache").glob("*/*.blobs"))


@pytest.mark.parametrize(
    ("kind", "fault"),
    [
        *((kind, "cannot be read on a worker") for kind in ("memmap", "images", "Hugging Face")),
        ("paths", "does not find"),
        *((kind, "other content") for kind in ("memmap", "CSV", "images", "paths", "Hugging Face")),
    ],
)
def test_a_file_that_workers_lack_or_that_differs_is_never_skipped(
    cluster, remote, folder, kind, fault
):
    make, options = FILES[kind]
    source = make(folder)
    if fault == "other content":
        for path in filter(Path.is_file, copy_to_workers(cluster, folder).rglob("*")):
            path.write_bytes(path.read_bytes()[:-1] + b"9")
    with pytest.raises(sf.FeedError, match=f"{folder.name}.*({fault}).*same files at the same"):
        list(remote(source, 6, on_error="skip", **options))


def test_a_large_file_must_keep_its_time(cluster, remote, folder):
    np.save(folder / "rows.npy", np.zeros((40, 4096)))
    copy = copy_to_workers(cluster, folder) / "rows.npy"
    os.utime(copy, (0, 0))
    data = remote(np.load(str(folder / "rows.npy"), "r"), 40)
    with pytest.raises(sf.FeedError, match=r"another modification time.*rsync -a"):
        list(data)
    os.utime(copy, (0, int(os.stat(folder / "rows.npy").st_mtime)))  # as tar leaves it
    assert [batch.shape for batch in data] == [(40, 4096)]


def test_draws_and_resume_are_local_ones_with_two_datasets_on_a_workers_threads(remote):
    first, second = (
        remote(IDS, 2, transform=Noisy(0.002), shuffle=True, seed=seed, workers="auto")
        for seed in (1, 2)
    )
    expected = [passes(data.replace(workers=0)) for data in (first, second)]
    pairs = [[*zip(first, second, strict=True)] for _ in range(2)]
    assert [[plain(pair[n] for pair in one) for one in pairs] for n in range(2)] == expected
    assert first.stats().producers == 2
    with first.replace(workers=0) as local:
        list(local)
        next(iter(local))
        first.set_state(local.get_state())
    assert plain(first) == expected[0][1][1:]


def test_parts_of_a_source_send_it_once(cluster, remote):
    train, held = remote(Squares(), 4, shuffle=True).split(0.75)
    part = sf.shard(held.subset([0, 0, 3, 5, 1]).replace(batch_size=2), index=1, count=2)
    with train, part:
        assert_as_local(train)
        assert_as_local(part)
        sent = [name for name in cluster.scheduler.plugins if name.startswith("sharedfeed")]
        assert len(sent) == 3  # the source, and the settings of each
        train.close()
        assert len(list(part)) == 3


def test_a_sampler_and_collate_with_ragged_text(remote):
    def collate(words, rng):
        return {"text": np.array(words), "draw": rng.random((len(words), len(words[0])))[:, 0]}

    words = ["é" * n + "\0" * (n % 2) for n in range(1, 41)]
    sampler = lambda rng: rng.integers(40, size=(30, 3))  # noqa: E731
    assert_as_local(remote(words, sampler=sampler, collate=collate))


def test_skipped_samples_are_counted_and_no_framework_is_imported(cluster, remote):
    def loaded():
        return sorted({"keras", "tensorflow", "jax", "torch", "dask_code"} & sys.modules.keys())

    data = remote(IDS, 4, transform=lambda n: n + len(loaded()) // int(n != 7), on_error="skip")
    with pytest.warns(sf.FeedWarning, match="sample 7"):
        assert flat(data) == [n for n in IDS if n != 7]
    assert data.stats().skipped == 1
    assert list(cluster.client.run(loaded).values()) == [[]]


def test_a_large_source_arrives_whole_and_batches_are_aligned_and_the_trainers_own(remote):
    rows = np.random.default_rng(0).integers(255, size=(40, 500_001), dtype="uint8")
    batches = list(data := remote((rows, IDS), 7))
    data.close()
    np.testing.assert_array_equal(np.concatenate([x for x, _ in batches]), rows)
    leaves = [leaf for batch in batches for leaf in batch]
    assert all(leaf.flags.writeable and not leaf.ctypes.data % 64 for leaf in leaves)


def test_a_py_datasets_hooks_act_and_its_old_copies_go(cluster, remote):
    import keras

    class Shuffled(Batches, keras.utils.PyDataset):
        def on_epoch_end(self):
            np.random.shuffle(self.order)

        def __reduce__(self):  # or producers would take seconds to import Keras
            return Batches, (self.order,)

    data = remote(Shuffled(IDS.copy()))
    with sf.SharedQueueDataset(Shuffled(IDS.copy()), seed=0, workers=0) as local:
        first, *later = passes(data, 3)
        assert [first, *later] == passes(local, 3)
    assert first not in later
    eventually(lambda: sum("sharedfeed" in name for name in cluster.scheduler.plugins) == 2)


def test_a_py_dataset_with_hooks_that_has_become_unpicklable_is_refused_by_name(remote):
    import keras

    class Locked(Batches, keras.utils.PyDataset):
        def on_epoch_end(self):
            pass

    data = remote(source := Locked(IDS.copy()))
    source.lock = threading.Lock()
    for _ in range(2):
        with pytest.raises(sf.FeedError, match=r"source must be picklable.*_thread\.lock"):
            list(data)


def test_caches_are_the_workers_own_and_its_producers_share_them(cluster, remote, folder, tmp_path):
    def noted(n):
        with open(log, "a") as file:
            print(n, file=file)
        return n

    log, on_disk = str(tmp_path / "log"), sf.cache(IDS, np.negative, path=folder)
    data = remote(sf.cache(on_disk, noted), 2, shuffle=True, workers="auto")
    assert [sorted(flat(data)) for _ in range(3)] == [sorted(-IDS)] * 3
    assert len(Path(log).read_text().split()) < 2 * len(IDS)
    stored = [next(side.glob("*.cache")) for side in (folder, cluster.there / folder.name)]
    assert [path.stat().st_size > 0 for path in stored] == [False, True]


def test_a_scripts_own_code_and_relative_paths_work_and_a_killed_one_leaves_nothing(
    cluster, tmp_path
):
    (tmp_path / "helper.py").write_text("def double(n): return 2 * n")
    (tmp_path / "offset.txt").write_text("100")
    script = "distributed/dask_killed_trainer.py"
    output = run_script(tmp_path, script, cluster.scheduler.address, status=-9)
    assert output.strip() == "[102 104 106]"
    cluster.wait_until_clean()


@pytest.mark.parametrize(
    ("change", "message"),
    [(os.remove, "No module named"), (lambda path: path.write_text("same = abs"), "other code")],
)
def test_a_module_that_workers_lack_or_that_differs(
    cluster, remote, folder, monkeypatch, change, message
):
    (folder / "trainers_own.py").write_text("def same(n): return n")
    change(copy_to_workers(cluster, folder) / "trainers_own.py")
    monkeypatch.syspath_prepend(folder)
    try:
        with pytest.raises(sf.FeedError, match=f"(?s){message}.*client.upload_file"):
            list(remote(IDS, 4, transform=__import__("trainers_own").same))
    finally:
        del sys.modules["trainers_own"]


def test_fit_gets_local_weights_and_the_plots(remote, tmp_path):
    from models import linear
    from support import regression

    data = remote(regression(40), 4, seed=1)
    models = [linear(), linear()]
    models[0].fit(data, epochs=2, verbose=0, callbacks=[sf.FeedMonitor(tmp_path, verbose=0)])
    models[1].fit(data.replace(workers=0), epochs=2, verbose=0)
    np.testing.assert_array_equal(*(model.get_weights()[0] for model in models))
    points = scalars(tmp_path / "feed/train")
    assert {"queue/fill", "data_age/seconds", "producers/busy_fraction", "diagnosis"} <= {*points}
    assert {count for _, count in points["producers/count"]} == {1}


def test_what_cannot_run_on_a_cluster_is_refused(cluster, remote):
    with pytest.raises(ValueError, match="needs an indexed source"):
        remote(lambda: iter(IDS), 4)
    with pytest.raises(TypeError, match="transform must be picklable"):
        remote(IDS, 4, transform=lambda n, lock=threading.Lock(): n)  # noqa: B008
    with pytest.raises(TypeError, match=r"a LocalCluster\. Pass its `get_client"):
        remote(IDS, 4, executor=cluster.local)
    with library("fsspec").open("memory://on_dask.csv", "w") as file:
        file.write("x\n1\n")
    with pytest.raises(ValueError, match="lies in this process's memory"):
        list(remote(sf.read_csv("memory://on_dask.csv"), 4))


def test_lengths_are_found_and_rows_are_packed_on_the_workers(remote):
    with remote(IDS, 4, shuffle=True).bucket(lambda n: n % 7).balance(IDS < 9) as data:
        assert_as_local(data)
    packed = sf.pack([[number] * number for number in range(9)], 4)
    assert_as_local(remote(sf.interleave([packed, packed]), 4, shuffle=True))
