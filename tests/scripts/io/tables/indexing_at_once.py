"""Waits until three processes are ready, then indexes the CSV file "a" and prints its length."""

import os
import pathlib

from support import eventually

import keras_sharedfeed as sf

read = sf.read_csv
pathlib.Path(f"{os.getpid()}.ready").touch()
eventually(lambda: len([*pathlib.Path().glob("*.ready")]) == 3)
print(len(read("a")))
