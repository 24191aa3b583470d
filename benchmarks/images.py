"""Race `read_images`, `cache` and `augment` through `model.fit`. Run nothing else meanwhile.

    python benchmarks/images.py [--parts small cached augmented] [--rounds 3]

Heats and rounds are those of race.py.
"""

import argparse
import functools
import os
import signal
import tempfile
import time
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from harness import augmented, photos
from harness.heats import Track, never_closed
from harness.limits import on_all_cores
from harness.loaders import CORES, OURS
from harness.photos import BATCH, SIDE
from harness.rounds import alternate, best_of, label, speed, spread

FILES = 8192
LOADERS = {
    OURS: photos.ours,
    "image_dataset_from_directory": photos.from_directory,
    "tf.data": photos.tf_data,
    "DataLoader with OpenCV": photos.data_loader,
    "augment": augmented.ours,
    "Keras's layers": augmented.stock,
    "DataLoader with Albumentations": augmented.data_loader,
}
DECODING = {
    OURS: [{}],
    "image_dataset_from_directory": [{}],
    "tf.data": [{"dtype": "uint8"}, {"dtype": "float32"}],
    "DataLoader with OpenCV": [{"num_workers": CORES}, {"num_workers": 2 * CORES}],
}
# These are told the photos' size, so they would blur any smaller one in the folder.
REDUCING = {f"{name}, at a quarter": [{"ratio": 4}] for name in [*DECODING][2:]}
CACHED = {
    "augment": [{"kind": "crop", "cached": True}],
    "augment, on disk": [{"kind": "crop", "cached": True, "path": True}],
    f"{OURS}, by hand": [{"augments": True, "cached": True}],
    f"{OURS}, with no transform": [{"cached": True}],
    "tf.data": [{"cached": True}],
    "image_dataset_from_directory": [{}],
}
AUGMENTED = {
    "augment": [{"kind": "five"}],
    "Keras's layers": [{"kind": "five"}],
    "DataLoader with Albumentations": DECODING["DataLoader with OpenCV"],
}
BY_HAND = {
    "augment": [{"kind": "five", "cached": True}],
    "augment, by hand": [{"kind": "by hand", "cached": True}],
}
RAND_AUGMENT = {
    "augment": [{"kind": "RandAugment", "cached": True}],
    "Keras's layers": [{"kind": "RandAugment"}],
}


def heat(folder, name, settings, is_first_pass=False):
    from harness.timing import time_fit, trivial_model

    if settings.get("path"):
        settings = {**settings, "path": Path(folder).with_name("cache")}
    data = LOADERS[name.partition(",")[0]](folder, **settings)
    never_closed.callback(id, data)
    is_float = name.startswith(("image_dataset", "Keras")) or settings.get("dtype") == "float32"
    model = trivial_model((SIDE, SIDE, 3), "float32" if is_float else "uint8")
    work, batches = types.SimpleNamespace(batch_size=BATCH, step_seconds=0), FILES // BATCH
    if is_first_pass:  # all of it that follows the warm-up
        return time_fit(data, work, model=model, warm_up=0, least_steps=8, last_step=batches - 8)
    # Cached passes are so short that the queue takes a few of them to find its depth.
    timing = {"least_steps": batches + 20, "seconds": 8} if settings.get("cached") else {}
    if settings == {"kind": "RandAugment"}:  # A step takes seconds, and tracing far longer.
        signal.alarm(600)
        return time_fit(data, work, model=model, least_steps=4, last_step=16)
    result = time_fit(data, work, model=model, **timing)
    images, _ = next(iter(data))
    assert tuple(images.shape) == (BATCH, SIDE, SIDE, 3)
    assert np.asarray(images).std() > 20
    return result


