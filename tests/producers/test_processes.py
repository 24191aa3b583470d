"""User code gets an ordinary Python process, and an error says what really happened."""

import gc
import gzip
import importlib
import os
import subprocess
import sys
import time
import uuid

import numpy as np
import psutil
import pytest
from marks import everywhere, linux
from support import (
    eventually,
    first_time,
    flat,
    is_alive,
    kill,
    run_script,
    shared_bytes,
    source_of,
    write_script,
)

import keras_sharedfeed as sf
from keras_sharedfeed.system.process import ChildProcess

pytestmark = linux


def test_an_exception_in_the_script_shows_its_file_and_line(tmp_path):
    printed = run_script(tmp_path, "producers/failing_transform.py")
    assert f'File "{tmp_path}/script.py", line 7, in inner\n    return [1 // sample' in printed
    assert "dynamic-code" not in printed


def test_an_exception_in_a_notebook_shows_its_line(tmp_path):
    cells = "import keras_sharedfeed", source_of("producers/failing_transform.py")
    env = {"IPYTHONDIR": str(tmp_path)}
    printed = run_script(tmp_path, "producers/run_in_a_notebook.py", *cells, env=env)
    assert "in inner\n    return [1 // sample" in printed


def test_cached_functions_of_the_script_reach_the_producers(tmp_path):
    script = "producers/cached_functions.py"
    numbers = run_script(tmp_path, script).replace("[", "").replace("]", "").split()
    assert [*map(int, numbers)] == [55, 23416728348467685, 56, 23416728348467686]


def test_a_transform_whose_decorator_pickles_it_by_name_is_read_in_a_thread(tmp_path):
    notice, batch = run_script(tmp_path, "producers/decorator_pickled_by_name.py").splitlines()
    assert "double exists only in the main script" in notice and batch == "[2 4]"


def test_the_settings_of_keras_carry_over(tmp_path):
    (tmp_path / "late.py").write_text("import keras\nAT_IMPORT = keras.config.image_data_format()")
    printed = run_script(tmp_path, "producers/keras_settings.py", forked=True)
    assert printed == "channels_first float64 0.5 mixed_float16\n" * 2


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_multiprocessing_works_in_a_generator_as_it_does_in_the_trainer(tmp_path, method):
    script = "producers/multiprocessing_in_a_generator.py"
    assert run_script(tmp_path, script, method) == f"0 1 4 9 -15 -15 {len(method)}\n" * 2


@everywhere
@pytest.mark.parametrize("code", [0, 3, "no data"])
def test_sys_exit_in_user_code_is_raised_in_the_trainer(dataset, options, code):
    data = dataset(range(8), 2, transform=lambda i: sys.exit(code) if i == 5 else i, **options)
    delivered = []
    with pytest.raises(SystemExit) as caught:
        delivered.extend(data)
    assert (caught.value.code, flat(delivered), data.stats().restarts) == (code, [0, 1, 2, 3], 0)


def test_sys_exit_in_a_forked_child_ends_that_child(dataset):
    def status_of_a_child(code):
        return os.waitstatus_to_exitcode(os.waitpid(os.fork() or sys.exit(code), 0)[1])

    assert flat(dataset(range(4), 2, transform=status_of_a_child, workers=1)) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("raise MemoryWarning", "NameError.*MemoryWarning"),
        ("sys.exit('usage: x')", "SystemExit: usage: x"),
        ("os._exit(7)", r"die as they start \(exit status 7"),
        ("os.abort()", r"die as they start \(SIGABRT"),
    ],
)
def test_a_failure_at_the_start_is_one_prompt_error(dataset, tmp_path, monkeypatch, line, message):
    monkeypatch.syspath_prepend(tmp_path)
    code = f"""
        import os, sys, threading, time
        def same(sample): return sample
        if os.getpid() != {os.getpid()}:
            print(file=open({str(tmp_path / "starts")!r}, "a"), flush=True)
            threading.Thread(target=time.sleep, args=[600]).start()  # so that Python cannot end
            {line}
    """
    module = importlib.import_module(write_script(tmp_path, code, f"m{uuid.uuid4().hex}.py").stem)
    with pytest.raises(sf.ProducerError, match=message) as caught:
        list(dataset([1], 1, transform=module.same, workers=1, executor="processes"))
    assert "memory" not in str(caught.value)
    assert (tmp_path / "starts").read_text() == "\n"
    assert "os." in line or line in caught.value.__cause__.__notes__[0]


@pytest.mark.filterwarnings("ignore:A producer died")
def test_a_killed_producers_subprocess_goes_with_it(dataset):
    data = dataset([0], 1, transform=lambda _: subprocess.Popen(["sleep", "600"]).pid, workers=1)
    child = psutil.Process(*flat(data))
    kill(child.parent())  # A later subprocess looks like a producer too, until it has started.
    data.close()
    eventually(lambda: not is_alive(child), 10)


@pytest.mark.parametrize("kind", ["indexed", "stream"])
def test_no_job_is_lost_with_a_producer_that_moves_on_as_it_is_stopped(
    dataset, tmp_path, monkeypatch, kind
):
    """The producer is let go, and gets into the next pass, between the decision and the kill."""

    def read(index):
        if index == 1 and first_time(tmp_path / "held"):
            eventually((tmp_path / "go").exists)
        elif index == 1 and first_time(tmp_path / "moved on"):
            time.sleep(600)
        return index

    def kill_late(self, kill=ChildProcess.kill):
        if first_time(tmp_path / "go"):
            eventually((tmp_path / "moved on").exists)
        kill(self)

    monkeypatch.setattr(ChildProcess, "kill", kill_late)
    source = range(4) if kind == "indexed" else lambda: iter(range(4))
    data = dataset(source, 1, transform=read, workers=1, capacity=3, max_bytes=1000, timeout=20)
    for _ in data:
        eventually((tmp_path / "held").exists)
        break
    assert flat(data) == [0, 1, 2, 3]
    assert (tmp_path / "moved on").exists()


@pytest.mark.parametrize("origin", ["dataset", "queue"])
def test_a_batch_stays_as_it_is_in_a_forked_child(tmp_path, origin):
    script = "producers/batch_in_a_forked_child.py"
    assert run_script(tmp_path, script, origin) == f"{sum(range(2, 60))}\n1 1\n"


def test_batches_lie_in_memory_on_a_python_without_memfd_create(dataset, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    gc.collect()
    before = shared_bytes()
    batch = next(iter(dataset([np.ones(1 << 20, "uint8")], 1, workers=1)))
    assert shared_bytes() - before >= batch.nbytes


@pytest.mark.parametrize(
    ("holder", "kind"), [("global", "plain"), ("global", "gzip"), ("attribute", "plain")]
)
def test_what_a_transform_writes_to_an_open_file_is_not_lost(tmp_path, holder, kind):
    run_script(tmp_path, "producers/transform_with_an_open_file.py", holder, kind)
    read = gzip.decompress if kind == "gzip" else bytes
    lines = b"".join(read(log.read_bytes()) for log in tmp_path.glob("*.log")).split()
    assert set(map(int, lines)) == set(range(32))
