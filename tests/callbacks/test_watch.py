"""`monitor.watch` gives a loop of the user's own the plots and the diagnosis of `fit`."""

import itertools
import pickle
import time

import numpy as np
import pytest
from marks import all_backends
from support import flat, median, run_script, scalars

import keras_sharedfeed as sf

IDS = np.arange(20)


def steps(run):
    return [step for step, _ in scalars(run)["queue/fill"]]


@all_backends
def test_the_batches_are_those_of_plain_iteration(dataset, tmp_path):
    watched, plain = (dataset(IDS, 4, shuffle=True, seed=1, executor="threads") for _ in range(2))
    monitor = pickle.loads(pickle.dumps(sf.FeedMonitor(tmp_path, "epoch")))
    for _ in range(2):
        assert flat(monitor.watch(watched)) == flat(plain)
    assert watched.get_state() == plain.get_state()
    assert steps(tmp_path / "feed/train") == [5, 10]


@pytest.mark.quiet
def test_a_starved_loop_is_plotted_and_diagnosed(dataset, tmp_path, capsys, nvml):
    data = dataset(IDS, 1, transform=lambda s: time.sleep(0.04) or s, workers=1)
    monitor = sf.FeedMonitor(tmp_path, 5)
    for _ in range(4):
        for _ in monitor.watch(data):
            time.sleep(0.01)
    points = scalars(tmp_path / "feed/train")
    assert median(points["idle/input_wait_fraction"]) == pytest.approx(0.75, abs=0.1)
    assert median(points["idle/gpu0_fraction"]) == pytest.approx(0.7)
    assert [step for step, _ in points["diagnosis"]] == [20, 40, 60, 80]
    assert capsys.readouterr().out.count("FeedMonitor: Producers wait on I/O: ") == 1


def test_each_dataset_has_a_run_and_a_pass_may_be_left_early(dataset, tmp_path):
    train, held = dataset(IDS, 2, workers=0).split(0.8)
    held, logger = held.replace(name="validation"), sf.QueueFillLogger(tmp_path, "epoch")
    for _ in range(2):
        for number, _ in enumerate(logger.watch(train)):
            if number == 2:
                assert len(list(logger.watch(held))) == 2
                break
    assert (steps(tmp_path / "feed/train"), steps(tmp_path / "feed/validation")) == ([3, 6], [2, 4])
    assert all(tag.startswith("queue/") for tag in scalars(tmp_path / "feed/train"))


def test_a_restored_dataset_continues_its_run_and_a_fresh_one_does_not(dataset, tmp_path):
    first, second, third = (dataset(IDS, 4, workers=0) for _ in range(3))
    list(sf.FeedMonitor(tmp_path, "epoch").watch(first))
    second.set_state(first.get_state())
    for data in (second, third):
        list(sf.FeedMonitor(tmp_path, "epoch").watch(data))
    assert (steps(tmp_path / "feed/train"), steps(tmp_path / "feed/train_2")) == ([5, 10], [5])


@all_backends
@pytest.mark.parametrize("kind", [list, iter, tuple, dict.fromkeys])
def test_any_iterable_gives_its_own_items(tmp_path, kind):
    items = [object(), None, (1, "a"), b"", 0.5]
    seen = list(sf.FeedMonitor(tmp_path, "epoch").watch(kind(items)))
    assert all(one is item for one, item in zip(seen, items, strict=True))
    assert [step for step, _ in scalars(tmp_path / "feed/train")["idle/input_wait_seconds"]] == [5]


def test_each_line_that_watches_plain_input_has_a_run_and_reads_no_further_than_asked(tmp_path):
    monitor, numbers = sf.FeedMonitor(tmp_path, "epoch"), iter(range(99))
    for _ in range(2):
        list(monitor.watch([np.zeros(3)] * 4))
        list(itertools.islice(monitor.watch(numbers), 3))
    tag = "idle/input_wait_seconds"
    runs = [scalars(tmp_path / "feed" / name)[tag] for name in ("train", "train_2")]
    assert [[step for step, _ in run] for run in runs] == [[4, 8], [3, 6]] and next(numbers) == 6


def test_watch_refuses_what_is_no_iterable_at_once(tmp_path):
    with pytest.raises(TypeError, match=r"takes an iterable\. Received: int"):
        sf.FeedMonitor(tmp_path).watch(5)


@pytest.mark.linux
def test_a_program_may_end_in_the_middle_of_a_pass(tmp_path):
    script = """
    import numpy as np, keras_sharedfeed as sf
    batches = sf.FeedMonitor("logs").watch(sf.SharedQueueDataset(np.arange(20), 2))
    print(next(batches), next(batches))
    """
    assert run_script(tmp_path, script) == "[0 1] [2 3]\n"
