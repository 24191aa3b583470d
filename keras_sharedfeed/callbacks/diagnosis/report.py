"""What a diagnosis consists of, and how it reads on a terminal and in TensorBoard."""

import ast
import contextlib
import linecache
import re
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath

from keras_sharedfeed.bridge.compat import find, member
from keras_sharedfeed.measure.stacks import Place, is_users_file

_MOST_SPOTS, _LEAST_SHARE = 8, 0.02
_LONGEST_LINE = 120
_BAR = 40  # A bar of so many characters stands for the whole run.
_WORDS = {"start_up": "start-up and the rest"}


@dataclass(frozen=True)
class HotSpot:
    """One line of code, and its share of the time that a `Diagnosis` is about.

    Attributes:
        where: The file and the line, as in "augment.py:41", or in a notebook "Cell In[3]:2".
        what: The line's source text.
        share: Its share of the time, from 0 to 1.
        call: The library's function or TensorFlow's operation in which it spent most of that.
        is_waiting: True if it mostly waited, as for a disk or a network, and False if it mostly
            computed. It is None if that is unknown.
    """

    where: str
    what: str
    share: float
    call: str = ""
    is_waiting: bool | None = None


@dataclass(frozen=True)
class Diagnosis:
    """What limits a run, and what to change. `str` gives it as text.

    Attributes:
        bottleneck: The finding, such as "Healthy" or "Input-bound in the generator".
        evidence: The measurements that show it, in words.
        advice: What to change, or "" if nothing would help.
        advice_gain: How many times as fast the advice would make the run, if that can be estimated.
        input_wait: The share of the latest training time in which steps waited for data.
        estimated_gain: How many times as fast the run would be if neither training nor validation
            waited for data. Start-up and compiling are left out of both gains.
        hot_spots: The `HotSpot`s of the loading code or the callback that is at fault, largest
            first.
        seconds: The run's wall time so far, in the parts "steps", "input_wait", "validation",
            "validation_wait", "callbacks", "compiling" and "start_up".
        rate: Batches a second. From `profile` it counts the input's items, whatever they are.
    """

    bottleneck: str
    evidence: str = ""
    advice: str = ""
    advice_gain: float | None = None
    input_wait: float | None = None
    estimated_gain: float | None = None
    hot_spots: tuple[HotSpot, ...] = ()
    seconds: Mapping[str, float] = field(default_factory=dict)
    rate: float | None = None

    def __str__(self) -> str:
        width = max((len(spot.where) for spot in self.hot_spots), default=0)
        lines = [f"{self.bottleneck}: {self.evidence}"]
        for spot in self.hot_spots:
            notes = ", ".join(filter(None, [_state(spot), spot.call and f"in {spot.call}"]))
            line = f"{spot.share:6.0%}  {spot.where:{width}}  {spot.what}"
            lines.append(f"{line}   [{notes}]" if notes else line)
        return "\n".join(filter(None, [*lines, self.advice, _in_words(self.seconds)]))


def markdown(found: Diagnosis) -> str:
    """Returns the text for TensorBoard, with the lines and the run's time as tables."""
    parts = [f"{found.bottleneck}: {found.evidence}", found.advice]
    if found.hot_spots:
        rows = [
            (f"{one.share:.0%}", code(one.where), code(one.what), _state(one), code(one.call))
            for one in found.hot_spots
        ]
        parts.insert(1, table(("share", "where", "line", "mostly", "in"), rows))
    if total := sum(found.seconds.values()):
        times = [
            (_words(part), duration(time), f"{time / total:.0%}", "█" * round(_BAR * time / total))
            for part, time in found.seconds.items()
        ]
        parts.append(table(("the run so far", "time", "share", ""), times))
    return "\n\n".join(filter(None, parts))


def code(text: str, most: int = _LONGEST_LINE) -> str:
    """Quotes any text as a code span, in which nothing counts as Markdown or HTML."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    space = " " * ("`" in text or text.endswith("\\"))
    return text and f"{fence}{space}{printable(text, most)}{space}{fence}"


def printable(text: str, most: int = _LONGEST_LINE) -> str:
    """Returns one line of bounded length, in which nothing can steer a terminal."""
    text = "".join(one if one.isprintable() else " " for one in text[: most + 1])
    return text if len(text) <= most else f"{text[: most - 3]}..."


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.1f} s"
    return f"{seconds * 1000:.{(seconds < 0.01) + (seconds < 0.001)}f} ms"


def hot_spots(places: Mapping[Place, float]) -> tuple[HotSpot, ...]:
    """Sums the places of each line, and returns the lines that matter."""
    lines: dict[tuple[str, int], dict[Place, float]] = defaultdict(lambda: defaultdict(float))
    for place, seconds in zip(map(_as_written, places), places.values(), strict=True):
        lines[place.file, place.line][place] += seconds
    total, spots = sum(places.values()), []
    for line in sorted(lines.values(), key=lambda one: -sum(one.values()))[:_MOST_SPOTS]:
        if (seconds := sum(line.values())) > _LEAST_SHARE * total:
            place = max(line, key=line.__getitem__)
            waiting = sum(time for one, time in line.items() if one.is_waiting) > seconds / 2
            is_waiting = None if place.is_waiting is None else waiting
            text = linecache.getline(place.file, place.line)
            call = printable(place.callee or _called(place, text))
            what = printable(text.strip()) or call
            spots.append(HotSpot(where(*place[:2]), what, seconds / total, call, is_waiting))
    return tuple(spots)


def where(file: str, line: int) -> str:
    """Names a line by its file, a notebook's by its cell, and a library's by its package too."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    cell = getattr(getattr(shell, "compile", None), "format_code_name", lambda _: None)(file)
    name = " ".join(cell) if cell else "/".join(PurePath(file).parts[is_users_file(file) - 2 :])
    return printable(f"{name}:{line}" if line else name)


def _as_written(place: Place) -> Place:
    """Returns the user's own line in place of one that TensorFlow's AutoGraph has made of it.

    AutoGraph rewrites a mapped function with all that is defined inside it, such as the Python that
    it passes to `tf.numpy_function`.
    """
    if "__autograph_generated" in place.file:
        for versions in [*member(member(find("_TRANSPILER"), "_cache"), "_cache").values()]:
            for rewritten in [*versions.values()]:
                if origin := rewritten.source_map.get((place.file, place.line)):
                    return place._replace(file=origin.loc.filename, line=origin.loc.lineno, span=())
    return place


def _called(place: Place, text: str) -> str:
    """Returns the name of the native function that the line was in, which has no frame."""
    with contextlib.suppress(SyntaxError, ValueError):
        first, last, start, end = place.span
        expression = ast.parse(text.encode()[start:end], mode="eval").body
        if first == last and isinstance(expression, ast.Call):
            return ast.unparse(expression.func).rpartition(").")[2]
    return ""


def _state(spot: HotSpot) -> str:
    return {True: "waiting", False: "computing", None: ""}[spot.is_waiting]


def _words(part: str) -> str:
    return _WORDS.get(part, part.replace("_", " "))


def _in_words(seconds: Mapping[str, float]) -> str:
    total = sum(seconds.values())
    parts = [f"{_words(k)} {v / total:.0%}" for k, v in seconds.items() if v > total / 200]
    return f"The run's {duration(total)} so far: {', '.join(parts)}." if parts else ""


def table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [heads, ["---"] * len(heads), *rows])
