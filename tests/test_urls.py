"""Readers, `read_images` and `write_shards` on URLs. Every server is one of ours, on loopback."""

import collections
import contextlib
import gzip
import io
import itertools
import logging
import os
import shutil
import tempfile
import threading
import traceback
import uuid
import warnings
import zipfile
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pytest
from marks import linux, unwarned
from PIL import Image
from servers import HttpServer, s3_server
from support import columns_of, library, room_for

import keras_sharedfeed as sf
from keras_sharedfeed.sources.storage import remote

pytestmark = [pytest.mark.timeout(120), unwarned]
READERS = {"csv": sf.read_csv, "parquet": sf.read_parquet, "tfrecord": sf.read_tfrecord}
PAUSES = remote.PAUSES
ROWS = 1500
SECRET = "madeup"  # a part of each key, password and token here
PETS = ["dog/b.png", "dog/a b%.PNG", "dog/10.png", "dog/9.png", "Zé bra/z.png", "cat/x.png"]
PETS += ["cat/old/1.png", "cat/old-2/1.png", "cat/old/er/1.png"]


def picture(shade):
    Image.new("RGB", (6, 4), (shade, 0, 0)).save(file := io.BytesIO(), "PNG", compress_level=0)
    return file.getvalue()


def save(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One table of several chunks in each format, a tree of small files, and images."""
    folder, rng = tmp_path_factory.mktemp("served"), np.random.default_rng(0)
    frame = pd.DataFrame({"id": range(ROWS), "pad": [rng.bytes(400).hex() for _ in range(ROWS)]})
    frame.to_csv(folder / "rows.csv", index=False)
    frame.to_parquet(folder / "rows.parquet", row_group_size=500)
    shutil.move(*sf.write_shards(frame, folder, 1), folder / "rows.tfrecord")
    for path in [*folder.iterdir()]:
        save(Path(f"{path}.gz"), gzip.compress(path.read_bytes(), 0))
    names = ["b.csv", "a b.csv", "é[1].csv", ".hidden.csv", "_SUCCESS"]
    for n, name in enumerate([*(f"x/{name}" for name in names), "y/c.csv", "y/z/d.csv"]):
        save(folder / "tree" / name, b"id\n%d\n" % n)
    for n, name in enumerate([*PETS, "cat/.hidden.png", "cat/notes.txt"]):
        save(folder / "pets" / name, picture(n))
    return folder


@pytest.fixture(autouse=True)
def short_pauses_and_an_empty_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(remote, "PAUSES", (0.001,) * 3)
    monkeypatch.setenv("SHAREDFEED_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def serve():
    with contextlib.ExitStack() as stack:
        yield lambda folder, **options: stack.enter_context(HttpServer(folder, **options))


@pytest.fixture(scope="module")
def s3():
    library("moto"), library("s3fs")
    with s3_server() as options:
        fsspec.filesystem("s3", **options).mkdir("bucket")
        yield options


class Place:
    """A new folder in a store that can be written to."""

    def __init__(self, request, kind):
        self.options = request.getfixturevalue("s3") if kind == "s3" else {}
        self.fs = fsspec.filesystem(kind, **self.options)
        self.url = f"{kind}://bucket/{uuid.uuid4().hex}"

    def names(self):
        self.fs.invalidate_cache()
        return sorted(os.path.basename(path) for path in self.fs.find(self.url))

    def fill(self, folder):
        files = [path for path in folder.rglob("*") if path.is_file()]
        self.fs.pipe(
            {f"{self.url}/{p.relative_to(folder).as_posix()}": p.read_bytes() for p in files}
        )
        return self.url, self.options


@pytest.fixture(params=["s3", "memory"])
def place(request):
    return Place(request, request.param)


@pytest.fixture(scope="module")
def store(request, folder):
    """The URL of a copy of `folder`, and its options."""
    kinds = {
        "http": {},
        "no ranges": {"ranges": False},
        "no versions": {"versions": False},
        "cdn": {"compresses": True},
    }
    if request.param in kinds:
        with HttpServer(folder, **kinds[request.param]) as server:
            yield server.url, {}
    else:
        yield Place(request, request.param).fill(folder)


def stores(*kinds):
    return pytest.mark.parametrize("store", kinds, indirect=True)


def read(url, options=None):
    kind = next(kind for kind in READERS if f".{kind}" in str(url))
    return READERS[kind](url, storage_options=options)


def batches(source, **options):
    options = {"batch_size": 200, "shuffle": True, "seed": 1, "workers": 0, **options}
    with sf.SharedQueueDataset(source, **options) as data:
        return [
            [part.tolist() for part in (one.values() if isinstance(one, dict) else one)]
            for one in data
        ]


def ids(source):
    return columns_of(source)["id"].tolist()


@stores("http", "no ranges", "no versions", "cdn", "s3", "memory")
@pytest.mark.parametrize("packing", ["", ".gz"])
@pytest.mark.parametrize("kind", READERS)
def test_a_url_gives_the_batches_of_the_local_file(folder, store, kind, packing):
    url, options = store
    source = read(f"{url}/rows.{kind}{packing}", options)
    assert batches(source) == batches(read(folder / f"rows.{kind}{packing}"))


@linux
@stores("s3", "memory")
def test_producer_processes_read_urls(folder, store):
    def mixed(top, options):
        files = [read(f"{top}/rows.{kind}", options) for kind in READERS]
        return [*files, sf.read_images(f"{top}/pets", storage_options=options)]

    class Together:  # so that one start of the producers serves all readers
        def __init__(self, sources):
            self.sources = sources

        def __len__(self):
            return 9

        def __getitem__(self, n):
            *tables, images = self.sources
            return *(table.sample(n * 180)["id"] for table in tables), images[n][0]

    expected = batches(Together(mixed(folder, None)), batch_size=3)
    options = {"batch_size": 3, "workers": 1, "executor": "processes"}
    assert batches(Together(mixed(*store)), **options) == expected


@linux
def test_producers_fetch_ranges_and_a_second_run_indexes_nothing(folder, serve):
    server = serve(folder)
    read(f"{server.url}/rows.csv")
    server.requests.clear()
    source = read(f"{server.url}/rows.csv")
    assert {request.method for request in server.requests} == {"HEAD"}
    assert batches(source, workers=2) == batches(read(folder / "rows.csv"))
    assert all(request.range for request in server.requests if request.method == "GET")


@stores("http", "s3", "memory")
@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("x", [1, 0, 2]),
        ("x/", [1, 0, 2]),
        ("", [1, 0, 2, 5, 6]),
        ("x/é[1].csv", [2]),
        ("x/a *.csv", [1]),
        ("*/*.csv", [1, 0, 2, 5]),
        ("**/*.csv", [1, 0, 2, 5, 6]),
        ("y/**", [5, 6]),
    ],
)
def test_folders_and_globs_are_read_as_local_ones(folder, store, path, expected):
    url, options = store
    remote_ids = ids(sf.read_csv(f"{url}/tree/{path}", storage_options=options))
    assert remote_ids == ids(sf.read_csv(f"{folder}/tree/{path}")) == expected


@stores("http", "s3", "memory")
@pytest.mark.parametrize("path", ["none.csv", "tree/x/*.tsv", "none/*.csv"])
def test_a_url_that_matches_nothing_is_named(store, path):
    url, options = store
    with pytest.raises(sf.FeedError, match="No file matches") as caught:
        sf.read_csv(f"{url}/{path}", storage_options=options)
    assert f"{url}/{path}" in str(caught.value)


def test_files_in_an_archive_behind_a_url(folder, serve, tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for name in ["tree/x/b.csv", "tree/y/c.csv", *(f"pets/{name}" for name in PETS)]:
            archive.write(folder / name, name)
    url = f"{serve(tmp_path).url}/all.zip"
    assert ids(sf.read_csv(f"zip://tree/*/*.csv::{url}")) == [0, 5]
    assert batches(sf.read_images(f"zip://pets::{url}")) == batches(sf.read_images(folder / "pets"))


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("fault", [503, 429, "drop", "cut"])
@pytest.mark.parametrize("kind", READERS)
def test_passing_errors_change_nothing(folder, serve, kind, fault, ranges):
    server, seen = serve(folder, ranges=ranges), collections.defaultdict(itertools.count)
    server.fault = lambda request: fault if next(seen[request[:3]]) < 3 else None
    assert ids(read(f"{server.url}/rows.{kind}")) == list(range(ROWS))


def test_the_pauses_between_tries_grow(folder, serve, monkeypatch):
    monkeypatch.setattr(remote, "PAUSES", PAUSES)
    pauses, server = [], serve(folder)
    monkeypatch.setattr(remote, "time", type("Clock", (), {"sleep": pauses.append}))
    server.fault = lambda request: 503
    with pytest.raises(sf.FeedError, match=r"rows\.csv failed 8 times in a row.*503"):
        read(f"{server.url}/rows.csv")
    assert len(pauses) == 7
    assert all(late > early for early, late in zip(pauses, pauses[2:], strict=False))


def test_a_refusal_is_not_tried_again(folder, serve):
    server = serve(folder, login="user:password")
    with pytest.raises(sf.FeedError, match=r"rows\.csv cannot be used.*403.*storage_options"):
        read(f"{server.url}/rows.csv")
    assert [request.method for request in server.requests] == ["HEAD", "GET"]


def test_a_server_that_falls_silent_is_an_error(folder, serve, monkeypatch):
    monkeypatch.setattr(remote, "SILENCE", 0.02)
    server, over = serve(folder), threading.Event()
    server.fault = lambda request: over.wait(60) and "drop"
    with pytest.raises(sf.FeedError, match=r"rows\.csv failed 4 times.*Timeout"):
        read(f"{server.url}/rows.csv")
    over.set()


def test_a_folder_that_cannot_be_listed_is_not_left_out(folder, serve):
    server = serve(folder)
    server.fault = lambda request: 503 if request.path == "/tree/y/" else None
    with pytest.raises(sf.FeedError, match="tree/y/ failed"):
        sf.read_csv(f"{server.url}/tree/**/*.csv")


@pytest.mark.parametrize("kind", READERS)
def test_an_outage_at_any_point_of_indexing_is_not_remembered_as_damage(
    folder, serve, kind, tmp_path
):
    server = serve(folder)
    url = f"{server.url}/rows.{kind}"
    read(url)
    for good in range(min(8, len(server.requests))):
        shutil.rmtree(tmp_path / "cache")
        server.fail(*[None] * good, *[503] * 1000)
        with pytest.raises(sf.FeedError, match=rf"^http\S+rows\.{kind} failed 4 times"):
            read(url)
        server.fail()
        assert ids(read(url)) == list(range(ROWS))


@pytest.mark.parametrize("name", [*(f"rows.{kind}" for kind in READERS), "pets"])
@pytest.mark.parametrize("fault", ["gone", 403])
def test_a_server_that_fails_during_a_run_is_never_skipped(folder, serve, dataset, name, fault):
    server = serve(folder)
    source = (sf.read_images if name == "pets" else read)(f"{server.url}/{name}")
    data = dataset(source, 4, on_error="skip", workers=0)
    server.fault = lambda request: fault
    if fault == "gone":
        server.stop()
    with pytest.raises(sf.FeedError, match=rf"{name}.* (failed 4 times|cannot be used)"):
        list(data)
    assert data.stats().skipped == 0


@pytest.mark.parametrize(
    ("name", "where"),
    [
        *((f"rows.{kind}", where) for kind in READERS for where in ("http", "s3")),
        ("rows.csv.gz", "http"),
        pytest.param("rows.csv", "processes", marks=linux),
    ],
)
def test_a_file_that_changes_under_a_run_is_an_error(
    request, folder, serve, dataset, tmp_path, name, where
):
    before = (folder / name).read_bytes()
    if where == "s3":
        place = Place(request, "s3")
        url, options = f"{place.url}/{name}", place.options
        write = lambda data: place.fs.pipe_file(url, data)  # noqa: E731
    else:
        url, options, write = f"{serve(tmp_path).url}/{name}", {}, (tmp_path / name).write_bytes
    write(before)
    data = dataset(read(url, options), 100, on_error="skip", workers=int(where == "processes"))
    write(before[:900] + b"!" + before[901:])
    with pytest.raises(sf.FeedError, match=f"{name} has changed"):
        list(data)


@pytest.mark.parametrize("where", ["no versions", "memory"])
def test_a_file_whose_changes_cannot_be_seen_is_read_from_one_copy(request, serve, tmp_path, where):
    if where == "memory":
        url = f"{Place(request, where).url}/a.csv"
        write = lambda data: fsspec.filesystem("memory").pipe_file(url, data)  # noqa: E731
    else:
        url, write = (
            f"{serve(tmp_path, versions=False).url}/a.csv",
            (tmp_path / "a.csv").write_bytes,
        )
    write(b"id\n1\n2\n")
    first, second = read(url), read(url)
    write(b"id\n3\n4\n")
    assert ids(first) == [1, 2]
    for blobs in (tmp_path / "cache").rglob("*.blobs"):
        blobs.unlink()
    with pytest.raises(sf.FeedError, match="has changed"):
        ids(second)
    assert ids(read(url)) == [3, 4]


@linux
def test_a_download_to_a_full_disk_says_so(folder, serve):
    url = f"{serve(folder, ranges=False).url}/rows.csv"
    with pytest.raises(sf.FeedError, match=r"cannot be written.*TMPDIR"), room_for(100_000):
        read(url)


@pytest.mark.parametrize("way", ["login", "query", "header", "s3"])
def test_secrets_are_told_nowhere(request, folder, serve, dataset, tmp_path, caplog, capfd, way):
    if way == "s3":
        top, options = Place(request, "s3").fill(folder)
        query = ""
    else:
        needs = {
            "login": {"login": f"{SECRET}-user:{SECRET}-password"},
            "query": {"query": f"sv=1&sig={SECRET}%2Btoken"},
            "header": {"headers": {"Authorization": f"Bearer {SECRET}-token"}},
        }[way]
        server, query = serve(folder, **needs), "?" + needs["query"] if way == "query" else ""
        top = server.url.replace("//", f"//{needs['login']}@") if way == "login" else server.url
        options = needs if way == "header" else {}
    caplog.set_level(logging.DEBUG)
    caplog.clear()
    told = []

    def fails(call, path, **more):
        with pytest.raises(sf.FeedError) as caught:
            batches(call(f"{top}/{path}{query}", storage_options=options, **more))
        error = caught.value
        while error:  # those that are not printed too
            told.extend([repr(error), *traceback.format_exception(error)])
            error = error.__cause__ or error.__context__

    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        for path, rows in [("rows.csv.gz", ROWS), ("tree/y", 1), ("tree/*/*.csv", 4)]:
            table = sf.read_csv(f"{top}/{path}{query}", storage_options=options)
            data = dataset(table, 10**4, workers=0)
            assert len(next(iter(data))["id"]) == rows
            told += [repr(table), repr(vars(table)), repr(data), repr(data.get_state())]
        images = sf.read_images(f"{top}/pets{query}", storage_options=options)
        assert len(batches(sf.cache(images, path=tmp_path / "cache/images"))[0][0]) == len(PETS)
        told += [repr(images), *images.file_paths]
        fails(sf.read_csv, "none.csv")
        fails(sf.read_parquet, "rows.csv")
        fails(sf.read_images, "tree")
        fails(sf.read_images, "pets/dog")
        fails(sf.read_images, "rows.csv", labels=None)
        fails(lambda url, **_: sf.read_images([Path(url)]), "pets")
        fails(lambda url, **_: sf.cache([1], path=url), "pets")
        fails(lambda url, **more: sf.write_shards([1], url, 1, **more), "rows.csv")
        images = sf.read_images(f"{top}/pets{query}", storage_options=options)
        for fault in [] if way == "s3" else [401, 503, "drop"]:
            server.fault = lambda request, fault=fault: fault
            fails(sf.read_csv, "rows.csv")
            fails(lambda *_, **__: images, "")
    told += [*(str(one.message) for one in warned), *capfd.readouterr()]
    told += [caplog.handler.format(r) for r in caplog.records if not r.name.startswith("moto")]
    told += [f"{p} {p.read_bytes()}" for p in (tmp_path / "cache").rglob("*") if p.is_file()]
    assert warned and caplog.records
    assert [text[:300] for text in told if SECRET in text] == []


def test_a_malformed_url_keeps_its_password(serve, tmp_path):
    url = serve(tmp_path).url.replace("//", f"//127.0.0.1:{SECRET}/{SECRET}@")
    with pytest.raises(sf.FeedError, match="cannot be used") as caught:
        sf.read_csv(f"{url}/a.csv")
    assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_a_missing_backend_is_named():
    fsspec.register_implementation("absent", "absentfs.Store", errtxt="Install absentfs")
    for call in (sf.read_csv, sf.read_images, lambda url: sf.write_shards([1], url, 1)):
        with pytest.raises(sf.FeedError, match=r"absent://a needs a package.*Install absentfs"):
            call("absent://a")
    with pytest.raises(sf.FeedError, match=r"unheard://a cannot be used.*not known"):
        sf.read_csv("unheard://a")


@pytest.mark.parametrize("format", ["tfrecord", "parquet"])
def test_shards_at_a_url_are_those_of_a_local_folder(place, tmp_path, monkeypatch, format):
    monkeypatch.chdir(tmp_path)
    rows, options = {"id": np.arange(50)}, {"storage_options": place.options}
    urls = sf.write_shards(rows, place.url, 3, format=format, **options)
    assert os.listdir() == []
    paths = [*map(Path, sf.write_shards(rows, "here", 3, format=format))]
    assert urls == [f"{place.url}/{name}" for name in place.names()]
    assert [*map(place.fs.cat_file, urls)] == [path.read_bytes() for path in paths]
    for given in (urls, place.url):
        assert ids(READERS[format](given, **options)) == ids(READERS[format](paths))


def test_shards_at_a_url_are_replaced_only_when_asked(place):
    options = {"storage_options": place.options}
    place.fs.pipe_file(f"{place.url}/notes", b"kept")
    sf.write_shards([1, 2, 3], place.url, 3, **options)
    with pytest.raises(sf.FeedError, match=f"{place.url} holds shards.*overwrite=True"):
        sf.write_shards([4], place.url, 1, **options)
    with pytest.raises(sf.FeedError, match="is a file"):
        sf.write_shards([4], f"{place.url}/notes", 1, **options)
    sf.write_shards([4], f"{place.url}/", 1, overwrite=True, **options)
    assert place.names() == ["notes", "shard-00000-of-00001.tfrecord"]


@pytest.mark.parametrize("step", ["source", "put_file", "mv"])
def test_a_failed_write_to_a_url_leaves_nothing_of_its_own(place, tmp_path, monkeypatch, step):
    def source():
        yield from range(100)
        if step == "source":
            raise PermissionError("refused")

    def all_but_the_second(*paths):
        if "00001-of" in paths[1] or paths[1].endswith("-1"):
            raise PermissionError("refused")
        return real(*paths)

    options = {"storage_options": place.options, "overwrite": True}
    sf.write_shards([1, 2], place.url, 2, **options)
    old = place.names()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    if step != "source":
        real = getattr(place.fs, step)
        monkeypatch.setattr(remote.Remote, "_fs", place.fs)
        monkeypatch.setattr(place.fs, step, all_but_the_second)
    with pytest.raises((sf.FeedError, PermissionError), match="refused"):
        sf.write_shards(source, place.url, 3, **options)
    assert place.names() == ([] if step == "mv" else old)
    assert os.listdir(tmp_path) == []


def test_shards_do_not_go_to_an_http_server(serve, tmp_path):
    server = serve(tmp_path)
    with pytest.raises(sf.FeedError, match="a store that can move files"):
        sf.write_shards([1], f"{server.url}/out", 1)
    assert server.requests == []


@stores("http", "s3", "memory")
@pytest.mark.parametrize(
    ("paths", "options"),
    [
        ("", {"image_size": 3}),
        ("", {"class_names": ["dog", "cat"]}),
        ("", {"labels": range(len(PETS))}),
        ("*/*.png", {}),
        ("*o*", {}),
        (["dog/9.png", "cat/x.png", "dog/1*", "Zé bra"], {}),
    ],
)
def test_images_at_urls_have_the_local_labels_and_order(folder, store, paths, options):
    def images(top, storage):
        inside = lambda path: f"{top}/pets/{path}"  # noqa: E731
        given = inside(paths) if isinstance(paths, str) else [*map(inside, paths)]
        source = sf.read_images(given, storage_options=storage, **options)
        names = [path[len(str(top)) :].replace("\\", "/") for path in source.file_paths]
        return batches(source, batch_size=4), source.class_names, names, source[-1][0].tolist()

    assert images(*store) == images(folder, None)


def test_a_list_of_images_is_all_urls_or_all_local(folder, serve):
    with pytest.raises(sf.FeedError, match="all URLs or all local"):
        sf.read_images([f"{serve(folder).url}/pets/dog", folder / "pets/cat"])


@pytest.mark.parametrize("cached", [False, True])
def test_the_images_of_a_batch_are_fetched_together_and_once(folder, serve, cached):
    server, together = serve(folder), threading.Barrier(len(PETS))
    source = sf.read_images(f"{server.url}/pets")
    server.requests.clear()

    def when_all_have_come(request):
        together.wait(30)

    server.fault = when_all_have_come
    assert batches(sf.cache(source) if cached else source) == batches(
        sf.read_images(folder / "pets")
    )
    assert len(server.requests) == len(PETS)


@pytest.mark.parametrize("image_size", [None, 3])
def test_a_missing_or_damaged_image_is_named_or_skipped(serve, dataset, tmp_path, image_size):
    for name, data in {"0.png": picture(1), "2.png": b"no image", "3.png": picture(2)}.items():
        save(tmp_path / name, data)
    server = serve(tmp_path)
    urls = [f"{server.url}/{n}.png" for n in range(4)]
    source = sf.read_images(urls, labels=range(4), image_size=image_size)
    with pytest.raises(sf.FeedError, match=r"sample 1 .*1\.png does not exist"):
        batches(source, shuffle=False)
    with pytest.warns(sf.FeedWarning, match="Skipped"):
        ((_, labels),) = data = dataset(source, 4, on_error="skip", workers=0)
    assert (labels.tolist(), data.stats().skipped) == ([0, 3], 2)


@pytest.mark.parametrize("where", ["http", "s3", "memory"])
def test_a_cache_on_disk_is_used_again_until_an_image_changes(request, serve, tmp_path, where):
    def shades():
        source = sf.cache(sf.read_images(url, storage_options=options), path=tmp_path / "kept")
        ((images, _),) = batches(source, shuffle=False)
        return np.array(images)[:, 0, 0, 0].tolist()

    for n in range(2):
        save(tmp_path / f"pets/cat/{n}.png", picture(n))
    server = serve(tmp_path / "pets")
    place = None if where == "http" else Place(request, where)
    url, options = place.fill(tmp_path / "pets") if place else (server.url, {})
    assert shades() == [0, 1]
    server.requests.clear()
    assert shades() == [0, 1]
    assert len(os.listdir(tmp_path / "kept")) == 1
    assert not [r for r in server.requests if r.method == "GET" and r.path.endswith(".png")]
    save(tmp_path / "pets/cat/1.png", picture(7))
    if place:
        place.fill(tmp_path / "pets")
    assert shades() == [0, 7]


def test_a_cache_on_disk_refuses_images_whose_changes_it_cannot_see(folder, serve, tmp_path):
    images = sf.read_images(f"{serve(folder, versions=False).url}/pets")
    with pytest.raises(sf.FeedError, match=r"neither an ETag nor a time. Drop path"):
        batches(sf.cache(images, path=tmp_path))
