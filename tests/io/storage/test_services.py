"""S3, Cloud Storage and the Hugging Face Hub, through their real clients, and HTTP's own rules."""

import email.utils
import io
import os
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tenacity
from marks import linux, unwarned
from services import PAGE, CloudStorage, Hub
from stores import PETS, ROWS, Place, batches, ids, picture, read, save
from support import columns_of, library, require

import keras_sharedfeed as sf

pytestmark = [pytest.mark.timeout(120), unwarned]
CSV = b"id\n1\n2\n"


def parquet(columns, **options):
    pq.write_table(pa.table(columns), file := io.BytesIO(), **options)
    return file.getvalue()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub({}) as server:
        settings = {"HF_ENDPOINT": server.url, "HF_HOME": tmp_path, "HF_HUB_DISABLE_TELEMETRY": 1}
        for name, value in {**settings, "HF_HUB_OFFLINE": 0}.items():
            monkeypatch.setenv(name, str(value))
        require("huggingface_hub")
        constants = library("huggingface_hub.constants")  # It may have been imported before.
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        server.top, server.options = (
            "hf://datasets/me/set",
            {"endpoint": server.url, "token": False},
        )
        yield server


@pytest.fixture
def gcs(monkeypatch):
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")  # That would use gRPC.
    library("gcsfs")
    with CloudStorage({}) as server:
        server.top = "gs://b"
        yield server


@pytest.fixture(params=["hub", "gcs"])
def service(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("path", ["data", "data/*/*.parquet", "**/*.parquet"])
def test_a_listing_of_several_pages_is_read_whole(service, path):
    count = 2 * PAGE + 7
    for n in range(count):
        service.files[f"data/part={n // 60}/{n:03}.parquet"] = parquet({"id": [n]})
    rows = sf.read_parquet(f"{service.top}/{path}", storage_options=service.options)
    found = columns_of(rows)
    assert (found["id"].tolist(), found["part"].sum()) == ([*range(count)], count - 60)


def test_images_take_one_download_each(service):
    service.files.update({f"pets/{name}": picture(n) for n, name in enumerate(PETS)})
    images = sf.read_images(f"{service.top}/pets", storage_options=service.options)
    service.count.clear()
    ((pixels, _),) = batches(images)
    assert sorted(np.array(pixels)[:, 0, 0, 0]) == [*range(len(PETS))]
    assert (service.count["downloads"], service.count["api"]) == (len(PETS), 0)


def test_a_services_refusal_is_not_tried_again(service):
    service.files["a.csv"], service.refusal = CSV, 403
    with pytest.raises(sf.FeedError, match=r"(?s)a\.csv cannot be used.*your access"):
        sf.read_csv(f"{service.top}/a.csv", storage_options=service.options)
    assert service.count["downloads"] == 1


@pytest.mark.parametrize("as_list", [False, True])
def test_the_hub_is_listed_once_however_many_files_are_read(hub, as_list):
    hub.files.update({f"{n:03}.parquet": parquet({"id": [n]}) for n in range(400)})
    paths = [f"{hub.top}/{name}" for name in hub.files] if as_list else hub.top
    assert ids(sf.read_parquet(paths, storage_options=hub.options)) == [*range(400)]
    assert hub.count["api"] <= 400 // PAGE + 4


def test_only_the_columns_that_are_read_come_from_the_hub(hub):
    columns = {name: np.random.default_rng(0).random(200_000) for name in "abcd"}
    options = {"row_group_size": 50_000, "compression": "none", "use_dictionary": False}
    hub.files["a.parquet"] = parquet(columns, **options)
    rows = sf.read_parquet(f"{hub.top}/a.parquet", columns=["a"], storage_options=hub.options)
    hub.count.clear()
    np.testing.assert_array_equal(columns_of(rows)["a"], columns["a"])
    assert hub.count["bytes"] < 1.01 * columns["a"].nbytes


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=linux)])
def test_a_reader_keeps_to_the_commit_that_it_first_saw(hub, workers):
    hub.files["a.csv"] = CSV
    before = sf.read_csv(hub.top, storage_options=hub.options)
    hub.commit({"a.csv": b"id\n3\n4\n"})
    assert batches(before, workers=workers, shuffle=False) == [[[1, 2]]]
    assert ids(sf.read_csv(hub.top, storage_options=hub.options)) == [3, 4]


def test_new_metadata_of_an_object_is_no_change_but_a_new_generation_is(gcs):
    gcs.files["a.csv"] = CSV
    rows = read("gs://b/a.csv", gcs.options)
    gcs.metadata["etag"] = "second"
    assert ids(rows) == [1, 2]
    rows, gcs.files["a.csv"] = read("gs://b/a.csv", gcs.options), b"id\n3\n4\n"
    with pytest.raises(sf.FeedError, match="has changed"):
        ids(rows)


