"""Column names, which match whatever their case and the spaces around them."""

from collections.abc import Sequence
from typing import TypeAlias

from keras_sharedfeed.errors import BadValue

Names: TypeAlias = str | Sequence[str] | None


def listed(names: Names) -> list[str]:
    if names is None:
        return []
    return [*map(str, names)] if isinstance(names, list | tuple) else [str(names)]


def place_of(name: str, names: Sequence[str], path: str) -> int:
    if name in names:
        return names.index(name)
    places = [place for place, other in enumerate(names) if _folded(other) == _folded(name)]
    if len(places) != 1:
        found = "no column" if not places else "several columns like"
        raise BadValue(
            f"{path} has {found} {name!r}. Its columns are {list(names)!r:.600}. Check the name, "
            "or choose with columns= those that all files have."
        )
    return places[0]


class Selection:
    """The columns that are read, features first, spelt as in the first file."""

    def __init__(self, files: list[tuple[str, list[str]]], label: Names, columns: Names) -> None:
        path, first = files[0]
        self.labels = [first[place_of(name, first, path)] for name in listed(label)]
        asked = [first[place_of(name, first, path)] for name in listed(columns)]
        chosen = first if columns is None else asked
        self.features = [name for name in dict.fromkeys(chosen) if name not in self.labels]
        self.label_is_one = not isinstance(label, list | tuple)
        if not self.features:
            raise BadValue(f"A sample needs a feature, but no column of {path} is left for one.")
        self.names = [*self.features, *self.labels]
        # By file: where each of `names` stands in it.
        self.places = [[place_of(name, own, file) for name in self.names] for file, own in files]
        for (other, names), places in zip(files, self.places, strict=True):
            extra = sorted({*range(len(names))} - {*places})
            if columns is None and extra:
                raise BadValue(
                    f"All files must have the same columns, but {other} has {names[extra[0]]!r} "
                    f"and {path} does not. Choose with columns= those to read."
                )


def _folded(name: str) -> str:
    return " ".join(name.split()).casefold()
