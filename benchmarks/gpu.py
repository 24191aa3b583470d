"""The race and the idle figures on this machine's GPU, or in a smaller size on its CPU.

It uses KERAS_BACKEND, or else the first of torch, JAX and TensorFlow that is installed. It exits
with an error if our input trains to other weights than plain arrays do.
"""

import argparse
import contextlib
import functools
import importlib.util
import os
import statistics
import sys
import tempfile
import time
import warnings
from unittest import mock

INSTALLED = [name for name in ("torch", "jax", "tensorflow") if importlib.util.find_spec(name)]
BACKEND = os.environ.setdefault("KERAS_BACKEND", INSTALLED[0])

import keras  # noqa: E402
import numpy as np  # noqa: E402
from harness.readings import last_points  # noqa: E402
from harness.rounds import alternate, spread  # noqa: E402

import keras_sharedfeed as sf  # noqa: E402
from keras_sharedfeed.bridge.devices.detect import current_device  # noqa: E402

HAS_GPU = bool(current_device().gpus)
BATCH, SIDE, STEPS, WIDTH = (64, 224, 60, 64) if HAS_GPU else (16, 96, 40, 16)
WORKERS = min(8, os.cpu_count())
TOLERANCE = 0.01  # of the distance that training moves the weights. A GPU's sums vary
IDLE_SECONDS = 4
PACES = 0.5, 1.25, 2, 4  # A batch takes so many steps' time to build.
MODES = "on", "unpinned", "off"


def images(dtype):
    rng = np.random.default_rng(0)
    x = rng.integers(256, size=(BATCH * STEPS, SIDE, SIDE, 3), dtype="uint8").astype(dtype)
    return x, rng.normal(size=(len(x), 1)).astype("float32")


def convnet(dtype, depth):
    keras.utils.set_random_seed(0)
    stem = [keras.layers.Rescaling(1 / 128, -1), keras.layers.Conv2D(WIDTH, 4, 4)]
    body = [keras.layers.Conv2D(WIDTH, 3, padding="same", activation="tanh") for _ in range(depth)]
    head = [keras.layers.AveragePooling2D(8), keras.layers.Flatten(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((SIDE, SIDE, 3), dtype=dtype), *stem, *body, *head])
    model.compile(keras.optimizers.SGD(1e-3), "mse")
    return model


def weights(model):
    return np.concatenate([weight.ravel() for weight in model.get_weights()])


class Slices(keras.utils.PyDataset):
    def __init__(self, x, y):
        super().__init__(workers=WORKERS)
        self.x, self.y = x, y

    def __len__(self):
        return STEPS

    def __getitem__(self, index):
        rows = np.arange(index * BATCH, (index + 1) * BATCH)  # gathered, as when shuffled
        return self.x[rows], self.y[rows]


def data_loader(x, y):
    import torch

    samples = torch.utils.data.TensorDataset(torch.from_numpy(x), torch.from_numpy(y))
    pinned = torch.cuda.is_available()
    return torch.utils.data.DataLoader(
        samples, BATCH, num_workers=WORKERS, pin_memory=pinned, persistent_workers=True
    )


def entrants(x, y, ours):
    """Each with `fit`'s arguments and SHAREDFEED_STAGING. Arrays come first, and ours last."""
    yield "plain arrays", {"x": x, "y": y, "batch_size": BATCH}, "on"
    yield "PyDataset", {"x": Slices(x, y)}, "on"
    if "torch" in INSTALLED:
        yield "DataLoader, pinned if it can be", {"x": data_loader(x, y)}, "on"
    for mode in MODES:
        data = ours.enter_context(sf.SharedQueueDataset((x, y), BATCH))
        yield f"sharedfeed, staging {mode}", {"x": data}, mode


def samples_a_second(model, arguments, mode):
    with mock.patch.dict(os.environ, SHAREDFEED_STAGING=mode):
        began = time.perf_counter()
        model.fit(**arguments, shuffle=False, verbose=0)
        return BATCH * STEPS / (time.perf_counter() - began)


