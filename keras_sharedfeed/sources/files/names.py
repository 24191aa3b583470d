"""Column names, which match whatever their case and the spaces around them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from keras_sharedfeed.errors import BadValue

Names: TypeAlias = str | Sequence[str] | None


def listed(names: object) -> list[str]:
    if names is None:
        return []
    return [*map(str, names)] if isinstance(names, list | tuple) else [str(names)]


class Selection:
    """The columns that are read, features first, spelt as in the first file that has them."""

    def __init__(
        self,
        files: list[tuple[str, list[str]]],
        label: Names,
        columns: Names,
        *,
        may_differ: bool = False,
    ) -> None:
        path, known = files[0][0], [*files[0][1]]
        matches = []
        for _, own in files:
            matches.append(found := _matches(known, own))
            if may_differ and len(found) < len(own):
                taken = {*found.values()}
                new = {name: place for place, name in enumerate(own) if place not in taken}
                found |= new
                known += new
        self.labels = spelt(listed(label), known, path)
        chosen = known if columns is None else spelt(listed(columns), known, path)
        self.features = [name for name in dict.fromkeys(chosen) if name not in self.labels]
        self.label_is_one = not isinstance(label, list | tuple)
        if not self.features:
            raise BadValue(f"A sample needs a feature, but no column of {path} is left for one.")
        self.names = [*self.features, *self.labels]
        # By file: where each of `names` stands in it, or -1.
        self.places = [[found.get(name, -1) for name in self.names] for found in matches]
        for (other, own), places in zip(files, self.places, strict=True) if not may_differ else ():
            if -1 in places:
                raise _no_column(self.names[places.index(-1)], own, other)
            if columns is None and (extra := {*range(len(own))} - {*places}):
                raise BadValue(
                    f"All files must have the same columns, but {other} has {own[min(extra)]!r} "
                    f"and {path} does not. Choose with columns= those to read."
                )


def spelt(asked: Iterable[str], names: Sequence[str], path: str) -> list[str]:
    """As they stand among `names`."""
    exact, found = {*names}, []
    for name in asked:
        alike = [name] if name in exact else [one for one in names if folded(one) == folded(name)]
        if len(alike) != 1:
            raise _no_column(name, names, path)
        found += alike
    return found


def wanted(label: Names, columns: Names) -> list[str] | None:
    """The folded names of the columns that will be read. None: all."""
    return None if columns is None else sorted({*map(folded, listed(label) + listed(columns))})


def folded(name: str) -> str:
    return " ".join(name.split()).casefold()


def _matches(known: list[str], own: list[str]) -> dict[str, int]:
    """The place among `own` of each known name that has one."""
    places = {name: place for place, name in enumerate(own)}
    found = {name: places.pop(name) for name in known if name in places}
    spare = defaultdict(list)
    for name, place in places.items():
        spare[folded(name)].append(place)
    for name in known if spare else ():
        if name not in found and len(spare[folded(name)]) == 1:
            found[name] = spare[folded(name)].pop()
    return found


def _no_column(name: str, names: Sequence[str], path: str) -> BadValue:
    found = "several columns like" if folded(name) in map(folded, names) else "no column"
    return BadValue(
        f"{path} has {found} {name!r}. Its columns are {list(names)!r:.600}. Check the name, or "
        "choose with columns= those that all files have."
    )
