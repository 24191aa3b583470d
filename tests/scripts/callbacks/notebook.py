from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

CELLS = [
    "import sys, time, keras_sharedfeed as sf",
    "def load(index):\n    index += 1\n    time.sleep(0.01)\n    return index",
    """
for data in (map(load, range(99)), sf.SharedQueueDataset(range(9), 1, transform=load)):
    spot = sf.profile(data, 0.5).hot_spots[0]
    print(spot.where, spot.what)
assert not {"keras", "tensorflow"} & {*sys.modules}
""",
]
shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
for cell in CELLS:
    shell.run_cell(cell, store_history=True).raise_error()
