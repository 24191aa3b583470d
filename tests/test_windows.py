"""What needs Linux says so. `.ci/windows` runs these."""

import sys

import pytest
from support import flat, producers

import keras_sharedfeed as sf
from keras_sharedfeed.cli import main

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="it is about Windows")


def test_producers_are_threads(dataset):
    data = dataset(range(8), 2, workers=3)
    assert (flat(data), data.stats().producers, producers()) == (list(range(8)), 3, [])


@pytest.mark.parametrize(
    ("use", "remedy"),
    [
        (lambda: sf.SharedQueueDataset([1], 1, executor="processes"), 'executor="threads"'),
        (lambda: sf.SharedQueue("games"), "address"),
        (lambda: sf.SharedQueue.connect("games"), "address"),
    ],
)
def test_what_needs_linux_says_so(use, remedy):
    with pytest.raises(sf.FeedError, match=f"needs Linux.*{remedy}"):
        use()


@pytest.mark.parametrize("command", [["launch", "script.py"], ["queue-server", "--port", "2222"]])
def test_commands_that_need_linux_say_so(capsys, command):
    with pytest.raises(SystemExit):
        main(command)
    assert "needs Linux" in capsys.readouterr().err
