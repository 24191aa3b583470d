"""The sampler gives each line its share, and disturbs nothing in the program."""

import json
import os
import select
import signal
import sys
import threading
import time

import pytest
from marks import linux
from support import eventually, run_script

import keras_sharedfeed as sf
from keras_sharedfeed.measure.sampler import StackSampler
from keras_sharedfeed.measure.stacks import Profile


def in_python():
    for number in range(100_000): number * number  # fmt: skip  # noqa: E701


def samplers():
    return [thread for thread in threading.enumerate() if thread.name == "sharedfeed sampler"]


@linux
@pytest.mark.quiet
def test_python_c_with_and_without_the_gil_and_a_sleep_get_their_shares(tmp_path):
    """It needs a process of its own, in which no threads of other tests compete for the GIL."""
    found, shares = json.loads(run_script(tmp_path, "callbacks/four_lines.py"))
    assert [one["share"] for one in found] == pytest.approx(shares, abs=0.13)
    assert [one["is_waiting"] for one in found] == [False, False, False, True]
    assert [one["call"].rpartition(".")[2] for one in found[1:]] == ["sum", "sort", "sleep"]
    assert found[0]["where"] == "script.py:16"


@linux
def test_the_users_signals_and_blocking_calls_are_left_alone():
    import ctypes

    ticks, naps, (reader, writer) = [], [], os.pipe()
    before = signal.signal(signal.SIGPROF, lambda *_: ticks.append(1))

    def items():
        while True:
            naps.append(ctypes.CDLL(None).usleep(20_000))  # Any signal would make it return -1.
            assert select.select([reader], [], [], 0.01) == ([], [], [])
            signal.raise_signal(signal.SIGPROF)
            yield 0

    try:
        assert sf.profile(items(), 0.4).hot_spots
    finally:
        signal.signal(signal.SIGPROF, before)
        os.close(reader), os.close(writer)
    assert set(naps) == {0} and len(ticks) == len(naps)


@pytest.mark.parametrize("own", [None, 0.002])
def test_the_switch_interval_is_the_programs_again_afterwards(own):
    eventually(lambda: not samplers())  # One that an earlier test has left would set it too.
    usual = sys.getswitchinterval()

    def items():
        for number in range(10):
            time.sleep(0.02)
            if own and number == 5:
                sys.setswitchinterval(own)
            yield number

    try:
        sf.profile(items())
        assert sys.getswitchinterval() == pytest.approx(own or usual)
    finally:
        sys.setswitchinterval(usual)


def test_collecting_garbage_beside_the_sampler_does_not_deadlock(tmp_path):
    assert run_script(tmp_path, "sampling_beside_garbage.py").split() == ["True", "True", "False"]


def test_a_sampler_that_is_forgotten_ends_by_itself():
    eventually(lambda: not samplers())
    StackSampler().aim(Profile())
    assert samplers()
    eventually(lambda: not samplers(), 10)


def test_threads_may_come_and_go_while_they_are_sampled():
    def items():
        while True:
            (thread := threading.Thread(target=in_python)).start()
            yield thread.join()

    assert sf.profile(items(), 0.5).hot_spots
