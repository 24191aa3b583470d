"""Reads a source whose class is defined in a cell of a notebook."""

from IPython.core.interactiveshell import InteractiveShell

shell = InteractiveShell.instance()
for cell in [
    "import keras_sharedfeed as sf",
    "class Squares:\n __len__ = lambda _: 3\n def __getitem__(self, i): return i * i",
    "print([b.tolist() for b in sf.SharedQueueDataset(Squares(), 2)])",
]:
    shell.run_cell(cell).raise_error()
