"""Servers that fail, files that change, and secrets that no error may tell."""

import collections
import itertools
import logging
import shutil
import threading
import traceback
import warnings
from pathlib import Path

import fsspec
import pytest
import tenacity
from marks import linux, unwarned
from stores import PETS, READERS, ROWS, Place, batches, ids, read
from support import room_for

import keras_sharedfeed as sf
from keras_sharedfeed.io.storage import remote

pytestmark = [pytest.mark.timeout(120), unwarned]
TRIES = remote.TRIES
SECRET = "madeup"  # a part of each key, password and token here


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("fault", [503, 429, "drop", "cut"])
@pytest.mark.parametrize("kind", READERS)
def test_passing_errors_change_nothing(folder, serve, kind, fault, ranges):
    server, seen = serve(folder, ranges=ranges), collections.defaultdict(itertools.count)
    server.fault = lambda request: fault if next(seen[request[:3]]) < 3 else None
    assert ids(read(f"{server.url}/rows.{kind}")) == list(range(ROWS))


def test_a_short_page_in_the_place_of_a_range_is_not_taken_for_its_start(serve, tmp_path):
    (tmp_path / "a.csv").write_text("id\n1\n2\n3\n")
    server = serve(tmp_path)
    server.fail("page", "page", when=lambda request: request.range == "bytes=0-8")
    assert ids(read(f"{server.url}/a.csv")) == [1, 2, 3]


def test_the_pauses_between_tries_grow(folder, serve, monkeypatch):
    monkeypatch.setattr(remote, "TRIES", TRIES)
    pauses, server = [], serve(folder)
    monkeypatch.setattr(tenacity.nap, "time", type("Clock", (), {"sleep": pauses.append}))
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
        for path, rows in [("rows.csv.gz", ROWS), ("tree/y", 2), ("tree/*/*.csv", 4)]:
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
    assert caplog.records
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
