"""User code gets an ordinary Python process, and an error says what really happened."""

import pytest
from marks import linux
from support import run_script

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
    assert run_script(tmp_path, script) == "channels_first float64 0.5 mixed_float16\n" * 2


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
