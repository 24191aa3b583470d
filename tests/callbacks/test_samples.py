"""`FeedMonitor(samples=)` shows what the model gets, and without it the logs hold no data."""

import io
import time

import keras
import numpy as np
import pytest
from marks import all_backends, unwarned
from PIL import Image
from support import scalars
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

import keras_sharedfeed as sf

pytestmark = unwarned
IMAGES = np.random.default_rng(0).integers(0, 256, (6, 10, 12, 3), "uint8")
IMAGES[:, 0, :2] = [[0], [255]]
MASKS = np.zeros((6, 10, 12), "int32")
MASKS[:, 5:] = 2


def pictures(run):
    """tag -> [(step, its pictures)]"""
    found = {}
    for event in (e for path in run.glob("events.*") for e in EventFileLoader(str(path)).Load()):
        for value in event.summary.value:
            if value.tag.startswith("samples/"):
                files = map(io.BytesIO, value.tensor.string_val[2:])
                shown = [np.asarray(Image.open(file)) for file in files]
                found.setdefault(value.tag, []).append((event.step, shown))
    return found


@pytest.fixture
def show(tmp_path):
    """Returns the pictures of a batch by tag, and the table."""

    def run(batch):
        list(sf.FeedMonitor(tmp_path, samples=2).watch([batch]))
        ((_, table),) = scalars(tmp_path / "feed/train")["samples"]
        shown = {tag: one for tag, ((_, one),) in pictures(tmp_path / "feed/train").items()}
        return shown, table.decode()

    return run


@all_backends
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_the_first_samples_of_each_epoch_are_shown(dataset, tmp_path, is_wrapped):
    model = keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    columns = IMAGES, np.arange(6)
    data = {"x": dataset(columns, 3, workers=0)} if is_wrapped else dict(zip("xy", columns))  # noqa: B905
    monitor = sf.FeedMonitor(tmp_path, samples=2)
    options = {"validation_data": (IMAGES[4:], np.arange(2)), "shuffle": False, "verbose": 0}
    model.fit(
        **data, batch_size=None if is_wrapped else 3, epochs=2, callbacks=[monitor], **options
    )
    ((first, shown), (second, _)) = pictures(tmp_path / "feed/train")["samples/x"]
    assert (first, second) == (0, 2)
    np.testing.assert_array_equal(shown, IMAGES[:2])
    _, shown = pictures(tmp_path / "feed/validation")["samples/x"][0]
    np.testing.assert_array_equal(shown, IMAGES[4:])


@pytest.mark.parametrize(
    "given",
    [IMAGES / 255, IMAGES / 250, IMAGES / 127.5 - 1, IMAGES * 1.0, np.moveaxis(IMAGES, 3, 1)],
)
def test_any_scale_and_order_of_channels_gives_the_picture(show, given):
    (shown,) = show(given)[0].values()
    np.testing.assert_array_equal(shown, IMAGES[:2])


@pytest.mark.parametrize("masks", [MASKS, MASKS[..., None] * 1.0, np.eye(3)[MASKS]])
def test_a_mask_is_laid_over_a_copy_of_its_image(show, masks):
    (shown,) = show((IMAGES, masks))[0].values()
    plain, masked = np.split(shown[0], 2, 1)
    np.testing.assert_array_equal(plain, IMAGES[0])
    assert (masked != plain).any(2).mean(1).round().tolist() == [0] * 5 + [1] * 5


def test_text_is_shown_as_text(show):
    from tensorboard.plugin_util import markdown_to_safe_html

    texts = ["<img src=x> **a** | `b`\n[c](d)", "naïve\\"]
    shown, table = show(({"text": np.array(texts), "ids": np.arange(6).reshape(2, 3)}, [0.5, 7]))
    page = markdown_to_safe_html(table)
    assert not shown and page.count("<td>") == 8 and "<td>3, 4, 5</td>" in page
    assert "<code>&lt;img src=x&gt; **a** | `b` [c](d)</code>" in page and "naïve\\<" in page


@pytest.mark.parametrize("batch", [None, object(), 5, (np.zeros((0, 9, 9)),), [[1], [2, 3]]])
def test_a_batch_with_nothing_to_show_does_no_harm(tmp_path, batch):
    assert [*sf.FeedMonitor(tmp_path, samples=2).watch([batch])] == [batch]


def test_by_default_the_logs_hold_lines_and_no_values(tmp_path):
    def items():
        token = "very" + "secret"
        for _ in range(12):
            time.sleep(0.03 if token else 0)
            yield np.array([token]), IMAGES

    list(sf.FeedMonitor(tmp_path, verbose=0).watch(items()))
    (file,) = (tmp_path / "feed/train").iterdir()
    assert b"time.sleep(0.03 if token else 0)" in file.read_bytes()
    assert b"verysecret" not in file.read_bytes() and not pictures(file.parent)


@pytest.mark.parametrize("samples", [-1, 1.5, "8"])
def test_a_bad_count_is_refused(samples):
    with pytest.raises(sf.FeedError, match="samples"):
        sf.FeedMonitor(samples=samples)
