"""Finds the Keras layers whose work `sf.augment` can do, without importing Keras or OpenCV."""

import re
import sys
from collections.abc import Iterable
from pathlib import PurePath

NAMES = (
    *("RandomFlip", "RandomRotation", "RandomZoom", "RandomTranslation", "RandomShear"),
    *("RandomCrop", "CenterCrop", "Resizing", "RandomBrightness", "RandomContrast"),
    *("RandomSaturation", "RandomHue", "RandomGrayscale", "RandomColorJitter", "RandomErasing"),
    "RandAugment",
)
_FILES = {re.sub("(?<=.)(?=[A-Z])", "_", name).lower() + ".py": name for name in NAMES}


def stock_name(value: object) -> str | None:
    """Returns the class's name if it is one of Keras's own. A subclass may do anything."""
    name, keras = type(value).__name__, sys.modules.get("keras")
    is_stock = keras and type(value) in (getattr(keras.layers, name, None), keras.Sequential)
    return name if is_stock else None


def among(values: Iterable[object]) -> list[str]:
    """Returns the names of those that are among the values, or in a Pipeline or a Sequential."""
    found = []
    for value in values:
        if (name := stock_name(value)) in ("Pipeline", "Sequential"):
            found += among(getattr(value, "layers", ()))
        elif name in NAMES:
            found.append(name)
    return [*dict.fromkeys(found)]


def defined_in(files: Iterable[str]) -> list[str]:
    """Returns the names of those whose code lies in one of the files."""
    paths = (PurePath(file) for file in dict.fromkeys(files))
    return [_FILES[path.name] for path in paths if path.name in _FILES and "keras" in path.parts]
