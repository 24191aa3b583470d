"""Prints the advice that comes with a name whose extra is not installed."""

import keras_sharedfeed as sf

try:
    sf.read_csv  # noqa: B018
except ImportError as error:
    print(*error.__notes__)
