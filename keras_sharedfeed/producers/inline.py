"""No producers: each batch is built by the caller, when it is asked for."""

from keras_sharedfeed.producers.jobs import Outcome
from keras_sharedfeed.producers.pool import Pool, Task
from keras_sharedfeed.producers.runner import Runner
from keras_sharedfeed.producers.status import ProducerStatus


class InlinePool(Pool):
    _runner: Runner | None = None

    def publish(self, *, source: bool, transforms: bool) -> int:
        self._runner = None  # the next one finds the source's length and generators anew
        return 0

    def collect(self, task: Task, loans: int) -> Outcome:
        if self._runner is None:
            self._runner = Runner(self._source, self._settings, ProducerStatus())
        return self._runner.run(task.job)
