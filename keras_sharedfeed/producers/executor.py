"""An executor is a place where producers can run. It starts their pools, and describes them."""

from abc import ABC, abstractmethod

from keras_sharedfeed.measure.counters import ProducerTotals
from keras_sharedfeed.measure.meter import Meter
from keras_sharedfeed.plan.settings import Settings
from keras_sharedfeed.producers.autotuner import Autotuner
from keras_sharedfeed.producers.contents import Contents
from keras_sharedfeed.producers.jobs import Job, Outcome
from keras_sharedfeed.producers.pool import Pool, Task
from keras_sharedfeed.producers.runner import Runner
from keras_sharedfeed.sources.source import AnySource, Division, Location

# This is not the number of cores: every worker of a cluster must cut a stream into as many parts.
_STREAM_PRODUCERS = 2


class Executor(ABC):
    """Each dataset has one. Other code goes by these attributes, and never by its class.

    Attributes:
        has_copies: Whether producers work on copies of the user's objects. Then a change must be
            sent to them, and they may build ahead of an epoch, whose callbacks have yet to run.
        shares_gil: Whether producers run beside the step, in the trainer's process.
        is_remote: Whether producers run on other machines.
        max_producers: The most that it ever runs, whatever `workers` says.
        autotuner: The class that sizes its pools and queues.
    """

    has_copies = False
    shares_gil = False
    is_remote = False
    max_producers: int | None = None
    autotuner: type[Autotuner] = Autotuner

    def __init__(self, source: AnySource, settings: Settings, counts: ProducerTotals) -> None:
        self._source, self._settings, self._counts = source, settings, counts

    @abstractmethod
    def new_pool(self, contents: Contents) -> Pool:
        """Makes a pool, which is not started yet. `contents` is the source's digest."""

    def producer_count(self) -> int | None:
        """Returns how many producers read the source, or None if that may follow the need."""
        traits, workers = self._source.traits, self._settings.workers
        if traits.is_indexed:
            return workers if self.max_producers is None else self.max_producers
        is_divided = traits.division is Division.BY_PRODUCER
        if not (is_divided and traits.location is Location.ANYWHERE and self.max_producers is None):
            return 1
        count = workers or _STREAM_PRODUCERS
        return min(count, traits.pieces // self._settings.shard.count) if traits.pieces else count

    def objection(self, job: Job, outcome: Outcome) -> str | None:
        """Says why its producers would get the batches wrong, if this outcome shows that."""
        return None

    def renew(self) -> None:
        """Makes later pools start from the user's objects and the interpreter as they are then."""

    def close(self) -> None:
        """Frees what its pools have shared."""


class Inline(Executor):
    """It has no producers: the caller builds each batch when it asks for it."""

    max_producers = 0

    def new_pool(self, contents: Contents) -> Pool:
        return _InlinePool(self._source, self._settings)


class _InlinePool(Pool):
    """Runs each job while it is being waited for."""

    _runner: Runner | None = None

    def submit(self, job: Job) -> Task:
        return Task(job)

    def publish(self, *, source: bool, transforms: bool) -> int:
        self._runner = None  # The next one finds the source's length and generators anew.
        return 0

    def collect(self, task: Task, max_lent: int) -> Outcome:
        self._runner = self._runner or Runner(self._source, self._settings, Meter())
        return self._runner.run(task.job)

    def resize(self, size: int) -> None:
        pass
