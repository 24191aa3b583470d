"""`read_images` on URLs, and caches of it."""

import threading

import numpy as np
import pytest
from marks import unwarned
from PIL import Image
from stores import PETS, Place, batches, picture, save, stores

import keras_sharedfeed as sf

pytestmark = [pytest.mark.timeout(120), unwarned]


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
    assert len([*tmp_path.glob("kept/*.cache")]) == 1
    assert not [r for r in server.requests if r.method == "GET" and r.path.endswith(".png")]
    save(tmp_path / "pets/cat/1.png", picture(7))
    if place:
        place.fill(tmp_path / "pets")
    assert shades() == [0, 7]


@pytest.mark.parametrize("local", ["images", "masks"])
def test_a_cache_notices_a_local_file_that_is_paired_with_one_at_a_url(serve, tmp_path, local):
    def draw(name, shade):
        (tmp_path / name).mkdir(exist_ok=True)
        Image.new("L", (shade, shade), shade).save(tmp_path / name / "a.png")

    draw("images", 1)
    draw("masks", 1)
    url = serve(tmp_path).url
    images, masks = (f"{tmp_path if n == local else url}/{n}" for n in ("images", "masks"))
    cached = sf.cache(sf.read_images(images, masks=masks))
    assert [part.max() for part in cached[0]] == [1, 1]
    draw(local, 7)
    assert [part.max() for part in cached[0]] == ([7, 1] if local == "images" else [1, 7])


def test_a_cache_on_disk_refuses_images_whose_changes_it_cannot_see(folder, serve, tmp_path):
    images = sf.read_images(f"{serve(folder, versions=False).url}/pets")
    with pytest.raises(sf.FeedError, match=r"neither an ETag nor a time. Drop path"):
        batches(sf.cache(images, path=tmp_path))
