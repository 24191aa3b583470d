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
    write_script,
)

import keras_sharedfeed as sf
from keras_sharedfeed.system.process import ChildProcess

pytestmark = linux

FAILING = """
def inner(sample):
    return [1 // sample for _ in "a"]

try:
    list(sf.SharedQueueDataset([0], 1, transform=lambda i: inner(i), workers=1))
except sf.ProducerError as error:
    print(*error.__cause__.__notes__)
"""


def test_an_exception_in_the_script_shows_its_file_and_line(tmp_path):
    printed = run_script(tmp_path, "import keras_sharedfeed as sf" + FAILING)
    assert f'File "{tmp_path}/script.py", line 3, in inner\n    return [1 // sample' in printed
    assert "dynamic-code" not in printed


def test_an_exception_in_a_notebook_shows_its_line(tmp_path):
    script = f"""
        from IPython.core.interactiveshell import InteractiveShell

        for cell in ["import keras_sharedfeed as sf", {FAILING!r}]:
            InteractiveShell.instance().run_cell(cell, store_history=True).raise_error()
    """
    printed = run_script(tmp_path, script, env={"IPYTHONDIR": str(tmp_path)})
    assert "in inner\n    return [1 // sample" in printed


def test_cached_functions_of_the_script_reach_the_producers(tmp_path):
    script = """
        import functools, os, warnings
        import keras_sharedfeed as sf

        warnings.simplefilter("error")

        @functools.cache
        def fibonacci(n):
            return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

        class Shift:
            @functools.cached_property
            def away(self):
                return int(os.getpid() != trainer)

            @functools.lru_cache(maxsize=2)
            def __call__(self, n):
                return fibonacci(n) + self.away

        trainer = os.getpid()
        for transform in (fibonacci, Shift()):
            print(*sf.SharedQueueDataset([10, 80], 2, transform=transform, workers=1))
    """
    numbers = run_script(tmp_path, script).replace("[", "").replace("]", "").split()
    assert [*map(int, numbers)] == [55, 23416728348467685, 56, 23416728348467686]


def test_another_decorator_that_goes_by_name_is_read_in_a_thread(tmp_path):
    script = """
        import functools, warnings
        import keras_sharedfeed as sf

        class traced:
            def __init__(self, function):
                functools.update_wrapper(self, function)

            def __call__(self, sample):
                return self.__wrapped__(sample)

            def __reduce__(self):
                return self.__qualname__

        @traced
        def double(sample):
            return 2 * sample

        warnings.showwarning = lambda message, *_: print(message)
        print(*sf.SharedQueueDataset([1, 2], 2, transform=double))
    """
    notice, batch = run_script(tmp_path, script).splitlines()
    assert "double exists only in the main script" in notice and batch == "[2 4]"


def test_the_settings_of_keras_carry_over(tmp_path):
    (tmp_path / "late.py").write_text("import keras\nAT_IMPORT = keras.config.image_data_format()")
    script = """
        import keras
        import keras_sharedfeed as sf

        keras.config.set_image_data_format("channels_first")
        keras.config.set_floatx("float64")
        keras.config.set_epsilon(0.5)
        keras.config.set_dtype_policy("mixed_float16")

        def settings(sample):
            import late

            config = late.keras.config
            policy = config.dtype_policy().name
            return f"{late.AT_IMPORT} {config.floatx()} {config.epsilon()} {policy}"

        for executor in ("processes", "threads"):
            data = sf.SharedQueueDataset([0], 1, transform=settings, workers=1, executor=executor)
            print(*next(iter(data)))
    """
    printed = run_script(tmp_path, script, forked=True)
    assert printed == "channels_first float64 0.5 mixed_float16\n" * 2


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_multiprocessing_works_in_a_generator_as_it_does_in_the_trainer(tmp_path, method):
    script = """
        import multiprocessing, subprocess, sys, time
        from concurrent.futures import ProcessPoolExecutor
        import keras_sharedfeed as sf

        def square(number):
            return number * number

        def stream():
            with multiprocessing.Pool(2) as pool:
                yield from pool.imap(square, range(3))
                pool.apply_async(time.sleep, [600])
            with ProcessPoolExecutor(1) as pool:
                yield pool.submit(square, 3).result()
            for _ in range(20):
                child = multiprocessing.Process(target=time.sleep, args=[600])
                child.start()
                child.terminate()
                child.join()
            yield child.exitcode
            other = subprocess.Popen(["sleep", "600"])
            other.terminate()
            yield other.wait()
            yield len(multiprocessing.get_start_method())

        if __name__ == "__main__":
            multiprocessing.set_start_method(sys.argv[1])
            for workers in (0, 1):
                print(*next(iter(sf.SharedQueueDataset(stream, 9, workers=workers, timeout=60))))
    """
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
    script = """
        import multiprocessing, sys, uuid
        import numpy as np
        import keras_sharedfeed as sf

        def through_a_queue():
            with sf.SharedQueue(uuid.uuid4().hex, 1) as queue:
                for number in range(60):
                    queue.put(np.full(5000, number))
                    yield queue.get()

        def look(batch):
            done.wait(60)
            print(batch.min(), batch.max())

        data = sf.SharedQueueDataset(range(60), 1, transform=lambda i: np.full(5000, i), capacity=2)
        batches = iter(data) if sys.argv[1] == "dataset" else through_a_queue()
        fork = multiprocessing.get_context("fork")
        done = fork.Event()
        next(batches)
        child = fork.Process(target=look, args=[next(batches)])
        child.start()  # which lets go of the batch here
        print(sum(int(batch.max()) for batch in batches))
        data.close()
        done.set()
        child.join()
    """
    assert run_script(tmp_path, script, origin) == f"{sum(range(2, 60))}\n1 1\n"


def test_batches_lie_in_memory_on_a_python_without_memfd_create(dataset, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    gc.collect()
    before = shared_bytes()
    batch = next(iter(dataset([np.ones(1 << 20, "uint8")], 1, workers=1)))
    assert shared_bytes() - before >= batch.nbytes


WRITERS = """
    import gzip, os, sys
    import keras_sharedfeed as sf

    opener, file = {"plain": open, "gzip": gzip.open}[sys.argv[2]], None

    def to_a_global(sample):
        global file
        file = file or opener(f"{os.getpid()}.log", "wt")
        print(sample, file=file)
        return sample

    class ToAnAttribute:
        file = None

        def __call__(self, sample):
            self.file, self.cycle = self.file or opener(f"{os.getpid()}.log", "wt"), self
            print(sample, file=self.file)
            return sample

    transform = to_a_global if sys.argv[1] == "global" else ToAnAttribute()
    data = sf.SharedQueueDataset(range(32), 4, transform=transform, workers=2)
    list(data)
"""


@pytest.mark.parametrize(
    ("holder", "kind"), [("global", "plain"), ("global", "gzip"), ("attribute", "plain")]
)
def test_what_a_transform_writes_to_an_open_file_is_not_lost(tmp_path, holder, kind):
    run_script(tmp_path, WRITERS, holder, kind)
    read = gzip.decompress if kind == "gzip" else bytes
    lines = b"".join(read(log.read_bytes()) for log in tmp_path.glob("*.log")).split()
    assert set(map(int, lines)) == set(range(32))