def race(dtype, rounds):
    """The result is whether ours trained as plain arrays did."""
    with contextlib.ExitStack() as ours:
        names, *rest = zip(*entrants(*images(dtype), ours), strict=True)
        models = [convnet(dtype, depth=1) for _ in names]
        start = weights(models[0])
        epochs = [functools.partial(samples_a_second, *e) for e in zip(models, *rest, strict=True)]
        alternate(epochs, 1)  # which compiles, and starts the workers
        rates = alternate(epochs, rounds)
    moves = [weights(model) - start for model in models]
    errors = [np.linalg.norm(move - moves[0]) / np.linalg.norm(moves[0]) for move in moves]
    best = max(map(statistics.median, rates[: -len(MODES)]))
    print(
        f"\n| {BATCH}x{SIDE}x{SIDE}x3 {dtype} | samples/s | over the best peer | weights off by |"
    )
    print("| --- | --: | --: | --: |")
    for name, rate, error in zip(names, rates, errors, strict=True):
        print(f"| {name} | {spread(rate)} | {statistics.median(rate) / best:.2f} | {error:.0e} |")
    return all(error < TOLERANCE for error in errors[-len(MODES) :])


def device_seconds(model, batch):
    """Of a step, with its batch on the device already and nothing between it and the next."""
    batch = tuple(keras.ops.copy(keras.ops.convert_to_tensor(field)) for field in batch)
    model.train_on_batch(*batch)
    kinds = "trainable", "non_trainable", "optimizer", "metrics"
    state = BACKEND == "jax" and model._get_jax_state(**{f"{k}_variables": True for k in kinds})
    for count in (5, STEPS):
        began = time.perf_counter()
        for _ in range(count):
            if state:
                logs, state = model.train_function(state, iter([batch]))
            else:
                logs = model.train_function([batch])
        keras.ops.convert_to_numpy(logs["loss"])
    return (time.perf_counter() - began) / STEPS


def idle_figures():
    x, y = images("uint8")
    step = device_seconds(convnet("uint8", depth=12), (x[:BATCH], y[:BATCH]))
    print(f"\n| a batch, for a step of {step * 1000:.1f} ms | idle by timing | input wait | NVML |")
    print("| --: | --: | --: | --: |")
    model = convnet("uint8", depth=12)
    for pace in PACES:
        pause = lambda batch, seconds=pace * step: time.sleep(seconds) or batch  # noqa: E731
        data = sf.SharedQueueDataset((x, y), BATCH, batch_transform=pause, workers=1)
        steps = round(IDLE_SECONDS / max(1, pace) / step) + 5
        with data, tempfile.TemporaryDirectory() as logs:
            monitor = sf.FeedMonitor(logs, "epoch", verbose=0)
            model.fit(data, steps_per_epoch=steps, epochs=2, callbacks=[monitor], verbose=0)
            logged = last_points(logs)
        idle = max(0, 1 - step * logged["throughput/samples_per_second"] / BATCH)
        nvml = [f"{logged[tag]:.0%}" for tag in logged if "gpu" in tag and "fraction" in tag]
        wait = logged["idle/input_wait_fraction"]
        print(f"| {pace} steps | {idle:.0%} | {wait:.0%} | {', '.join(nvml) or 'none'} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    warnings.filterwarnings("ignore", r".*(os\.fork|shuffle=)")
    sys.stdout.reconfigure(line_buffering=True)
    print(f"Keras {keras.__version__} on {BACKEND}, {'a GPU' if HAS_GPU else 'the CPU'}")
    alike = [race(dtype, args.rounds) for dtype in ("float32", "uint8")]
    idle_figures()
    sys.exit(
        None if all(alike) else "SharedQueueDataset trained to other weights than plain arrays."
    )
