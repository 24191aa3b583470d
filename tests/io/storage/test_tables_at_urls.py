"""A reader gives at a URL what it gives of the local file."""

import zipfile

import pytest
from marks import linux, unwarned
from stores import PETS, READERS, batches, ids, read, stores

import keras_sharedfeed as sf

pytestmark = [pytest.mark.timeout(120), unwarned]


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
