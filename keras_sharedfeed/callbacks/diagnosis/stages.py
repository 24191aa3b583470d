"""Finds the slow stage of a `tf.data` pipeline, and the lines that made its slow operations.

The trace of TensorFlow's profiler has the runs of each stage's function, and the operations in each
run. It names a stage only as the optimized pipeline knows it, so the stage of the user's is found
by the names of those operations.
"""

import contextlib
import inspect
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from keras_sharedfeed.batches.composite import Foreign
from keras_sharedfeed.batches.tree import flatten
from keras_sharedfeed.bridge.compat import member, without_v1_wrapper
from keras_sharedfeed.callbacks.diagnosis.report import where
from keras_sharedfeed.errors import megabytes
from keras_sharedfeed.measure.stacks import Mark, Place, Profile, is_users_file
from keras_sharedfeed.sources import image_layers

Operations: TypeAlias = dict[tuple[str, str], float]  # These are seconds, by name and type.

_OPERATION = re.compile(r"([^:#]+):(\w+)")
_RUNS_PYTHON = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}
# These operations count as stateful, but give the same result each time.
_REPEATABLE = re.compile(
    r"ReadFile|Assert|LookupTableFind.*|If|While|Case|StatefulPartitionedCall"
    r"|(TFRecord|TextLine|FixedLengthRecord|TensorSlice|Tensor|Range)Dataset.*"
)
# A cache after these stages gives what they would. So it does after a shuffle that is moved.
_CACHEABLE = {
    *("tensor_slice", "tensor", "range", "tf_record", "text_line", "fixed_length_record", "map"),
    *("zip", "filter", "flat_map", "interleave", "prefetch", "options", "cache", "name"),
}
_BATCHES = {"batch", "padded_batch"}
# The time of these stages is their wait for a thread that works ahead.
_CONSUMERS = re.compile("Root|Model|Prefetch|Parallel|Async|MapAndBatch|Generator|MultiDevice")


class TraceEvent(NamedTuple):
    """Something that a thread did. `run` is the same for all that belong to one function call."""

    name: str
    start: float
    end: float
    run: int | None


class SlowStage(NamedTuple):
    """The slowest stage of a pipeline.

    Attributes:
        places: The cores that each line of the whole pipeline keeps busy.
        name: The method that made the stage.
        where: The file and the line of its function, if it has one.
        share: Its share of the pipeline's work.
        share_so_far: That of it and of the stages before it.
        can_cache: Whether a cache after it would leave the samples as they are.
        cache_note: What else that takes. It begins with the end of a sentence.
    """

    places: Mapping[Place, float]
    name: str
    where: str
    share: float
    share_so_far: float = 0.0
    is_sequential: bool = False
    runs_python: bool = False
    has_layers: bool = False
    image_layers: Sequence[str] = ()
    can_cache: bool = False
    cache_note: str = ""


class _Source:
    """One stage as the user wrote it, with the operations of its functions."""

    def __init__(self, dataset: Foreign) -> None:
        dataset = without_v1_wrapper(dataset)
        kind = re.sub(r"^_|Parallel|Dataset(V\d)?$", "", type(dataset).__name__)
        self.name = re.sub(r"(?<=[a-zF])(?=[A-Z][a-z])", "_", kind).lower()
        self.dataset = dataset
        self.inputs = [*map(_Source, member(dataset, "_inputs")())]
        self.operations: dict[str, Foreign] = {}
        self.place = Place("tf.data", 0)
        for wrapper in member(dataset, "_functions")():
            graph = member(wrapper, "function").graph
            self.operations = {one.name: one for one in _operations(graph)} | self.operations
            if code := getattr(inspect.unwrap(member(wrapper, "_func")), "__code__", None):
                self.place = Place(code.co_filename, code.co_firstlineno)

    def so_far(self) -> list["_Source"]:
        return [self, *(one for source in self.inputs for one in source.so_far())]

    def find(self, name: str) -> Foreign:
        """Returns the operation, whose name has gained a prefix if it was inlined."""
        parts = name.split("/")
        endings = ("/".join(parts[start:]) for start in range(len(parts)))
        return next((self.operations[one] for one in endings if one in self.operations), None)

    def place_of(self, name: str) -> Place:
        frames = reversed(getattr(self.find(name), "traceback", None) or ())
        lines = (Place(one.filename, one.lineno) for one in frames if is_users_file(one.filename))
        return next(lines, self.place)

    def size(self) -> str:
        """Says how much memory a cache of its elements needs, as far as their spec tells."""
        specs, count = flatten(self.dataset.element_spec)[1], int(self.dataset.cardinality())
        with contextlib.suppress(AttributeError, TypeError):
            if count > 0 and all(spec.dtype.is_numeric for spec in specs):
                each = sum(spec.shape.num_elements() * spec.dtype.size for spec in specs)
                return f"It needs about {megabytes(count * each)}."
        return "Give it a file name if the samples do not fit in memory."

    def is_repeatable(self) -> bool:
        risky = (one.type for one in self.operations.values() if one.op_def.is_stateful)
        is_native = not _RUNS_PYTHON & {one.type for one in self.operations.values()}
        return is_native and all(map(_REPEATABLE.fullmatch, risky))


