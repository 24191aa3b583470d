"""A cache with a `path` serves later and concurrent runs, and never a stale or damaged sample."""

import argparse
import functools
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pandas as pd
import pytest
from marks import linux, unwarned
from support import Counted, eventually, finish, flat, room_for, run_script, start_script

import keras_sharedfeed as sf

pytestmark = unwarned


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def run(folder):
    """The values of one pass through a new cache, and the share that it had ready."""

    def one_pass(source, transform=None, **options):
        cached = sf.cache(source, transform, path=folder, **options)
        with sf.SharedQueueDataset(cached, 100, workers=0) as data:
            return flat(data), data.stats().cache_hit_fraction

    return one_pass


JOB = "io/cache/logged_job.py"


@linux
def test_jobs_at_once_and_later_share_the_work(tmp_path):
    plans = [(0, 0), (0, 2), (1, 0), (2, 1)]  # two of them in the same order
    for job in [start_script(tmp_path, JOB, seed, 4, workers) for seed, workers in plans]:
        finish(job)
    run_script(tmp_path, JOB, 3, 0, 0)
    assert 600 <= len((tmp_path / "calls").read_text().split()) < 800  # Six processes check some.


@linux
def test_jobs_that_are_killed_leave_what_they_stored_and_nothing_wrong(tmp_path):
    calls = tmp_path / "calls"
    for count in (100, 200, 300):
        job = start_script(tmp_path, JOB, count, 0, 0)
        eventually(lambda: calls.exists() and len(calls.read_text().split()) > count)  # noqa: B023
        job.kill()
        finish(job, status=None)
    run_script(tmp_path, JOB, 0, 0, 0)
    assert 600 <= len(calls.read_text().split()) <= 680


SCRIPT = """
import argparse, functools
import numpy as np
OFFSET, TABLE, CONFIG = 1, np.zeros(5000), {"gain": 1, "seed": 0}
args = argparse.Namespace(size=1, rate=0.1)
class Base:
    shift = 0
    @property
    def extra(self): return 0
class Scaler(Base):
    def __init__(self, by): self.by = by
    def __call__(self, x): return x * self.by + self.shift + self.extra
@functools.cache
def helper(x, power=1): return x ** power
def make(bias):
    def load(x, scale):
        return scale(helper(x)) * CONFIG["gain"] * args.size + OFFSET + bias + TABLE.sum()
    return load
transform = functools.partial(make(0), scale=Scaler(1))
source = [2, 3]
"""
EDITS = {
    "a global": ("= 1, np", "= 2, np"),
    "one number of an array": ("args = ", "TABLE[4321] = 1; args = "),
    "a key that it reads": ('"gain": 1', '"gain": 2'),
    "an option that it reads": ("size=1", "size=2"),
    "a base class's attribute": ("shift = 0", "shift = 1"),
    "a property": ("return 0", "return 1"),
    "a method": ("x * self.by", "x + self.by"),
    "a decorated helper": ("x ** power", "x - power"),
    "a default": ("power=1", "power=2"),
    "a closure": ("make(0)", "make(1)"),
    "an argument": ("Scaler(1)", "Scaler(2)"),
    "the source": ("[2, 3]", "[3, 2]"),
}
HARMLESS_EDITS = {
    "a comment": ("def make", "# now on another line\ndef make"),
    "another option": ("rate=0.1", "rate=0.2"),
}


@pytest.mark.parametrize("edit", EDITS | HARMLESS_EDITS)
def test_a_change_is_noticed_if_samples_can_depend_on_it(run, edit):
    def program(text):
        exec(text, names := {"__name__": "__main__"})
        return names["source"], names["transform"]

    assert run(*program(SCRIPT)) == ([3, 4], 0)
    source, transform = program(SCRIPT.replace(*(EDITS | HARMLESS_EDITS)[edit]))
    assert run(source, transform) == ([*map(transform, source)], edit in HARMLESS_EDITS)


def write(path, value):
    """As `cp -p` would leave it: of the same size and time."""
    before = path.stat() if path.exists() else None
    cv2.imwrite(str(path), np.full((1, 1), value, "uint8"))
    if before:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        while path.stat().st_ctime_ns == before.st_ctime_ns:  # the clock is coarse
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def by_opencv(path):
    return cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)


def by_python(folder, number):
    return cv2.imdecode(np.frombuffer((folder / f"n{number}.bmp").read_bytes(), "uint8"), 0)


def in_a_thread(folder, number):
    with ThreadPoolExecutor() as pool:
        return pool.submit(by_python, folder, number).result()


def listed_in(folder):
    if not (path := folder.with_name("names.csv")).exists():
        path.write_text("\n".join(["file", *(path.name for path in paths_in(folder))]))
    return sf.read_csv(path)


def of_last_file(folder):
    """It reads its table at the first call only."""
    table = functools.cache(lambda: by_opencv(folder / "n19.bmp"))
    return lambda number: table() * 0 + number + (table() - 19) * (number == 19)


def paths_in(folder):
    return [folder / f"n{number}.bmp" for number in range(20)]


def images_in(folder):
    return sf.read_images(paths_in(folder), labels=None, color_mode="grayscale")


READERS = {
    "read_images": lambda at: (images_in(at),),
    "a cache of it": lambda at: (sf.cache(images_in(at)), np.copy),
    "Python's open": lambda at: (range(20), functools.partial(by_python, at)),
    "paths": lambda at: (paths_in(at), by_opencv),
    "a frame": lambda at: (
        pd.DataFrame({"file": [path.name for path in paths_in(at)]}),
        lambda row: by_opencv(at / row["file"]),
    ),
    "ids": lambda at: (
        np.array([path.stem for path in paths_in(at)]),
        lambda name: by_opencv(f"{at}/{name}.bmp"),
    ),
    "another thread": lambda at: (range(20), functools.partial(in_a_thread, at)),
    "a file of names": lambda at: (listed_in(at), lambda row: by_opencv(at / row["file"])),
    "a table": lambda at: (range(20), of_last_file(at)),
}


