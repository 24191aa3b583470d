"""Check that the benchmarks still work, by running a part of each in a tiny size.

It prints no figures, since they would mean nothing. It exits with an error if any benchmark fails.
Each check runs in a process of its own, so it may shrink the constants of its benchmark.
"""

import argparse
import importlib.util
import queue
import shutil
import sys
import tempfile
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cloudpickle
from harness.heats import Track, heat
from harness.loaders import LOADERS, OURS
from harness.workloads import RACED, Waiting, Workload

HERE = Path(__file__).parent


def check_race(race, folder):
    Workload.stored = 128
    for name in LOADERS:
        if name != "SPDL" or importlib.util.find_spec("spdl"):
            assert heat("small", name, LOADERS[name][1][0])["samples_per_second"] > 0
    assert race.copying("images")() == RACED["images"].batch_size
    here = {False: types.SimpleNamespace(run=heat)}
    race.report("jpeg", table := race.race(here, "jpeg", [OURS, race.OPS], 1, limits=False))
    race.summary({"jpeg": table})


def check_versions(versions, folder):
    assert heat("epochs", versions.OURS, {})["samples_per_second"] > 0


def check_gpu(gpu, folder):
    gpu.BATCH, gpu.SIDE, gpu.STEPS, gpu.WIDTH, gpu.IDLE_SECONDS = 2, 32, 3, 2, 0
    gpu.INSTALLED = ["tensorflow"]  # A DataLoader that forks beside TensorFlow may hang.
    gpu.MODES, gpu.PACES = ["on"], [2]
    assert gpu.race("uint8", 1), "it trained to other weights than plain arrays"
    gpu.idle_figures()


def check_images(images, folder):
    images.FILES = 2 * images.BATCH
    images.photos.DISTINCT = images.photos.CLASSES
    images.photos.write_folder(photos := folder / "photos", images.SMALL, images.FILES, 90)
    assert images.decoding(photos)() > 0
    assert images.heat(str(photos), "augment", *images.CACHED["augment"])["samples_per_second"] > 0


def check_cliffs(cliffs, folder):
    cliffs.ROWS, cliffs.SIDE, cliffs.BATCHES = 512, 16, 1
    cliffs.ragged(1), cliffs.patches(1), cliffs.interleaves(1)


def check_moving_over(moving_over, folder):
    moving_over.VALUES, moving_over.ROWS = 200, 8
    moving_over.windows(1), moving_over.tf_data(1)


def check_text(text, folder):
    text.SECONDS, text.DOCUMENTS, text.STEP, text.LENGTHS = 0.01, 200, 20, 1000
    text.packing(1), text.resuming(1), text.buckets(1)


def check_libraries(libraries, folder):
    libraries.SECONDS, libraries.WORKERS = 0.01, {}
    source, peers = libraries.table(folder)
    libraries.race("table", source, peers[-1:], 1)


def check_dask_workers(dask_workers, folder):
    dask_workers.SECONDS = 0.1
    with dask_workers.cluster(1) as address:
        rate, _ = dask_workers.cost(address, dask_workers.TINY)
    assert rate > 0


def small_tables(folder):
    from harness import tables

    tables.ROWS = 2 * tables.BATCH
    tables.make_files(folder, [1])
    return folder / "1.csv", folder / "1.tfrecord"


def check_files(files, folder):
    _, records = small_tables(folder)
    with files.ours(records) as ours:
        rows = [sum(len(label) for _, label in side) for side in (ours, files.theirs(records))]
    assert rows[0] == rows[1] > 0, rows


def check_indexing(indexing, folder):
    csv, _ = small_tables(folder)
    with indexing.http_server(folder, delay=0) as server:
        assert indexing.measure(f"{server.url}/{csv.name}")["total"] > 0


def check_chaos(chaos, folder):
    cloudpickle.register_pickle_by_value(chaos)  # Producers need not import it, and Keras with it.
    assert chaos.compare(kills=1), "the batches or the weights differ"


def check_monitor(monitor, folder):
    monitor.WARM_UP_SECONDS = 0.1
    assert all(monitor.one_round("ours", 0.1) > 0)


def check_overheads(overheads, folder):
    overheads.ROWS = 640
    overheads.changes(1)


def check_self_tuning(self_tuning, folder):
    advised, gain = self_tuning.advice_for(Waiting, {"workers": 1})
    assert "workers" in advised and gain > 1, (advised, gain)


def check_planted(planted, folder):
    planted.STEPS, planted.EPOCHS = 20, 1
    planted.PROGRAMS[name := "generator, Python"].advised = None
    row = planted.measure(name)
    assert row["finding"].endswith("generator") and row["share"][0] > 0, row


def check_queues(queues, folder):
    assert queues.megabytes_a_second(queues.ours(), 2) > 0


def check_conditions(conditions, folder):
    conditions.fit(folder, conditions.sf.SharedQueueDataset(conditions.Small(), 32), None, 0, 50)
    (file,) = folder.rglob("events.*")
    assert {*conditions.PANELS, "diagnosis"} <= conditions.series(file).keys()


def check_device_wait(device_wait, folder):
    device_wait.STEPS = 5
    idle, _, logged = device_wait.train(device_wait.slow_model(0.01), 0.02, 1)
    assert 0 < idle < 1 and {"idle/input_wait_fraction", "producers/count"} <= logged.keys()


CHECKS = {
    name.removeprefix("check_"): check
    for name, check in globals().items()
    if name.startswith("check_")
}


def run_check(name):
    """Imports a benchmark and checks it, with each timed `fit` cut to a dozen steps."""
    from harness import timing

    stock = timing.Stopwatch
    timing.Stopwatch = lambda work, **_: stock(work, warm_up=0, seconds=0, least_steps=2)
    with tempfile.TemporaryDirectory() as folder:
        CHECKS[name](importlib.import_module(name), Path(folder))


def passes(name, tracks):
    track = tracks.get()
    try:
        on_jax = name == "device_wait"
        (Track(False, KERAS_BACKEND="jax") if on_jax else track).call(run_check, name)
    except SystemExit as failure:
        print(f"{name}.py FAILED: {failure}", flush=True)
        return False
    finally:
        tracks.put(track)
    print(f"{name}.py works", flush=True)
    return True


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=list(CHECKS))
    names = parser.parse_args().only
    index = (HERE / "README.md").read_text(encoding="utf-8")
    for path in HERE.glob("*.py"):
        if path.stem not in (*CHECKS, "smoke") or f"benchmarks/{path.name}" not in index:
            sys.exit(f"{path.name} needs a check in smoke.py, and a row in README.md.")
    if "device_wait" in names and not shutil.which("c++"):
        print("device_wait.py is left out, since it needs a C++ compiler")
        names.remove("device_wait")
    with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor(2) as pool:
        variables = {"KERAS_BACKEND": "tensorflow", "SHAREDFEED_CACHE": cache}
        tracks = queue.SimpleQueue()
        for track in pool.map(lambda _: Track(False, **variables), range(2)):
            tracks.put(track)
        sys.exit(not all([*pool.map(lambda name: passes(name, tracks), names)]))