def _operations(graph: Foreign) -> Iterator[Foreign]:
    """Yields a graph's own last, so that they take the place of inner ones of the same name."""
    for function in member(graph, "_functions").values():
        if inner := getattr(function, "graph", None):
            yield from inner.get_operations()
    yield from graph.get_operations()


def slowest_stage(
    dataset: Foreign, threads: Iterable[list[TraceEvent]], seconds: float, python: Profile
) -> SlowStage | None:
    """`threads` is a trace of so many seconds. `python` has the lines that the pipeline calls."""
    sources = _Source(dataset).so_far()
    work, own = _work(threads)
    busy: dict[tuple[_Source | None, str], Profile] = defaultdict(Profile)
    lines: dict[Place | Mark, float] = {
        place: time for place, time in python.places().items() if is_users_file(place.file)
    }
    unused = [source for source in sources if source.operations]
    in_python = sum(
        t for ops in work.values() for (_, kind), t in ops.items() if kind in _RUNS_PYTHON
    )
    calls_python = set()
    for path in sorted(work, key=lambda path: path.count("::")):
        found = {one: sum(one.find(name) is not None for name, _ in work[path]) for one in sources}
        source = max([*unused, *sources], key=found.__getitem__)
        unused = [one for one in unused if one is not source]
        places = busy[source, path]
        for (name, kind), time in work[path].items():
            if kind in _RUNS_PYTHON and lines:
                calls_python.add(path)
                # Each line gets its part of the time in Python, less the waiting for the GIL.
                scale = time / in_python / python[Mark.WATCHED]
                places.add(lines, scale)
            else:
                callee = f"{kind} of {source.name}" if kind else source.name
                places[source.place_of(name)._replace(callee=callee)] += time / seconds
    for path, time in own.items():
        busy[None, path][Place(f"tf.data {_last(path)}", 0, callee=_last(path))] += time / seconds
    totals = {key: sum(places.values()) for key, places in busy.items()}
    if not (total := sum(totals.values())):
        return None
    slowest, path = max(totals, key=totals.__getitem__)
    everything = Profile()
    for places in busy.values():
        everything.add(places)
    stage = SlowStage(everything.places(), _last(path), "", totals[slowest, path] / total)
    if slowest is None:
        return stage
    before = slowest.so_far()
    names = {one.name for one in before}
    is_shuffled = "shuffle" in names
    allowed = _CACHEABLE | ({"shuffle"} if is_shuffled else _BATCHES)
    files = [frame.filename for one in slowest.operations.values() for frame in one.traceback or ()]
    return stage._replace(
        name=slowest.name,
        where=where(*slowest.place[:2]) if slowest.place.line else "",
        share_so_far=sum(t for (_, other), t in totals.items() if other.startswith(path)) / total,
        is_sequential=_last(path) in ("Map", "Interleave"),
        runs_python=path in calls_python,
        has_layers=any(file.endswith("layer.py") for file in files),
        image_layers=image_layers.defined_in(files),
        can_cache=names <= allowed and all(one.is_repeatable() for one in before),
        cache_note=", and move the `shuffle` behind that" * is_shuffled + f". {slowest.size()}",
    )


def _last(path: str) -> str:
    return re.sub(r"\[.*", "", path.rpartition("::")[2])


def _work(
    threads: Iterable[list[TraceEvent]],
) -> tuple[dict[str, Operations], dict[str, float]]:
    """Returns by iterator the seconds of each operation of its function, and its own seconds."""
    runs: dict[int | None, Operations] = defaultdict(lambda: defaultdict(float))
    owners: dict[int | None, tuple[str, float]] = {}
    own: dict[str, float] = defaultdict(float)
    for events in threads:
        stack: list[TraceEvent] = []
        producer = ""  # A thread that works ahead is known by the stage that it reads from.
        for event in sorted(events, key=lambda one: (one.start, -one.end)):
            while stack and stack[-1].end <= event.start:
                stack.pop()
            seconds = event.end - event.start
            outer = stack[-1].name if stack else ""
            if event.name.startswith("Iterator::"):
                path = re.sub(r"\[.*?\]", "", event.name)
                event = event._replace(name=path)
                producer = producer if stack else path.rpartition("::")[0]
                own[path] += seconds
            elif event.name.startswith("InstantiatedCapturedFunction::"):
                is_direct = outer.startswith("Iterator::")
                owners[event.run] = outer if is_direct else producer, seconds
            elif stack and (match := _OPERATION.fullmatch(event.name)):
                runs[stack[-1].run][match[1], match[2]] += seconds
                continue
            elif event.name != "ExecutorState::Process":
                continue
            if outer.startswith("Iterator::"):
                own[outer] -= seconds
            stack.append(event)
    work: dict[str, Operations] = defaultdict(lambda: defaultdict(float))
    for run, (path, seconds) in owners.items():
        # A simple function runs in the caller's thread, and leaves no trace of its operations.
        for operation, time in (runs.get(run) or {("", ""): seconds}).items():
            work[path][operation] += time
    return work, {k: v for k, v in own.items() if v > 0 and not _CONSUMERS.search(_last(k))}
