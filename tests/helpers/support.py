"""Shared by the tests. It imports no framework, since producers import it too."""

import collections
import contextlib
import importlib.util
import os
import re
import signal
import subprocess
import sys
import textwrap
import time
import uuid
from pathlib import Path

import numpy as np
import psutil

import keras_sharedfeed as sf

ROOT = Path(__file__).parents[2]
SCRIPTS = ROOT / "tests/scripts"
Pair = collections.namedtuple("Pair", "right left")
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


def ids(batches):
    """The ids in each batch, which are its first field or the batch itself."""
    return [(b[0] if isinstance(b, tuple) else b).reshape(-1).astype(int).tolist() for b in batches]


def flat(batches):
    return [sample for batch in ids(batches) for sample in batch]


def regression(n=50, width=4):
    """Inputs whose first column is the sample's id over 100, and their targets."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n, width)).astype("float32")
    x[:, 0] = np.arange(n) / 100
    return x, x.sum(axis=1, keepdims=True)


class Counted:
    """Sample `n` is a row of that number. Each reading is noted in a file, by whichever process."""

    def __init__(self, log, length, width=1):
        self.log, self.length, self.width = log, length, width

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        with open(self.log, "a") as log:
            print(index, file=log)
        return np.full(self.width, float(index))

    def calls(self):
        return collections.Counter(map(int, Path(self.log).read_text().split()))


def filled_queue(batches):
    queue = sf.SharedQueue(uuid.uuid4().hex)
    for batch in batches:
        queue.put(batch)
    queue.finish()
    return queue


def producers(parent=None):
    children = psutil.Process(parent).children(recursive=True)
    return [child for child in children if is_producer(child)]


def is_producer(process):
    try:
        command = process.cmdline()
        if "system.forks" in " ".join(command):  # A fork has the command line of its server.
            return process.parent().cmdline() == command
        return "processes.producer" in " ".join(command)
    except psutil.Error:
        return False


def shared_bytes():
    """Of the shared memory that this process holds open or has mapped, each page counted once."""
    files = {}
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # the listing's own
            if "memfd:" in os.readlink(path):
                files[str(path.stat().st_ino)] = path.stat().st_blocks * 512
    maps = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    closed = [row[0].split("-") for row in maps if "memfd:" in str(row) and row[4] not in files]
    return sum(files.values()) + sum(int(end, 16) - int(start, 16) for start, end in closed)


@contextlib.contextmanager
def room_for(nbytes):
    """Limits the size of files, as `ulimit -f` does."""
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def require(name):
    """Skips a test of a backend or a library that is not installed, except in CI."""
    import pytest

    if not (importlib.util.find_spec(name.partition(".")[0]) or os.getenv("CI")):
        pytest.skip(f'needs {name}: pip install ".[backends,libraries]"')


def library(name):
    require(name)
    return importlib.import_module(name)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition did not come true in time"
        time.sleep(0.02)
    return result


def kill(process):
    """Returns when the child has died and closed its files, which is some time after the signal."""
    process.kill()
    os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)  # its owner will reap it


def first_time(path):
    """True once, across all processes."""
    try:
        os.close(os.open(path, os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return False
    return True


def environment(**extra):
    path = os.pathsep.join([str(ROOT / "tests/helpers"), os.environ.get("PYTHONPATH", "")])
    return {**os.environ, "PYTHONPATH": path, **extra}


def source_of(script):
    """The text of a script, which is given as a path within tests/scripts or as the code itself."""
    if re.fullmatch(r"[\w/]+\.py", script):
        return (SCRIPTS / script).read_text(encoding="utf-8")
    return textwrap.dedent(script)


def write_script(folder, script, name="script.py"):
    """Copies a script to a folder, so that it runs as a user's own: see `source_of`.

    The file appears in one step, since a process that was started from it before may be opening it.
    """
    partial = Path(folder, f"{name}.partial")
    partial.write_text(source_of(script), encoding="utf-8")
    return partial.replace(Path(folder, name))


def python(command, forked=False, **options):
    """Starts `python *command`. `forked`: with TensorFlow, and Keras on it, imported already."""
    if forked:
        from forked import Forked

        return Forked(command, **options)
    return subprocess.Popen([sys.executable, "-u", *map(str, command)], text=True, **options)


def start_script(folder, script, *args, env=None, **options):
    command, env = [write_script(folder, script), *args], environment(**(env or {}))
    return python(command, cwd=folder, env=env, **PIPES, **options)


def finish(process, status=0, seconds=240):
    try:
        out, err = process.communicate(timeout=seconds)
    except subprocess.TimeoutExpired as error:
        error.add_note(whereabouts(process))
        raise
    finally:
        process.kill()
    assert status is None or process.returncode == status, f"{out}\n{err}"
    return out, err


def whereabouts(process):
    """What a process that hangs has printed, and its stacks: see startup/sitecustomize.py."""
    if sys.platform == "win32" or not isinstance(process, subprocess.Popen):
        return "Its stacks are not known."
    process.send_signal(signal.SIGUSR2)
    try:
        printed = process.communicate(timeout=2)
    except subprocess.TimeoutExpired as error:
        printed = [text.decode(errors="replace") for text in (error.stdout, error.stderr) if text]
    return "\n".join([f"Its status: {process.poll()}", *(text[-8000:] for text in printed if text)])


def run_script(folder, script, *args, status=0, **options):
    return finish(start_script(folder, script, *args, **options), status)[0]


def scalars(run):
    """tag -> [(step, value)], read with TensorBoard's own loader."""
    from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

    points = {}
    for path in sorted(Path(run).glob("events.*")):
        for event in EventFileLoader(str(path)).Load():
            for value in event.summary.value:
                if value.tag != "custom_scalars__config__":
                    tensor = value.tensor
                    number = tensor.float_val[0] if tensor.float_val else tensor.string_val[0]
                    points.setdefault(value.tag, []).append((event.step, number))
    return points


def median(points):
    return float(np.median([value for _, value in points]))


def columns_of(source):
    """All rows of a file source without a label."""
    with sf.SharedQueueDataset(source, 10**6, workers=0) as data:
        (batch,) = data
    return batch
