"""Keras and its backends. `compat.py` has every private name of theirs that we rely on."""
