"""User code gets an ordinary Python process, and an error says what really happened."""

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