def decoding(folder):
    """For `on_all_cores`: the decoder alone, on files that are in memory."""
    from keras_sharedfeed.io.images.decoder import Decoder

    photos.cv2.setNumThreads(0)
    files = [Path(path).read_bytes() for path in photos.listed(folder)[0][:: FILES // 32 + 1]]
    decoder, out = Decoder((SIDE, SIDE), "rgb", "bilinear", False), np.empty((SIDE, SIDE, 3), "u1")
    return lambda: len([decoder.decode(file, out) for file in files])


def cropping(_):
    """Likewise: one copy of each sample's middle, with no draw and no flip."""
    side = photos.STORED_SIDE
    stored = np.ones((FILES // CORES, side, side, 3), "uint8")
    out, rng = np.ones((8, BATCH, SIDE, SIDE, 3), "uint8"), np.random.default_rng(0)

    def batch():
        for row, index in zip(
            out[rng.integers(8)], rng.integers(len(stored), size=BATCH), strict=True
        ):
            row[...] = stored[index, 16 : 16 + SIDE, 16 : 16 + SIDE]
        return BATCH

    return batch


def race(title, folder, entrants, limit=None):
    """The first entrant is ours."""
    tries = {
        (name, tuned): [
            (settings, functools.partial(tracks[tuned].call, heat, folder, name, settings))
            for settings in all_settings
        ]
        for name, all_settings in entrants.items()
        for tuned in ([False] if name.startswith((OURS, "augment")) else [False, True])
    }
    if limit:
        bare = functools.partial(on_all_cores, limit, folder)
        tries[limit.__name__ + " alone", False] = [({}, bare)]
    table = best_of(tries, args.rounds)
    print(f"\n### {title}\n\n| loader | samples/s | ours over it |\n| --- | --: | --: |")
    for entrant, (_, results) in sorted(table.items(), key=lambda row: -speed(row[1][1])):
        rates = spread([result["samples_per_second"] for result in results])
        ratio = speed(table[next(iter(tries))][1]) / speed(results)
        print(f"| {label(*entrant)} | {rates} | {ratio:.2f} |", flush=True)


def first_pass(folder):
    def one(**settings):
        for file in Path(folder).with_name("cache").glob("*"):
            file.unlink()
        return tracks[False].call(heat, folder, OURS, {"augments": True, **settings}, True)

    ways = {
        "no cache": {},
        "no cache, but each image is written to fresh memory": {"writes": True},
        "in memory": {"cached": True},
        "on disk": {"cached": True, "path": True},
    }
    results = alternate([functools.partial(one, **way) for way in ways.values()], args.rounds)
    print("\n### The first pass\n\n| cache | samples/s | ratio |\n| --- | --: | --: |")
    for name, some in zip(ways, results, strict=True):
        rates = spread([result["samples_per_second"] for result in some])
        print(f"| {name} | {rates} | {speed(some) / speed(results[0]):.2f} |", flush=True)


def job(folder, path, seed):
    from harness.timing import trivial_model

    with photos.ours(folder, augments=True, cached=True, path=path, seed=seed) as data:
        trivial_model((SIDE, SIDE, 3), "uint8").fit(data, verbose=0)
        stats = data.stats()
    return {"decodes": stats.samples * (1 - stats.cache_hit_fraction)}


def sweep(folder):
    others = [Track(False) for _ in range(4)]
    print("\n### Four jobs at once on one path\n\n| seeds | decodes a sample |\n| --- | --: |")
    for name, seeds in {"different": range(4), "the same": [0] * 4}.items():
        with tempfile.TemporaryDirectory() as path, ThreadPoolExecutor(4) as pool:
            jobs = [
                pool.submit(t.call, job, folder, path, n)
                for t, n in zip(others, seeds, strict=True)
            ]
            results = [one.result() for one in jobs]
        print(f"| {name} | {sum(one['decodes'] for one in results) / FILES:.3f} |", flush=True)


def listing(folder):
    from harness.timing import pss

    import keras_sharedfeed as sf

    for name in range(1000):
        first = Path(folder, f"class_{name}", "first.jpg")
        first.parent.mkdir(parents=True)
        photos.cv2.imwrite(str(first), np.zeros((8, 8, 3), "uint8"))
        for number in range(999):
            os.link(first, first.with_name(f"photo_{number:06}.jpg"))
    began = time.perf_counter()
    images = sf.read_images(folder, image_size=8)
    print(f"\n{len(images):,} files are listed in {time.perf_counter() - began:.1f} s.")
    for workers in (1, 4):
        with sf.SharedQueueDataset(images, BATCH, shuffle=True, workers=workers) as data:
            for _ in zip(range(2000), data, strict=False):
                pass
            print(f"With {workers} producers, all processes take {pss():,.0f} MB.")


def folder_of(size):
    if not os.path.exists(folder := os.path.join(root, f"{size[0]}x{size[1]}")):
        photos.write_folder(folder, size, FILES, args.quality)
    return folder


SMALL, LARGE = (500, 375), (2000, 1500)
PARTS = {
    "small": lambda: race("500x375 to 224x224", folder_of(SMALL), DECODING, decoding),
    "large": lambda: race("2000x1500", folder_of(LARGE), DECODING | REDUCING, decoding),
    "cached": lambda: race("Cached, cropped and flipped", folder_of(SMALL), CACHED, cropping),
    "augmented": lambda: race("Five random layers", folder_of(SMALL), AUGMENTED),
    "by_hand": lambda: race("Five random layers, cached", folder_of(SMALL), BY_HAND),
    "rand_augment": lambda: race("RandAugment, cached", folder_of(SMALL), RAND_AUGMENT),
    "first": lambda: first_pass(folder_of(SMALL)),
    "sweep": lambda: sweep(folder_of(SMALL)),
    "listing": lambda: listing(os.path.join(root, "million")),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--quality", type=int, default=90, help="of the JPEG files")
    args = parser.parse_args()
    tracks = {tuned: Track(tuned) for tuned in (False, True)}
    with tempfile.TemporaryDirectory() as root:
        for part in args.parts:
            PARTS[part]()