@linux
@pytest.mark.parametrize("reader", READERS)
def test_a_changed_file_is_noticed(run, tmp_path, reader):
    (data := tmp_path / "data").mkdir()
    for number, path in enumerate(paths_in(data)):
        write(path, number)
    assert [run(*READERS[reader](data)) for _ in range(2)] == [([*range(20)], n) for n in (0, 1)]
    write(path, 99)
    values, hits = run(*READERS[reader](data))
    assert values == [*range(19), 99]
    assert hits == (0 if reader in ("paths", "a frame", "ids", "a table") else 0.95)
    assert run(*READERS[reader](data)) == (values, 1)


def test_a_memmap_and_a_readers_options_count(run, tmp_path):
    for values in ([1, 2, 3], [1, 2, 4, 5]):
        np.save(tmp_path / "rows.npy", values)
        for rows in (slice(2), slice(1, 3), slice(1, 3)):
            assert run(np.load(tmp_path / "rows.npy", "r")[rows])[0] == values[rows]
    write(tmp_path / "one.bmp", 7)
    images = functools.partial(sf.read_images, tmp_path / "one.bmp", labels=None)
    assert [run(images(image_size=size))[1] for size in (1, 2, 1)] == [0, 0, 1]


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=linux)])
def test_a_change_after_the_cache_was_made_spoils_no_other_run(dataset, run, folder, workers):
    options = argparse.Namespace(scale=1)
    scaled = lambda number: number * options.scale  # noqa: E731
    cached = sf.cache([1, 2], scaled, path=folder)
    cached[0]
    options.scale = 10
    assert flat(dataset(cached, 2, workers=workers)) == [10, 20]
    options.scale = 1
    assert run([1, 2], scaled) == ([1, 2], 0.5)


def test_a_change_between_epochs_acts_and_spoils_no_other_run(dataset, run, folder):
    options = argparse.Namespace(scale=1)
    scaled = lambda number: number * options.scale  # noqa: E731
    data = dataset(sf.cache([1, 2], scaled, path=folder), 1, workers=0)
    next(iter(data))
    options.scale = 10
    assert flat(data) == [10, 20]
    options.scale = 1
    assert run([1, 2], scaled)[0] == [1, 2]


def test_an_object_that_cannot_be_looked_into_is_left_to_the_check(run):
    contrast, lock = cv2.createCLAHE(), threading.Lock()
    limit = lambda _: lock and contrast.getClipLimit()  # noqa: E731
    assert [run([1], limit) for _ in range(2)] == [([40], 0), ([40], 1)]
    contrast.setClipLimit(2)
    with pytest.warns(sf.FeedWarning, match="stale"):
        assert run([1], limit) == ([2], 0)


def test_damage_anywhere_costs_speed_only(run, folder):
    rng, expected = np.random.default_rng(0), [*range(20)]
    for trial in range(60):
        shutil.rmtree(folder, ignore_errors=True)
        run(range(20))
        (file,) = folder.glob("*.cache")
        data = bytearray(file.read_bytes())
        at = rng.integers(len(data))
        match trial % 4:
            case 0:
                data[at] ^= 1 << rng.integers(8)
            case 1:
                data[at : at + 50] = rng.bytes(50)
            case 2:
                del data[at:]
            case 3:  # two entries change places
                data[64:112] = data[88:112] + data[64:88]
        file.write_bytes(data)
        assert run(range(20))[0] == expected
        assert run(range(20)) == (expected, 1)


@linux
def test_a_full_disk_costs_speed_only(run):
    rows = functools.partial(np.full, 1000)
    expected = np.repeat(range(20), 1000).tolist()
    with room_for(85_000), pytest.warns(sf.FeedWarning, match="cannot be written to the disk at"):
        assert run(range(20), rows) == (expected, 0)
    assert run(range(20), rows) == (expected, 0.5)


def test_outdated_files_make_way_and_others_stay(run, folder, tmp_path):
    in_use = sf.cache(Counted(tmp_path / "calls", 1), path=folder)
    in_use[0]
    (folder / "mine.txt").write_text("keep")
    for width in range(1000, 1006):
        run(range(10), functools.partial(np.full, width), max_bytes=200_000)
        time.sleep(0.01)
    assert sum(file.stat().st_size for file in folder.iterdir()) <= 200_000
    assert run(range(10), functools.partial(np.full, 1004))[1] == 1
    assert run(Counted(tmp_path / "calls", 1))[1] == 1
    assert (folder / "mine.txt").exists()


@linux
def test_a_cache_file_is_private(run, folder):
    run(range(3))
    assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o600}


@linux
@pytest.mark.parametrize("how", ["mode", "owner", "link"])
def test_a_file_that_another_user_could_have_written_is_not_read(run, folder, tmp_path, how):
    run(range(3))
    (file,) = folder.glob("*.cache")
    if how == "mode":
        file.chmod(0o620)
    elif how == "link":
        file.symlink_to(file.rename(tmp_path / "elsewhere"))
    elif os.geteuid():
        pytest.skip("only root can give a file away")
    else:
        os.chown(file, 12345, -1)
    assert [run(range(3)) for _ in range(2)] == [([0, 1, 2], 0), ([0, 1, 2], 1)]
