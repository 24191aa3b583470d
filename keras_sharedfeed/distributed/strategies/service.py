"""A parameter-server worker's side: it answers the chief, and gives each step its batch.

TensorFlow's server runs in this very process, so a PyFunc op in the chief's function can call us
by a name agreed beforehand. Requests and answers are JSON; the batch never leaves this machine.
"""

import json
import threading
from collections.abc import Iterable, MutableMapping
from dataclasses import astuple, dataclass
from typing import Any
from weakref import WeakValueDictionary

import tensorflow as tf

from keras_sharedfeed.batches.batch import Batch, Position, to_numpy
from keras_sharedfeed.batches.composite import Composite
from keras_sharedfeed.batches.spec import BatchSpec
from keras_sharedfeed.bridge.compat import find, member
from keras_sharedfeed.bridge.devices.on_tensorflow import visible_gpus
from keras_sharedfeed.bridge.handover import Handover
from keras_sharedfeed.delivery.indexed import IndexedPasses
from keras_sharedfeed.delivery.pipeline import Pipeline
from keras_sharedfeed.delivery.position import Batches
from keras_sharedfeed.distributed.strategies.scheduler import AssignedReader
from keras_sharedfeed.errors import BadValue, FeedError
from keras_sharedfeed.measure.gpu_idle import GpuWatch
from keras_sharedfeed.measure.timer import StepTimer
from keras_sharedfeed.plan.order import Shard
from keras_sharedfeed.plan.reading import Reading
from keras_sharedfeed.producers.failure import Failure

ASK, TAKE = "keras_sharedfeed/ask", "keras_sharedfeed/take"
Message = dict[str, Any]

finished = threading.Event()  # It is set when the chief is done.
_served: MutableMapping[int, Pipeline] = WeakValueDictionary()
# By worker. A process has several if it has started their servers itself, as a notebook does.
_services: dict[int, "WorkerService"] = {}


def offer(pipelines: Iterable[tuple[int, Pipeline]]) -> None:
    """Answer for these datasets, by number, on every server of this process."""
    _served.update(pipelines)
    member(find("_py_funcs"), "_funcs").update({ASK: _ask, TAKE: _take})


def close() -> None:
    for service in _services.values():
        service.close()


def ask_op(request: Any) -> Any:
    return tf.raw_ops.PyFunc(input=[request], token=ASK, Tout=[tf.string])[0]


def take_op(use: Any, specs: list[Any]) -> list[Any]:
    """`use` is the worker's index and the feed's id, in JSON."""
    leaves = tf.raw_ops.PyFunc(input=[use], token=TAKE, Tout=[spec.dtype for spec in specs])
    return [tf.ensure_shape(leaf, spec.shape) for leaf, spec in zip(leaves, specs, strict=True)]


def _ask(encoded: bytes) -> bytes:
    request, answer = json.loads(encoded), {}
    if request["do"] == "finish":
        finished.set()
    elif "place" in request:
        try:
            answer = _services.setdefault(request["place"][0], WorkerService()).answer(request)
        except FeedError as error:
            answer = {"failure": Failure.of(error, over_network=True)}
    return json.dumps(answer).encode()


def _take(use: bytes) -> list[Any]:
    worker, feed = json.loads(use)
    return _services[worker].take(feed)


@dataclass
class _Use:
    """This worker's part in one `fit`, validation, `evaluate` or `predict`."""

    feed: str
    pipeline: Pipeline
    batches: Batches
    timer: StepTimer
    # A stream has none, since the chief cannot name its batches.
    assigned: AssignedReader | None = None
    turn: Shard = Shard()  # noqa: RUF009 (which of the stream's batches are this worker's)
    staged: Batch | None = None

    def take(self) -> Batch | None:
        """Returns this worker's next batch, or None at the end of a pass."""
        while isinstance(item := self.batches.take(), Batch):
            if (item.after.batch - 1) % self.turn.count == self.turn.index:
                return item
        return None