def test_an_object_that_is_stored_as_gzip_and_sent_unpacked_is_read(gcs):
    gcs.files["a.csv"] = b"id\n" + b"1\n" * 100
    gcs.metadata.update(contentEncoding="gzip", size=30)
    assert ids(read("gs://b/a.csv", gcs.options)) == [1] * 100


def test_odd_keys_of_a_bucket_are_read_and_marks_of_folders_are_not(request):
    place = Place(request, "s3")
    bucket, _, prefix = place.url.removeprefix("s3://").partition("/")
    objects = {"1.csv": b"id\n1\n", "/2.csv": b"id\n2\n", "x_$folder$": b"mark", "x/": b""}
    for key, data in (objects | {"x/3.csv": b"id\n3\n"}).items():
        place.fs.call_s3("put_object", Bucket=bucket, Key=f"{prefix}/{key}", Body=data)
    assert sorted(ids(sf.read_csv(place.url, storage_options=place.options))) == [1, 2, 3]


def test_an_image_on_s3_takes_one_request(request, folder, caplog):
    url, options = Place(request, "s3").fill(folder / "pets")
    images = sf.read_images(url, storage_options=options)
    with caplog.at_level("DEBUG", "s3fs"):
        batches(images)
    calls = [record for record in caplog.records if record.getMessage().startswith("CALL")]
    assert len(calls) == len(PETS)


def test_shards_do_not_create_a_mistyped_bucket(request):
    place = Place(request, "s3")
    with pytest.raises(sf.FeedError, match=r"s3://bukket/out.*bucket does not exist"):
        sf.write_shards([1], "s3://bukket/out", 1, storage_options=place.options)
    assert "bukket" not in place.fs.ls("", refresh=True)


def test_partitions_are_kept_behind_a_local_copy(request, tmp_path):
    place = Place(request, "s3")
    place.fs.pipe({f"{place.url}/year={n}/a.parquet": parquet({"id": [n]}) for n in (1, 2)})
    options = {"s3": place.options, "simplecache": {"cache_storage": str(tmp_path)}}
    rows = sf.read_parquet(f"simplecache::{place.url}", storage_options=options)
    assert columns_of(rows)["year"].tolist() == [1, 2]


def test_remote_parquet_with_a_list_column_and_an_empty_row_group(serve, tmp_path):
    table = pa.table({"id": [1, 2], "pair": [[1, 2], [3, 4]]})
    with pq.ParquetWriter(tmp_path / "a.parquet", table.schema, use_dictionary=False) as writer:
        for part in (table[:0], table):
            writer.write_table(part)
    assert ids(read(f"{serve(tmp_path).url}/a.parquet")) == [1, 2]


@pytest.mark.parametrize("is_redirected", [False, True])
def test_a_signed_url_is_sent_as_it_is(serve, tmp_path, is_redirected):
    save(tmp_path / "r&d.csv", CSV)
    signed = "/r%26d.csv?type=text%2Fcsv&id=me%40host&Signature=abcd"
    answers = {signed: None, "/moved.csv": (302, {"Location": signed})}
    server = serve(tmp_path)
    server.fault = lambda request: answers.get(request.target, 403)
    assert ids(read(server.url + ("/moved.csv" if is_redirected else signed))) == [1, 2]


def test_the_proxy_of_the_environment_is_used(folder, serve, monkeypatch):
    behind, proxy = serve(folder), serve(folder)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("http_proxy", proxy.url)
    assert ids(read(f"{behind.url}/rows.csv")) == [*range(ROWS)]
    assert proxy.requests and not behind.requests


@pytest.mark.parametrize("as_date", [False, True])
def test_a_server_that_asks_for_a_pause_gets_it(folder, serve, monkeypatch, as_date):
    pauses, server = [], serve(folder)
    monkeypatch.setattr(tenacity.nap, "time", type("Clock", (), {"sleep": pauses.append}))
    asked = email.utils.formatdate(time.time() + 250, usegmt=True) if as_date else 250
    server.fail((429, {"Retry-After": asked}), when=lambda request: request.range)
    assert len(read(f"{server.url}/rows.csv")) == ROWS
    assert [130 < pause < 251 for pause in pauses] == [True]


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_a_server_may_send_less_than_a_range(folder, serve, kind):
    server = serve(folder)
    server.longest_range = 60_000
    assert ids(read(f"{server.url}/rows.{kind}")) == [*range(ROWS)]


def test_a_dead_url_with_no_suffix_is_skipped_like_any_missing_image(serve, dataset, tmp_path):
    save(tmp_path / "1", picture(1))
    images = sf.read_images([f"{serve(tmp_path).url}/{n}" for n in range(3)], labels=range(3))
    with pytest.warns(sf.FeedWarning, match="Skipped"):
        ((_, labels),) = dataset(images, 3, on_error="skip", workers=0)
    assert labels.tolist() == [1]