class WorkerService:
    """Answers the chief's requests for one worker, and holds the batch of its coming step."""

    def __init__(self) -> None:
        self._derived: dict[tuple[Pipeline, int], Pipeline] = {}
        self._uses: dict[str, _Use] = {}  # The key is the role.
        self._watch: GpuWatch | None = None
        self._is_stepping = False  # If so, only a training step has run since the last request.

    def close(self) -> None:
        for pipeline in self._derived.values():
            pipeline.close()

    def answer(self, request: Message) -> Message:
        if request["do"] == "rest":
            self._is_stepping = False
            return {}
        try:
            return self._peek(request) if request["do"] == "peek" else self._stage(request)
        except BaseException:
            self._drop(request["role"])
            raise

    def take(self, feed: str) -> list[Any]:
        use = next(use for use in self._uses.values() if use.feed == feed)
        batch, use.staged = use.staged, None
        assert batch is not None
        return batch.leaves

    def _peek(self, request: Message) -> Message:
        use = self._use(request)
        batch = use.take() if use.assigned else use.batches.peek()  # It is assigned again.
        use.timer.lap()
        return {"spec": batch and BatchSpec.of(self._ready(batch, request)).to_json()}

    def _stage(self, request: Message) -> Message:
        """Wait for the batch of the coming step."""
        use, is_training = self._use(request), request["role"] == "train"
        if is_training:
            self._watch = self._watch or GpuWatch(sorted(set(visible_gpus())), "tensorflow")
            self._watch.mark(self._is_stepping and request["was_timed"])
        self._is_stepping = is_training
        batch = use.take()
        use.staged = batch and self._ready(batch, request)
        record = use.timer.latest
        use.timer.lap()
        return {
            "spec": use.staged and BatchSpec.of(use.staged).to_json(),
            "record": record,
            "room": use.assigned.room if use.assigned else 1,
            "producers": astuple(use.pipeline.producer_totals()),
            "gpus": list(self._watch.totals().items()) if self._watch else [],
            "spent": use.batches.is_spent(),
        }

    def _ready(self, batch: Batch, request: Message) -> Batch:
        if Composite in map(type, batch.leaves):
            raise BadValue("ParameterServerStrategy takes dense batches only. Make them dense.")
        batch = Batch.of(batch.tree, [to_numpy(leaf) for leaf in batch.leaves])
        return Handover(*request["handover"] or ())(batch)

    def _use(self, request: Message) -> _Use:
        """Every request says all there is to know, so a worker that has restarted can join in."""
        use = self._uses.get(request["role"])
        if use is None or use.feed != request["feed"]:
            self._drop(request["role"])
            use = self._uses[request["role"]] = self._open(request)
            use.batches.begin_epoch()
        if use.assigned:
            use.assigned.assign([Position(*position) for position in request["positions"]])
        return use

    def _drop(self, role: str) -> None:
        if use := self._uses.pop(role, None):
            use.batches.close()

    def _open(self, request: Message) -> _Use:
        place, reading = Shard(*request["place"]), Reading(*request["reading"])
        pipeline = self._pipeline(request["dataset"], request["identity"], place)
        timer, reading = StepTimer(), reading._replace(steps=None, limit=None, burst=1)
        if isinstance(pipeline.passes, IndexedPasses):
            assigned = AssignedReader(pipeline.passes, pipeline.resolve(reading))
            batches = pipeline.open(reading, timer, at=Position(), reader=assigned)
            return _Use(request["feed"], pipeline, batches, timer, assigned)
        start = Position(request["positions"][0][0])
        batches = pipeline.open(reading, timer, at=start)
        turn = Shard() if pipeline.settings.shard.count > 1 else place
        return _Use(request["feed"], pipeline, batches, timer, turn=turn)

    def _pipeline(self, number: int, expected: Message, place: Shard) -> Pipeline:
        if number not in _served:
            raise BadValue("Every task must pass the same datasets to sf.serve, in one order.")
        served, key = _served[number], (_served[number], expected["seed"])
        for name, value in served.identity().items():
            if name != "seed" and value != expected.get(name):
                raise BadValue(
                    f"All tasks must have the same dataset, but its {name} is {value} here and "
                    f"{expected.get(name)} on the chief. Run the same script on the same data."
                )
        if key not in self._derived:
            size = served.settings.batch_size
            # Each worker's part is then a whole step.
            part = {"shard": place, "batch_size": size and size * place.count}
            changes = part if served.traits.shards_itself else {}
            self._derived[key] = served.derive(seed=expected["seed"], **changes)
        return self._derived[key]
